"""Quantises a checkpoint's matrices on the device."""

from collections.abc import Iterator, Sequence

import paddle
from paddle import Tensor

from fastdeploy_ops import _ops as ops
from fastdeploy_ops._ops import internal
from fastdeploy_ops._transfers import empty
from fastdeploy_ops._upstream.calls import as_float8
from fastdeploy_ops.engine._models.uploads import Stored, load
from fastdeploy_ops.engine._models.weight import Weight

# A product has matrices, one below the other. A stack has a product for each expert, or only one.
Stack = Sequence[Sequence[Stored]]
# Each value of `quantization` has a format of the GEMM, and the inputs that share a scale. -1 stands for all.
QUANTIZATIONS = {"wint8": ("int8", -1), "wint4": ("int4", 128), "fp8": ("fp8", -1)}


class Unsuitable(Exception):
    """It says why the GEMM cannot take some matrices in a quantised format."""


def require_sizes(format: str, stack: Stack) -> None:
    outputs, inputs = sum(part.shape[0] for part in stack[0]), stack[0][0].shape[1]
    multiple = 16 if format == "fp8" else 64
    if outputs % 16 or inputs % multiple:
        raise Unsuitable(
            f"{format} needs multiples of 16 outputs and {multiple} inputs, and it has {outputs} and {inputs}"
        )


def quantized(stack: Stack, quantization: str, dtype: str) -> Iterator[Weight]:
    """A product is loaded only when its turn comes."""
    format, group_size = QUANTIZATIONS[quantization]
    require_sizes(format, stack)
    return (_weight(load(parts, dtype), format, group_size) for parts in stack)


def _weight(matrix: Tensor, format: str, group_size: int) -> Weight:
    if format != "fp8":
        codes, scales = internal.fit_weight(matrix, format, group_size)
        return Weight(codes, format, scales)
    codes = as_float8(empty(matrix.shape, paddle.uint8, matrix.place))
    scales = empty([len(matrix)], paddle.float32, matrix.place)
    ops.dynamic_per_token_scaled_fp8_quant(codes, matrix, scales, 0.0)
    return Weight(codes, format, scales)
