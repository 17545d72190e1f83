"""Cases for compressing one layer in bfloat16 at ratio 0.5, and for decoding afterwards."""

from collections.abc import Callable, Iterator
from functools import partial

import numpy as np
import paddle
from paddle import Tensor

import fastdeploy_ops as ops
from benchmarks.attention import fits
from benchmarks.kv_cache import pool_for, rope_tables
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
from benchmarks.support.timing import Call, on_gpu
from fastdeploy_ops import presses
from fastdeploy_ops.cache import PagedCache

TOKENS = CONTEXTS[-1]
_KEY_BYTES = KV_HEADS * TOKENS * 2 * HEAD_SIZE


def select(score: Callable[[], Tensor], lens: Tensor, counts: Tensor) -> Tensor:
    return ops.select_per_head(score(), lens, counts)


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
    for name, (score, reads) in scorers.items():
        choose = partial(select, score, lens, counts)
        stages: dict[str, Call] = {
            "score": score,
            "select": choose,
            "compact": partial(compress, cache, choose),
        }
        size = (reads + 2) * _KEY_BYTES
        yield Case(compress, f"{name}, {TOKENS} tokens", (cache, choose), size, reset=reset, stages=stages)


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
        )


def press_compress(cache: PagedCache, press: presses.Press, q: Tensor) -> None:
    model = presses.ModelInfo(frequencies=0.8 ** np.arange(HEAD_SIZE // 2))
    press.compress(presses.Context(cache, 1, model), 0, q)


def press_calls(batch: int) -> Iterator[Case]:
    """The call that users make, with its work on the host. Slot 1 starts as a fork of the whole layer."""
    if batch > 1 or not on_gpu():
        return
    blocks = 2 * KV_HEADS * TOKENS // BLOCK_SIZE
    pools = (paddle.empty([blocks, BLOCK_SIZE, HEAD_SIZE], "bfloat16") for _ in range(2))
    cache = PagedCache(*pools, layers=1, kv_heads=KV_HEADS, slots=2, max_length=TOKENS)
    kv = normal(TOKENS, KV_HEADS * HEAD_SIZE)
    with cache.step([TOKENS, 0]):
        cache.attend(0, kv, kv, kv, tensor(range(TOKENS), "int64"), *rope_tables(TOKENS))
    q = normal(SNAP_WINDOW, QUERY_HEADS * HEAD_SIZE)
    for name in ("Knorm", "KeyDiff", "StreamingLLM", "SnapKV", "TOVA"):
        press = getattr(presses, f"{name}Press")(0.5)
        case = Case(press_compress, f"{name}, {TOKENS} tokens", (cache, press, q), capturable=False)
        case.reset = partial(cache.fork, 0, 1)
        yield case


GROUPS = (compression, press_calls, decode_after_compression)
