"""These tests call presses as a loop does: in chunks, in batches, and without the host in the way."""

import copy
import gc
import itertools
import pickle
import sys
import weakref
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from unittest import mock

import numpy as np
import paddle

from fastdeploy_ops import _ops as ops
from fastdeploy_ops import presses as p
from unittests.support.places import assert_same_bits, f32, to_numpy
from unittests.support.press_case import BLOCKS, DATA, HEADS, LAYERS, PressCase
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
                        chunk = {
                            layer: [rows[start:end] for rows in given] for layer, given in inputs.items()
                        }
                        self.feed(
                            press, end - start, chunk, last_chunk=end == 90 if told else None, ends=end == 90
                        )
                    for layer, both in enumerate(state):
                        assert_same_bits(np.array(self.read(layer)), np.array(both))

    def test_chunks_that_the_loop_does_not_announce_are_refused(self):
        decoding = p.DecodingPress(p.KnormPress())
        presses = p.KnormPress(0.5), decoding, p.PrefillDecodingPress(p.KnormPress(0.5), decoding)
        for press, second_chunk in itertools.product(presses, (1, 30)):
            with self.subTest(press=press, second_chunk=second_chunk):
                self.start()
                self.feed(press, 30, ends=False)
                with self.assertRaisesRegex(ValueError, "compress: expected a call of finish.*last_chunk=F"):
                    self.feed(press, second_chunk, ends=True)
                self.start()
                self.feed(press, 30, ends=True)
                with self.assertRaisesRegex(ValueError, "finish: expected one call.*last_chunk=False"):
                    self.feed(press, second_chunk, ends=True)

    def test_passes_after_finish_are_steps_of_any_length(self):
        class Finishing:
            def finish(self, context):
                self.ends = []

        class Watching(p.Press):
            def finish(self, context):
                self.ends = []

            def after_step(self, layer):
                self.ends.append(layer.next_position)

        class MixedIn(Finishing, Watching):
            pass

        for press in Watching(), MixedIn():
            self.start()
            for count in (30, 1, 12):
                self.feed(press, count)
            self.assertEqual(press.ends, [31, 31, 43, 43])

    def test_a_step_needs_no_inputs(self):
        press, lengths = p.DMSPress(p.KnormPress(), -8, 5, decoding=True), []
        compress = press.compress
        for give in (compress, lambda context, layer, *_: compress(context, layer)):
            self.start()
            with mock.patch.object(press, "compress", give):
                for count in (30, 1, 12):
                    self.feed(press, count)
            lengths.append(self.cache.lengths(1).tolist())
        self.assertEqual(*lengths)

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
            p.SnapKVPress(0.5, 30),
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
                assert_same_bits(
                    *(to_numpy(self.cache.read(context.slot, 1)[1]) for context in (first, second))
                )
        self.assertRaisesRegex(ValueError, "different slots", press.compress_batch, alone[:1] * 2, 0)

    def test_the_host_reads_only_lengths_and_flags(self):
        def record(tensor):
            sizes.append(tensor.size)
            return read(tensor)

        sizes, read = [], paddle.Tensor.numpy
        for press in self.presses():
            set_ratio(press, 0.5)
            self.start()
            self.feed(p.Press(), 90)
            context = p.Context(self.cache, 1, self.context.model)
            with mock.patch.object(paddle.Tensor, "numpy", record):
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


class Counting(p.Press):
    calls = 0

    def __init__(self, keep):
        self.keep, self.seen = keep, []

    def after_prefill(self, layer):
        self.calls += 1
        self.seen.append(self.keep)
        layer.evict(np.tile(np.arange(layer.length) < self.keep, (HEADS, 1)))


class TestSnapshots(PressCase):
    cards = ()

    def test_later_settings_do_not_reach_a_snapshot(self):
        for press in self.presses():
            if set_ratio(press, 0.5):
                with self.subTest(press=press):
                    expected, snapshot = self.press(press, 40), press.snapshot()
                    self.assertIs(press.snapshot(), snapshot)
                    press.token_budget = 3
                    self.assertEqual(press.snapshot().token_budget, 3)
                    np.testing.assert_array_equal(self.press(snapshot, 40), expected)

    def test_lists_of_presses_and_ratios_are_copied(self):
        by_layer = p.PerLayerCompressionPress(p.KnormPress(), [0.5, 0.2])
        press = p.ComposedPress([by_layer])
        snapshot = press.snapshot()
        self.assertIs(press.snapshot(), snapshot)
        by_layer.compression_ratios[0] = 0.9
        self.assertEqual(self.press(press.snapshot(), 40).sum(2).tolist(), [[3, 3], [32, 32]])
        press.presses.append(p.KnormPress(0.5))
        self.assertEqual(len(press.snapshot().presses), 2)
        self.assertEqual(self.press(snapshot, 40).sum(2).tolist(), [[20, 20], [32, 32]])
        by_layer.compression_ratios[0] = 2
        self.assertRaisesRegex(ValueError, "'compression_ratios'.* got 2", press.snapshot)

    def test_a_users_attributes_are_frozen(self):
        @dataclass(slots=True)
        class Outer(p.Press):
            by_name: dict
            size: int

        inner = Counting(5)
        press = Outer({"first": inner}, 1)
        press.method, inner.parent = press.extra_room, press
        snapshot = press.snapshot()
        self.assertIs(press.snapshot(), snapshot)
        press.size, inner.keep = 2, 6
        self.assertEqual((snapshot.size, snapshot.by_name["first"].keep), (1, 5))
        self.assertIs(snapshot.method.__self__, snapshot)

    def test_what_hooks_record_shows_on_the_users_press(self):
        press = Counting(5)
        first = press.snapshot()
        press.keep = 7
        second = press.snapshot()
        self.assertEqual([self.press(one).sum(2).max() for one in (first, second, first)], [5, 7, 5])
        self.assertEqual((press.calls, press.seen, press.keep), (6, [5, 5, 7, 7, 5, 5], 7))
        self.assertIs(press.snapshot(), second)
        press.seen = list(press.seen)
        self.assertIs(press.snapshot().seen, press.seen)

    def test_measured_ratios_show_on_the_users_press(self):
        for press in (
            p.SimLayerKVPress(0.01, n_recent=11),
            p.DMSPress(p.KnormPress(), -8, 5),
            p.DuoAttentionPress(0.5, data=DATA["DuoAttention"]),
        ):
            direct, composed = copy.copy(press), p.ComposedPress([press])
            snapshot = composed.snapshot()
            self.press(direct)
            self.press(snapshot)
            self.assertGreater(press.compression_ratio, 0.2)
            self.assertEqual(press.compression_ratio, direct.compression_ratio)
            self.assertIs(composed.snapshot(), snapshot)

    def test_a_setting_that_a_hook_changes_stays_in_the_snapshot(self):
        press = p.KnormPress(0.5)
        snapshot = press.snapshot()
        snapshot.compression_ratio = 0.1
        self.assertEqual((press.compression_ratio, press.snapshot().compression_ratio), (0.5, 0.5))

    def test_a_patched_method_carries_over(self):
        press = p.KnormPress(token_budget=2)
        with mock.patch.object(press, "score", return_value=np.tile(np.arange(9), (HEADS, 1))):
            patched = press.snapshot()
        self.assertTrue(self.press(patched, 9)[..., -2:].all())
        self.assertFalse(self.press(press.snapshot(), 9)[..., -2:].all())

    def test_a_snapshot_shares_data_pickles_and_needs_no_collector(self):
        press = p.AdaKVPress(p.QFilterPress(0.5, data=DATA["QFilter"]))
        pickled, snapshot = pickle.dumps(press), press.snapshot()
        self.assertIs(snapshot.press.data, press.press.data)
        self.assertEqual(pickle.dumps(press), pickled)
        np.testing.assert_array_equal(self.press(pickle.loads(pickle.dumps(snapshot))), self.press(press))
        references = [weakref.ref(one) for one in (press, press.press, snapshot, snapshot.press)]
        gc.disable()
        self.addCleanup(gc.enable)
        del press, snapshot
        self.assertEqual([reference() for reference in references], [None] * 4)

    def test_threads_get_one_snapshot(self):
        self.addCleanup(sys.setswitchinterval, sys.getswitchinterval())
        sys.setswitchinterval(1e-6)
        press = p.ComposedPress([p.KnormPress(0.5) for _ in range(300)])
        with ThreadPoolExecutor(4) as threads:
            snapshots = list(threads.map(p.Press.snapshot, [press] * 8))
        self.assertEqual(len(set(map(id, snapshots))), 1)
