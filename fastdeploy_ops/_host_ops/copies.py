"""These small copies between the host and a tensor do not wait for the device."""

from typing import Any

import numpy as np
import paddle
from numpy.typing import NDArray
from paddle import Tensor
from paddle.base.data_feeder import convert_dtype

from fastdeploy_ops._checks import refuse
from fastdeploy_ops._host_ops.tensors import check_dense, checked_flag, element_count
from fastdeploy_ops._library import library
from fastdeploy_ops._transfers import uploaded


def custom_numpy_to_tensor(numpy_array: NDArray[Any], tensor: Tensor) -> Tensor:
    """Write an array over the first entries of a tensor, in the stream's order, and return the tensor.

    Args:
        numpy_array: Of the tensor's dtype, in any shape. It may change as soon as the call returns.
        tensor: It may be a view, if that has no gaps.
    """
    op = "custom_numpy_to_tensor"
    if not isinstance(numpy_array, np.ndarray):
        refuse(op, "numpy_array", "a NumPy array", numpy_array, TypeError)
    check_dense(op, "tensor", tensor)
    dtype = str(tensor.dtype).removeprefix("paddle.")
    # NumPy lacks bfloat16, so Paddle also takes it as uint16.
    if str(numpy_array.dtype) not in (dtype, convert_dtype(tensor.dtype)):
        refuse(op, "numpy_array", f"{dtype}, the dtype of 'tensor'", str(numpy_array.dtype))
    if numpy_array.size > (room := element_count(tensor)):
        refuse(op, "numpy_array", f"at most {room} entries, as many as 'tensor' has", numpy_array.size)
    if numpy_array.size:
        _write(op, "tensor", tensor, numpy_array.tobytes())
    return tensor


def get_stop(not_need_stop: Tensor) -> Tensor:
    """Return a copy of the flag on the CPU. One that is in pinned memory is read without a wait."""
    _check_stop_flag("get_stop", not_need_stop)
    return uploaded(not_need_stop.numpy().reshape(1), paddle.CPUPlace())


def set_stop(not_need_stop: Tensor, flag: bool) -> None:
    """Set the flag. One that is in pinned memory is written without a wait."""
    _check_stop_flag("set_stop", not_need_stop)
    _write("set_stop", "not_need_stop", not_need_stop, bytes([checked_flag("set_stop", "flag", flag)]))


def _check_stop_flag(op: str, tensor: Tensor) -> None:
    check_dense(op, "not_need_stop", tensor)
    if tensor.dtype != paddle.bool or element_count(tensor) != 1:
        refuse(op, "not_need_stop", "one bool", f"{tensor.dtype} {tensor.shape}")


def _write(op: str, argument: str, tensor: Tensor, contents: bytes) -> None:
    # A replay would read host memory that is long gone.
    if library().is_capturing(tensor):
        refuse(
            op, argument, "no transfer from the host while a CUDA graph is captured", "a call that needs one"
        )
    library().upload(tensor, 0, contents)
