"""A matrix as the GEMM takes it, in any format."""

import functools
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

from paddle import Tensor

from fastdeploy_ops._arrays import Array
from fastdeploy_ops._ops import internal
from fastdeploy_ops._transfers import empty


@dataclass(frozen=True, eq=False)
class Weight:
    """Unquantised, it has no format, and a row for each output. Experts' weights have an axis more."""

    numbers: Tensor
    format: str = ""
    scales: Tensor | None = None
    zero_points: Tensor | None = None

    @functools.cached_property
    def keywords(self) -> dict[str, Any]:
        """They go with `numbers` to `fused_linear` or `layer_linear`."""
        if not self.format:
            return {}
        return {"weight_format": self.format, "weight_scale": self.scales, "zero_points": self.zero_points}

    def tensors(self) -> list[Tensor]:
        return [tensor for tensor in (self.numbers, self.scales, self.zero_points) if tensor is not None]

    @property
    def shape(self) -> tuple[int, int]:
        """These are a dense weight's outputs and inputs."""
        rows, inputs = self.numbers.shape
        return rows * (2 if self.format == "int4" else 1), inputs

    def transposed(self, dtype: Any) -> Tensor:
        """Return the numbers that a dense weight stands for, as [inputs, outputs]."""
        if not self.format:
            return Array.of(self.numbers).astype(dtype).tensor().transpose([1, 0])
        matrix = Array.empty(self.shape[::-1], self.numbers.place, dtype).tensor()
        internal.unpack_weight(matrix, self.numbers, **self.keywords)
        return matrix


def stacked(experts: Iterable[Weight], count: int) -> Weight:
    """The experts' weights are alike, and only one need exist beside the result."""
    stacks: list[Tensor] = []
    for index, weight in enumerate(experts):
        parts = weight.tensors()
        stacks = stacks or [empty([count, *part.shape], part.dtype, part.place) for part in parts]
        for stack, part in zip(stacks, parts, strict=True):
            stack[index].copy_(part, True)  # type: ignore[call-arg]
    return Weight(stacks[0], weight.format, *stacks[1:])


def keywords_of_experts(gate_up: Weight, down: Weight) -> dict[str, Any]:
    """They go with both weights' `numbers` to `fused_moe_layer`. The weights have one format."""
    if not gate_up.format:
        return {}
    return {
        "weight_format": gate_up.format,
        "up_gate_proj_scale": gate_up.scales,
        "down_proj_scale": down.scales,
        "up_gate_proj_zero_points": gate_up.zero_points,
        "down_proj_zero_points": down.zero_points,
    }
