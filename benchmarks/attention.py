"""Cases for attention over a paged cache, in bfloat16. Blocks lie in the pool in random order."""

from collections.abc import Iterator
from functools import partial
from typing import Any

import numpy as np
import paddle
from numpy.typing import NDArray

import fastdeploy_ops as ops
from benchmarks.case import Case, tensor
from benchmarks.inputs import BLOCK_SIZE, CONTEXTS, HEAD_SIZE, KV_HEADS, QUERY_HEADS, VOCAB, logits
from benchmarks.timing import on_gpu

LAYERS, MLP_WIDTH = 32, 12_288
_DISTINCT_BLOCKS = 64
_PLAIN_BYTES, _PACKED_BYTES = 4 * HEAD_SIZE, HEAD_SIZE * 9 // 8


def normal(*shape: int) -> paddle.Tensor:
    return tensor(np.random.default_rng(0).standard_normal(shape, np.float32), "bfloat16")


def rope_tables(positions: int) -> tuple[paddle.Tensor, paddle.Tensor]:
    angles = np.arange(positions)[:, None] * 0.8 ** np.arange(HEAD_SIZE // 2)
    return tensor(np.cos(angles), "float32"), tensor(np.sin(angles), "float32")


def fits(tokens: int, batch: int) -> bool:
    return batch * tokens <= (128 * 32_768 if on_gpu() else 32_768)


def pool_for(lengths: NDArray[Any], packed: bool = False) -> list[paddle.Tensor]:
    """The ops' four arguments for heads of these lengths, with room for a step."""
    held = lengths // BLOCK_SIZE + 1
    used = np.arange(held.max()) < held[..., None]
    tables, blocks = np.full(used.shape, -1), _DISTINCT_BLOCKS + int(held.sum())
    tables[used] = np.random.default_rng(0).permutation(np.arange(_DISTINCT_BLOCKS, blocks))
    shape = _DISTINCT_BLOCKS, BLOCK_SIZE
    patterns = [normal(*shape, HEAD_SIZE)] * 2
    if packed:
        codes = np.random.default_rng(0).integers(2**31, size=(*shape, HEAD_SIZE // 4))
        patterns = [tensor(codes), tensor(np.resize([0.3, -2.25], (*shape, HEAD_SIZE // 16)), "bfloat16")]
    # Uploading gigabytes is slow, so the device repeats a few blocks.
    pools = [paddle.empty([blocks, *pattern.shape[1:]], pattern.dtype) for pattern in patterns]
    for pool, pattern in zip(pools, patterns, strict=True):
        pool[:_DISTINCT_BLOCKS].copy_(pattern, True)  # type: ignore[call-arg]
    targets, copy = tables[used], ops.copy_packed_blocks if packed else ops.copy_cache_blocks
    copy(pools[0], pools[1], tensor(targets % _DISTINCT_BLOCKS), tensor(targets))
    return [*pools, tensor(tables), tensor(lengths)]


def attention(variant: str, lengths: NDArray[Any], run: int = 1, packed: bool = False) -> Case:
    """`lengths` counts each slot's `run` new tokens."""
    batch, keywords = len(lengths), dict[str, Any](max_query_len=run)
    residual = np.full_like(lengths, BLOCK_SIZE) if packed else lengths
    if packed:
        names = "packed_codes", "packed_ranges", "packed_tables", "packed_lens"
        keywords |= zip(names, pool_for(lengths - residual, packed=True), strict=True)
    q, starts = normal(batch * run, QUERY_HEADS * HEAD_SIZE), tensor(np.arange(batch + 1) * run)
    *pools, _ = pool_for(residual)
    size = int((residual * _PLAIN_BYTES + (lengths - residual) * _PACKED_BYTES).sum())
    return Case(
        ops.paged_attention, variant, (q, starts, *pools, tensor(residual - run)), size, keywords=[keywords]
    )


def decode_attention(batch: int) -> Iterator[Case]:
    for context in (tokens for tokens in CONTEXTS if fits(tokens, batch)):
        even = np.full((batch, KV_HEADS), context)
        shares = np.random.default_rng(0).exponential(size=even.shape) + 0.05
        yield attention(f"decode, {context} tokens", even)
        yield attention(f"decode, {context} tokens, ragged", (context * shares / shares.mean()).astype(int))
        yield attention(f"decode, {context} tokens, 4-bit", even, packed=True)
        yield attention(f"3 guesses, {context} tokens", even, run=4)


def prefill_attention(batch: int) -> Iterator[Case]:
    if batch <= (8 if on_gpu() else 1):
        yield attention(
            f"prefill, {CONTEXTS[0]} tokens", np.full((batch, KV_HEADS), CONTEXTS[0]), CONTEXTS[0]
        )


def cache_writes(batch: int) -> Iterator[Case]:
    for run in (1, CONTEXTS[0])[: 1 + (batch == 1)]:
        tokens, variant = batch * run, "decode" if run == 1 else f"prefill, {run} tokens"
        q, kv = normal(tokens, QUERY_HEADS * HEAD_SIZE), normal(tokens, KV_HEADS * HEAD_SIZE)
        *pools, _ = pool_for(np.full((batch, KV_HEADS), run))
        cache = tensor(np.arange(batch + 1) * run), *pools, tensor(np.zeros((batch, KV_HEADS)))
        arguments = q, kv, kv, tensor(range(tokens), "int64"), *rope_tables(tokens), *cache
        yield Case(
            ops.rope_and_cache, variant, arguments, tokens * 4 * (QUERY_HEADS + 2 * KV_HEADS) * HEAD_SIZE
        )
        yield Case(ops.gated_silu, variant, (normal(tokens, 2 * MLP_WIDTH),), tokens * 6 * MLP_WIDTH)


def decode_step(calls: list[Any]) -> None:
    for call in calls:
        call()


def whole_decode_step(batch: int) -> Iterator[Case]:
    """All of an 8B model's step but its products and norms. Each layer has a pool, so none stays in L2."""
    context = CONTEXTS[0]
    if batch > (32 if on_gpu() else 1):
        return
    ones, starts = tensor([1] * batch), tensor(range(batch + 1))
    positions = tensor([context] * batch, "int64")
    q, kv, gate_up = (
        normal(batch, QUERY_HEADS * HEAD_SIZE),
        normal(batch, KV_HEADS * HEAD_SIZE),
        normal(batch, 2 * MLP_WIDTH),
    )
    cos, sin = rope_tables(context + 1)
    ids, idle = tensor([[5]] * batch, "int64"), tensor([0] * batch)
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


GROUPS = (decode_attention, prefill_attention, cache_writes, whole_decode_step)
