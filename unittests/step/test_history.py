import os

import numpy as np

import fastdeploy_ops as ops
from fastdeploy_ops._ops import internal
from unittests.support.op_case import OpCase
from unittests.support.places import PlaceCase, flags, i32, i64


class SetValue(OpCase):
    op = staticmethod(ops.set_value_by_flags_and_idx)

    def reference(
        self,
        input_ids,
        seq_lens_this_time,
        seq_lens_encoder,
        seq_lens_decoder,
        step_idx,
        stop_flags,
        pre_ids_all=None,
        token_ids_all=None,
        prompt_lens=None,
    ):
        for slot in range(len(seq_lens_this_time)):
            running = not stop_flags[slot] and (seq_lens_encoder[slot] or seq_lens_decoder[slot])
            row = pre_ids_all[slot] if token_ids_all is None else token_ids_all[slot, prompt_lens[slot] :]
            if running and step_idx[slot] > 0:
                row[step_idx[slot] :][:1] = input_ids[slot, max(seq_lens_encoder[slot] - 1, 0)]

    def example(self, batch):
        slots = batch + 1
        return {
            **dict.fromkeys(("pre_ids_all", "token_ids_all"), np.full((slots, 6), -1)),
            "prompt_lens": self.rng.integers(4, size=slots),
            "input_ids": self.rng.integers(2**40, size=(slots, 5)),
            "seq_lens_this_time": i32(self.rng.integers(3, size=batch)),
            "seq_lens_encoder": i32(self.rng.choice([0, 0, 1, 5], slots)),
            "seq_lens_decoder": i32(self.rng.choice([0, 9], slots)),
            "step_idx": self.rng.integers(-1, 8, slots),
            "stop_flags": self.rng.random(slots) < 0.2,
        }


class TestSetValue(SetValue, PlaceCase):
    def test_step_past_the_row_does_not_spill(self):
        running = {"seq_lens_decoder": i32([1] * 3), "stop_flags": flags([0] * 3), "step_idx": i64([6, 0, 0])}
        self.assertTrue((self.check({**self.example(2), **running})["pre_ids_all"] == -1).all())


class TestSetValueOnTokenIdsAll(SetValue, PlaceCase):
    form = "token_ids_all"

    def test_the_first_token_follows_a_hole(self):
        state = {
            "input_ids": i64([[7]]),
            "prompt_lens": i64([2]),
            "step_idx": i64([1]),
            "stop_flags": flags([0]),
        }
        lengths = {"seq_lens_encoder": i32([0]), "seq_lens_decoder": i32([2])}
        outcome = self.check(self.example(1) | state | lengths | {"token_ids_all": i64([[9, 9, -1, -1, -1]])})
        self.assertEqual(outcome["token_ids_all"].tolist(), [[9, 9, -1, 7, -1]])


class SetStopValue(OpCase):
    op = staticmethod(ops.set_stop_value_multi_ends)

    @staticmethod
    def reference(
        topk_ids,
        stop_flags,
        seq_lens,
        end_ids,
        next_tokens,
        step_idx,
        stop_seqs,
        stop_seqs_len,
        beam_search,
        pre_ids=None,
        token_ids_all=None,
        prompt_lens=None,
        min_tokens=None,
    ):
        for slot in range(len(topk_ids)):
            if os.environ.get("PREFILL_NODE_ONE_STEP_STOP", "").startswith("1"):
                stop_flags[slot] = True
                next_tokens[slot] = topk_ids[slot] = topk_ids[slot] if seq_lens[slot] else -1
            elif not stop_flags[slot]:
                next_tokens[slot] = topk_ids[slot]
            elif seq_lens[slot]:
                next_tokens[slot] = topk_ids[slot] = end_ids[0]
            else:
                topk_ids[slot] = -1
            step = step_idx[slot]
            if (stop_flags[slot] and not seq_lens[slot]) or (
                min_tokens is not None and step < min_tokens[slot]
            ):
                continue
            history = list(
                pre_ids[slot] if token_ids_all is None else token_ids_all[slot, prompt_lens[slot] :]
            )
            sequences = zip(stop_seqs[slot], stop_seqs_len[slot], strict=True)
            hit = step <= len(history) and any(
                0 < size <= min(step, len(sequence)) and history[step - size : step] == list(sequence[:size])
                for sequence, size in sequences
            )
            if hit or (topk_ids[slot] in end_ids and not beam_search):
                stop_flags[slot], topk_ids[slot], next_tokens[slot] = True, end_ids[0], end_ids[0]

    def example(self, batch, sequences=None):
        slots, rng = batch + 1, self.rng
        sequences = rng.choice([1, 3]) if sequences is None else sequences
        history = rng.integers(3, 5, (slots, 9))
        return {
            "topk_ids": rng.integers(12, size=batch),
            "stop_flags": rng.random(slots) < 0.3,
            "seq_lens": i32(rng.integers(2, size=slots)),
            "end_ids": i64([2, 7]),
            "next_tokens": rng.integers(20, 30, slots),
            "pre_ids": history,
            "token_ids_all": history,
            "prompt_lens": rng.integers(3, size=slots),
            "min_tokens": rng.integers(6, size=slots),
            "step_idx": rng.integers(11, size=slots),
            "stop_seqs": rng.integers(3, 5, (slots, sequences, 4)),
            "stop_seqs_len": i32(rng.choice([-1, 0, 2, 3, 4, 5], (slots, sequences))),
            "beam_search": bool(rng.random() < 0.3),
        }

    def test_an_idle_slot_reports_nothing_although_its_last_request_ended_at_a_stop_sequence(self):
        history = i64([[-1, 8, 9]] * 2)
        state = {
            "topk_ids": i64([6, 6]),
            "stop_flags": flags([1, 0]),
            "seq_lens": i32([0, 1]),
            "next_tokens": i64([20, 21]),
            "pre_ids": history,
            "token_ids_all": history,
            "prompt_lens": i64([0, 0]),
            "min_tokens": i64([0, 0]),
            "step_idx": i64([3, 3]),
            "stop_seqs": i64([[[8, 9]]] * 2),
            "stop_seqs_len": i32([[2]] * 2),
            "beam_search": False,
        }
        for one_step, kept in (("0", 20), ("1", -1)):
            self.set_environment(PREFILL_NODE_ONE_STEP_STOP=one_step)
            for end_ids in ([2], [2, -1]):
                outcome = self.check(state | {"end_ids": i64(end_ids)})
                self.assertEqual(outcome["topk_ids"].tolist(), [-1, 2])
                self.assertEqual(outcome["next_tokens"].tolist(), [kept, 2])


class TestSetStopValue(SetStopValue, PlaceCase):
    def two_slots(self, sequences):
        """Both have the history [4, 8, 9]. Only the last sequence of slot 1 matches it."""
        arguments = self.example(2, sequences)
        arguments["pre_ids"][:, :4], arguments["step_idx"][:], arguments["stop_seqs_len"][:] = (
            [-1, 4, 8, 9],
            4,
            2,
        )
        arguments["stop_seqs"][1, -1, :2], arguments["topk_ids"][:], arguments["stop_flags"][:] = (
            [8, 9],
            6,
            False,
        )
        return arguments

    def test_each_slot_has_its_own_sequences(self):
        for sequences in (1, 33, 1500):
            outcome = self.check(self.two_slots(sequences))
            self.assertEqual(outcome["topk_ids"].tolist(), [6, 2])
            self.assertEqual(outcome["next_tokens"][:2].tolist(), [6, 2])
            self.assertEqual(outcome["stop_flags"][:2].tolist(), [False, True])

    def test_end_tokens_stop_without_any_sequence(self):
        arguments = {
            **self.example(1, 0),
            "topk_ids": i64([7]),
            "stop_flags": flags([0]),
            "beam_search": False,
        }
        self.assertEqual(self.check(arguments)["topk_ids"].tolist(), [2])

    def test_one_step_switch_is_read_on_every_call(self):
        for value in ("0", "1", "0"):
            self.set_environment(PREFILL_NODE_ONE_STEP_STOP=value)
            self.assertEqual(self.check(self.example(60))["stop_flags"][:60].all(), value == "1")

    def test_end_ids_must_not_be_empty(self):
        self.assert_refused(self.example(2), "end_ids", i64([]), "shape")


class TestSetStopValueWithMinTokens(SetStopValue, PlaceCase):
    form = "min_tokens"

    def test_an_early_end_token_stops_nothing(self):
        state = {
            "topk_ids": i64([2]),
            "stop_flags": flags([0]),
            "step_idx": i64([5]),
            "min_tokens": i64([10]),
        }
        self.assertFalse(self.check(self.example(1) | state | {"beam_search": False})["stop_flags"][0])


class TestSetStopValueOnTokenIdsAll(SetStopValue, PlaceCase):
    form = "token_ids_all"


class TestCountStep(OpCase, PlaceCase):
    op = staticmethod(internal.count_step)

    @staticmethod
    def reference(step_idx, stop_flags, max_dec_len):
        step_idx += ~stop_flags
        stop_flags |= step_idx >= max_dec_len

    def example(self, batch):
        counts, limits = self.rng.integers(0, 4, (2, batch))
        return {
            "step_idx": i64(counts),
            "stop_flags": self.rng.random(batch) < 0.3,
            "max_dec_len": i64(limits),
        }
