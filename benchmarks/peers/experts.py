"""This rival runs a layer's experts by PyTorch's grouped GEMMs, compiled."""

import functools
from collections.abc import Iterator

import numpy as np
import torch
from torch import Tensor

from benchmarks.peers import Call, random_weight
from benchmarks.support.shapes import ROUTINGS, SHAPES
from benchmarks.support.timer import Turns

SHAPE = SHAPES["30B-A3B"]


@functools.cache
def _weights() -> tuple[Tensor, Tensor]:
    """The weights are transposed, which suits PyTorch's kernel."""
    gate_up = random_weight(SHAPE.experts, 2 * SHAPE.mlp_width, SHAPE.width)
    return gate_up.mT, random_weight(SHAPE.experts, SHAPE.width, SHAPE.mlp_width).mT


def moe_layer(x: Tensor, logits: Tensor, gate_up: Tensor, down: Tensor) -> Tensor:
    best = logits.topk(SHAPE.top_k)
    experts, choice_of_row = best.indices.reshape(-1).sort()
    numbers = torch.arange(1, SHAPE.experts + 1, device=x.device)
    run_ends = torch.searchsorted(experts, numbers, out_int32=True)
    both = torch._grouped_mm(x[choice_of_row // SHAPE.top_k], gate_up, run_ends)
    hidden = torch.nn.functional.silu(both[:, : SHAPE.mlp_width]) * both[:, SHAPE.mlp_width :]
    rows = torch._grouped_mm(hidden, down, run_ends)
    row_of_choice = torch.empty_like(choice_of_row)
    row_of_choice[choice_of_row] = torch.arange(len(rows), device=x.device)
    weighted = rows[row_of_choice.view_as(best.indices)] * best.values.softmax(1).unsqueeze(2)
    return weighted.sum(1).to(x.dtype)


def _turns(tokens: int) -> Call:
    routings = np.random.default_rng(0).standard_normal((ROUTINGS, tokens, SHAPE.experts))
    x = torch.randn(tokens, SHAPE.width, device="cuda", dtype=torch.bfloat16)
    logits = (torch.from_numpy(routing).float().cuda() for routing in routings)
    compiled = torch.compile(moe_layer, dynamic=False)
    return Turns(functools.partial(compiled, x, routing, *_weights()) for routing in logits)


def cases(batch: int) -> Iterator[tuple[str, str, Call]]:
    yield "fused_moe_layer, B tokens", "PyTorch", _turns(batch)
