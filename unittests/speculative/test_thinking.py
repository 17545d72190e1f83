import numpy as np

import fastdeploy_ops as ops
from unittests.step.test_thinking import END, EOS, LINE_BREAK, LimitThinking, v1_rule, v2_rule
from unittests.support.op_case import OpCase
from unittests.support.places import PlaceCase, i32, i64


class LimitRun(OpCase):
    def reference(
        self,
        next_tokens,
        max_think_lens,
        step_idx,
        limit_think_status,
        accept_num,
        seq_lens_decoder,
        stop_flags,
        eos_token_ids=(),
        **_,
    ):
        for slot in np.flatnonzero(max_think_lens[: len(next_tokens)] >= 0):
            for column, later in enumerate(reversed(range(accept_num[slot]))):
                over, token = step_idx[slot] - later - max_think_lens[slot], next_tokens[slot, column]
                limit_think_status[slot], forced, clears = self.rule(
                    limit_think_status[slot], over, token, eos_token_ids
                )
                if forced is None:
                    continue
                next_tokens[slot, column] = forced
                for counter in (accept_num, step_idx, seq_lens_decoder):
                    counter[slot] -= later
                if clears:
                    stop_flags[slot] = False
                break

    def example(self, batch):
        return {
            **LimitThinking.example(self, batch),
            "next_tokens": self.rng.choice([EOS, END, 3, 8, 9, 10, 11, 12], (batch, 4)),
            "accept_num": i32(self.rng.integers(-1, 5, batch + 1)),
            "seq_lens_decoder": i32(self.rng.integers(40, size=batch + 1)),
        }

    def test_worked_example(self):
        state = {
            "next_tokens": i64([[31, 32, 33]]),
            "accept_num": i32([3]),
            "step_idx": i64([7]),
            "max_think_lens": i32([6]),
            "limit_think_status": i32([0]),
        }
        outcome = self.check({**self.example(1), **state})
        self.assertEqual(outcome["next_tokens"].tolist(), [[31, self.first_forced, 33]])
        self.assertEqual((outcome["accept_num"][0], outcome["step_idx"][0]), (2, 6))


class LimitRunV1(LimitRun):
    op, rule, first_forced = (
        staticmethod(ops.speculate_limit_thinking_content_length_v1),
        staticmethod(v1_rule),
        END,
    )


class LimitRunV2(LimitRun):
    op, rule = staticmethod(ops.speculate_limit_thinking_content_length_v2), staticmethod(v2_rule)
    first_forced = LINE_BREAK


class TestLimitRunV1(LimitRunV1, PlaceCase):
    pass


class TestLimitRunV2(LimitRunV2, PlaceCase):
    pass
