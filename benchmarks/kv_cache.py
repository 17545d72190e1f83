"""These cases time writes to a paged cache, in bfloat16. Blocks lie in the pool in random order."""

from collections.abc import Iterator
from typing import Any

import numpy as np
import paddle
from numpy.typing import NDArray

import fastdeploy_ops as ops
from benchmarks.support.case import Case, normal, tensor
from benchmarks.support.inputs import BLOCK_SIZE, CONTEXTS, HEAD_SIZE, KV_HEADS, QUERY_HEADS
from fastdeploy_ops.cache import PagedCache

_DISTINCT_BLOCKS = 64


def rope_tables(positions: int) -> tuple[paddle.Tensor, paddle.Tensor]:
    angles = np.arange(positions)[:, None] * 0.8 ** np.arange(HEAD_SIZE // 2)
    return tensor(np.cos(angles), "float32"), tensor(np.sin(angles), "float32")


def pool_for(lengths: NDArray[Any], packed: bool = False) -> list[paddle.Tensor]:
    """Return the ops' four arguments for heads of these lengths, with room for a step."""
    held = lengths // BLOCK_SIZE + 1
    used = np.arange(held.max()) < held[..., None]
    tables = np.full(used.shape, -1)
    blocks = _DISTINCT_BLOCKS + int(held.sum())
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
    targets = tables[used]
    copy = ops.copy_packed_blocks if packed else ops.copy_cache_blocks
    copy(pools[0], pools[1], tensor(targets % _DISTINCT_BLOCKS), tensor(targets))
    return [*pools, tensor(tables), tensor(lengths)]


def cache_writes(batch: int) -> Iterator[Case]:
    for run in (1, CONTEXTS[0]) if batch == 1 else (1,):
        tokens = batch * run
        variant = "decode" if run == 1 else f"prefill, {run} tokens"
        q = normal(tokens, QUERY_HEADS * HEAD_SIZE)
        kv = normal(tokens, KV_HEADS * HEAD_SIZE)
        *pools, _ = pool_for(np.full((batch, KV_HEADS), run))
        cache = tensor(np.arange(batch + 1) * run), *pools, tensor(np.zeros((batch, KV_HEADS)))
        arguments = q, kv, kv, tensor(range(tokens), "int64"), *rope_tables(tokens), *cache
        yield Case(
            ops.rope_and_cache, variant, arguments, tokens * 4 * (QUERY_HEADS + 2 * KV_HEADS) * HEAD_SIZE
        )


def paged_cache_step(cache: PagedCache, counts: NDArray[Any]) -> None:
    with cache.step(counts):
        pass


def cache_steps(batch: int) -> Iterator[Case]:
    """Time a decode step's bookkeeping, where one slot in 64 needs new blocks. Nothing reads the pools."""
    layers, longest = 32, CONTEXTS[0]
    shape = [batch * layers * KV_HEADS * longest // BLOCK_SIZE, BLOCK_SIZE, 2]
    pools = (paddle.empty(shape, "bfloat16") for _ in range(2))
    cache = PagedCache(*pools, layers=layers, kv_heads=KV_HEADS, slots=batch, max_length=longest)
    paged_cache_step(cache, 1 + np.arange(batch) % BLOCK_SIZE)
    yield Case(paged_cache_step, f"{layers} layers", (cache, np.ones(batch, int)), capturable=False)


GROUPS = (cache_writes, cache_steps)
