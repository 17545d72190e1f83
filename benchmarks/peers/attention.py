"""This rival is FlashInfer's paged decode."""

from collections.abc import Iterator
from functools import partial

import flashinfer
import torch

from benchmarks.peers import TIMER, Call
from benchmarks.support.inputs import (
    BLOCK_SIZE,
    CONTEXTS,
    HEAD_SIZE,
    KV_HEADS,
    QUERY_HEADS,
)


def cases(batch: int) -> Iterator[tuple[str, str, Call]]:
    normal = partial(torch.randn, device="cuda", dtype=torch.bfloat16)
    integers = partial(torch.tensor, device="cuda", dtype=torch.int32)
    for context in CONTEXTS if batch <= 128 else CONTEXTS[:1]:
        held = context // BLOCK_SIZE
        scratch = torch.zeros(1 << 28, device="cuda", dtype=torch.uint8)
        wrapper = flashinfer.BatchDecodeWithPagedKVCacheWrapper(
            scratch, "HND", use_tensor_cores=True, backend="fa2"
        )
        tables = (
            range(0, (batch + 1) * held, held),
            torch.randperm(batch * held).tolist(),
            [BLOCK_SIZE] * batch,
        )
        sizes = QUERY_HEADS, KV_HEADS, HEAD_SIZE, BLOCK_SIZE
        wrapper.plan(*map(integers, tables), *sizes, q_data_type=torch.bfloat16, kv_data_type=torch.bfloat16)
        q = normal(batch, QUERY_HEADS, HEAD_SIZE)
        pool = normal(batch * held, 2, KV_HEADS, BLOCK_SIZE, HEAD_SIZE)
        call = TIMER.with_cold([partial(wrapper.run, q, pool)], [pool], pool.nbytes)
        yield f"paged_attention, decode, {context} tokens", "FlashInfer", call
