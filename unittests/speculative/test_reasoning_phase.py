import numpy as np

import fastdeploy_ops as ops
from unittests.support.op_case import OpCase
from unittests.support.places import FLOAT_DTYPES, PlaceCase, f32, flags, i32, i64, offsets

END, BREAK = 3, 4
CLOSING = [BREAK, END, BREAK, BREAK]


class TestReasoningPhaseTokenConstraint(OpCase, PlaceCase):
    op = staticmethod(ops.reasoning_phase_token_constraint)

    @staticmethod
    def reference(
        logits,
        stop_flags,
        seq_lens_this_time,
        seq_lens_encoder,
        step_idx,
        allowed_tokens,
        reasoning_status,
        batch_id_per_token_output,
        cu_seqlens_q_output,
        enable_thinking,
        think_end_id,
        line_break_id,
        pre_ids=None,
        token_ids_all=None,
        prompt_lens=None,
    ):
        for slot in range(len(seq_lens_this_time)):
            output = pre_ids[slot] if token_ids_all is None else token_ids_all[slot, prompt_lens[slot] :]
            step, status = step_idx[slot], reasoning_status[slot]
            last = output[: step + 1][-4:].tolist()
            if stop_flags[slot]:
                pass
            elif status == 2:
                status = 3
            elif status == 0 and step == 0 and seq_lens_encoder[slot] > 0 and not enable_thinking[slot]:
                status = 2
            elif status == 1 or (status == 0 and think_end_id in last):
                is_closed = last == [line_break_id, think_end_id, line_break_id, line_break_id]
                status = 2 if is_closed else 1 if step < 3 or think_end_id in last else 3
            reasoning_status[slot], row = status, cu_seqlens_q_output[slot]
            if (
                status == 2
                and len(allowed_tokens)
                and row < len(logits)
                and batch_id_per_token_output[row] == slot
            ):
                logits[row, ~np.isin(range(logits.shape[1]), allowed_tokens)] = f32(-1e10).astype(
                    logits.dtype
                )

    def example(self, batch):
        counts, steps, starts = (self.rng.integers(high, size=batch) for high in (3, 8, 4))
        outputs = self.rng.choice([1, 2, END, BREAK, BREAK], (batch, 12))
        for slot in np.flatnonzero((steps >= 3) & (self.rng.random(batch) < 0.4)):
            outputs[slot, steps[slot] - 3 : steps[slot] + 1] = CLOSING
        width = self.rng.choice([9, 1500])
        return {
            "logits": self.rng.standard_normal((counts.sum(), width)).astype(self.rng.choice(FLOAT_DTYPES)),
            "pre_ids": i64(outputs),
            "token_ids_all": i64([np.roll(*pair) for pair in zip(outputs, starts, strict=True)]).reshape(
                batch, 12
            ),
            "prompt_lens": i64(starts),
            "stop_flags": flags(self.rng.random(batch) < 0.1),
            "seq_lens_this_time": i32(counts),
            "seq_lens_encoder": i32(steps == 0),
            "step_idx": i64(steps),
            "allowed_tokens": i64(self.rng.integers(-1, 12, self.rng.integers(4))),
            "reasoning_status": i32(self.rng.integers(4, size=batch)),
            "batch_id_per_token_output": i32(np.repeat(range(batch), counts)),
            "cu_seqlens_q_output": offsets(counts),
            "enable_thinking": flags(self.rng.random(batch) < 0.5),
            "think_end_id": END,
            "line_break_id": BREAK,
        }

    def test_a_request_goes_through_all_phases(self):
        history = i64([[-1, 1, *CLOSING, 7, 1]])
        call = self.example(1) | {"pre_ids": history, "token_ids_all": history, "prompt_lens": i64([0])}
        call |= {"stop_flags": flags([False]), "enable_thinking": flags([True]), "allowed_tokens": i64([1])}
        call |= {
            "logits": f32([[5, 6]]),
            "batch_id_per_token_output": i32([0]),
            "cu_seqlens_q_output": i32([0]),
        }
        seen, status = [], i32([0])
        for step in range(8):
            outcome = self.check(call | {"step_idx": i64([step]), "reasoning_status": status})
            status = outcome["reasoning_status"]
            seen.append((status[0], outcome["logits"][0, 0] < 0))
        self.assertEqual(seen, [(0, False)] * 3 + [(1, False)] * 2 + [(2, True)] + [(3, False)] * 2)


class TestReasoningPhaseWithTokenIdsAll(TestReasoningPhaseTokenConstraint):
    form = "token_ids_all"
