import collections
import contextlib

import numpy as np

import fastdeploy_ops as ops
from fastdeploy_ops.cache import OutOfBlocksError, PagedCache
from unittests.support import paged
from unittests.support.places import (
    BFLOAT16,
    PlaceCase,
    assert_same_bits,
    f32,
    gpu_only,
    i32,
    i64,
    offsets,
    to_numpy,
)

LAYERS, HEADS, GROUP, SIZE, BLOCK, SLOTS, LONGEST = 2, 2, 2, 64, 16, 4, 600
ANGLES = np.arange(LONGEST)[:, None] * 0.7 ** np.arange(SIZE // 2)
COS, SIN = f32(np.cos(ANGLES)), f32(np.sin(ANGLES))


class DenseCache:
    """The same behaviour without blocks: each head is an array of tokens, each a key and a value."""

    def __init__(self, quantized):
        self.quantized = quantized
        self.tokens = {head: np.zeros((0, 2, SIZE), BFLOAT16) for head in np.ndindex(SLOTS, LAYERS, HEADS)}
        self.packed = np.zeros((SLOTS, LAYERS, HEADS), int)

    def lengths(self, slot):
        return np.array([[len(self.tokens[slot, layer, h]) for h in range(HEADS)] for layer in range(LAYERS)])

    def step(self, counts, inputs, positions):
        out = np.zeros((LAYERS, len(positions), HEADS, GROUP, SIZE))
        for slot, run in enumerate(paged.runs_of(offsets(counts), len(positions))):
            lengths = self.lengths(slot)
            packs = self.quantized and (not lengths.any() or (lengths - self.packed[slot]).max() >= 127)
            for layer, head in np.ndindex(LAYERS, HEADS if run else 0):
                q, k, v = (x[run].reshape(len(run), HEADS, -1, SIZE)[:, head] for x in inputs[layer])
                q, k = (paged.rotate(x, COS[positions[run]], SIN[positions[run]]) for x in (q, k))
                tokens = np.concatenate([self.tokens[slot, layer, head], np.hstack([k, v])])
                out[layer, run, head] = paged.attend(q, tokens[:, 0], tokens[:, 1], lengths[layer, head])
                if packs:
                    first, self.packed[slot, layer, head] = self.packed[slot, layer, head], len(tokens)
                    tokens[first:] = paged.round_trip(tokens[first:])
                self.tokens[slot, layer, head] = tokens
        return out.reshape(LAYERS, len(positions), HEADS * GROUP * SIZE)

    def fork(self, source, target):
        self.packed[target] = self.packed[source]
        for head in np.ndindex(LAYERS, HEADS):
            self.tokens[(target, *head)] = self.tokens[(source, *head)]

    def compact(self, layer, keep, slot=None):
        for (row, head), _ in np.ndenumerate(np.zeros(keep.shape[:2])):
            own = row + (slot or 0), layer, head
            marks = np.append(keep[row, head], np.ones(LONGEST, bool))[: len(self.tokens[own])]
            self.tokens[own], self.packed[own] = self.tokens[own][marks], marks[: self.packed[own]].sum()

    def write_keys(self, slot, layer, keys):
        for head in range(HEADS):
            tokens, packed = self.tokens[slot, layer, head].copy(), self.packed[slot, layer, head]
            tokens[:, 0] = keys[head, : len(tokens)]
            tokens[:packed, 0] = paged.round_trip(tokens[:packed, 0])
            self.tokens[slot, layer, head] = tokens

    def truncate(self, slot, lengths):
        self.packed[slot] = np.minimum(self.packed[slot], lengths)
        for head, length in np.ndenumerate(np.broadcast_to(lengths, (LAYERS, HEADS))):
            self.tokens[(slot, *head)] = self.tokens[(slot, *head)][:length]


class TestPagedCache(PlaceCase):
    def start(self, blocks, packed_blocks=0, shape=None):
        self.pools = [
            self.tensor(np.full(shape or (blocks, BLOCK, SIZE), np.nan, BFLOAT16)) for _ in range(2)
        ]
        sizes = {"layers": LAYERS, "kv_heads": HEADS, "slots": SLOTS, "max_length": LONGEST}
        self.cache = PagedCache(*self.pools, **sizes, packed_blocks=packed_blocks)
        self.dense, self.angles = DenseCache(packed_blocks > 0), (self.tensor(COS), self.tensor(SIN))

    def inputs(self, tokens):
        widths = (HEADS * GROUP * SIZE, HEADS * SIZE, HEADS * SIZE)
        draw = self.rng.standard_normal
        layers = [[draw((tokens, width)).astype(BFLOAT16) for width in widths] for _ in range(LAYERS)]
        return layers, self.rng.integers(0, LONGEST, tokens)

    def step(self, *counts, fails_after=None):
        inputs, positions = self.inputs(sum(counts))
        with self.cache.step(counts):
            outs = []
            for layer in range(LAYERS):
                tensors = map(self.tensor, (*inputs[layer], positions))
                outs.append(to_numpy(self.cache.attend(layer, *tensors, *self.angles)))
                if layer == fails_after:
                    raise KeyboardInterrupt
        paged.assert_attention_close(np.stack(outs), self.dense.step(counts, inputs, positions))

    def both(self, method, *arguments):
        for cache in (self.cache, self.dense):
            getattr(cache, method)(*arguments)

    def assert_whole(self):
        for slot, layer in np.ndindex(SLOTS, LAYERS):
            np.testing.assert_array_equal(self.cache.lengths(slot), self.dense.lengths(slot))
            read = np.stack([to_numpy(part) for part in self.cache.read(slot, layer)], 2)
            for head in range(HEADS):
                tokens = self.dense.tokens[slot, layer, head]
                assert_same_bits(read[head, : len(tokens)], tokens)

    def test_random_traffic_under_block_pressure(self):
        for blocks, packed_blocks in ((90, 0), (75, 80)):
            self.start(blocks, packed_blocks)
            refused = 0
            for _ in range(250):
                slot, other = self.rng.integers(SLOTS, size=2)
                action = self.rng.choice(
                    ["step", "fail", "fork", "cut", "release"], p=[0.6, 0.1, 0.1, 0.1, 0.1]
                )
                if action == "fork":
                    self.both("fork", slot, other)
                elif action in ("cut", "release"):
                    self.both(
                        "truncate", slot, self.rng.integers(0, 200, (LAYERS, HEADS)) * (action == "cut")
                    )
                else:
                    counts = self.rng.choice([0, 0, 1, 1, 5, 60], SLOTS)
                    try:
                        with contextlib.suppress(KeyboardInterrupt):
                            self.step(*counts, fails_after=0 if action == "fail" else None)
                    except OutOfBlocksError:
                        refused += 1
                self.assert_whole()
            self.assertTrue(5 < refused < 120, refused)
            for slot in range(SLOTS):
                self.cache.release(slot)
            self.assertEqual((self.cache.free_blocks, self.cache.free_packed_blocks), (blocks, packed_blocks))

    def test_random_compaction_of_shared_blocks_under_pressure(self):
        for blocks, packed_blocks in ((70, 0), (60, 40)):
            self.start(blocks, packed_blocks)
            refused = collections.Counter()
            for _ in range(250):
                (slot, other), layer = self.rng.integers(SLOTS, size=2), self.rng.integers(LAYERS)
                action = self.rng.choice(
                    ["step", "fork", "one", "all", "keys", "release"], p=[0.35, 0.2, 0.15, 0.1, 0.15, 0.05]
                )
                keep = self.rng.random((SLOTS, HEADS, self.rng.choice([20, 300]))) < self.rng.choice(
                    [0.6, 0.98]
                )
                keys = self.rng.standard_normal((HEADS, self.dense.lengths(slot)[layer].max(), SIZE)).astype(
                    BFLOAT16
                )
                try:
                    if action == "step":
                        self.step(*self.rng.choice([0, 0, 3, 50], SLOTS))
                    elif action == "keys":
                        self.cache.write_keys(slot, layer, self.tensor(keys))
                        self.dense.write_keys(slot, layer, keys)
                    else:
                        calls = {
                            "fork": ("fork", slot, other),
                            "release": ("truncate", slot, 0),
                            "one": ("compact", layer, keep[:1], slot),
                            "all": ("compact", layer, keep),
                        }
                        self.both(*calls[action])
                except OutOfBlocksError:
                    refused[action] += 1
                self.assert_whole()
            self.assertTrue(refused["keys"] and refused["one"] + refused["all"], refused)
            for slot in range(SLOTS):
                self.cache.release(slot)
            self.assertEqual((self.cache.free_blocks, self.cache.free_packed_blocks), (blocks, packed_blocks))

    def test_blocks_before_the_first_eviction_stay_shared(self):
        self.start(30)
        self.step(80, 0, 0, 0)
        self.both("fork", 0, 1)
        self.both("compact", 1, np.arange(80) != [[[50], [79]]], 1)
        self.assertEqual(self.cache.free_blocks, 10 - 2)
        self.assert_whole()

    def test_a_step_of_one_layer_leaves_the_others(self):
        self.start(99, 99)
        inputs, positions = self.inputs(20)
        tensors = [*map(self.tensor, (*inputs[1], positions)), *self.angles]
        with self.cache.step([0, 20, 0, 0], layer=1):
            self.assertRaisesRegex(ValueError, "'layer'", self.cache.attend, 0, *tensors)
            self.cache.attend(1, *tensors)
        self.assertEqual(self.cache.lengths(1).tolist(), [[0, 0], [20, 20]])
        self.assertEqual(self.cache.bytes_held(1), self.cache.bytes_for([20, 20]))

    def test_evicting_from_one_head_frees_blocks_for_others(self):
        self.start(20)
        self.step(80, 0, 0, 0)
        with self.assertRaisesRegex(OutOfBlocksError, "needs 4 more blocks, and 0 of 20 are free"):
            self.step(0, 1, 0, 0)
        self.both("truncate", 0, [[80, 80], [16, 80]])
        self.assertEqual((self.cache.free_blocks, self.cache.bytes_held(0)), (4, 16 * BLOCK * SIZE * 4))
        self.step(0, 16, 0, 0)
        self.assert_whole()

    def test_only_a_shared_block_that_is_written_is_copied(self):
        self.start(16)
        self.step(40, 0, 0, 0)
        self.both("fork", 0, 2)
        self.assertEqual(self.cache.free_blocks, 4)
        self.step(3, 0, 2, 0)  # One writer copies the last block, and the other keeps it.
        self.assertEqual(self.cache.free_blocks, 0)
        self.assert_whole()

    def test_a_shortage_in_either_pool_changes_neither(self):
        for blocks, packed_blocks, name in ((5, 99, "blocks"), (99, 11, "packed blocks")):
            self.start(blocks, packed_blocks)
            with self.assertRaisesRegex(OutOfBlocksError, f"more {name}"):
                self.step(40, 0, 0, 0)
            self.assertEqual((self.cache.free_blocks, self.cache.free_packed_blocks), (blocks, packed_blocks))

    def test_quantized_tokens_take_four_and_a_half_bits(self):
        self.start(HEADS * 20, LAYERS * HEADS * 20)  # The prefill needs room for one layer only.
        self.step(320, 0, 0, 0)
        self.assertEqual(8 * self.cache.bytes_held(0) / (320 * LAYERS * HEADS * 2 * SIZE), 4.5)

    def test_the_residual_is_packed_when_it_holds_127_tokens(self):
        self.start(40, 60)
        for count, free in ((10, 40), (126, 8), (1, 8), (1, 40), (1, 36)):
            self.step(count, 0, 0, 0)
            self.assertEqual(self.cache.free_blocks, free)
        self.assert_whole()

    def test_fastdeploys_tensors_serve_as_the_pool(self):
        self.start(0, shape=(6, HEADS, BLOCK, SIZE))
        self.step(20, 0, 3, 0)
        self.assertEqual(np.isfinite(f32(to_numpy(self.pools[0]))).sum(), 23 * LAYERS * HEADS * SIZE)

    def test_ops_read_fastdeploys_layout_and_tables(self):
        keys, values = self.rng.standard_normal((2, 5, HEADS, 64, SIZE)).astype(BFLOAT16)
        table, q = i32([[3, 1, -1]]), self.rng.standard_normal((1, HEADS, SIZE)).astype(BFLOAT16)
        pools = (self.tensor(pool).reshape([-1, 64, SIZE]) for pool in (keys, values))
        rest = table[:, None] * HEADS + i32(range(HEADS))[:, None], i32([[99] * HEADS])
        out = ops.paged_attention(
            *map(self.tensor, (q.reshape(1, -1), i32([0, 1]))), *pools, *map(self.tensor, rest)
        )
        for head, got in enumerate(to_numpy(out).reshape(HEADS, SIZE)):
            tokens = (pool[[3, 1], head].reshape(-1, SIZE) for pool in (keys, values))
            paged.assert_attention_close(got, paged.attend(q[:, [head]], *tokens, 99)[0, 0])

    @gpu_only
    def test_a_captured_step_follows_the_cache(self):
        for packed_blocks in (0, 99):
            self.start(99, packed_blocks)
            self.step(5, 0, 20, 0)
            self.step(120, 0, 0, 0)
            inputs, positions = self.inputs(SLOTS)
            tensors = [list(map(self.tensor, (*layer, positions))) for layer in inputs]
            with contextlib.suppress(KeyboardInterrupt), self.cache.step([1] * SLOTS):
                with self.capture() as graph:
                    outs = [self.cache.attend(i, *tensors[i], *self.angles) for i in range(LAYERS)]
                raise KeyboardInterrupt  # A capture runs nothing, so its step is undone.
            for counts in [[1, 0, 1, 0], [1, 2, 0, 1]] * 8:
                with self.cache.step(counts):
                    graph.replay()
                expected = self.dense.step(counts, inputs, positions)
                paged.assert_attention_close(np.stack([to_numpy(out) for out in outs]), expected)

    def test_a_missing_block_is_an_error(self):
        self.start(99)
        self.step(40, 3, 0, 0)
        ops.assign_cache_blocks(self.cache._plain.layers[1][2], self.tensor(i64([1])), self.tensor(i32([-1])))
        self.step(0, 1, 0, 0)
        with self.assertRaisesRegex(RuntimeError, "got 1 missing blocks"), self.cache.step([1, 1, 0, 0]):
            pass
        self.assertEqual([self.cache.lengths(slot).max() for slot in (0, 1)], [40, 4])

    def test_bad_arguments_are_named(self):
        self.start(99)
        self.step(10, 0, 0, 0)
        pool, sizes = self.pools[0], {"layers": 1, "kv_heads": 1, "slots": 1, "max_length": 9}
        odd, narrow, ints = (
            self.tensor(x) for x in (f32(np.ones((1, 24, 64))), f32(np.ones((1, 16, 8))), i64([[[1]]]))
        )
        for call, pattern in (
            (lambda: self.step(1, 1), "'counts': expected 4 integers"),
            (lambda: self.step(2, -1, 0, 0), "'counts': expected 4 integers, 0 or more"),
            (lambda: self.step(591, 0, 0, 0), "'counts': expected at most 590 for slot 0"),
            (lambda: self.cache.release(-1), "release: argument 'slot': expected an integer from 0 to 3"),
            (lambda: self.cache.fork(0, 4), "'target'"),
            (lambda: self.cache.read(0, 2), "'layer'"),
            (lambda: self.cache.truncate(0, [1, 2, 3]), "'lengths'"),
            (lambda: self.cache.truncate(0, -1), "'lengths'"),
            (lambda: self.cache.compact(0, np.ones((1, HEADS, 9), bool)), r"'keep'.*\[4, 2, N\]"),
            (lambda: self.cache.compact(0, np.ones((1, HEADS, 9)), 0), "'keep': expected dtype bool"),
            (lambda: self.cache.write_keys(0, 0, odd), r"'keys'.*\[2, 10, 64\]"),
            (lambda: PagedCache(pool, odd, **sizes), "'value_cache'"),
            (lambda: PagedCache(odd, odd, **sizes), "power of two"),
            (lambda: PagedCache(ints, ints, **sizes), "dtype"),
            (
                lambda: PagedCache(narrow, self.tensor(narrow.numpy()), **sizes, packed_blocks=1),
                "multiple of 64",
            ),
            (lambda: PagedCache(pool, pool, **sizes), "'value_cache': expected a tensor of its own"),
            (lambda: PagedCache(pool[:3], pool[2:5], **sizes), "'value_cache': expected a tensor of its own"),
            (lambda: PagedCache(pool[2:5], pool[:3], **sizes), "'value_cache': expected a tensor of its own"),
            (lambda: PagedCache(*self.pools, **sizes | {"slots": 0}), "'slots'"),
        ):
            with self.subTest(pattern), self.assertRaisesRegex(ValueError, f"^PagedCache.*{pattern}.*, got "):
                call()
        inputs, positions = self.inputs(1)
        tensors = [*map(self.tensor, (*inputs[0], positions)), *self.angles]
        self.assertRaisesRegex(RuntimeError, "inside `with", self.cache.attend, 0, *tensors)
        with self.assertRaisesRegex(ValueError, "step's 2 tokens"), self.cache.step([2, 0, 0, 0]):
            self.cache.attend(0, *tensors)
        with self.assertRaisesRegex(RuntimeError, "between steps"), self.cache.step([2, 0, 0, 0]):
            self.cache.release(0)
        self.assert_whole()
