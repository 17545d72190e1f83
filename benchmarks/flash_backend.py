"""These cases time the ops of FastDeploy's flash backends, with the 8B model's heads."""

from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

import fastdeploy_ops as ops
from benchmarks.append_attention import served
from benchmarks.attention import fits
from benchmarks.support.case import Case, beside_copy, in_order, mover, normal, size_of, tensor
from benchmarks.support.inputs import CONTEXTS, HEAD_SIZE, KV_HEADS, QUERY_HEADS

_PROMPT = 16


def flash_steps(batch: int) -> Iterator[Case]:
    op: Callable[..., Any]
    arguments: dict[str, Any] = served([_PROMPT] * batch, [_PROMPT] * batch) | {
        "kv_token_num": _PROMPT * batch
    }
    qkv, op = arguments["qkv"], ops.gqa_rope_write_cache
    values = in_order(op.__name__, arguments | {"cu_seqlens_k": arguments["cu_seqlens_q"]})
    # It writes all heads twice, and the keys and values once more to the cache.
    cached = 4 * _PROMPT * batch * KV_HEADS * HEAD_SIZE
    yield beside_copy(Case(op, f"{_PROMPT} tokens a request", values, 3 * size_of(qkv) + cached, cold=[qkv]))

    context = CONTEXTS[0]
    if not fits(context, batch):
        return
    arguments = served([1] * batch, [context] * batch) | {"cache_quant_type_str": "none"}
    op = ops.decoder_write_cache_with_rope
    yield mover(op, "decode", in_order(op.__name__, arguments), arguments["qkv"])
    caches = arguments["key_cache"], arguments["value_cache"]
    op = ops.decode_unified_attention
    values = in_order(op.__name__, arguments | {"fmha_out": normal(batch, QUERY_HEADS * HEAD_SIZE)})
    yield Case(op, f"{context} tokens", values, size_of(*caches), cold=caches)
    plan = {
        "block_indices": tensor(np.zeros((batch * KV_HEADS, 4))),
        "num_blocks": tensor([0]),
        "chunk_size": tensor([0]),
    }
    arguments |= plan | {"group_size": QUERY_HEADS // KV_HEADS, "kv_num_heads": KV_HEADS}
    op = ops.config_for_attention
    yield beside_copy(Case(op, "decode", in_order(op.__name__, arguments), size_of(plan["block_indices"])))


GROUPS = (flash_steps,)
