"""NumPy-like arrays on either device, computed by this package's kernels and `paddle.matmul` alone.

Indexing gives views. Arithmetic is in float32, whatever the operands' dtypes, and nothing waits for the
device but `numpy()`. One kernel, `map_reduce`, does that arithmetic. Any other kernel is a declared op.
"""

import enum
import functools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple, TypeAlias

import numpy as np
import paddle
from numpy.typing import ArrayLike, DTypeLike, NDArray
from paddle import Tensor

from fastdeploy_ops._library import library
from fastdeploy_ops._ops import internal
from fastdeploy_ops._transfers import empty, uploaded

Shape = tuple[int, ...]
Operand: TypeAlias = "Array | float"
Axes = int | tuple[int, ...] | None
FLOAT32_MAX = float(np.finfo(np.float32).max)
# Indices pass through float32.
MOST_INDEX = 2**24

# The kernel has both lists in the same order.
Function = enum.IntEnum(
    "Function",
    "COPY ADD SUBTRACT MULTIPLY DIVIDE MAXIMUM MINIMUM LESS LESS_OR_EQUAL WHERE MULTIPLY_ADD SCALED_EXP "
    "SQRT LOG ERF TAKE",
    start=0,
)
Reduction = enum.IntEnum("Reduction", "SUM SUM_OF_SQUARES SUM_OF_MAGNITUDES MAXIMUM MINIMUM", start=0)


class _Offsets(NamedTuple):
    """This stands for a tensor whose elements are their own offsets, and takes no memory."""

    place: Any
    dtype: Any = paddle.float32

    def __float__(self) -> float:
        return 0.0


class Array:
    __slots__ = ("offset", "shape", "source", "strides")
    __array_ufunc__ = None  # NumPy's scalars then defer to the reflected operators.

    def __init__(self, source: Any, shape: Shape, strides: Shape | None = None, offset: int = 0) -> None:
        self.source, self.shape, self.offset = source, shape, offset
        self.strides = _dense_strides(shape) if strides is None else strides

    @staticmethod
    def of(tensor: Tensor) -> "Array":
        return Array(
            tensor, tuple(tensor.shape), None if tensor.is_contiguous() else tuple(tensor.get_strides())
        )

    @staticmethod
    def from_host(values: ArrayLike, place: Any, dtype: DTypeLike = np.float32) -> "Array":
        return Array.of(uploaded(np.asarray(values, dtype), place))

    @staticmethod
    def empty(shape: Shape, place: Any, dtype: Any = paddle.float32) -> "Array":
        return Array(empty([*shape], dtype, place), shape)

    @staticmethod
    def full(shape: Shape, value: Operand, place: Any, dtype: Any = paddle.float32) -> "Array":
        array = Array.empty(shape, place, dtype)
        array[...] = value
        return array

    @staticmethod
    def arange(count: int, place: Any) -> "Array":
        _check_index(count)
        return Array(_Offsets(place), (count,))

    @property
    def place(self) -> Any:
        return self.source.place

    @property
    def dtype(self) -> Any:
        return self.source.dtype

    @property
    def is_dense(self) -> bool:
        dense = _dense_strides(self.shape)
        is_packed = self.strides == dense or all(
            size == 1 or stride == wanted
            for size, stride, wanted in zip(self.shape, self.strides, dense, strict=True)
        )
        return is_packed and isinstance(self.source, Tensor)

    def __len__(self) -> int:
        return self.shape[0]

    def __getitem__(self, index: Any) -> "Array":
        parts = list(index) if isinstance(index, tuple) else [index]
        at = parts.index(...) if ... in parts else len(parts)
        parts[at : at + 1] = [slice(None)] * (
            len(self.shape) - sum(p is not None and p is not ... for p in parts)
        )
        axes, offset, shape, strides = zip(self.shape, self.strides, strict=True), self.offset, [], []
        for part in parts:
            size, stride = (1, 0) if part is None else next(axes)
            picked = range(size)[slice(None) if part is None else part]
            if isinstance(picked, range):
                shape.append(len(picked))
                strides.append(stride * picked.step)
            offset += stride * (picked.start if isinstance(picked, range) else picked)
        return Array(self.source, tuple(shape), tuple(strides), offset)

    def __setitem__(self, index: Any, value: Operand) -> None:
        _map_reduce(self[index], value, numbers=(Function.COPY, Reduction.SUM, -1))

    def transpose(self, *axes: int) -> "Array":
        shape, strides = (tuple(by_axis[axis] for axis in axes) for by_axis in (self.shape, self.strides))
        return Array(self.source, shape, strides, self.offset)

    def split_axis(self, axis: int, size: int) -> "Array":
        """Return a view in which the axis is runs of `size`."""
        axis %= len(self.shape)
        shape = *self.shape[:axis], self.shape[axis] // size, size, *self.shape[axis + 1 :]
        strides = *self.strides[:axis], self.strides[axis] * size, *self.strides[axis:]
        return Array(self.source, shape, strides, self.offset)

    def reshape(self, *shape: int) -> "Array":
        if -1 in shape:
            shape = tuple(math.prod(self.shape) // -math.prod(shape) if size < 0 else size for size in shape)
        assert math.prod(shape) == math.prod(self.shape), (self.shape, shape)
        dense = self.dense()
        return Array(dense.source, shape, None, dense.offset)

    def dense(self) -> "Array":
        return self if self.is_dense else self.copy()

    def copy(self, dtype: Any = None) -> "Array":
        return compute(Function.COPY, self, dtype=dtype or self.dtype)

    def astype(self, dtype: Any) -> "Array":
        return self if dtype == self.dtype else self.copy(dtype)

    def tensor(self, *shape: int) -> Tensor:
        """Return a contiguous tensor, by default of the same shape. It may share the array's memory."""
        source, wanted = self.source, [*(shape or self.shape)]
        if (
            self.strides == _dense_strides(self.shape)
            and getattr(source, "shape", None) == wanted
            and source.is_contiguous()
        ):
            return source  # type: ignore[no-any-return]
        is_whole = (
            self.is_dense and source.is_contiguous() and math.prod(source.shape) == math.prod(self.shape)
        )
        tensor: Tensor = source if is_whole else self.copy().source
        return tensor if tensor.shape == wanted else tensor.reshape(wanted)

    def view(self) -> Tensor:
        """Return a tensor for an op to read, which shares the array's memory where an op can follow it."""
        source, strides = self.source, self.strides
        if strides[-1] != 1 or min(strides) < 0 or 0 in self.shape or not isinstance(source, Tensor):
            return self.copy().source  # type: ignore[no-any-return]
        if strides == _dense_strides(self.shape) and source.shape == [*self.shape] and source.is_contiguous():
            return source
        tensor: Tensor = library().tensor_of_view((source, self.offset, self.shape, strides))
        return tensor

    def numpy(self) -> NDArray[Any]:
        is_16_bit = self.dtype in (paddle.float16, paddle.bfloat16)
        return (self.copy(paddle.float32) if is_16_bit else self).tensor().numpy()

    def __array__(self, dtype: DTypeLike | None = None, copy: bool | None = None) -> NDArray[Any]:
        return np.asarray(self.numpy(), dtype)

    def __add__(self, other: Operand) -> "Array":
        return compute(Function.ADD, self, other)

    def __sub__(self, other: Operand) -> "Array":
        return compute(Function.SUBTRACT, self, other)

    def __rsub__(self, other: float) -> "Array":
        return compute(Function.SUBTRACT, other, self)

    def __mul__(self, other: Operand) -> "Array":
        return compute(Function.MULTIPLY, self, other)

    def __truediv__(self, other: Operand) -> "Array":
        return compute(Function.DIVIDE, self, other)

    def __rtruediv__(self, other: float) -> "Array":
        return compute(Function.DIVIDE, other, self)

    __radd__, __rmul__ = __add__, __mul__

    def __lt__(self, other: Operand) -> "Array":
        return compute(Function.LESS, self, other, dtype=paddle.bool)

    def __le__(self, other: Operand) -> "Array":
        return compute(Function.LESS_OR_EQUAL, self, other, dtype=paddle.bool)

    def __gt__(self, other: Operand) -> "Array":
        return compute(Function.LESS, other, self, dtype=paddle.bool)

    def __ge__(self, other: Operand) -> "Array":
        return compute(Function.LESS_OR_EQUAL, other, self, dtype=paddle.bool)

    def __and__(self, other: Operand) -> "Array":
        return compute(Function.MULTIPLY, self, other, dtype=paddle.bool)

    def __or__(self, other: Operand) -> "Array":
        return compute(Function.ADD, self, other, dtype=paddle.bool)

    def __invert__(self) -> "Array":
        return self <= 0

    def at_least(self, other: Operand) -> "Array":
        return compute(Function.MAXIMUM, self, other)

    def at_most(self, other: Operand) -> "Array":
        return compute(Function.MINIMUM, self, other)

    def sqrt(self) -> "Array":
        return compute(Function.SQRT, self)

    def log(self) -> "Array":
        return compute(Function.LOG, self)

    def erf(self) -> "Array":
        return compute(Function.ERF, self)

    def exp(self, minus: Operand = 0, times: Operand = 1) -> "Array":
        return compute(Function.SCALED_EXP, self, minus, times)

    def sum(self, axis: Axes = None) -> "Array":
        return reduce(Reduction.SUM, axis, Function.COPY, self)

    def mean(self, axis: Axes = None) -> "Array":
        count = math.prod(self.shape[reduced] for reduced in _listed(axis, len(self.shape)))
        return dot(self, 1 / max(count, 1), axis)

    def max(self, axis: Axes = None) -> "Array":
        return reduce(Reduction.MAXIMUM, axis, Function.COPY, self)

    def min(self, axis: Axes = None) -> "Array":
        return reduce(Reduction.MINIMUM, axis, Function.COPY, self)

    def squares(self, axis: Axes = -1) -> "Array":
        """Return the sum of the squares."""
        return reduce(Reduction.SUM_OF_SQUARES, axis, Function.COPY, self)

    def norms(self) -> "Array":
        return self.squares().sqrt()

    def softmax(self) -> "Array":
        largest = self.max(-1)[..., None]
        total = reduce(Reduction.SUM, -1, Function.SCALED_EXP, self, largest, 1)
        return self.exp(largest, 1 / total[..., None])

    def take(self, indices: "Array", axis: int) -> "Array":
        """Pick as `np.take_along_axis` does. The indices lack the axes after `axis`, and are clamped."""
        _check_index(self.shape[axis])
        later = len(self.shape) - 1 - axis % len(self.shape)
        indices = indices[(..., *[None] * later)]
        shape = np.broadcast_shapes(self[(..., slice(1), *[slice(None)] * later)].shape, indices.shape)
        taken = Array.empty(shape, self.place, self.dtype)
        source = self if isinstance(self.source, Tensor) else self.copy()
        _map_reduce(taken, source, indices, numbers=(Function.TAKE, Reduction.SUM, -1, later))
        return taken

    def falling_order(self) -> "Array":
        """Return the indices that sort the last axis, largest number first. Ties keep their order."""
        _check_index(self.shape[-1])
        rows = self.astype(paddle.float32).reshape(math.prod(self.shape[:-1]), self.shape[-1])
        return Array(internal.argsort_descending(rows.view()), self.shape)

    def padded(self, axis: int, size: int, value: float = 0) -> "Array":
        if self.shape[axis] == size:
            return self
        before = [slice(None)] * (axis % len(self.shape))
        shape = *self.shape[: len(before)], size, *self.shape[len(before) + 1 :]
        padded = Array.empty(shape, self.place, self.dtype)
        padded[(*before, slice(self.shape[axis]))] = self
        padded[(*before, slice(self.shape[axis], None))] = value
        return padded


def _map_reduce(*arrays: Operand, numbers: tuple[int, ...]) -> None:
    """The first array receives the result."""
    views = tuple([(x.source, x.offset, x.shape, x.strides) if isinstance(x, Array) else x for x in arrays])
    library().map_reduce(views, numbers)


def compute(function: Function, *operands: Operand, dtype: Any = paddle.float32) -> Array:
    shape, place = _broadcast(operands)
    result = Array.empty(shape, place, dtype)
    _map_reduce(result, *operands, numbers=(function, Reduction.SUM, -1))
    return result


def reduce(reduction: Reduction, axis: Axes, function: Function, *operands: Operand) -> Array:
    """Reduce the function's values without storing them."""
    shape, place = _broadcast(operands)
    *others, last = _listed(axis, len(shape))
    result = Array.empty((*shape[:last], *shape[last + 1 :]), place)
    view = Array(result.source, (*shape[:last], 1, *shape[last + 1 :]))
    _map_reduce(view, *operands, numbers=(function, reduction, len(shape) - 1 - last))
    if not others:
        return result
    is_extreme = reduction in (Reduction.MAXIMUM, Reduction.MINIMUM)
    return reduce(reduction if is_extreme else Reduction.SUM, tuple(others), Function.COPY, result)


def dot(a: Array, b: Operand, axis: Axes = -1) -> Array:
    return reduce(Reduction.SUM, axis, Function.MULTIPLY, a, b)


def multiply_add(a: Operand, b: Operand, c: Operand, dtype: Any = paddle.float32) -> Array:
    return compute(Function.MULTIPLY_ADD, a, b, c, dtype=dtype)


def where(condition: Array, a: Operand, b: Operand) -> Array:
    return compute(Function.WHERE, condition, a, b)


def concatenate(parts: Sequence[Array], axis: int = 0) -> Array:
    """Join the parts in a copy, which has the first part's dtype."""
    first, before = parts[0], [slice(None)] * axis
    shape = *first.shape[:axis], sum(part.shape[axis] for part in parts), *first.shape[axis + 1 :]
    whole, start = Array.empty(shape, first.place, first.dtype), 0
    for part in parts:
        whole[(*before, slice(start, start := start + part.shape[axis]))] = part
    return whole


def matmul(a: Array, b: Array, transpose_a: bool = False, transpose_b: bool = False) -> Array:
    """Multiply matrices or equal stacks of them, in float32 unless a GPU has both in one 16-bit dtype."""
    dtype = a.dtype if a.dtype == b.dtype and a.place.is_gpu_place() else paddle.float32
    return Array.of(
        paddle.matmul(a.astype(dtype).tensor(), b.astype(dtype).tensor(), transpose_a, transpose_b)
    )


def _broadcast(operands: Sequence[Operand]) -> tuple[Shape, Any]:
    first, *others = (x for x in operands if isinstance(x, Array))
    shapes = {x.shape for x in others} - {first.shape}
    return np.broadcast_shapes(first.shape, *shapes) if shapes else first.shape, first.place


def _listed(axis: Axes, rank: int) -> list[int]:
    if isinstance(axis, int):
        return [axis % rank]
    return sorted(range(rank) if axis is None else (given % rank for given in axis))


@functools.lru_cache(maxsize=1024)
def _dense_strides(shape: Shape) -> Shape:
    strides, stride = [], 1
    for size in reversed(shape):
        strides.append(stride)
        stride *= size
    return tuple(reversed(strides))


def _check_index(count: int) -> None:
    if count > MOST_INDEX:
        raise ValueError(f"presses: expected at most {MOST_INDEX:,} tokens for this press, got {count:,}")
