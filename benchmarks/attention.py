"""These cases time attention over a paged cache, in bfloat16. Blocks lie in the pool in random order."""

from collections.abc import Iterator
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

import fastdeploy_ops as ops
from benchmarks.kv_cache import pool_for, rope_tables
from benchmarks.model import MLP_WIDTH
from benchmarks.support.case import Case, normal, tensor
from benchmarks.support.inputs import (
    BLOCK_SIZE,
    CHUNK,
    CONTEXTS,
    HEAD_SIZE,
    KV_HEADS,
    QUERY_HEADS,
    VOCAB,
    logits,
)
from benchmarks.support.timing import on_gpu

LAYERS = 32
_PLAIN_BYTES = 4 * HEAD_SIZE
_PACKED_BYTES = HEAD_SIZE * 9 // 8


def fits(tokens: int, batch: int) -> bool:
    return batch * tokens <= (128 * 32_768 if on_gpu() else 32_768)


def attention(variant: str, lengths: NDArray[Any], run: int = 1, packed: bool = False) -> Case:
    """`lengths` counts each slot's `run` new tokens."""
    batch = len(lengths)
    keywords = dict[str, Any](max_query_len=run)
    residual = np.full_like(lengths, BLOCK_SIZE) if packed else lengths
    if packed:
        names = "packed_codes", "packed_ranges", "packed_tables", "packed_lens"
        keywords |= zip(names, pool_for(lengths - residual, packed=True), strict=True)
    q = normal(batch * run, QUERY_HEADS * HEAD_SIZE)
    starts = tensor(np.arange(batch + 1) * run)
    *pools, _ = pool_for(residual)
    size = int((residual * _PLAIN_BYTES + (lengths - residual) * _PACKED_BYTES).sum())
    arguments = q, starts, *pools, tensor(residual - run)
    # A whole prompt's keys have just been written.
    cached = [*pools[:2], *(keywords[name] for name in ("packed_codes", "packed_ranges") if packed)]
    cold = cached if lengths.max() > run else []
    return Case(ops.paged_attention, variant, arguments, size, keywords=[keywords], cold=cold)


def decode_attention(batch: int) -> Iterator[Case]:
    for context in (tokens for tokens in CONTEXTS if fits(tokens, batch)):
        even = np.full((batch, KV_HEADS), context)
        shares = np.random.default_rng(0).exponential(size=even.shape) + 0.05
        yield attention(f"decode, {context} tokens", even)
        yield attention(f"decode, {context} tokens, ragged", (context * shares / shares.mean()).astype(int))
        yield attention(f"decode, {context} tokens, 4-bit", even, packed=True)
        yield attention(f"3 guesses, {context} tokens", even, run=4)


def prefill_attention(batch: int) -> Iterator[Case]:
    long = CONTEXTS[-1]
    for tokens in (tokens for tokens in CONTEXTS if batch * tokens <= (long if on_gpu() else CONTEXTS[0])):
        yield attention(f"prefill, {tokens} tokens", np.full((batch, KV_HEADS), tokens), tokens)
    if batch == 1 and on_gpu():
        yield attention("prefill, 512 tokens", np.full((1, KV_HEADS), 512), 512)
        for run in (CHUNK, 64):
            yield attention(f"a chunk of {run}, {long} tokens", np.full((1, KV_HEADS), long), run)


def decode_step(calls: list[Any]) -> None:
    for call in calls:
        call()


def whole_decode_step(batch: int) -> Iterator[Case]:
    """Time an 8B model's step without its GEMMs and norms. Each layer has a pool, so none stays in L2."""
    context = CONTEXTS[0]
    if batch > (32 if on_gpu() else 1):
        return
    ones = tensor([1] * batch)
    starts = tensor(range(batch + 1))
    positions = tensor([context] * batch, "int64")
    q = normal(batch, QUERY_HEADS * HEAD_SIZE)
    kv = normal(batch, KV_HEADS * HEAD_SIZE)
    gate_up = normal(batch, 2 * MLP_WIDTH)
    cos, sin = rope_tables(context + 1)
    ids = tensor([[5]] * batch, "int64")
    idle = tensor([0] * batch)
    calls: list[Any] = [partial(ops.speculate_pre_process, batch, ids, ones, ids, idle, ones)]
    for _ in range(LAYERS):
        cache = pool_for(np.full((batch, KV_HEADS), context))
        calls += [
            partial(ops.rope_and_cache, q, kv, kv, positions, cos, sin, starts, *cache),
            partial(ops.paged_attention, q, starts, *cache, max_query_len=1),
            partial(ops.gated_silu, gate_up),
        ]
    scores = tensor(logits("peaked", batch), "bfloat16")
    calls.append(partial(ops.sample_tokens, scores, positions, positions, top_k=50, top_p=0.9))
    size = batch * (LAYERS * KV_HEADS * context * _PLAIN_BYTES + 2 * VOCAB)
    yield Case(decode_step, f"{LAYERS} layers, {context} tokens", (calls,), size)


GROUPS = (decode_attention, prefill_attention, whole_decode_step)
