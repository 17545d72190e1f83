"""These cases time MLA with DeepSeek-V3's sizes, in bfloat16, on shuffled blocks."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np

import fastdeploy_ops as ops
from benchmarks.append_attention import packed_batch, repeated
from benchmarks.attention import fits
from benchmarks.support.case import Case, beside_copy, in_order, mover, normal, tensor
from benchmarks.support.inputs import BLOCK_SIZE, CONTEXTS, LATENT_HEADS, LATENT_SIZE, ROTARY_SIZE

_KEY_SIZE = LATENT_SIZE + ROTARY_SIZE
_PROMPT = 16


def _batch(runs: Sequence[int], lengths: Sequence[int]) -> dict[str, Any]:
    batch, blocks = packed_batch(runs, lengths)
    cache = repeated(normal(16, 1, BLOCK_SIZE, _KEY_SIZE), blocks)
    return batch | {"key_cache": cache, "kv_cache": cache, "cache_quant_type_str": "none"}


def decode(variant: str, heads: int, lengths: Sequence[int], run: int = 1) -> Case:
    arguments: dict[str, Any] = _batch([run] * len(lengths), lengths) | {
        "query": normal(run * len(lengths), heads * _KEY_SIZE),
        "nope_size": LATENT_SIZE,
        "softmax_scale": 192**-0.5,
        "speculate_max_draft_token_num": run - 1,
        "speculate_decoder": run > 1,
    }
    op, size = ops.multi_head_latent_attention, 2 * _KEY_SIZE * sum(lengths)
    return Case(
        op, f"{heads} heads, {variant}", in_order(op.__name__, arguments), size, cold=[arguments["key_cache"]]
    )


def latent_decode(batch: int) -> Iterator[Case]:
    context = CONTEXTS[0]
    if not fits(context, batch):
        return
    uneven = np.random.default_rng(0).integers(context // 8, 2 * context - context // 8, batch).tolist()
    for heads in LATENT_HEADS:
        yield decode(f"{context} tokens", heads, [context] * batch)
        yield decode(f"{context} tokens, ragged", heads, uneven)
    yield decode(f"{context} tokens, 1 guess", LATENT_HEADS[0], [context] * batch, 2)


def latent_steps(batch: int) -> Iterator[Case]:
    op: Callable[..., Any]
    for op, run, lengths in (
        (ops.prefill_mla_write_cache, _PROMPT, "seq_lens_encoder"),
        (ops.decode_mla_write_cache, 1, "seq_lens_decoder"),
    ):
        arguments = _batch([run] * batch, [BLOCK_SIZE] * batch)
        parts = normal(run * batch, LATENT_SIZE), normal(run * batch, 1, ROTARY_SIZE)
        arguments |= {"kv_nope": parts[0], "kv_pe": parts[1], "seq_lens": arguments[lengths]}
        yield mover(op, f"{run} tokens a request", in_order(op.__name__, arguments), *parts)
    outputs = {name: tensor(np.zeros(batch), "int64") for name in ("position_ids", "slot_mapping")}
    op = ops.get_position_ids_and_slot_mapping
    yield beside_copy(
        Case(
            op, "decode", in_order(op.__name__, arguments | outputs | {"block_size": BLOCK_SIZE}), 32 * batch
        )
    )
    results = {name: normal(batch, 16 * 128) for name in ("encoder_res", "decoder_res")}
    arguments |= results | {
        "cu_seq_q": arguments["cu_seqlens_q"],
        "head_num": 16,
        "head_dim": 128,
        "max_token": 1,
    }
    op = ops.merge_prefill_decode_output
    yield mover(op, "16 heads", in_order(op.__name__, arguments), results["decoder_res"])


GROUPS = (latent_decode, latent_steps)
