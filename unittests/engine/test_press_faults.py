"""These tests check, through the engine's public calls, what presses must never lose or exceed."""

import itertools

import numpy as np

from fastdeploy_ops import presses as p
from unittests.engine.test_pressing import CACHES, CONTEXT, DATA, OPENING, SUFFIX, TOKENS
from unittests.support.engine_case import EngineCase


def whole_model_presses(**target):
    return [
        p.KVzipPress(**target),
        p.KVzipPress(layerwise=True, **target),
        p.KVzipPress(kvzip_plus_normalization=True, **target),
        p.RestoreKVPress(data=DATA["RestoreKV"], **target),
        p.FastKVzipPress(data=DATA["FastKVzip"], **target),
        p.FastKVzipPress(layerwise=True, data=DATA["FastKVzip"], **target),
    ]


class MeasuredReplay:
    """This wraps the engine's replay, and notes how many tokens each extra pass adds."""

    def __init__(self, replay):
        self._replay, self.probed, self.appended = replay, [0], 0

    def __getattr__(self, name):
        return getattr(self._replay, name)

    def probe(self, tokens, observe):
        self.probed.append(len(tokens))
        self._replay.probe(tokens, observe)

    def append(self, embeddings, adapter):
        self.appended += len(embeddings)
        self._replay.append(embeddings, adapter)


class TestPressFaults(EngineCase):
    def setUp(self):
        super().setUp()
        self.llm = self.tiny()

    def kept(self, press, context=CONTEXT, **options):
        options |= {"max_new_tokens": 1, "kept_tokens": True}
        return self.llm.answer(context, "Why?", press=press, **options)["kept_tokens"]

    def test_short_prompts_keep_their_newest_tokens(self):
        prompts = [TOKENS[:length] for length in (100, 65, 127, 80)]
        for kind, is_shared in itertools.product((p.SnapKVPress, p.PyramidKVPress), (False, True)):
            press = p.AdaKVPress(kind(0.5)) if is_shared else kind(0.5)
            completions = self.llm.generate(prompts, press=press, max_new_tokens=1, kept_tokens=True)
            for prompt, completion in zip(prompts, completions, strict=True):
                with self.subTest(press=press, tokens=len(prompt)):
                    rounding = round if kind is p.PyramidKVPress and not is_shared else int
                    newest = np.arange(len(prompt)) >= len(prompt) - rounding(len(prompt) / 2)
                    np.testing.assert_array_equal(completion.kept_tokens, np.tile(newest, (2, 2, 1)))

    def test_a_question_longer_than_the_budget_keeps_its_end(self):
        for cache in CACHES:
            kept = self.kept(p.FinchPress(token_budget=5), cache=cache)
            self.assertTrue(kept[..., -5:].all())
            self.assertFalse(kept[..., :-5].any())

    def test_the_templates_opening_stays(self):
        for ratio, cache in itertools.product((0.15, 0.8), CACHES):
            for press in whole_model_presses(compression_ratio=ratio):
                with self.subTest(press=press, cache=cache):
                    kept = self.kept(press, cache=cache)
                    self.assertTrue(kept[..., :OPENING].all())
                    added = 8 * isinstance(press, p.RestoreKVPress)
                    self.assertAlmostEqual(kept.mean() + added / len(TOKENS), 1 - ratio, delta=0.005)

    def test_a_chats_system_prompt_stays_in_generate(self):
        chat = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": CONTEXT}]
        opening = 1 + len("system: Be brief.;user: ")
        for press in whole_model_presses(compression_ratio=0.5):
            [done] = self.llm.generate(chat, press=press, max_new_tokens=1, kept_tokens=True)
            self.assertTrue(done.kept_tokens[..., :opening].all(), press)
            self.assertLess(done.kept_tokens.mean(), 0.51)

    def test_an_opening_that_would_crowd_out_the_text_competes_with_it(self):
        class WithoutOpening(p.KVzipPress):
            def finish(self, context):
                context.replay = MeasuredReplay(context.replay)
                context.replay.opening = 0
                super().finish(context)

        for budget in OPENING - 1, OPENING + 1:
            kept = self.kept(p.KVzipPress(token_budget=budget))
            self.assertEqual(kept.sum(), 4 * budget)
            np.testing.assert_array_equal(kept, self.kept(WithoutOpening(token_budget=budget)))
        self.assertTrue(self.kept(p.KVzipPress(token_budget=OPENING + 3))[..., :OPENING].all())

    def test_extra_room_bounds_the_extra_passes_closely(self):
        class Measuring(p.PrefillDecodingPress):
            def finish(self, context):
                context.replay = replays[0] = MeasuredReplay(context.replay)
                super().finish(context)

        replays = {}
        for press, size in itertools.product(
            (
                p.KVzipPress(0.3),
                p.KVzipPress(0.3, chunk_size=50),
                p.KVzipPress(0.3, chunk_size=3, instruction="Say it again, " * 9),
                p.RestoreKVPress(0.3, data=DATA["RestoreKV"]),
                p.ComposedPress([p.KnormPress(0.5), p.KVComposePress(0.3), p.KVComposePress(0.3)]),
            ),
            (20, 60, 110),
        ):
            with self.subTest(press=press, size=size):
                self.kept(Measuring(press), "c" * size)
                passing, staying = Measuring(press).extra_room(OPENING + size)
                self.assertIn(passing + len(SUFFIX) - max(replays[0].probed), range(OPENING + 3))
                self.assertEqual(staying, replays[0].appended)

    def test_a_press_that_evicts_nothing_needs_no_room(self):
        for target in {}, {"token_budget": 100}:
            for press in [*whole_model_presses(**target), p.KVComposePress(**target)]:
                self.assertEqual(press.extra_room(100), (0, 0), press)
