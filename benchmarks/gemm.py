"""These cases time the GEMMs on int8 and int4 weights, with bfloat16 rows and cold weights."""

import functools
import itertools
import math
from collections.abc import Iterator
from typing import Any

import paddle

import fastdeploy_ops as ops
from benchmarks.support.case import Case
from benchmarks.support.random_models import random_matrix
from benchmarks.support.shapes import SHAPES
from benchmarks.support.timing import on_gpu

# The outputs and inputs of a layer's dense products. ERNIE's last two are its shared experts.
LAYERS = {
    "8B": SHAPES["8B"].matrices,
    "ERNIE-4.5-21B": [(3584, 2560), (2560, 2560), (6144, 2560), (2560, 3072)],
    "Qwen3-0.6B": [(4096, 1024), (1024, 2048), (6144, 1024), (1024, 3072)],
}
FORMATS = {"int4": ("int4", -1), "int4 in groups": ("int4", 128), "int8": ("int8", -1)}


def weight_only_linear(weight_dtype: str, group_size: int, *tensors: Any) -> None:
    """Run a layer's products one after the other. Each has its rows, codes and scales in `tensors`."""
    for first in range(0, len(tensors), 3):
        x, codes, scales = tensors[first : first + 3]
        ops.weight_only_linear(x, codes, None, scales, weight_dtype, None, group_size)


@functools.cache
def _packed(
    outputs: int, inputs: int, weight_dtype: str, group_size: int
) -> tuple[paddle.Tensor, paddle.Tensor]:
    return ops.weight_quantize(
        random_matrix(inputs, outputs), f"weight_only_{weight_dtype}", None, group_size
    )


def quantized_layers(batch: int) -> Iterator[Case]:
    # A CPU would take minutes.
    if not on_gpu() and batch > 32:
        return
    for model, label in itertools.product(LAYERS, FORMATS):
        tensors: list[paddle.Tensor] = []
        weights: list[paddle.Tensor] = []
        for outputs, inputs in LAYERS[model]:
            packed = _packed(outputs, inputs, *FORMATS[label])
            tensors += [random_matrix(batch, inputs), *packed]
            weights += packed
        size = sum(math.prod(tensor.shape) * tensor.element_size() for tensor in weights)
        yield Case(
            weight_only_linear, f"{model} layer, {label}", (*FORMATS[label], *tensors), size, cold=weights
        )


GROUPS = (quantized_layers,)
