from types import SimpleNamespace

import numpy as np

import fastdeploy_ops as ops
from unittests.support.op_case import OpCase
from unittests.support.places import FLOAT_DTYPES, PlaceCase, assert_same_bits, f32, i32, i64
from unittests.support.row_maps import first_row, row_map


def penalize_row(row, history, prompt, early_ends, banned, repetition, frequency, presence, temperature):
    def valid(ids):
        ids = np.asarray(ids, np.int64)
        return ids[(ids >= 0) & (ids < len(row))]

    is_half = row.dtype == np.float16
    row[valid(early_ends)] = -1e4 if is_half else -1e10
    values = row.astype(np.float32)
    counts = np.bincount(valid(history), minlength=len(row)).astype(np.float32)
    seen = counts > 0
    seen[valid(prompt)] = True
    repetition, frequency, presence = f32([repetition, frequency, presence])
    values = np.where(seen, np.where(values < 0, values * repetition, values / repetition), values)
    row[:] = np.where(counts > 0, values - counts * frequency - presence, values) / temperature
    row[valid(banned)] = -np.inf if is_half else -1e10


def banned_for(slot, bad_tokens, lengths):
    lists = np.atleast_2d(bad_tokens)
    return lists[0 if len(lists) == 1 else slot][: None if lengths is None else max(lengths[slot], 0)]


class PenaltyCase(OpCase):
    def assert_output(self, name, got, expected):
        if name != "logits" or not self.on_gpu:
            return assert_same_bits(got, expected, name)
        # The GPU's quotients can be off in their last bit.
        tolerance = {4: 3e-7, 2: 1e-2}[got.itemsize]
        np.testing.assert_allclose(got.astype("f4"), expected.astype("f4"), rtol=tolerance, atol=1e-6)
        self.assertLessEqual(
            np.count_nonzero(~np.isclose(got.astype("f4"), expected.astype("f4"), 0, 0, True)),
            got.size // 1000 + 1,
        )

    def settings(self, slots, rows, vocab, width, dtype):
        rng = self.rng
        dtype = dtype or FLOAT_DTYPES[rng.integers(3)]
        ids = rng.integers(-vocab // 4 - 1, vocab + 2, (slots, width))
        return {
            "pre_ids": ids,
            "token_ids_all": ids,
            "prompt_lens": rng.integers(width // 2 + 1, size=slots),
            "logits": (3 * rng.standard_normal((rows, vocab), np.float32)).astype(dtype),
            "penalty_scores": rng.uniform(0.8, 2, slots).astype(dtype),
            "frequency_scores": rng.uniform(-1, 1, slots).astype(dtype),
            "presence_scores": rng.uniform(-1, 1, slots).astype(dtype),
            "temperatures": f32(np.where(rng.random(slots) < 0.3, 1, rng.uniform(0.3, 2, slots))),
            "bad_tokens": rng.integers(-2, vocab + 2, (slots, 3)),
            "bad_tokens_len": rng.integers(-1, 5, slots),
            "cur_len": rng.integers(-1, width, slots),
            "min_len": rng.integers(width, size=slots),
            "eos_token_id": i64([vocab - 1, vocab // 2, vocab, -1]),
        }


class Penalties(PenaltyCase):
    op = staticmethod(ops.get_token_penalty_multi_scores)

    def reference(
        self,
        logits,
        penalty_scores,
        frequency_scores,
        presence_scores,
        temperatures,
        bad_tokens,
        cur_len,
        min_len,
        eos_token_id,
        pre_ids=None,
        prompt_ids=None,
        prompt_len=None,
        bad_tokens_len=None,
        token_ids_all=None,
        prompt_lens=None,
    ):
        for slot, row in enumerate(logits):
            if cur_len[slot] < 0:
                history = prompt = []
            elif token_ids_all is None:
                history, prompt = pre_ids[slot], prompt_ids[slot, : prompt_len[slot]]
            else:
                prompt, history = np.split(token_ids_all[slot], [prompt_lens[slot]])
            ends = eos_token_id if 0 <= cur_len[slot] < min_len[slot] else []
            scores = penalty_scores[slot], frequency_scores[slot], presence_scores[slot], temperatures[slot]
            penalize_row(row, history, prompt, ends, banned_for(slot, bad_tokens, bad_tokens_len), *scores)

    def example(self, batch, vocab=None, width=12, dtype=None):
        vocab = vocab or self.rng.choice([5, 37, 300])
        arguments = self.settings(batch + 1, batch, vocab, width, dtype)
        prompt_ids = self.rng.integers(-1, vocab + 2, (batch + 1, width))
        return {**arguments, "prompt_ids": prompt_ids, "prompt_len": arguments["prompt_lens"] * 3}


class TestPenalties(Penalties, PlaceCase):
    def test_worked_example(self):
        arguments = i64([[-1, 1, 1]]), i64([[0]]), i64([1]), f32([[2, -1, 0.5, 3]]), f32([2]), f32([0.5])
        arguments += f32([0.25]), f32([0.5]), i64([[2]]), i64([2]), i64([5]), i64([3])
        tensors = [self.tensor(array) for array in arguments]
        self.assertIs(self.op(*tensors), tensors[3])
        self.assertEqual(tensors[3].numpy().tolist(), [[2, -6.5, -1e10, -2e10]])

    def test_real_sizes(self):
        for dtype in FLOAT_DTYPES:
            for vocab, width in ((151_936, 4096), (50_257, 40_000), (200_003, 13_000), (19_999, 70_000)):
                with self.subTest(dtype=dtype, vocab=vocab, width=width):
                    self.check({**self.example(3, vocab, width, dtype), "temperatures": f32([0.7, 1, 1.3])})

    def test_large_batches_of_long_rows(self):
        """The GPU then marks by a bitmap, and takes turns if a history has many distinct tokens."""
        for dtype, (batch, vocab, width) in zip(
            FLOAT_DTYPES, ((140, 50_257, 20_000), (40, 151_936, 4096), (25, 420_001, 31_000)), strict=True
        ):
            with self.subTest(dtype=dtype):
                self.check(self.example(batch, vocab, width, dtype))

    def test_neutral_penalties_leave_the_minimum_length_and_the_bans(self):
        arguments = self.example(8, 50, dtype=np.dtype("float32"))
        arguments["penalty_scores"][:], arguments["frequency_scores"][:], arguments["presence_scores"][:] = (
            1,
            0,
            0,
        )
        self.check(arguments | {"min_len": arguments["min_len"] + 99})

    def test_one_token_repeated_past_16_bits(self):
        arguments = self.example(2, 100, 70_000, np.dtype("float32"))
        arguments["pre_ids"][:], arguments["cur_len"][:] = 7, 5
        self.check(arguments)

    def test_every_16_bit_value_rounds_as_numpy_does(self):
        for dtype in FLOAT_DTYPES[1:]:
            arguments = self.example(3, 2**16, dtype=dtype)
            values = np.arange(2**16, dtype=np.uint16).view(dtype)
            arguments["logits"][:] = np.where(np.isnan(values.astype("f4")), 0, values)
            self.check({**arguments, "temperatures": f32([0.37, 2, 1500, 1])})

    def test_each_row_has_its_own_bad_tokens(self):
        arguments = {**self.example(2, 5, dtype=np.dtype("float32")), "bad_tokens": i64([[0], [1]])}
        self.assertEqual(
            (self.check(arguments)["logits"][:, :2] == -1e10).tolist(), [[True, False], [False, True]]
        )

    def test_shared_or_no_bad_tokens(self):
        for bad_tokens in (i64([[1, 3]]), i64([1, 3]), np.zeros((4, 0), np.int64)):
            self.check({**self.example(4), "bad_tokens": bad_tokens})
        self.assert_refused(self.example(4), "bad_tokens", i64([[1], [2]]), "one row for all slots")

    def test_zero_temperature_and_infinite_logits(self):
        arguments = self.example(3, 40, dtype=np.dtype("float32"))
        arguments["logits"][:, :2], arguments["temperatures"][0] = [np.inf, -np.inf], 0
        self.check(arguments)


class TestPenaltiesWithBadTokenLengths(Penalties, PlaceCase):
    form = "bad_tokens_len"


class TestPenaltiesOnTokenIdsAll(Penalties, PlaceCase):
    form = "token_ids_all"

    def test_the_newest_token_counts_although_it_follows_a_hole(self):
        scores = "penalty_scores", "frequency_scores", "presence_scores", "temperatures"
        state = dict(zip(scores, f32([[1], [1], [0], [1]]), strict=True))
        state |= {
            "token_ids_all": i64([[0, -1, 1, -1]]),
            "logits": f32([[0, 0, 0]]),
            "bad_tokens": i64([[-1]]),
        }
        state |= {"prompt_lens": i64([1]), "cur_len": i64([1]), "min_len": i64([0])}
        self.assertEqual(self.check(self.example(1) | state)["logits"].tolist(), [[0, -1, 0]])


class SpeculativePenalties(PenaltyCase):
    op = staticmethod(ops.speculate_get_token_penalty_multi_scores)

    def reference(self, bad_tokens_len=None, **arguments):
        s = SimpleNamespace(**arguments)
        for index, row in enumerate(s.logits):
            if self.form:
                slot = int(s.batch_id_per_token_output[index])
            else:
                slot = (index + int(s.output_padding_offset[index])) % 2**32 // s.max_seq_len
            if not 0 <= slot < len(s.seq_lens_this_time):
                continue
            generated = s.cur_len[slot]
            if generated < 0:
                history = []
            elif self.form == "token_ids_all":
                history = s.token_ids_all[slot, s.prompt_lens[slot] :][:generated]
            else:
                history = s.pre_ids[slot]
            is_early = generated >= 0 and generated + index - first_row(s, slot) < s.min_len[slot]
            scores = s.penalty_scores, s.frequency_scores, s.presence_scores, s.temperatures
            banned = banned_for(slot, s.bad_tokens, bad_tokens_len)
            penalize_row(
                row, history, [], s.eos_token_id if is_early else [], banned, *(x[slot] for x in scores)
            )

    def example(self, batch, vocab=None, width=12, dtype=None, max_seq_len=64):
        """The last two rows belong to a slot past B."""
        rows = [*self.rng.integers(4, size=batch), 2]
        settings = self.settings(batch + 1, sum(rows), vocab or self.rng.choice([5, 37, 300]), width, dtype)
        return {**settings, **row_map(rows, max_seq_len), "seq_lens_this_time": i32(rows[:-1])}


class TestSpeculativePenalties(SpeculativePenalties, PlaceCase):
    def test_worked_example(self):
        scores = "penalty_scores", "frequency_scores", "presence_scores", "temperatures"
        state = {
            **row_map([1]),
            **dict(zip(scores, f32([[2], [0.5], [0.25], [0.5]]), strict=True)),
            "logits": f32([[2, -1, 4]]),
            "pre_ids": i64([[-1, 0, 0, 1, -1]]),
            "bad_tokens": i64([[-1]]),
            "cur_len": i64([3]),
            "min_len": i64([0]),
        }
        self.assertEqual(self.check({**self.example(1), **state})["logits"].tolist(), [[-0.5, -5.5, 8]])

    def test_column_512_counts_although_column_0_is_padding(self):
        arguments = self.example(4, 30, 1100)
        arguments["pre_ids"][:] = -1
        arguments["pre_ids"][:, [512, 1024]] = 3
        self.check(arguments)

    def test_real_size(self):
        self.check(self.example(3, 151_936, 4096))

    def test_offsets_that_wrap_past_two_to_the_31(self):
        self.check(self.example(3000, max_seq_len=2**20))


class TestSpeculativePenaltiesWithBadTokenLengths(SpeculativePenalties, PlaceCase):
    form = "bad_tokens_len"


class TestSpeculativePenaltiesOnTokenIdsAll(SpeculativePenalties, PlaceCase):
    form = "token_ids_all"
