"""These are random weights in each format that the GEMM takes."""

import functools
import math
from typing import NamedTuple

import ml_dtypes
import numpy as np
import paddle
from paddle import Tensor

import fastdeploy_ops as ops
from benchmarks.support.case import tensor
from benchmarks.support.random_models import random_matrix
from fastdeploy_ops._upstream.calls import as_float8

BLOCK = 128


class Format(NamedTuple):
    name: str  # As `fused_linear` takes it.
    has_groups: bool = False


FORMATS = {
    "int4": Format("int4"),
    "int4 in groups": Format("int4", has_groups=True),
    "int8": Format("int8"),
    "fp8": Format("fp8"),
    "fp8 in blocks": Format("fp8", has_groups=True),
    "bfloat16 [K, N]": Format("columns"),
    "bfloat16 [N, K]": Format(""),
}


class Weight(NamedTuple):
    numbers: Tensor
    scales: Tensor | None = None

    @property
    def tensors(self) -> list[Tensor]:
        return [part for part in self if part is not None]

    @property
    def size(self) -> int:
        return sum(math.prod(part.shape) * part.element_size() for part in self.tensors)


@functools.cache
def _fp8_codes() -> np.typing.NDArray[np.uint8]:
    numbers = 64 * np.random.default_rng(0).standard_normal(1 << 22, np.float32)
    return numbers.clip(-448, 448).astype(ml_dtypes.float8_e4m3fn).view(np.uint8)


def random_fp8(*shape: int) -> Tensor:
    return as_float8(paddle.to_tensor(np.resize(_fp8_codes(), shape)))


def random_weight(kind: Format, outputs: int, inputs: int, experts: tuple[int, ...] = ()) -> Weight:
    """With `experts`, each tensor has that axis in front."""
    if kind.name == "":
        return Weight(random_matrix(*experts, outputs, inputs))
    if kind.name == "columns":
        return Weight(random_matrix(*experts, inputs, outputs))
    if kind.name == "fp8":
        axes = (outputs // BLOCK, inputs // BLOCK) if kind.has_groups else (outputs,)
        return Weight(
            random_fp8(*experts, outputs, inputs), tensor(np.full((*experts, *axes), 3e-4), "float32")
        )
    parts = ops.weight_quantize(
        random_matrix(inputs, outputs), f"weight_only_{kind.name}", None, BLOCK if kind.has_groups else -1
    )
    if not experts:
        return Weight(*parts)
    return Weight(*(paddle.to_tensor(np.resize(part.numpy(), (*experts, *part.shape))) for part in parts))
