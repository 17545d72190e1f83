"""Brings a checkpoint's quantised matrices into the GEMM's layouts, without changing a number."""

from collections.abc import Iterator, Sequence
from typing import cast

import numpy as np
import paddle
from numpy.typing import NDArray

from fastdeploy_ops import _ops as ops
from fastdeploy_ops._upstream.calls import as_float8
from fastdeploy_ops.engine._loading.quantized.matrix import ALL, QuantizedMatrix
from fastdeploy_ops.engine._models.quantizing import Stack, Unsuitable, require_sizes
from fastdeploy_ops.engine._models.uploads import to_tensor
from fastdeploy_ops.engine._models.weight import Weight

# These are the matrices of one product, one below the other.
Parts = Sequence[QuantizedMatrix]
_FP8_BLOCK = 128
_GROUP_SIZES = {"int4": (ALL, 128, 64), "int8": (ALL, 128, 64), "fp8": (ALL, _FP8_BLOCK)}
_USUAL_ZERO_POINTS = {"int4": 8, "int8": 128}


def repacked(stacks: Sequence[Stack], dtype: str) -> list[Iterator[Weight]]:
    """Return the stacks' weights, all in one format. There are none if no matrix is quantised."""
    matrices = [part for stack in stacks for parts in stack for part in parts]
    formats = {part.format if isinstance(part, QuantizedMatrix) else None for part in matrices}
    # Codes of 4 bits fit in 8, with the same zero points.
    if formats == {"int4", "int8"}:
        formats = {"int8"}
    if len(formats) > 1:
        raise Unsuitable("the matrices that run together are stored in different formats")
    if not (format := formats.pop()):
        return []
    return [_weights(format, cast(Sequence[Parts], stack), dtype) for stack in stacks]


def _weights(format: str, stack: Sequence[Parts], dtype: str) -> Iterator[Weight]:
    """A product's codes are read only when its turn comes."""
    require_sizes(format, stack)
    matrices = [part for parts in stack for part in parts]
    group_size = _group_size(format, {part.block[1] for part in matrices})
    scales = [np.concatenate([part.spread(part.scales, group_size) for part in parts]) for parts in stack]
    if format == "fp8":
        return map(_fp8_weight, stack, [_fp8_scales(of_outputs) for of_outputs in scales])
    # A GPU is faster without zero points.
    is_symmetric = all(np.all(part.zero_points == _USUAL_ZERO_POINTS[format]) for part in matrices)

    def weight(parts: Parts, scales: NDArray[np.float32]) -> Weight:
        columns = np.ascontiguousarray(np.concatenate([part.codes().T for part in parts], 1))
        codes = ops.weight_pack(paddle.to_tensor(columns), f"weight_only_{format}")
        zero_points = None
        if not is_symmetric:
            of_parts = [part.spread(part.zero_points, group_size) for part in parts]
            zero_points = paddle.to_tensor(np.concatenate(of_parts).T.copy())
        return Weight(codes, format, to_tensor(scales.T.copy(), dtype, codes.place), zero_points)

    return map(weight, stack, scales)


def _group_size(format: str, stored: set[int]) -> int:
    """A scale can be repeated, so a group only has to divide the stored ones."""
    for size in _GROUP_SIZES[format]:
        if all(other % size == 0 for other in stored):
            return size
    raise Unsuitable(f"{format} needs groups of a multiple of {size} inputs, and it has {min(stored)}")


def _fp8_scales(of_outputs: NDArray[np.float32]) -> NDArray[np.float32]:
    if of_outputs.shape[1] == 1:
        return of_outputs[:, 0]
    of_blocks = of_outputs[::_FP8_BLOCK]
    if (of_outputs != of_blocks.repeat(_FP8_BLOCK, 0)[: len(of_outputs)]).any():
        raise Unsuitable(f"fp8 in blocks needs one scale for each {_FP8_BLOCK} outputs of a whole product")
    return of_blocks


def _fp8_weight(parts: Parts, scales: NDArray[np.float32]) -> Weight:
    codes = as_float8(paddle.to_tensor(np.concatenate([part.codes() for part in parts])))
    return Weight(codes, "fp8", paddle.to_tensor(scales.copy()))
