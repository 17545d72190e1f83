"""These tests run the presses in the engine, on the tiny Qwen3."""

import contextlib
import itertools
from unittest import mock

import numpy as np

from fastdeploy_ops import presses as p
from fastdeploy_ops.engine import Sampling
from unittests.support import tiny_models as tiny
from unittests.support.engine_case import EngineCase
from unittests.support.numpy_model import NumpyQwen3
from unittests.support.places import cpu_only
from unittests.support.presses import default_presses, set_ratio, softmax, stand_in_data, top, wrapped_presses

CONTEXT = "".join(map(chr, np.random.default_rng(0).permutation([*range(33, 127), *range(0x100, 0x120)])))
TOKENS = [tiny.BEGIN, *f"user: {CONTEXT}".encode()]
OPENING, SUFFIX = 7, ";say:"
DATA = stand_in_data(2, 4, 2, 64, 48)
CACHES = ("dynamic", "quantized")


def all_presses(ratio):
    presses = default_presses(DATA) + wrapped_presses()
    for press in presses:
        set_ratio(press, ratio)
    return presses


@contextlib.contextmanager
def evictions():
    keep, evict = np.ones((2, 2, len(TOKENS)), bool), p.Layer.evict

    def record(layer, marks):
        keep[layer.index] = np.asarray(marks)
        evict(layer, marks)

    with mock.patch.object(p.Layer, "evict", record):
        yield keep


def prefilled(cache="dynamic"):
    model = NumpyQwen3(cache == "quantized")
    model.feed(TOKENS)
    return model


def kvzip_scores(model, press):
    scores = np.zeros((2, 2, len(TOKENS)))
    scores[..., :OPENING] = np.inf
    for start in range(OPENING, len(TOKENS), press.chunk_size):
        chunk = range(start, min(start + press.chunk_size, len(TOKENS)))
        request = (
            [*press.instruction.encode()]
            if start == OPENING
            else [*press.later_instruction.encode(), *TOKENS[start - 8 : start]]
        )
        logits = model.probe([*request, *SUFFIX.encode(), *TOKENS[start : chunk.stop]])
        seen = [*range(press.n_sink), *chunk, *range(len(TOKENS), logits.shape[-1])]
        weights = softmax(logits[..., seen])[..., press.n_sink : press.n_sink + len(chunk)]
        for layer in range(2 * press.kvzip_plus_normalization):
            output = model.weights[f"model.layers.{layer}.self_attn.o_proj.weight"].T.reshape(2, 2, 64, -1)
            effects = np.einsum("jhd,hgdw->hgjw", model.cache[layer, 1, chunk], output)
            weights[layer] *= np.linalg.norm(effects, axis=-1)[:, :, None]
            weights[layer] /= np.linalg.norm(model.seen[layer].hidden, axis=-1)[:, None]
        scores[..., chunk] = weights.max((2, 3))
    return scores


def without_lowest(scores, ratio, pools=1):
    flat = scores.reshape(pools, -1)
    return top(flat, flat.shape[1] - int(flat.shape[1] * ratio)).reshape(scores.shape)


class TestPressing(EngineCase):
    def setUp(self):
        super().setUp()
        self.llm = self.tiny()
        # A key and a value of 64 channels, for each of 64 tokens.
        self.block_bytes = 2 * 64 * 64 * (2 if self.on_gpu else 4)
        self.int4_block_bytes = 2 * 64 * (32 + 2 * (2 if self.on_gpu else 4))

    def ask(self, press, cache="dynamic", **options):
        with evictions() as keep:
            return self.llm.answer(
                CONTEXT, "Why?", press=press, cache=cache, max_new_tokens=12, **options
            ), keep

    def test_the_compacted_cache_answers_like_the_masked_one(self):
        for press, cache in itertools.product(all_presses(0.4), CACHES):
            if isinstance(press, p.ThinKPress | p.KeyRerotationPress | p.RestoreKVPress | p.MergingPress):
                continue
            with self.subTest(press=type(press), cache=cache):
                model, (result, keep) = prefilled(cache), self.ask(press, cache)
                model.keep = keep
                size = self.block_bytes if cache == "dynamic" else self.int4_block_bytes
                self.assert_reply(result.pop("answer"), model.reply(f"Why?{SUFFIX}", 12))
                self.assertEqual(tuple(result.values()), (12 * size, np.ceil(keep.sum(2) / 64).sum() * size))
                if set_ratio(press, 0.4):
                    self.assertAlmostEqual(keep.mean(), 0.6, delta=0.015)

    def test_ratio_zero_changes_nothing(self):
        for cache in CACHES:
            plain = self.llm.answer(CONTEXT, "Why?", cache=cache, max_new_tokens=12)["answer"]
            for press in all_presses(0):
                if set_ratio(press, 0):
                    result = self.ask(press, cache)[0]
                    self.assertEqual(
                        (result["answer"], result["cache_bytes_after"]), (plain, result["cache_bytes_before"])
                    )

    def test_questions_and_presses_do_not_depend_on_their_company(self):
        # On a GPU, a prefix hit rounds differently, which can move a head's length past a block's end.
        questions, llm = ["How " * 40, "", "Why?"], self.tiny(max_batch=2, prefix_caching=not self.on_gpu)
        for cache in CACHES:
            presses, alone = [*all_presses(0.5), p.DecodingPress(p.TOVAPress(), 3, 40)], []
            for press in presses:
                with self.subTest(press=type(press), cache=cache):
                    options = {"press": press, "cache": cache, "max_new_tokens": 8}
                    alone.append(llm.answer(CONTEXT, "Why?", **options))
                    if not isinstance(press, p.DecodingPress):
                        answers = llm.answer(CONTEXT, questions=questions, **options)["answers"]
                        self.assertEqual(
                            answers[::2],
                            [llm.answer(CONTEXT, questions[0], **options)["answer"], alone[-1]["answer"]],
                        )
            self.assertEqual(llm.compare(CONTEXT, presses, "Why?", cache=cache, max_new_tokens=8), alone)
            self.assertEqual(
                llm.compare(CONTEXT, presses[-1:] * 2, "Why?", cache=cache, max_new_tokens=8), alone[-1:] * 2
            )

    def test_generated_requests_do_not_depend_on_their_neighbours(self):
        prompts, settings = (
            [TOKENS[:70], TOKENS[30:], TOKENS[5:50]],
            Sampling(max_new_tokens=8, temperature=0.8, seed=3),
        )
        for press in [*all_presses(0.5), p.DecodingPress(p.AdaKVPress(p.SnapKVPress(window_size=2)), 3, 20)]:
            with self.subTest(press=type(press)):
                alone = [self.llm.generate([prompt], settings, press=press)[0] for prompt in prompts]
                guesses = 0 if isinstance(press, p.DecodingPress) else 3
                batched = self.tiny(max_batch=2).generate(prompts, settings, press=press, guesses=guesses)
                self.assertEqual(
                    *([(one.tokens, one.cache_bytes_after) for one in run] for run in (alone, batched))
                )

    def test_generate_compresses_after_the_first_token(self):
        model = NumpyQwen3(False)
        with evictions() as keep:
            [done] = self.llm.generate(
                [TOKENS], press=p.KnormPress(token_budget=60), max_new_tokens=6, end_tokens=[]
            )
        tokens, model.keep = [model.feed(TOKENS)], keep
        while len(tokens) < 6:
            tokens.append(model.feed(tokens[-1:]))
        self.assertEqual(
            (done.tokens, done.cache_bytes_before, done.cache_bytes_after),
            (tokens, 12 * self.block_bytes, 4 * self.block_bytes),
        )

    def test_freed_blocks_let_more_requests_run_at_once(self):
        def first_to_speak(press):
            deltas = self.tiny(max_cache_tokens=320, prefix_caching=False).generate(
                [TOKENS] * 3, press=press, max_new_tokens=9, end_tokens=[], stream=True
            )
            return {delta.index for delta in itertools.islice(deltas, 6)}

        self.assertEqual((first_to_speak(None), first_to_speak(p.KnormPress(0.8))), ({0}, {0, 1, 2}))

    def test_random_presses_follow_the_requests_seed(self):
        presses = [
            p.RandomPress(0.5),
            p.LeverageScorePress(0.5, 4),
            p.CURPress(0.5, use_random_leverage=True),
        ]
        for press in presses:
            first, again, other = (self.ask(press, seed=seed)[1].tolist() for seed in (1, 1, 2))
            self.assertEqual(first, again)
            self.assertNotEqual(first, other)

    def assert_same_marks(self, kept, expected):
        self.assertLessEqual((kept != expected).mean(), 0.04 * self.on_gpu)

    def test_kvzip(self):
        for (layerwise, plus, chunk), cache in itertools.product(
            ((False, False, 2048), (True, True, 60)), CACHES
        ):
            press = p.KVzipPress(0.4, layerwise, kvzip_plus_normalization=plus, chunk_size=chunk)
            expected = without_lowest(kvzip_scores(prefilled(cache), press), 0.4, 1 + layerwise)
            self.assert_same_marks(self.ask(press, cache)[1], expected)

    def test_restorekv(self):
        for cache in CACHES:
            press, model, data = (
                p.RestoreKVPress(0.4, data=DATA["RestoreKV"]),
                prefilled(cache),
                DATA["RestoreKV"],
            )
            keep, plain = (
                without_lowest(kvzip_scores(model, press), 0.4 + 8 / len(TOKENS)),
                dict(model.weights),
            )
            for name in filter(lambda name: "lora_A" in name, data):
                target = name.removeprefix("base_model.model.").replace("lora_A.", "")
                model.weights[target] = plain[target] + 2 * data[name.replace("_A", "_B")] @ data[name]
            model.feed_embeddings(data["embeddings"])
            result, kept = self.ask(press, cache)
            model.weights, model.keep = plain, kept
            self.assert_same_marks(kept, keep)
            self.assert_reply(result["answer"], model.reply(f"Why?{SUFFIX}", 12))
        for wrong, pattern in (
            ({"extra.lora_A.weight": [[1]]}, "extra"),
            ({name: np.ones((2, 5))}, "rank, 48"),
            ({"embeddings": [[1]]}, "width 48"),
        ):
            with self.assertRaisesRegex(ValueError, f"RestoreKVPress: argument 'data'.*{pattern}"):
                self.ask(p.RestoreKVPress(0.4, data=data | wrong))

    def test_kvcompose(self):
        other = {
            "agg_task": "mean",
            "agg_group": "max",
            "agg_head": "max",
            "add_v_norm": True,
            "add_mean_across_heads": False,
            "keep_token_lower_bound": 55,
        }
        for structured, options, cache in itertools.product((True, False), ({}, other), CACHES):
            press, model, count = p.KVComposePress(0.6, structured, **options), prefilled(cache), len(TOKENS)
            weights = softmax(model.probe(TOKENS))[..., :count]
            scores = getattr(getattr(weights, press.agg_task)(3), press.agg_group)(2)
            scores = (
                scores * np.linalg.norm(model.cache[:, 1], axis=-1).swapaxes(1, 2)
                if options
                else scores + scores.mean(1, keepdims=True)
            )
            falling, bonus = -np.sort(-scores), 1e3 * (np.arange(count) < press.keep_token_lower_bound)
            if structured:
                falling = getattr(falling, press.agg_head)(1, keepdims=True)
                falling[0] = falling.max(0)
            counts = (
                top((falling + bonus).ravel(), int(falling.size * (1 - 0.6))).reshape(falling.shape).sum(2)
            )
            self.assert_same_marks(self.ask(press, cache)[1], top(scores, counts))

    @cpu_only
    def test_rerotation_continues_from_the_kept_count(self):
        """Keeping only the oldest tokens is then the same as a shorter context."""

        class Oldest(p.ScorerPress):
            def score(self, layer):
                return np.tile(-np.arange(layer.length), (2, 1))

        result = self.ask(p.KeyRerotationPress(Oldest(token_budget=OPENING + 20)))[0]
        with self.assertWarns(UserWarning):
            self.assertEqual(result["answer"], self.ask(None, max_context_length=OPENING + 20)[0]["answer"])

    def test_decoding_bounds_the_cache(self):
        for cache in CACHES:
            press = p.DecodingPress(p.KeyDiffPress(), compression_interval=10, target_size=50)
            result = self.llm.answer(CONTEXT, "Why?", press=press, cache=cache, max_new_tokens=25)
            self.assertLessEqual(result["cache_bytes_after"], 4 * (self.block_bytes + self.int4_block_bytes))
        late = p.DecodingPress(p.KeyDiffPress(), compression_interval=13, target_size=50)
        self.assertEqual(self.ask(late)[0]["answer"], self.ask(None)[0]["answer"])

    @cpu_only
    def test_pools_have_room_for_every_length(self):
        presses = [p.RestoreKVPress(0.01, data=DATA["RestoreKV"]), p.KVComposePress(0.01), p.ThinKPress(0.5)]
        for size, cache, press in itertools.product((1, 49, 50, 57, 58, 121), CACHES, presses):
            options = {"cache": cache, "max_new_tokens": 3}
            first = self.llm.answer("c" * size, questions=["q" * 50] * 2, press=press, **options)["answers"][
                0
            ]
            self.assertEqual(
                self.llm.compare("c" * size, [press, None], "q" * 50, **options)[0]["answer"], first
            )
            self.assertTrue(self.llm.generate(["c" * size], press=press, max_new_tokens=3)[0].steps)

    def test_bytes_come_without_tokens_too(self):
        result = self.llm.answer(CONTEXT, press=p.KnormPress(0.7), max_new_tokens=0)
        self.assertEqual(
            result,
            {
                "answer": "",
                "cache_bytes_before": 12 * self.block_bytes,
                "cache_bytes_after": 4 * self.block_bytes,
            },
        )

    def test_bad_arguments_are_named(self):
        decoding = p.ComposedPress([p.DecodingPress(p.KnormPress())])
        for pattern, call in (
            ("'press'", lambda: self.llm.generate("a", press=p.KnormPress)),
            ("'presses'", lambda: self.llm.compare("a", ["Knorm"])),
            ("'guesses'", lambda: self.llm.generate("a", press=decoding, guesses=2)),
            ("'questions'", lambda: self.llm.answer("a", questions=["b", "c"], press=decoding)),
            ("'seed'", lambda: self.llm.answer("a", seed=0.5)),
            ("'kept_tokens'", lambda: self.llm.generate("a", kept_tokens=1)),
            ("'continuation'", lambda: self.llm.logits("a", continuation=[-1])),
        ):
            with self.assertRaisesRegex((TypeError, ValueError), f"argument {pattern}.*, got "):
                call()
