"""These cases time a layer's dense GEMMs through the op that serves each format. The weights are cold."""

import functools
import itertools
from collections.abc import Iterator
from typing import Any

import numpy as np
import paddle
from paddle import Tensor

import fastdeploy_ops as ops
from benchmarks.support.case import Case, tensor
from benchmarks.support.random_models import random_matrix
from benchmarks.support.random_weights import BLOCK, FORMATS, Format, random_fp8, random_weight
from benchmarks.support.shapes import SHAPES
from benchmarks.support.timing import TIMER, Call, on_gpu

# The outputs and inputs of a layer's dense products. ERNIE's last two are its shared experts.
LAYERS = {
    "8B": SHAPES["8B"].matrices,
    "ERNIE-4.5-21B": [(3584, 2560), (2560, 2560), (6144, 2560), (2560, 3072)],
    "Qwen3-0.6B": [(4096, 1024), (1024, 2048), (6144, 1024), (1024, 3072)],
}
_weight = functools.cache(random_weight)


def four_gemms(kind: Format, inputs: list[Any], *weights: Any) -> None:
    """`weights` has each product's numbers and scales in turn."""
    for x, weight, scales in zip(inputs, weights[::2], weights[1::2], strict=True):
        if kind.name == "fp8":
            out, codes, row_scales = x
            ops.cutlass_scaled_mm(out, codes, weight, row_scales, scales, None)
        elif scales is None:
            ops.fused_linear(x, weight, weight_format=kind.name)
        else:
            ops.weight_only_linear(x, weight, None, scales, kind.name, None, BLOCK if kind.has_groups else -1)


def _cublas(inputs: list[Any], *weights: Tensor) -> None:
    for x, weight in zip(inputs, weights, strict=True):
        paddle.matmul(x, weight)


def _input(kind: Format, rows: int, outputs: int, inputs: int) -> Tensor | tuple[Tensor, ...]:
    if kind.name != "fp8":
        return random_matrix(rows, inputs)
    scales = np.full((rows, inputs // BLOCK if kind.has_groups else 1), 0.01)
    return paddle.empty([rows, outputs], "bfloat16"), random_fp8(rows, inputs), tensor(scales, "float32")


def dense_layers(batch: int) -> Iterator[Case]:
    # A CPU would take minutes.
    if not on_gpu() and batch > 32:
        return
    for (model, sizes), (label, kind) in itertools.product(LAYERS.items(), FORMATS.items()):
        weights = [_weight(kind, *size) for size in sizes]
        inputs, size = [_input(kind, batch, *size) for size in sizes], sum(weight.size for weight in weights)
        cold = [part for weight in weights for part in weight.tensors]
        rivals: dict[str, Call] = {}
        if kind.name == "columns" and on_gpu():
            rivals["cuBLAS"] = TIMER.with_cold([functools.partial(_cublas, inputs, *cold)], cold, size)
        arguments = kind, inputs, *itertools.chain(*weights)
        yield Case(four_gemms, f"{model} layer, {label}", arguments, size, rivals, cold=cold)


GROUPS = (dense_layers,)
