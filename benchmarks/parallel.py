"""These cases time expert parallelism on one of eight ranks, with DeepSeek-V3's sizes."""

from collections.abc import Iterator

import numpy as np

import fastdeploy_ops as ops
from benchmarks.append_attention import repeated
from benchmarks.support.case import Case, beside_copy, normal, size_of, tensor
from fastdeploy_ops._ops import internal

# Each request of a batch sends the rank this many tokens.
_TOKENS = 16
_WIDTH, _EXPERTS, _CHOICES, _RANKS, _RUN = 7168, 32, 8, 8, 128


def _cases(batch: int) -> Iterator[Case]:
    count, rng, name = _TOKENS * batch, np.random.default_rng(0), f"{_TOKENS} tokens a request"
    chosen = rng.random((4 * count, _EXPERTS * _RANKS)).argsort()[:, :_CHOICES]
    chosen = chosen[chosen.min(1) < _EXPERTS][:count]
    counts = np.bincount(chosen[chosen < _EXPERTS], minlength=_EXPERTS)
    padded, rows = -(-counts // _RUN) * _RUN, int(counts.sum())
    ids, weights = (
        tensor(np.where(chosen < _EXPERTS, chosen, -1), "int64"),
        tensor(rng.random(chosen.shape), "float32"),
    )
    x = repeated(normal(16, _WIDTH), count)
    codes, scales = ops.per_token_quant(x, _RUN, False)
    # Each token is read or written once, and so is each of its rows.
    plain, quantized = (size_of(*parts) * (count + rows) // count for parts in ([x], [codes, scales]))

    arguments = x, ids, weights, tensor(counts), rows
    yield Case(internal.dispatch_received_tokens, name, arguments, plain, cold=[x])
    outputs, places, _, row_weights, experts, *_ = internal.dispatch_received_tokens(*arguments)
    combined = outputs, row_weights, places, experts, None, False, 1.0
    yield Case(ops.ep_moe_expert_combine, name, combined, plain, cold=[outputs])
    runs = tensor(counts), tensor(padded), True, int(padded.sum())
    yield Case(
        ops.ep_moe_expert_dispatch_fp8, name, (codes, scales, ids, weights, *runs), quantized, cold=[codes]
    )
    room = int(counts.max())
    masked = codes, scales, ids, _EXPERTS, room
    yield Case(ops.prefill_permute_to_masked_gemm, name, masked, quantized, cold=[codes])
    stacks, places = (
        repeated(normal(1, room, _WIDTH), _EXPERTS),
        ops.prefill_permute_to_masked_gemm(*masked)[2],
    )
    yield Case(ops.depermute_prefill_combine, name, (stacks, places, weights, count), plain, cold=[stacks])


def parallel_experts(batch: int) -> Iterator[Case]:
    return map(beside_copy, _cases(batch))


GROUPS = (parallel_experts,)
