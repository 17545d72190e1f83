"""Quantises a matrix on its device."""

import paddle
from paddle import Tensor

from fastdeploy_ops import _ops as ops
from fastdeploy_ops._ops import internal
from fastdeploy_ops._transfers import empty
from fastdeploy_ops._upstream.calls import as_float8
from fastdeploy_ops.engine._models.weight import Weight

# Each value of `quantization` has a format of the GEMM, and the inputs that share a scale. -1 stands for all.
QUANTIZATIONS = {"wint8": ("int8", -1), "wint4": ("int4", 128), "fp8": ("fp8", -1)}


def quantized(matrix: Tensor, quantization: str) -> Weight:
    format, group_size = QUANTIZATIONS[quantization]
    if format != "fp8":
        codes, scales = internal.fit_weight(matrix, format, group_size)
        return Weight(codes, format, scales)
    codes = as_float8(empty(matrix.shape, paddle.uint8, matrix.place))
    scales = empty([len(matrix)], paddle.float32, matrix.place)
    ops.dynamic_per_token_scaled_fp8_quant(codes, matrix, scales, 0.0)
    return Weight(codes, format, scales)
