"""Each rival's `cases(batch)` yields our case's name, the peer's name and its call."""

import contextlib
from collections.abc import Iterator

import torch

from benchmarks.support.timer import Call as Call
from benchmarks.support.timer import Timer


@contextlib.contextmanager
def _captured(call: Call) -> Iterator[Call]:
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        call()
    yield graph.replay


TIMER = Timer(torch.cuda.synchronize, _captured, torch.clone)


def random_weight(*shape: int) -> torch.Tensor:
    return torch.empty(shape, device="cuda", dtype=torch.bfloat16).normal_(std=0.02)
