"""These cases time Qwen3-30B-A3B's experts in bfloat16. The bytes moved are the chosen experts' weights."""

import functools
from collections.abc import Iterator

import numpy as np
from paddle import Tensor

import fastdeploy_ops as ops
from benchmarks.support.case import Case, normal, tensor
from benchmarks.support.random_models import random_matrix
from benchmarks.support.shapes import ROUTINGS, SHAPES
from benchmarks.support.timing import on_gpu

SHAPE = SHAPES["30B-A3B"]


@functools.cache
def _weights() -> dict[str, Tensor]:
    return {
        "up_gate_proj_weight": random_matrix(SHAPE.experts, SHAPE.width, 2 * SHAPE.mlp_width),
        "down_proj_weight": random_matrix(SHAPE.experts, SHAPE.mlp_width, SHAPE.width),
    }


def three_moe_ops(
    x: Tensor, router_logits: Tensor, up_gate_proj_weight: Tensor, down_proj_weight: Tensor, top_k: int
) -> Tensor:
    rows, ends, places, weights, ids, _ = ops.moe_expert_dispatch(
        x, router_logits, None, None, top_k, False, "none", False
    )
    rows = ops.moe_expert_ffn(
        rows,
        ends,
        up_gate_proj_weight,
        down_proj_weight,
        None,
        None,
        None,
        None,
        None,
        "none",
        False,
        -1,
        128,
        "swiglu",
    )
    return ops.moe_expert_reduce(rows, weights, places, ids, None, True, 1.0)


def _cases(tokens: int, name: str) -> Iterator[Case]:
    logits = np.random.default_rng(0).standard_normal((ROUTINGS, tokens, SHAPE.experts))
    chosen = np.mean([len(np.unique(routing.argsort()[:, -SHAPE.top_k :])) for routing in logits])
    turns = [
        {"router_logits": tensor(routing, "float32"), "top_k": SHAPE.top_k, **_weights()}
        for routing in logits
    ]
    for op in (ops.fused_moe_layer, three_moe_ops):
        yield Case(op, name, (normal(tokens, SHAPE.width),), int(chosen * SHAPE.expert_bytes), keywords=turns)


def experts(batch: int) -> Iterator[Case]:
    if on_gpu():
        yield from _cases(batch, "B tokens")
        yield from _cases(4096, "4096 tokens") if batch == 1 else ()


GROUPS = (experts,)
