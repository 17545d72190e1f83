"""Transfers between the host and a device that do not wait for its queued work."""

from collections import OrderedDict
from typing import Any

import numpy as np
import paddle
from numpy.typing import DTypeLike, NDArray
from paddle import Tensor

from fastdeploy_ops._library import library

# CUDA may wait for the stream before a larger upload.
MOST_UPLOAD_BYTES = 64 << 10
_MOST_CONSTANTS = 256
_DTYPES = {"?": paddle.bool, "i": paddle.int32, "l": paddle.int64, "f": paddle.float32}


def empty(shape: list[int], dtype: Any, place: Any) -> Tensor:
    # Only this form of `empty` takes a place in every Paddle.
    tensor: Tensor = paddle._C_ops.empty(shape, dtype, place)
    return tensor


def uploaded(values: NDArray[Any], place: Any) -> Tensor:
    """They are bool, int32, int64 or float32."""
    tensor = empty([*values.shape], _DTYPES[values.dtype.char], place)
    if values.size:
        if library().is_capturing(tensor):
            raise RuntimeError("expected a call outside a CUDA graph's capture, since it uploads numbers")
        library().upload(tensor, 0, values.tobytes())
    return tensor


class Constants:
    """Small tensors that nothing writes, each uploaded once. A request's layers mostly need the same."""

    def __init__(self, place: Any) -> None:
        self._place = place
        self._tensors: OrderedDict[object, Tensor] = OrderedDict()

    def __call__(self, values: NDArray[Any]) -> Tensor:
        key = values.shape, values.dtype.char, values.tobytes()
        if (tensor := self._tensors.get(key)) is None:
            if len(self._tensors) == _MOST_CONSTANTS:
                self._tensors.popitem(last=False)
            tensor = self._tensors[key] = uploaded(values, self._place)
        return tensor


class Mirror:
    """An array, and a tensor that follows it. The tensor keeps its address, so a graph sees each update."""

    def __init__(self, shape: tuple[int, ...], dtype: DTypeLike, place: Any, fill: int = 0) -> None:
        self.array: NDArray[Any] = np.full(shape, fill, dtype)
        self.tensor = paddle.to_tensor(self.array, place=place)
        self._upload = library().upload

    def upload(self, first: int = 0, end: int | None = None) -> None:
        """Send some rows, or all. The array may change again at once."""
        self._upload(self.tensor, first * self.array.strides[0], self.array[first:end].tobytes())


def write_row(tensor: Tensor, row: int, values: NDArray[Any]) -> None:
    """Set the start of a row. The values must have the tensor's dtype."""
    library().upload(tensor, row * tensor.shape[1] * values.itemsize, values.tobytes())


class Download:
    """Reads tensors of one dtype, of 32 or 64 bits, as they are at this point in the stream."""

    def __init__(self, dtype: DTypeLike) -> None:
        self._dtype = dtype
        self._download = library().Download()
        self.start = self._download.start

    def wait(self) -> NDArray[Any]:
        """The last tensor that `start` was given, flat."""
        return np.frombuffer(self._download.wait(), self._dtype)
