"""How a loop calls a press: in chunks, in batches, and without the host in the way."""

import itertools
from unittest import mock

import numpy as np
import paddle

from fastdeploy_ops import _ops as ops
from fastdeploy_ops import presses as p
from unittests.support.places import assert_same_bits, f32, to_numpy
from unittests.support.press_case import BLOCKS, HEADS, LAYERS, PressCase
from unittests.support.presses import set_ratio, top


class TestPressCalls(PressCase):
    cards = ()

    def test_chunks_keep_what_a_whole_prefill_keeps(self):
        for press in self.presses():
            set_ratio(press, 0.5)
            with self.subTest(press=press):
                whole = self.press(press)
                inputs, state = self.inputs, [self.read(layer) for layer in range(LAYERS)]
                np.testing.assert_array_equal(self.context.kept_tokens(), whole)
                for told in (True, False):
                    self.start(prompt_tokens=None if told else 90)
                    for start, end in itertools.pairwise([0, 50, 87, 89, 90]):
                        chunk = {layer: [rows[start:end] for rows in own] for layer, own in inputs.items()}
                        self.feed(
                            press, end - start, chunk, last_chunk=end == 90 if told else None, ends=end == 90
                        )
                    for layer, both in enumerate(state):
                        assert_same_bits(np.array(self.read(layer)), np.array(both))

    def test_an_unannounced_second_chunk_is_refused(self):
        presses = (
            p.KnormPress(0.5),
            p.SnapKVPress(token_budget=128),
            p.PrefillDecodingPress(p.KnormPress(0.5), p.DecodingPress(p.KnormPress())),
        )
        for press in presses:
            self.start()
            self.feed(press, 100)
            self.feed(press, 1)
            self.assertRaisesRegex(
                ValueError, "'last_chunk': expected False for each .* 100 more", self.feed, press, 100
            )
        self.assertRaisesRegex(ValueError, "100 more", presses[0].compress, self.context, 0)

    def test_contradictions_are_refused(self):
        press = p.KnormPress(0.5)
        self.start()
        self.feed(press, 30, last_chunk=False, ends=False)
        self.assertRaisesRegex(
            ValueError, "finish: expected a call after the last chunk", press.finish, self.context
        )
        self.assertRaisesRegex(ValueError, "has had a chunk", press.compress, self.context, 0)
        self.assertRaisesRegex(TypeError, "'last_chunk'", press.compress, self.context, 0, last_chunk="yes")
        self.feed(press, 30, last_chunk=True, ends=True)
        self.feed(press, 5)
        self.assertTrue((self.cache.lengths(1) == 35).all())
        self.assertRaisesRegex(ValueError, "has ended", self.feed, press, 5, last_chunk=True)
        self.start(prompt_tokens=40)
        self.assertRaisesRegex(ValueError, "40 tokens, not 30", self.feed, press, 30, last_chunk=True)

    def test_a_blockwise_prefill_never_holds_more_than_its_limit(self):
        press = p.BlockPress(p.KnormPress(token_budget=20), 12, blockwise_prefill=True)
        self.start()
        norms = []
        for count in (32, 12, 5, 7, 12, 3):
            keys = f32(self.feed(press, count, last_chunk=count == 3, ends=count == 3)[1][0])
            self.assertLessEqual(keys.shape[1], press.prefill_limit(71))
            norms.append(np.linalg.norm(keys[:, -count:], axis=-1))
        np.testing.assert_array_equal(self.context.kept_tokens()[1], top(-np.hstack(norms), 20))
        self.start()
        by_ratio = p.BlockPress(p.KnormPress(0.5), blockwise_prefill=True)
        self.assertRaisesRegex(ValueError, "'prompt_tokens'", self.feed, by_ratio, 9, last_chunk=False)

    def test_a_batch_is_one_call_of_each_kernel(self):
        presses = (
            p.KeyDiffPress(0.5),
            p.TOVAPress(0.3),
            p.AdaKVPress(p.PyramidKVPress(0.5, 8)),
            p.CURPress(0.5),
        )
        for press, quantized in itertools.product(presses, (False, True)):
            self.start(quantized, slots=6)
            requests = {}
            for slot, tokens in (4, 70), (0, 33), (2, 90):
                self.context, self.fed = p.Context(self.cache, slot, self.context.model), 0
                self.feed(p.Press(), tokens)
                self.cache.fork(slot, slot + 1)
                requests[slot] = p.Inputs(self.tensor(self.inputs[1][0]))
            alone, together = (
                [p.Context(self.cache, slot + i, self.context.model) for slot in requests] for i in (0, 1)
            )
            for context, inputs in zip(alone, requests.values(), strict=True):
                press.compress(context, 1, *inputs)
            with mock.patch.object(ops, "select_per_head", side_effect=ops.select_per_head) as select:
                press.compress_batch(together, 1, [*requests.values()])
            self.assertEqual(select.call_count, 1 if press.compresses_batches else 3)
            for first, second in zip(alone, together, strict=True):
                np.testing.assert_array_equal(first.kept_tokens(), second.kept_tokens())
                assert_same_bits(*(to_numpy(self.cache.read(own.slot, 1)[1]) for own in (first, second)))
        self.assertRaisesRegex(ValueError, "different slots", press.compress_batch, alone[:1] * 2, 0)

    def test_the_host_reads_only_lengths_and_flags(self):
        for press in self.presses():
            set_ratio(press, 0.5)
            self.start()
            self.feed(p.Press(), 90)
            context, sizes, read = p.Context(self.cache, 1, self.context.model), [], paddle.Tensor.numpy
            with mock.patch.object(paddle.Tensor, "numpy", lambda own: sizes.append(own.size) or read(own)):  # noqa: B023
                for layer, (q, k, _, hidden) in self.inputs.items():
                    press.compress(context, layer, *map(self.tensor, (q, k, hidden)))
                press.finish(context)
            self.assertLessEqual(max(sizes, default=0), HEADS, press)

    def test_a_short_prompt_is_left_whole(self):
        window = p.SnapKVPress(0.5, window_size=20)
        wrappers = (
            p.AdaKVPress,
            p.ChunkPress,
            p.BlockPress,
            p.MergingPress,
            p.CriticalKVPress,
            p.KeyRerotationPress,
        )
        for press in (
            window,
            p.LUKVPress(0.5, window),
            p.DMSPress(window, 9, 0),
            *(kind(window) for kind in wrappers),
        ):
            self.assertTrue(self.press(press, 20).all(), press)
            self.assertFalse(self.press(press, 21).all(), press)

    def test_no_press_empties_a_layer(self):
        presses = [press for press in self.presses() if set_ratio(press, 0.99)] + [
            p.DMSPress(p.KnormPress(), 0, 0),
            p.DuoAttentionPress(1, data={"scores": np.ones((2, 2)), "sink": 0, "recent": 0}),
            p.SimLayerKVPress(0, n_recent=1, n_initial=0),
        ]
        for press, tokens in itertools.product(presses, (2, 9)):
            self.press(press, tokens)
            self.assertTrue(self.cache.lengths(1).any(1).all(), press)
            self.assertLessEqual(self.cache.free_blocks, BLOCKS - LAYERS)

    def test_scores_that_are_all_nan_are_reported(self):
        class Broken(p.ScorerPress):
            def score(self, layer):
                return np.where(np.arange(HEADS)[:, None], np.nan, np.ones(layer.length))

        for press in (
            Broken(0.5),
            p.AdaKVPress(Broken(0.5)),
            p.DMSPress(Broken(), 0),
            p.ChunkKVPress(Broken(0.5)),
        ):
            with self.assertWarnsRegex(
                RuntimeWarning, f"{type(press).__name__}: .* only NaN for a head of slot 1"
            ):
                self.press(press)

    def test_a_users_press_acts_while_decoding(self):
        class DropEverySecondStep(p.Press):
            def after_step(self, layer):
                if layer.next_position % 2:
                    layer.evict(np.tile(np.arange(layer.length) < layer.length - 1, (HEADS, 1)))

        press = DropEverySecondStep()
        self.start()
        for count in (10, 1, 1, 1, 1):
            self.feed(press, count)
        self.assertEqual((press.acts_while_decoding, self.cache.lengths(1).max()), (True, 12))
