from types import SimpleNamespace

import numpy as np

import fastdeploy_ops as ops
from unittests.support.op_case import OpCase
from unittests.support.places import PlaceCase, flags, i32, i64


class RecordRun(OpCase):
    op = staticmethod(ops.speculate_set_value_by_flags_and_idx)

    def reference(self, **arguments):
        s = SimpleNamespace(**arguments)
        for slot in range(len(s.seq_lens_this_time)):
            row, prompt = (
                (s.token_ids_all[slot], s.prompt_lens[slot]) if self.form else (s.pre_ids_all[slot], 0)
            )
            if s.stop_flags[slot]:
                s.accept_num[slot] = s.seq_lens_decoder[slot] = 0
            elif s.step_idx[slot] > 0 and (s.seq_lens_encoder[slot] or s.seq_lens_decoder[slot]):
                for back, token in enumerate(s.accept_tokens[slot, : s.accept_num[slot]][::-1]):
                    if 0 <= (column := prompt + s.step_idx[slot] - back) < len(row):
                        row[column] = token

    def example(self, batch):
        rng, slots = self.rng, batch + 1
        return {
            **dict.fromkeys(("pre_ids_all", "token_ids_all"), np.full((slots, 9), -1)),
            "prompt_lens": rng.integers(4, size=slots),
            "accept_tokens": rng.integers(99, size=(slots, 4)),
            "accept_num": i32(rng.integers(5, size=slots)),
            "stop_flags": rng.random(slots) < 0.2,
            "seq_lens_this_time": i32(rng.integers(3, size=batch)),
            "seq_lens_encoder": i32(rng.choice([0, 0, 4], slots)),
            "seq_lens_decoder": i32(rng.integers(4, size=slots)),
            "step_idx": rng.integers(-1, 13, slots),
        }


class TestRecordRun(RecordRun, PlaceCase):
    def test_columns_outside_the_row_are_dropped(self):
        state = {
            "pre_ids_all": np.full((3, 6), -1),
            "accept_tokens": i64([[8, 3, 4]] * 3),
            "accept_num": i32([3] * 3),
            "stop_flags": flags([0] * 3),
            "seq_lens_decoder": i32([1] * 3),
            "step_idx": i64([5, 1, 7]),
        }
        rows = self.check({**self.example(3), **state})["pre_ids_all"].tolist()
        self.assertEqual(rows, [[-1, -1, -1, 8, 3, 4], [3, 4, -1, -1, -1, -1], [-1] * 5 + [8]])


class TestRecordRunOnTokenIdsAll(RecordRun, PlaceCase):
    form = "token_ids_all"


class StopInsideRun(OpCase):
    op = staticmethod(ops.speculate_set_stop_value_multi_seqs)

    @staticmethod
    def reference(min_tokens=None, token_ids_all=None, **arguments):
        s, is_counted = SimpleNamespace(**arguments), token_ids_all is None
        for slot, run in enumerate(s.accept_tokens):
            step = s.step_idx[slot] + (0 if is_counted else s.accept_num[slot])
            if s.stop_flags[slot] or (min_tokens is not None and step < min_tokens[slot]):
                continue
            row_index = (slot,) if s.stop_seqs.ndim == 3 else ()
            pairs = zip(s.stop_seqs[row_index].tolist(), s.stop_seqs_len[row_index], strict=True)
            sequences = [tokens[:length] for tokens, length in pairs if 0 < length <= len(tokens)]
            earlier = max(step - s.accept_num[slot], 0)
            history = s.pre_ids[slot, 1:] if is_counted else token_ids_all[slot, s.prompt_lens[slot] :]
            text = [*history, *[None] * earlier][:earlier]
            for column in range(s.accept_num[slot]):
                if any(text[-len(sequence) :] == sequence for sequence in sequences):
                    run[column], s.accept_num[slot], s.stop_flags[slot] = s.end_ids[0], column + 1, is_counted
                    break
                text.append(run[column])

    def example(self, batch, sequences=3):
        rng, slots = self.rng, batch + 1
        return {
            "accept_tokens": rng.integers(3, size=(batch, 4)),
            "accept_num": i32(rng.integers(5, size=slots)),
            **dict.fromkeys(("pre_ids", "token_ids_all"), rng.integers(3, size=(slots, 7))),
            "prompt_lens": np.arange(slots) % 3,
            "step_idx": rng.integers(13, size=slots),
            "stop_flags": rng.random(slots) < 0.1,
            "seq_lens": i32(rng.integers(3, size=slots)),
            "stop_seqs": rng.integers(3, size=(slots, sequences, 4)),
            "stop_seqs_len": i32(rng.integers(-1, 6, (slots, sequences))),
            "end_ids": i64([50, 51]),
            "min_tokens": rng.integers(8, size=slots),
        }


class TestStopInsideRun(StopInsideRun, PlaceCase):
    def cut(self, history, run, *sequences):
        state = {
            "accept_tokens": i64([run]),
            "accept_num": i32([len(run)]),
            "pre_ids": i64([[-1, *history]]),
            "step_idx": i64([len(history) + len(run)]),
            "stop_flags": flags([0]),
            "stop_seqs": i64(sequences),
            "stop_seqs_len": i32([len(sequence) for sequence in sequences]),
        }
        outcome = self.check({**self.example(1), **state})
        return outcome["accept_tokens"][0, : outcome["accept_num"][0]].tolist()

    def test_a_sequence_split_at_every_point(self):
        text = [4, 7, 8, 9, 5, 6]
        for split in range(5):
            self.assertEqual(text[:split] + self.cut(text[:split], text[split:], [7, 8, 9]), [4, 7, 8, 9, 50])

    def test_the_earliest_hit_wins(self):
        self.assertEqual(self.cut([4, 7], [8, 9, 5], [8, 9], [7, 8], [9, 5]), [8, 50])

    def test_column_zero_takes_no_part(self):
        self.assertEqual(self.cut([4], [8, 9], [-1, 4]), [8, 9])

    def test_shared_many_or_no_sequences(self):
        arguments = self.example(50)
        self.check({**arguments, **{name: arguments[name][0] for name in ("stop_seqs", "stop_seqs_len")}})
        self.check(self.example(4, sequences=0))
        arguments = self.example(6, sequences=1500)
        arguments["stop_seqs_len"][:, :-3] = 0
        self.check(arguments)
        self.assert_refused(arguments, "stop_seqs", arguments["stop_seqs"][:2], "one row for all slots")


class TestStopInsideRunWithMinTokens(StopInsideRun, PlaceCase):
    form = "min_tokens"


class TestStopInsideRunOnTokenIdsAll(StopInsideRun, PlaceCase):
    form = "token_ids_all"

    def test_worked_example_and_an_empty_run(self):
        state = {
            "accept_tokens": i64([[8, 9, 5]] * 2),
            "accept_num": i32([3, 0]),
            "token_ids_all": i64([[1, 4, 7], [1, 7, 8]]),
            "prompt_lens": i64([1, 1]),
            "step_idx": i64([2, 2]),
            "stop_flags": flags([0, 0]),
            "stop_seqs": i64([[[7, 8]]] * 2),
            "stop_seqs_len": i32([[2]] * 2),
            "end_ids": i64([2]),
            "min_tokens": i64([5, 0]),
        }
        outcome = self.check(self.example(2) | state)
        names = "accept_tokens", "accept_num", "stop_flags"
        self.assertEqual([outcome[name].tolist() for name in names], [[[8, 2, 5], [8, 9, 5]], [2, 0], [0, 0]])
