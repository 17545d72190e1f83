"""Transfers between the host and a device that do not wait for its queued work."""

from typing import Any

import numpy as np
import paddle
from numpy.typing import DTypeLike, NDArray
from paddle import Tensor

from fastdeploy_ops._library import library


def empty(shape: list[int], dtype: Any, place: Any) -> Tensor:
    # Only this form of `empty` takes a place in every Paddle.
    tensor: Tensor = paddle._C_ops.empty(shape, dtype, place)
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
