"""These cases time a layer's experts. The bytes moved are the chosen experts' weights."""

import functools
import itertools
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
from paddle import Tensor

import fastdeploy_ops as ops
from benchmarks.support.case import Case, normal, tensor
from benchmarks.support.random_weights import FORMATS, Weight, random_weight
from benchmarks.support.shapes import ROUTINGS, SHAPES
from benchmarks.support.timing import on_gpu


class Experts(NamedTuple):
    experts: int
    top_k: int
    width: int
    inner: int


_QWEN = SHAPES["30B-A3B"]
MODELS = {
    "Qwen3-30B-A3B": Experts(_QWEN.experts, _QWEN.top_k, _QWEN.width, _QWEN.mlp_width),
    "ERNIE-4.5-21B-A3B": Experts(64, 6, 2560, 1536),
}
_UNQUANTIZED = "bfloat16 [K, N]"


@functools.cache
def _weights(model: Experts, label: str) -> list[Weight]:
    sizes = (2 * model.inner, model.width), (model.width, model.inner)
    return [random_weight(FORMATS[label], *size, (model.experts,)) for size in sizes]


def three_moe_ops(x: Tensor, router_logits: Tensor, top_k: int, weight_format: str, **weights: Any) -> Tensor:
    rows, ends, places, shares, ids, _ = ops.moe_expert_dispatch(
        x, router_logits, None, None, top_k, False, "none", False
    )
    matrices = weights["up_gate_proj_weight"], weights["down_proj_weight"]
    scales = weights["up_gate_proj_scale"], weights["down_proj_scale"]
    method = f"weight_only_{weight_format}" if weight_format else "none"
    rows = ops.moe_expert_ffn(
        rows, ends, *matrices, None, *scales, None, None, method, False, -1, 128, "swiglu"
    )
    return ops.moe_expert_reduce(rows, shares, places, ids, None, True, 1.0)


def _cases(model: Experts, label: str, tokens: int, name: str) -> Iterator[Case]:
    logits = np.random.default_rng(0).standard_normal((ROUTINGS, tokens, model.experts))
    chosen = np.mean([len(np.unique(routing.argsort()[:, -model.top_k :])) for routing in logits])
    gate_up, down = _weights(model, label)
    settings = {
        "top_k": model.top_k,
        "weight_format": "" if label == _UNQUANTIZED else FORMATS[label].name,
        "up_gate_proj_weight": gate_up.numbers,
        "up_gate_proj_scale": gate_up.scales,
        "down_proj_weight": down.numbers,
        "down_proj_scale": down.scales,
    }
    turns = [{"router_logits": tensor(routing, "float32"), **settings} for routing in logits]
    size, x = int(chosen / model.experts * (gate_up.size + down.size)), normal(tokens, model.width)
    yield Case(ops.fused_moe_layer, name, (x,), size, keywords=turns)
    # FastDeploy's op has no such fp8.
    if FORMATS[label].name != "fp8":
        yield Case(three_moe_ops, name, (x,), size, keywords=turns)


def experts(batch: int) -> Iterator[Case]:
    if on_gpu():
        yield from _cases(MODELS["Qwen3-30B-A3B"], _UNQUANTIZED, batch, "B tokens")


def quantized_experts(batch: int) -> Iterator[Case]:
    if not on_gpu():
        return
    for name, label in itertools.product(MODELS, ("int4", "int8", "fp8 in blocks")):
        yield from _cases(MODELS[name], label, batch, f"{name}, {label}")


GROUPS = (experts, quantized_experts)
