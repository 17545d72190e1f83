"""These tests run the presses on a bare cache, without the engine."""

import itertools
import json
import math
import warnings
from dataclasses import dataclass
from functools import partial

import numpy as np

from fastdeploy_ops import presses as p
from unittests.support import paged
from unittests.support.places import BFLOAT16, assert_same_bits, f32, to_numpy
from unittests.support.press_case import ANGLES, BLOCK, BLOCKS, DATA, GROUP, HEADS, LAYERS, SIZE, PressCase
from unittests.support.presses import set_ratio, softmax, top
from unittests.support.processes import ROOT, ProcessCase

GOLDEN = ROOT / "unittests/fixtures/kvpress_presses.npz"


class TestGolden(ProcessCase):
    def test_every_case_matches_kvpress(self):
        self.assertRegex(self.python(ROOT / "scripts/check_presses.py", GOLDEN), r"\n55 of 55.*\n")

    def test_the_checker_finds_each_kind_of_difference(self):
        golden = dict(np.load(GOLDEN))
        golden["knorm/scores"] *= 1.001
        golden["adakv_knorm/keep"] = golden["adakv_knorm/keep"][..., ::-1]
        golden["think/keys"] = -golden["think/keys"]
        golden["decoding/lengths"][-1] += 1
        golden["cases"] = json.dumps(
            [*json.loads(golden["cases"].item()), {"id": "x", "layer": 0, "press": {"name": "X"}}]
        )
        np.savez(self.folder / "wrong.npz", **golden)
        self.assertIn(
            "51 of 56", self.python(ROOT / "scripts/check_presses.py", self.folder / "wrong.npz", status=1)
        )


def snapkv_scores(queries, keys, kernel=5):
    """Score the keys by one KV head's [group, window, size] queries."""
    window, tokens = queries.shape[1], len(keys)
    is_later = np.arange(tokens) > tokens - window + np.arange(window)[:, None]
    means = softmax(np.where(is_later, -np.inf, queries @ keys.T / SIZE**0.5)).mean((0, 1))[:-window]
    return np.append(np.convolve(np.pad(means, kernel // 2), np.ones(kernel), "valid") / kernel, [9] * window)


def ends(tokens, first, newest):
    places = np.arange(tokens)
    return np.tile((places < first) | (places >= tokens - newest), (LAYERS, HEADS, 1))


class TestKernelScorers(PressCase):
    dtype = BFLOAT16

    def test_both_caches_match_numpy(self):
        def units(keys):
            return keys / np.linalg.norm(keys, axis=-1, keepdims=True)

        filters = DATA["QFilter"]["filters"]
        references = [
            (p.KnormPress(), lambda keys, _: -np.linalg.norm(keys, axis=-1)),
            (p.KeyDiffPress(), lambda keys, _: -(units(keys) * units(keys).mean(1, keepdims=True)).sum(-1)),
            (p.QFilterPress(data=filters), lambda keys, i: -(keys * filters[i, :, None]).sum(-1)),
            (p.StreamingLLMPress(), lambda *_: np.tile([99] * 4 + [*range(86)], (HEADS, 1))),
            (
                p.SnapKVPress(window_size=8),
                lambda keys, i: np.array(list(map(snapkv_scores, self.rotated(i, 0)[:, :, -8:], keys))),
            ),
        ]
        for (press, score), quantized in itertools.product(references, (False, True)):
            with self.subTest(press=press, quantized=quantized):
                press.compression_ratio = 0.5
                kept = self.press(press, quantized=quantized, interleaved=quantized)
                scores = np.array(
                    [score(keys.astype(np.float64), i) for i, (keys, _) in enumerate(self.before)]
                )
                np.testing.assert_array_equal(kept, top(scores, 45))
                free = self.cache.free_packed_blocks if quantized else self.cache.free_blocks
                self.assertEqual(free, BLOCKS - LAYERS * HEADS * 3)

    def test_adakv_frees_what_each_head_gives_up(self):
        kept = self.press(p.AdaKVPress(p.KeyDiffPress(0.6)), 300)
        self.assertEqual(kept.sum((1, 2)).tolist(), [240, 240])
        self.assertTrue((kept.sum(2) != 120).any())
        self.assertEqual(self.cache.free_blocks, BLOCKS - np.ceil(kept.sum(2) / BLOCK).sum())

    def test_random_scores_follow_the_seeds(self):
        def kept(press_seed, request_seed):
            return self.press(p.RandomPress(0.5, seed=press_seed), seed=request_seed).tolist()

        self.assertEqual(kept(None, 1), kept(None, 1))
        self.assertNotEqual(kept(None, 1), kept(None, 2))
        self.assertNotEqual(*kept(None, 1))
        self.assertEqual(kept(7, 1), kept(7, 2))
        self.assertEqual(*kept(7, 1))
        self.assertNotEqual(*kept(7, 1)[0])


class TestPresses(PressCase):
    cards = ()

    def test_every_press_keeps_its_budget_and_leaves_a_sharer_alone(self):
        for press, quantized in itertools.product(self.presses(), (False, True)):
            with self.subTest(press=press, quantized=quantized):
                has_ratio = set_ratio(press, 0.5)
                self.start(quantized)
                before = self.feed(p.Press(), 90)
                self.cache.fork(1, 0)
                self.context = p.Context(self.cache, 1, self.context.model)
                if has_ratio:
                    press.token_budget = 30
                for layer, (q, k, _, hidden) in self.inputs.items():
                    press.compress(self.context, layer, *map(self.tensor, (q, k, hidden)))
                press.finish(self.context)
                kept = self.kept(before, press._any("merge_fraction"))
                if has_ratio:
                    self.assertAlmostEqual(kept.sum(2).mean(), 30, delta=0.5)
                for layer, both in enumerate(before):
                    assert_same_bits(
                        np.array([to_numpy(x) for x in self.cache.read(0, layer)]), np.array(both)
                    )

    def test_every_press_copes_with_ragged_heads_and_16_bits(self):
        self.dtype = BFLOAT16
        for press in self.presses():
            if not isinstance(press, p.AdaKVPress | p.ChunkKVPress) and set_ratio(press, 0.5):
                with self.subTest(press=press):
                    duo = p.DuoAttentionPress(0.5, data={"scores": [[0, 1], [1, 0]], "sink": 3, "recent": 17})
                    kept = self.press(p.ComposedPress([duo, press]))
                    self.assertAlmostEqual(kept.sum() / (2 * 110), 0.5, delta=0.02)
                    self.assertFalse(kept[0, 0, 3:73].any())

    def test_one_token_is_always_kept(self):
        self.assertEqual(self.press(p.KnormPress(0.9), 10).sum(2).tolist(), [[1, 1], [1, 1]])
        for press in self.presses():
            if set_ratio(press, 0.5) and not any(
                getattr(inner, "_shortest", [0])[0] for inner in press._walk()
            ):
                with self.subTest(press=press):
                    self.assertTrue(self.press(press, 1).any())

    def test_a_budget_below_the_window_keeps_the_newest_tokens(self):
        wrappers = (
            lambda press: press,
            p.AdaKVPress,
            partial(p.AdaKVPress, alpha_safeguard=0),
            partial(p.BlockPress, block_size=7),
            partial(p.BlockPress, block_size=7, blockwise_prefill=True),
            partial(p.ChunkKVPress, chunk_length=5),
            p.KeyRerotationPress,
            p.MergingPress,
        )
        targets = {"compression_ratio": 0.5}, {"token_budget": 50}
        for kind, wrap, target, quantized in itertools.product(
            (p.SnapKVPress, p.PyramidKVPress), wrappers, targets, (False, True)
        ):
            with self.subTest(press=(press := wrap(kind(**target))), quantized=quantized):
                self.start(quantized)
                self.feed(press, 100)
                np.testing.assert_array_equal(self.context.kept_tokens(), ends(100, 0, 50))

    def test_sinks_take_turns_with_the_newest_tokens(self):
        uneven = {"evicted": np.full((99, LAYERS, HEADS), 0.875)}
        for press, sinks, newest in (
            (p.LagKVPress(lag_size=20, token_budget=11), 4, 7),
            (p.LagKVPress(lag_size=20, token_budget=3), 1, 2),
            (p.AdaKVPress(p.LagKVPress(lag_size=20, token_budget=11)), 4, 7),
            (p.CompactorPress(token_budget=8), 4, 4),
            (p.CompactorPress(sink_size_start=50, sink_size_end=50, token_budget=5), 2, 3),
            (p.FastKVzipPress(window_ratio=0.5, token_budget=11, data=DATA["FastKVzip"]), 4, 7),
            (p.FastKVzipPress(0.875, True, window_ratio=0.5, data=DATA["FastKVzip"]), 4, 6),
            (p.FinchPress(token_budget=9, rerotate_keys=False), 0, 9),
            (p.LUKVPress(0.5, p.KnormPress(), window=30, data=uneven), 4, 6),
            (p.LUKVPress(0.5, p.SnapKVPress(), data=uneven), 4, 6),
            (p.LUKVPress(0.5, p.StreamingLLMPress(), 0, 0, data=uneven), 4, 6),
            (p.PerLayerCompressionPress(p.SnapKVPress(), [0.5, 0.5]), 0, 40),
            (p.ChunkKVPress(p.SnapKVPress(token_budget=20), 7), 0, 10),
            (
                p.ChunkKVPress(p.CriticalKVPress(p.SnapKVPress(token_budget=40), first_stage_ratio=1), 20),
                0,
                40,
            ),
        ):
            with self.subTest(press=press):
                kept = self.press(press, 80, question_tokens=30)
                np.testing.assert_array_equal(kept, ends(80, sinks, newest))

    def test_parts_of_a_budget_go_to_the_newest_tokens_too(self):
        for press, newest in (
            (p.CriticalKVPress(p.SnapKVPress(token_budget=70)), 35),
            (p.CriticalAdaKVPress(p.SnapKVPress(0.5)), 25),
            (p.ChunkPress(p.SnapKVPress(0.5, 30), 50), 25),
            (p.FinchPress(0.5, 90, rerotate_keys=False), 5),
        ):
            with self.subTest(press=press):
                self.assertTrue(self.press(press, 100, question_tokens=30)[..., -newest:].all())

    def test_ragged_heads_keep_their_newest_tokens(self):
        duo = p.DuoAttentionPress(0.5, data={"scores": [[0, 1], [1, 0]], "sink": 3, "recent": 70})
        for press in p.SnapKVPress(token_budget=20), p.AdaKVPress(p.SnapKVPress(token_budget=20)):
            self.start()
            self.feed(p.ComposedPress([duo]), 100)
            self.context = p.Context(self.cache, 1, self.context.model)
            before = [self.read(layer)[1] for layer in range(LAYERS)]
            lengths = self.cache.lengths(1).copy()
            for layer, (q, *_) in self.inputs.items():
                press.compress(self.context, layer, self.tensor(q))
            for layer, head in np.ndindex(LAYERS, HEADS):
                expected = before[layer][head, : lengths[layer, head]][-20:]
                assert_same_bits(self.read(layer)[1][head], expected)

    def test_decoding_to_a_size_below_the_window_keeps_the_newest_tokens(self):
        snapkv = p.SnapKVPress(window_size=16)
        for press in (
            p.DecodingPress(snapkv, 20, 10),
            p.DecodingPress(p.AdaKVPress(snapkv), 20, 10),
            p.CAMPress(snapkv, 20, 10),
        ):
            self.start()
            self.feed(press, 30)
            before = self.feed(press, 16)
            for layer, (keys, _) in enumerate(before):
                assert_same_bits(self.read(layer)[0], keys[:, -10:])

    def test_a_users_scorer(self):
        @dataclass
        class ValueNormPress(p.ScorerPress):
            def score(self, layer):
                return np.linalg.norm(layer.values.numpy(), axis=-1)

        kept = self.press(p.ChunkPress(ValueNormPress(0.5), 45))
        scores = np.linalg.norm(f32([values for _, values in self.before]), axis=-1)
        np.testing.assert_array_equal(kept, top(scores.reshape(2, 2, 2, 45), 22).reshape(2, 2, 90))
        ValueNormPress.score = lambda self, layer: layer.values
        with self.assertRaisesRegex(
            ValueError, r"ValueNormPress.score: expected .* \[2, 90\], got \[2, 90, 64\]"
        ):
            self.press(ValueNormPress(0.5))

    def test_chunks_use_their_own_positions(self):
        kept = self.press(p.ChunkPress(p.SnapKVPress(0.5, window_size=4), 43))
        for layer, head, start in itertools.product(range(LAYERS), range(HEADS), (0, 43)):
            queries, keys = (
                self.rotated(layer, 0)[head, :, start + 39 : start + 43],
                self.before[layer][0][head],
            )
            expected = top(snapkv_scores(queries, f32(keys[start : start + 43])), 21)
            np.testing.assert_array_equal(kept[layer, head, start : start + 43], expected)
        self.assertTrue((kept[..., 86:] == [False, False, True, True]).all())

    def test_kvzap_and_what_follows_an_eviction(self):
        erf, data = np.vectorize(math.erf), DATA["KVzap"]
        for kind in ("linear", "mlp"):
            kept = self.press(p.ComposedPress([p.KnormPress(0.2), p.KVzapPress(0.5, kind, data=data)]))
            for i, (keys, _) in enumerate(self.before):
                hidden = f32(self.inputs[i][3])
                inner = hidden @ data["hidden_weight"][i] + data["hidden_bias"][i]
                mlp = (
                    inner * (1 + erf(inner / 2**0.5)) / 2 @ data["output_weight"][i] + data["output_bias"][i]
                )
                scores = mlp if kind == "mlp" else hidden @ data["weight"][i] + data["bias"][i]
                survives = top(-np.linalg.norm(f32(keys), axis=-1), 72)
                self.assert_same_marks(kept[i], top(np.where(survives, scores.T, -np.inf), 36))

    def test_kvzap_can_share_one_budget(self):
        data = DATA["KVzap"]
        kept = self.press(p.KVzapPress(0.5, "linear", data=data, shared_budget=True))
        scores = np.array(
            [(f32(self.inputs[i][3]) @ data["weight"][i] + data["bias"][i]).T for i in range(LAYERS)]
        )
        self.assert_same_marks(kept.ravel(), top(scores.ravel(), 180))

    def test_fastkvzip(self):
        def normed(vectors, gain):
            return vectors / np.sqrt((vectors**2).mean(-1, keepdims=True) + 1e-6) * gain

        for layerwise, window_ratio in ((False, 0.1), (True, 0.001)):
            kept = self.press(
                p.FastKVzipPress(0.3, layerwise, window_ratio=window_ratio, data=DATA["FastKVzip"])
            )
            scores = np.ones(kept.shape)
            for layer, head in np.ndindex(LAYERS, HEADS):
                x, gate = (
                    f32(self.inputs[layer][3]),
                    {name: array[layer] for name, array in DATA["FastKVzip"].items()},
                )
                a = normed(
                    (x @ gate["query_weight"] + gate["query_bias"]).reshape(90, HEADS, GROUP, 16),
                    gate["query_gain"],
                )[:, head]
                g = normed((x @ gate["key_weight"]).reshape(90, HEADS, 1, 16), gate["key_gain"])[:, head]
                logits = (a * g).sum(-1) / 4 + gate["query_offset"].reshape(HEADS, GROUP)[head]
                gated = (1 / (1 + np.exp(a @ gate["anchors"][head].T / 4 - logits[..., None]).sum(-1))).mean(
                    1
                )
                end = 90 - int(90 * window_ratio)
                scores[layer, head, 4:end] = gated[4:end]
            pools = scores.reshape(LAYERS if layerwise else 1, -1)
            self.assert_same_marks(
                kept.ravel(), top(pools, pools.shape[1] - int(pools.shape[1] * 0.3)).ravel()
            )

    def test_duo_scores_on_the_fly(self):
        press = p.DuoAttentionPress(0.5, on_the_fly_scoring=True)
        kept, scores = self.press(press, 400), np.zeros((LAYERS, HEADS))
        cos, sin = np.cos(ANGLES[:500]), np.sin(ANGLES[:500])
        for layer, (q, k, *_) in self.inputs.items():
            keys = paged.rotate(np.tile(f32(k).mean(0).reshape(HEADS, SIZE), (500, 1, 1)), cos, sin)
            query = paged.rotate(f32(q).mean(0).reshape(1, -1, SIZE), cos[-1:], sin[-1:]).reshape(
                HEADS, GROUP, SIZE
            )
            scores[layer] = softmax(query @ keys.transpose(1, 2, 0) / 8).cumsum(-1).mean((1, 2))
        np.testing.assert_array_equal(kept.sum(2).ravel(), np.where(top(scores.ravel(), 2), 400, 384))
        self.assertAlmostEqual(press.compression_ratio, 0.02)

    def test_rerotation_after_another_eviction(self):
        press = p.ComposedPress([p.KnormPress(0.2), p.KeyRerotationPress(p.KeyDiffPress(0.5))])
        kept = self.press(press, interleaved=True)
        self.assertEqual(self.context.position_shift, 36 - 90)
        for layer, head in np.ndindex(LAYERS, HEADS):
            raw = self.inputs[layer][1].reshape(90, HEADS, 1, SIZE)[kept[layer, head], head]
            expected = paged.rotate(f32(raw), np.cos(ANGLES[:36]), np.sin(ANGLES[:36]), True)[:, 0]
            np.testing.assert_allclose(
                f32(self.read(layer)[0][head]), expected, atol=0.05 if self.on_gpu else 1e-4
            )

    def test_decoding_scores_with_the_buffered_queries_at_their_own_positions(self):
        press = p.DecodingPress(p.SnapKVPress(window_size=8), 6, 20, hidden_states_buffer_size=2)
        self.start()
        self.feed(press, 40)
        queries = []
        for _ in range(6):
            before = self.feed(press, 1)
            queries.append(self.rotated(0, 0))
        scores = np.array(list(map(snapkv_scores, np.concatenate(queries[-3:], 2), f32(before[0][0]))))
        np.testing.assert_array_equal(self.kept(before)[0], top(scores, 20))
        self.feed(press, 25)  # A call as long as the target cuts at once.
        self.assertTrue((self.cache.lengths(1) == 20).all())

    def test_decoding_with_every_base_on_both_caches(self):
        for base, quantized in itertools.product(self.presses(), (False, True)):
            if isinstance(base, p.ScorerPress) and not base._any("_reads_every_input"):
                with self.subTest(base=base, quantized=quantized):
                    press = p.DecodingPress(p.AdaKVPress(base), 2, 24)
                    self.start(quantized)
                    for tokens in (50, 9, 1, 3, 1):
                        before = self.feed(press, tokens)
                    self.assertEqual(self.kept(before).sum((1, 2)).tolist(), [48, 48])
                    self.assertEqual(base.compression_ratio, 0)

    def test_degenerate_keys_give_the_full_budget(self):
        for press, value in itertools.product(self.presses(), (0, np.nan)):
            if set_ratio(press, 0.5):
                with self.subTest(press=press, value=value), warnings.catch_warnings(record=True):
                    self.start()
                    self.feed(p.Press(), 300)
                    self.context = p.Context(self.cache, 1, self.context.model)
                    for layer, (q, k, _, hidden) in self.inputs.items():
                        self.cache.write_keys(
                            1, layer, self.tensor(np.full((HEADS, 300, SIZE), value, self.dtype))
                        )
                        press.compress(
                            self.context, layer, *map(self.tensor, (q, np.full_like(k, value), hidden))
                        )
                    press.finish(self.context)
                    self.assertAlmostEqual(self.cache.lengths(1).mean(), 150, delta=4)

    def test_ratios_and_budgets_replace_each_other(self):
        press = p.AdaKVPress(p.KnormPress(token_budget=10))
        press.compression_ratio = 0.25
        self.assertEqual(press.press, p.KnormPress(0.25))
        press.token_budget = 500
        self.assertTrue(self.press(press).all())
        self.assertEqual(p.ComposedPress([p.KnormPress(0.5), p.ThinKPress(0.5)]).compression_ratio, 0.625)
        self.assertEqual(p.PerLayerCompressionPress(p.KnormPress(), [0, 0.5]).compression_ratio, 0.25)
        lazy = p.SimLayerKVPress(0.01, n_recent=11)
        self.assertEqual(self.press(lazy).sum(), 4 * 14)
        self.assertAlmostEqual(lazy.compression_ratio, 76 / 90)
        self.assertEqual(
            [set_ratio(x, 0.1) for x in (lazy, p.ThinKPress(), p.DuoAttentionPress())], [False] * 3
        )

    def test_bad_settings_are_named(self):
        knorm = p.KnormPress()
        for name, make in (
            *(("compression_ratio", lambda r=r: p.KnormPress(r)) for r in (1, -0.1, math.nan, "0.5", None)),
            ("compression_ratio", lambda: set_ratio(p.CriticalKVPress(knorm), 2)),
            ("token_budget", lambda: p.KnormPress(0.5, token_budget=3)),
            ("token_budget", lambda: p.KnormPress(token_budget=0)),
            ("kernel_size", lambda: p.SnapKVPress(kernel_size=4)),
            ("beta", lambda: p.PyramidKVPress(beta=0.5)),
            ("leverage_type", lambda: p.CURPress(leverage_type="both")),
            ("press", lambda: p.AdaKVPress(p.ThinKPress())),
            ("press", lambda: p.LUKVPress(press=p.ThinKPress())),
            ("alpha_safeguard", lambda: p.AdaKVPress(knorm, 1.5)),
            ("presses", lambda: p.ComposedPress([p.RestoreKVPress()])),
            ("compression_ratios", lambda: p.PerLayerCompressionPress(knorm, [0, 1])),
            ("base_press", lambda: p.DecodingPress(p.AdaKVPress(p.CompactorPress()))),
            ("presses", lambda: p.ComposedPress([p.BlockPress(knorm, blockwise_prefill=True)])),
            ("merge_fraction", lambda: p.MergingPress(knorm, merge_fraction=0)),
            ("threshold", lambda: p.DMSPress(knorm, math.nan)),
            ("decoding_press", lambda: p.PrefillDecodingPress(knorm, knorm)),
            ("target_compression_ratio", lambda: p.CompressionRatioDecodingPress(knorm, 1, 1, 1)),
            ("target_size", lambda: p.DecodingPress(knorm, target_size=0)),
        ):
            with (
                self.subTest(name),
                self.assertRaisesRegex((ValueError, TypeError), f"Press: argument '{name}'.*, got "),
            ):
                make()

    def test_what_a_press_lacks_is_named_before_it_evicts(self):
        for press, pattern in (
            (p.FinchPress(0.5), "'question_tokens'"),
            (p.ChunkPress(p.StreamingLLMPress(0.5), 4), "'n_sink'"),
            (p.PerLayerCompressionPress(p.KnormPress(), [0.5]), "one for each of 2 layers"),
            (p.QFilterPress(0.5), "fastdeploy_ops calibrate"),
            (
                p.QFilterPress(0.5, data=np.ones((2, 2, 8))),
                r"'filters' of shape \[2, 2, 64\], got \[2, 2, 8\]",
            ),
            (p.KVzapPress(0.5, data={"weight": [1]}), "'hidden_weight'"),
            (p.DuoAttentionPress(0.5, data={"scores": np.ones((2, 2)), "sink": -1}), "'sink'"),
            (p.KVComposePress(0.5), "'replay'"),
        ):
            with self.subTest(pattern), self.assertRaisesRegex(ValueError, pattern):
                self.press(p.ComposedPress([p.KnormPress(0.5), press]))
            self.assertEqual(self.cache.lengths(1)[0].tolist(), [90, 90])
        q = self.tensor(self.inputs[0][0])
        for arguments, pattern in (
            ((0,), "'q'"),
            ((0, q[:, :100]), "multiple of 128"),
            ((2,), "'layer'"),
            ((0, q), "'frequencies'"),
        ):
            with self.assertRaisesRegex(ValueError, pattern):
                p.TOVAPress(0.5).compress(p.Context(self.cache, 1), *arguments)
