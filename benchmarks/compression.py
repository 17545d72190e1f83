"""Cases for compressing one layer in bfloat16 at ratio 0.5, and for decoding afterwards."""

from collections.abc import Callable, Iterator
from functools import partial

import numpy as np
from paddle import Tensor

import fastdeploy_ops as ops
from benchmarks.attention import fits
from benchmarks.kv_cache import pool_for
from benchmarks.support.case import Case, normal, tensor
from benchmarks.support.inputs import (
    BLOCK_SIZE,
    CONTEXTS,
    HEAD_SIZE,
    KV_HEADS,
    QUERY_HEADS,
    SINKS,
    SNAP_KERNEL,
    SNAP_WINDOW,
)
from benchmarks.support.timing import Call
from fastdeploy_ops._ops import internal

TOKENS = CONTEXTS[-1]
_KEY_BYTES = KV_HEADS * TOKENS * 2 * HEAD_SIZE


def select(score: Callable[[], Tensor], lens: Tensor, counts: Tensor) -> Tensor:
    return ops.select_per_head(score(), lens, counts)


def share(score: Callable[[], Tensor], lens: Tensor, safe: Tensor, budgets: Tensor) -> Tensor:
    scores = score()
    return ops.select_across_heads(scores, lens, budgets, forced=ops.select_per_head(scores, lens, safe))


def compress(cache: tuple[Tensor, Tensor, Tensor, Tensor], choose: Callable[[], Tensor]) -> None:
    ops.compact_cache(*cache, choose())


def compression(batch: int) -> Iterator[Case]:
    """Each call starts from the whole cache again: a compacted one would have fewer tokens to move."""
    if batch > 1:
        return
    blocks = KV_HEADS * TOKENS // BLOCK_SIZE
    keys, values = (normal(2 * blocks, BLOCK_SIZE, HEAD_SIZE) for _ in range(2))
    reset = partial(
        ops.copy_cache_blocks, keys, values, tensor(range(blocks, 2 * blocks)), tensor(range(blocks))
    )
    tables = tensor(np.random.default_rng(0).permutation(blocks).reshape(1, KV_HEADS, -1))
    lens = tensor([[TOKENS] * KV_HEADS])
    counts = tensor([[TOKENS // 2] * KV_HEADS])
    cache = (keys, values, tables, lens)
    window = ops.window_attention_scores
    snap, last = (normal(1, rows, QUERY_HEADS * HEAD_SIZE) for rows in (SNAP_WINDOW, 1))
    # With how often the mathematics must read the keys. The survivors are then read and written.
    scorers: dict[str, tuple[Callable[[], Tensor], int]] = {
        "Knorm": (partial(ops.knorm_scores, *cache, TOKENS), 1),
        "KeyDiff": (partial(ops.keydiff_scores, *cache, TOKENS), 2),
        "StreamingLLM": (partial(ops.streaming_scores, lens, counts, TOKENS, SINKS), 0),
        "SnapKV": (partial(window, snap, *cache, TOKENS, SNAP_KERNEL), 1),
        "TOVA": (partial(window, last, *cache, TOKENS, 1, across_heads=True), 1),
    }
    scorers["AdaKV(SnapKV)"] = scorers["SnapKV"]
    shares = tensor([[TOKENS // 10] * KV_HEADS]), tensor([KV_HEADS * TOKENS // 2], "int64")
    for name, (score, reads) in scorers.items():
        choose = (
            partial(share, score, lens, *shares) if "AdaKV" in name else partial(select, score, lens, counts)
        )
        stages: dict[str, Call] = {
            "score": score,
            "select": choose,
            "compact": partial(compress, cache, choose),
        }
        size = (reads + 2) * _KEY_BYTES
        yield Case(compress, f"{name}, {TOKENS} tokens", (cache, choose), size, reset=reset, stages=stages)
    for block_size in (128, 2048):
        rounds = TOKENS // 2 // block_size
        arguments = *cache, TOKENS, counts, TOKENS // 2, block_size, rounds
        variant = f"blocks of {block_size}, {TOKENS} tokens"
        yield Case(internal.keydiff_rounds, variant, arguments, rounds * _KEY_BYTES // 2)


def decode_after_compression(batch: int) -> Iterator[Case]:
    """The heads' scores differ by enough that AdaKV leaves them from a fifth of the mean to twice it."""
    if not fits(TOKENS, batch):
        return
    rng = np.random.default_rng(0)
    lengths = np.full((batch, KV_HEADS), TOKENS)
    scores = tensor(
        rng.standard_normal((*lengths.shape, TOKENS), np.float32) + rng.normal(size=(*lengths.shape, 1)),
        "float32",
    )
    q = normal(batch, QUERY_HEADS * HEAD_SIZE)
    starts = tensor(range(batch + 1))
    keys, values, tables, lens = pool_for(lengths)
    whole = partial(ops.paged_attention, q, starts, keys, values, tables, lens, max_query_len=1)
    safe = ops.select_per_head(scores, lens, tensor(lengths // 10))
    for name, keep in (
        ("even", ops.select_per_head(scores, lens, tensor(lengths // 2))),
        ("AdaKV", ops.select_across_heads(scores, lens, tensor(lengths.sum(1) // 2, "int64"), forced=safe)),
    ):
        arguments = q, starts, keys, values, tables, ops.compact_cache(keys, values, tables, lens, keep)
        variant = f"decode, half of {TOKENS} tokens, {name}"
        yield Case(
            ops.paged_attention,
            variant,
            arguments,
            batch * _KEY_BYTES,
            {"uncompressed": whole},
            keywords=[{"max_query_len": 1}],
            cold=(keys, values),
        )


GROUPS = (compression, decode_after_compression)
