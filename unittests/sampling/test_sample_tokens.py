import numpy as np
import paddle

import fastdeploy_ops as ops
from unittests.support import seeded_reference
from unittests.support.frequencies import assert_frequencies
from unittests.support.op_case import OpCase, call_op
from unittests.support.places import (
    BFLOAT16,
    FLOAT_DTYPES,
    OnHost,
    PlaceCase,
    assert_same_bits,
    f32,
    gpu_only,
    i32,
    i64,
    runs_to_static,
)
from unittests.support.seeded_inputs import (
    FILTERS,
    awkward_logits,
    draw_adjustments,
    draw_logits,
    draw_reports,
    draw_seeds,
    draw_settings,
    mixed_filters,
    unset,
)
from unittests.support.seeded_reference import distribution, pack_mask, philox2, philox4


class TestSampleTokens(OpCase, PlaceCase):
    op = staticmethod(ops.sample_tokens)
    reference = staticmethod(seeded_reference.sample_tokens)

    def assert_output(self, name, got, expected):
        if name not in ("logprob", "top_logprobs", "probability"):
            return assert_same_bits(got, expected, name)
        seeded_reference.assert_close_reports(got, expected)

    def case(self, logits, **settings):
        logits = logits if isinstance(logits, np.ndarray) else f32(logits)
        return {**unset(self.params), "logits": logits, **draw_seeds(self.rng, len(logits)), **settings}

    def example(self, batch):
        logits = draw_logits(self.rng, batch)
        vocab = logits.shape[1]
        return self.case(
            logits, **draw_settings(self.rng, batch, batch, vocab), **draw_reports(self.rng, batch, vocab)
        )

    def tokens(self, arguments):
        return self.op(**self.tensors(arguments)).tokens.numpy()

    def support(self, row, **settings):
        """The kept tokens, which the draws and the logprobs must agree on."""
        case = self.case([row] * 400, **settings, num_logprobs=len(row), filtered_logprobs=True)
        outcome = self.check(case)
        self.assertEqual(set(outcome["tokens"]), set(outcome["top_ids"][0]) - {-1})
        return sorted(set(outcome["tokens"].tolist()))

    def test_the_result_unpacks_into_five(self):
        result = self.op(
            **self.tensors(self.taken(self.case([[1, 3, 3, 0]], temperature=0, return_rank=True)))
        )
        self.assertEqual((result.rank.numpy().tolist(), result.probability), ([2], None))

    def test_a_minimum_length_bans_end_tokens_unless_nothing_else_is_allowed(self):
        allowed = pack_mask(np.array([[1, 1, 1], [1, 1, 1], [0, 0, 1]], bool))
        ends = {"min_dec_len": 3, "end_tokens": i64([2]), "positions": i64([2, 3, 2])}
        outcome = self.check(self.case([[0, 1, 50]] * 3, temperature=0, allowed_mask=allowed, **ends))
        self.assertEqual((outcome["tokens"].tolist(), outcome["invalid"].any()), ([1, 2, 2], False))

    def test_a_bias_gives_the_tokens_of_logits_that_hold_it(self):
        logits = f32(np.round(24 * self.rng.standard_normal((20, 151_937))) / 8)
        logits[0, :3] = np.inf, -np.inf, np.nan
        ids = np.array(
            [[*range(20), *self.rng.choice(np.arange(20, 151_937), 280, replace=False)] for _ in logits]
        )
        values, biased = f32(self.rng.integers(-8, 14, ids.shape)), logits.copy()
        np.put_along_axis(biased, ids, np.take_along_axis(logits, ids, 1) + values, 1)
        settings = mixed_filters(20) | draw_adjustments(self.rng, 20, 20, 151_937, 3000)
        case = self.case(logits, **settings, num_logprobs=50, penalized_logprobs=True)
        plain = self.op(**self.tensors(case | {"logits": biased}))
        sparse = self.op(**self.tensors(case | {"bias_ids": ids, "bias_values": values}))
        for got, expected in zip(sparse, plain, strict=True):
            if expected is not None:
                assert_same_bits(got.numpy(), expected.numpy())

    def test_lists_as_wide_as_the_vocabulary(self):
        """A server's buffers are that wide. Some rows fill them, past what shared memory holds."""
        for batch in (3, 70):
            lists = self.rng.integers(100_000, size=(2, batch, 100_000))
            lengths = np.resize([0, 90_000, 5], batch)
            bans = {"banned_tokens": lists[0], "banned_lens": lengths}
            history = {"history": lists[1], "history_lens": lengths[::-1].copy(), "presence_penalty": 2.0}
            self.check(
                self.case(self.rng.standard_normal((batch, 100_000), np.float32), top_k=20, **bans, **history)
            )

    def test_seeds_may_stay_on_the_cpu(self):
        for batch in (1, 64, 65, 256, 700):
            case = self.case(np.zeros((batch, 50), np.float32))
            self.check(case | {"seeds": case["seeds"].view(OnHost)})

    @gpu_only
    def test_capture_refuses_seeds_on_the_cpu(self):
        self.assert_capture_refused(self.tensors(self.case([[0, 1]], seeds=i64([1]).view(OnHost))), "seeds")

    def test_serving_settings_without_their_partners(self):
        ids, lengths = i64([[1]]), i64([1])
        for missing, given in (
            ("bias_values", {"bias_ids": ids}),
            ("bias_ids", {"bias_values": f32(ids)}),
            ("end_tokens", {"min_dec_len": 1}),
            ("banned_tokens", {"banned_lens": lengths}),
            ("history", {"history_starts": lengths}),
            ("history_lens", {"history": ids, "history_slack": 1}),
        ):
            self.assert_refused(self.case([[0, 1]], **given), missing, None, "a tensor")
        self.assert_refused(self.case([[0, 1]], filtered_logprobs=True), "penalized_logprobs", True, "False")
        wide = np.zeros((1, 4097), np.int64)
        self.assert_refused(self.case([[0, 1]], bias_values=f32(wide)), "bias_ids", wide, "at most 4096")

    def test_the_reference_gives_the_published_philox_values(self):
        self.assertEqual(philox4((0, 0), (0, 0, 0, 0)), (0x6627E8D5, 0xE169C58D, 0xBC57AC4C, 0x9B00DBD8))
        self.assertEqual(philox2(0, 0), (0xFF1DAE59, 0x6CD10DF2))

    def test_order_of_the_filters(self):
        row = np.log([0.1, 0.4, 0.2, 0.3]).tolist()
        self.assertEqual(self.support(row), [0, 1, 2, 3])
        self.assertEqual(self.support(row, top_p=0.75), [1, 2, 3])
        self.assertEqual(self.support(row, top_p=0.75, top_k=3), [1, 3])
        self.assertEqual(self.support(row, top_p=0.75, temperature=0.5), [1, 3])
        self.assertEqual(self.support(row, top_p=0.5, min_p=0.6), [1, 3])
        self.assertEqual(self.support(row, min_p=0.45), [1, 2, 3])
        self.assertEqual(self.support(row, top_k=2, banned_tokens=i64([1])), [2, 3])

    def test_ties_go_to_the_lower_id(self):
        row = [0, 1, 1, 1, 1]
        self.assertEqual(self.support(row, temperature=0), [1])
        self.assertEqual(self.support(row, top_k=3), [1, 2, 3])
        self.assertEqual(self.support(row, top_k=4, top_p=0.5), [1, 2])
        self.assertEqual(self.support(row[1:], top_p=0.5), [0, 1])
        self.assertEqual(self.support(row, min_p=1), [1, 2, 3, 4])

    def test_penalties_by_hand(self):
        case = self.case(
            [[4, -1, 2, 1, 9, 9]],
            history=i64([[0, 0, 1, -1, 3]]),
            history_lens=i64([4]),
            prompt_ids=i64([[2]]),
            banned_tokens=i64([4]),
            allowed_mask=i32([[0b011111]]),
            repetition_penalty=2,
            frequency_penalty=0.5,
            presence_penalty=0.25,
            num_logprobs=5,
            filtered_logprobs=True,
        )
        outcome = self.check(case)
        self.assertEqual(outcome["top_ids"].tolist(), [[2, 3, 0, 1, -1]])
        logprobs = outcome["top_logprobs"][0]
        np.testing.assert_allclose(logprobs - logprobs[0], [0, 0, -0.25, -3.75, -np.inf], atol=1e-6)

    def test_results_that_are_not_requested_are_none(self):
        static = paddle.jit.to_static(call_op, full_graph=True)
        for return_logprob in (False, True):
            case = self.case([[1, 2, 3]], return_logprob=return_logprob)
            self.assertEqual("logprob" in self.check(case), return_logprob)
            if runs_to_static(self.device()):
                tensors = self.tensors(case)
                self.assert_outcome(case, tensors, static("sample_tokens", tensors))

    def test_awkward_rows_in_every_split(self):
        for vocab, batch in ((151_936, 11), (50_257, 22), (70_001, 31), (40_000, 63), (9_003, 180)):
            dtype = FLOAT_DTYPES[batch % 3]
            logits = np.resize(awkward_logits(self.rng, vocab), (batch, vocab)).astype(dtype)
            adjustments = draw_adjustments(self.rng, batch, batch, vocab, 3000) if batch % 2 else {}
            with self.subTest(vocab=vocab):
                case = self.case(logits, **mixed_filters(batch), **adjustments)
                self.check({**case, "num_logprobs": 20, "filtered_logprobs": vocab != 50_257})

    def test_history_that_holds_most_of_a_large_vocabulary(self):
        for vocab, width in ((151_936, 131_072), (600_001, 600_000)):
            logits = f32(3 * self.rng.standard_normal((3, vocab)))
            settings = {**draw_adjustments(self.rng, 3, 3, vocab, width), "history_lens": None}
            filters = {"top_k": i64([50, 0, 999]), "top_p": 0.8}
            self.check(self.case(logits, **settings, **filters, num_logprobs=3, filtered_logprobs=True))

    def test_a_token_ignores_its_slot_batch_alignment_and_dtype(self):
        vocab, count = 66_001, 90
        logits = (
            np.resize(awkward_logits(self.rng, vocab), (count, vocab)).astype(BFLOAT16).astype(np.float32)
        )
        plain = self.case(logits, **mixed_filters(count))
        for case in (plain, {**plain, **draw_adjustments(self.rng, count, count, vocab)}):
            expected = self.tokens(case)
            for turn, batch in enumerate((1, 2, 13, 13, 13, 26, 26, 35, 66, 270)):
                rows = self.rng.permutation(max(count, batch))[:batch] % count
                part = {
                    name: value[rows] if isinstance(value, np.ndarray) else value
                    for name, value in case.items()
                }
                part["logits"] = part["logits"].astype(FLOAT_DTYPES[turn % 3])
                part["num_logprobs"] = turn % 2
                assert_same_bits(self.tokens(part), expected[rows], f"batch {batch}")

    def test_settings_that_keep_the_same_tokens_draw_the_same(self):
        """A list of the largest, a radix select, a race and an adjusted row all give one answer."""
        batch, vocab = 500, 4099
        logits = np.full((batch, vocab), -np.inf, np.float32)
        logits[:, ::21] = np.round(4 * self.rng.standard_normal((batch, 196))) / 4
        for top_p in (1, 0.9, 0.2):
            case = self.case(logits, top_p=top_p)
            expected = self.tokens(case)
            for change in (
                {"top_k": 196},
                {"top_k": 1000},
                {"top_k": 2**62, "top_p": f32([top_p] * batch)},
                {"banned_tokens": i64([1])},
                {"logits": np.nan_to_num(logits, neginf=50), "allowed_mask": pack_mask(logits > -np.inf)},
            ):
                assert_same_bits(self.tokens({**case, **change}), expected, str(list(change)))

    def test_a_large_top_k_keeps_exactly_k_of_awkward_rows(self):
        """At this temperature, the least of the kept tokens are as likely as any."""
        for vocab, copies, k in ((151_936, 1, 1000), (50_257, 3, 2048), (32_000, 9, 257), (4500, 20, 2000)):
            logits = np.tile(awkward_logits(self.rng, vocab), (copies, 1)).astype(FLOAT_DTYPES[k % 3])
            with self.subTest(vocab=vocab):
                self.check(
                    self.case(
                        logits, top_k=k, temperature=1e4, top_p=f32(self.rng.uniform(0.5, 1.5, len(logits)))
                    )
                )

    @gpu_only
    def test_top_p_judged_by_bounds_is_that_of_exact_sums(self):
        """A top-k that cuts only banned tokens forces the exact sums."""
        for batch, vocab in ((130, 151_936), (33, 50_257), (2000, 4096)):
            spreads = self.rng.uniform(1, 8, (batch, 1)).astype(np.float32)
            logits = spreads * self.rng.standard_normal((batch, vocab), np.float32)
            logits[::3], logits[:, -2:] = np.round(logits[::3]), -np.inf
            tensors = self.tensors(self.case(logits, top_p=f32(self.rng.uniform(0.05, 1, batch))))
            for position in range(100):
                tensors["positions"] = self.tensor(i64([position] * batch))
                bounded, exact = (self.op(**tensors | {"top_k": k}).tokens.numpy() for k in (0, vocab - 2))
                assert_same_bits(bounded, exact)

    def test_logprobs_ignore_the_slot_the_batch_and_the_other_settings(self):
        """Without adjustments the GPU gives them with the draw, and otherwise from a kernel of their own."""
        logits = f32(4 * self.rng.standard_normal((12, 50_257)) + self.rng.uniform(-60, 60, (12, 1)))
        logits[0] += 2000
        reports = {"num_logprobs": 5, "return_rank": True}
        case = self.case(logits, **mixed_filters(12), **reports)
        expected = self.check(case)
        for turn, batch in enumerate((1, 20, 30, 50, 140)):
            rows = self.rng.integers(12, size=batch)
            part = {
                name: value[rows] if isinstance(value, np.ndarray) else value for name, value in case.items()
            }
            got = self.op(**self.tensors(part | {"banned_tokens": i64([-1]) if turn % 2 else None}))
            for name in ("tokens", "logprob", "top_ids", "top_logprobs", "rank"):
                assert_same_bits(getattr(got, name).numpy(), expected[name][rows], name)

    @gpu_only
    def test_the_cpu_and_the_gpu_agree(self):
        case = self.case(f32(2 * self.rng.standard_normal((5000, 4001))), **mixed_filters(5000))
        on_cpu = {
            name: value.view(OnHost) if isinstance(value, np.ndarray) else value
            for name, value in case.items()
        }
        self.assertLessEqual((self.tokens(case) != self.tokens(on_cpu)).sum(), 1)

    def assert_distribution(self, row, filters, batch, calls):
        tokens, logprobs = distribution(row, 0, filters)
        probabilities = np.bincount(tokens, np.exp(logprobs), len(row))
        tensors = self.tensors(self.case(np.tile(row, (batch, 1)), **filters, seeds=np.arange(batch)))
        # Neighbouring seeds and positions are what servers use, and what a weak generator fails on.
        positions = (self.tensor(i64([call] * batch)) for call in range(calls))
        draws = [self.op(**{**tensors, "positions": position}).tokens.numpy() for position in positions]
        assert_frequencies(np.concatenate(draws), probabilities)

    def test_frequencies(self):
        for filters in FILTERS[1:]:
            with self.subTest(**filters):
                self.assert_distribution(
                    f32(np.round(6 * self.rng.standard_normal(601)) / 4), filters, 2000, 10
                )
        self.assert_distribution(f32([0, 1, 2, 0.5, -3, 1, 1, 0, 2]), {}, 1000, 300)
        self.assert_distribution(f32(self.rng.standard_normal(50_257)), {"top_p": 0.7}, 16, 200)

    def test_unusable_rows_are_flagged_and_harm_no_other(self):
        for vocab in (5, 50_257):
            logits = f32(self.rng.standard_normal((8, vocab)))
            logits[1], logits[2], logits[3, ::2], logits[4, 1::3] = np.nan, -np.inf, np.nan, np.inf
            logits[5], logits[6] = logits[5] * 1e37, logits[6] - 3e4
            mask = pack_mask(np.arange(8)[:, None].repeat(vocab, 1) != 7)
            for filters in FILTERS:
                with self.subTest(vocab=vocab, **filters):
                    outcome = self.check(self.case(logits, **filters, allowed_mask=mask, num_logprobs=2))
                    self.assertEqual(np.flatnonzero(outcome["invalid"]).tolist(), [1, 2, 7])
                    self.assertEqual(outcome["tokens"][4] % 3, 1)

    def test_extreme_settings_in_tensors(self):
        values = f32([np.nan, np.inf, -np.inf, -1, 0, 1e-30, 1e30, 2])
        logits = f32(self.rng.standard_normal((80, 3000)))
        for name in ("temperature", "top_p", "min_p"):
            for top_k in (0, 20, 500):
                with self.subTest(name, top_k=top_k):
                    self.check(self.case(logits, top_k=top_k, **{name: np.resize(values, 80)}))

    def test_bad_settings_are_named(self):
        case = self.case(np.zeros((3, 40), np.float32))
        for name, value, pattern in (
            ("temperature", -1, "0 or more"),
            ("temperature", float("nan"), "finite"),
            ("top_p", 1.5, "from 0 to 1"),
            ("min_p", -0.1, "from 0 to 1"),
            ("repetition_penalty", 0, "above 0"),
            ("presence_penalty", float("inf"), "finite"),
            ("frequency_penalty", 0.5, "is set"),
            ("repetition_penalty", f32([1, 1, 1]), "is set"),
            ("prompt_lens", i64([1, 1, 1]), "is set"),
            ("num_logprobs", 41, "at most"),
            ("num_logprobs", -1, ""),
            ("allowed_mask", i32([[1]] * 3), "2 columns"),
            ("banned_tokens", i64([[1], [2]]), ""),
            ("logits", np.zeros((3, 0), np.float32), "one column"),
        ):
            with self.subTest(name, value=value):
                self.assert_refused(case, name, value, pattern)
        self.assert_refused(case, "top_k", 2.5, "", TypeError)
