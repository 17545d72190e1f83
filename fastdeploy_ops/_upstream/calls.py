"""This module runs an op on copies of a call's arguments, and reads the outcome into NumPy."""

from collections.abc import Collection, Sequence
from typing import Any

import numpy as np
import paddle
from numpy.typing import ArrayLike, NDArray
from paddle import Tensor
from paddle.base.data_feeder import convert_dtype

from fastdeploy_ops._upstream.form import Form

# The arguments by our names, in their order.
Call = dict[str, Any]
# By name: the results, and the tensors among the arguments after the call.
Outcome = dict[str, NDArray[Any]]


class Address(int):
    """An address is an argument that keeps its tensor, so that it can be copied and compared."""

    tensor: Tensor

    def __new__(cls, tensor: Tensor) -> "Address":
        address = super().__new__(cls, tensor.data_ptr())
        address.tensor = tensor
        return address


def has_data(value: Any) -> bool:
    """An empty tensor may have no place."""
    return isinstance(value, Tensor) and 0 not in value.shape


def numpy_dtype(tensor: Tensor) -> str:
    """Paddle takes bfloat16 as uint16."""
    return "uint16" if tensor.dtype == paddle.bfloat16 else str(convert_dtype(tensor.dtype))


def as_numbers(array: NDArray[Any]) -> NDArray[Any]:
    """Paddle gives bfloat16 as uint16."""
    return (array.astype(np.uint32) << 16).view(np.float32) if array.dtype == np.uint16 else array


def floats(array: NDArray[Any]) -> NDArray[np.float64]:
    return as_numbers(array).astype(np.float64)


def as_float8(codes: Tensor) -> Tensor:
    """Paddle makes no fp8 tensor from an array, and Paddle 2 has no such dtype."""
    return codes.view(paddle.float8_e4m3fn) if hasattr(paddle, "float8_e4m3fn") else codes


def tensor_like(real: Tensor, values: ArrayLike, place: Any) -> Tensor:
    """The result has the dtype of `real`. For fp8, the values are its codes."""
    if (dtype := numpy_dtype(real)) == "float8_e4m3fn":
        return as_float8(paddle.to_tensor(np.asarray(values, np.uint8), place=place))
    if dtype == "uint16":
        values = np.asarray(values, np.float32).view(np.uint32) >> 16
    return paddle.to_tensor(np.asarray(values).astype(dtype), place=place)


def copied(call: Call, but: Collection[str] = ()) -> Call:
    """A tensor that is passed twice stays one tensor."""
    twins: dict[Any, Tensor] = {}

    def twin(value: Any) -> Any:
        if isinstance(value, list):
            return [twin(item) for item in value]
        if isinstance(value, Address):
            return Address(twin(value.tensor))
        if not has_data(value):
            return value
        key = value.data_ptr(), tuple(value.shape), tuple(value.strides), value.dtype
        if key not in twins:
            # Paddle 2 copies a view with gaps wrongly on some GPUs.
            source = value if value.is_contiguous() else paddle.to_tensor(value.numpy().copy(), place="cpu")
            twins[key] = source._copy_to(value.place, True)
        return twins[key]

    return {name: value if name in but else twin(value) for name, value in call.items()}


def arrays_of(call: Call, but: Collection[str] = ()) -> Outcome:
    arrays = {}
    for name, value in call.items():
        if name in but:
            continue
        if isinstance(value, Tensor):
            arrays[name] = value.numpy()
        elif isinstance(value, list) and value and isinstance(value[0], Tensor | Address):
            tensors = [item.tensor if isinstance(item, Address) else item for item in value]
            arrays[name] = np.stack([tensor.numpy() for tensor in tensors])
    return arrays


def outcome_of(form: Form, call: Call, returned: Any, but: Collection[str] = ()) -> Outcome:
    listed: Sequence[Any] = returned if isinstance(returned, list | tuple) else [returned]
    results = {name: result for name, result in zip(form.results, listed, strict=False) if result is not None}
    outcome = arrays_of(results) | arrays_of(call, but)
    for declared in form.declaration["results"] if form.declaration else ():
        # DeepGEMM reads the scales by their address.
        if declared["has_strides"] and has_data(result := results.get(declared["name"])):
            assert result is not None
            strides = [stride for size, stride in zip(result.shape, result.strides, strict=True) if size > 1]
            outcome[f"strides of {declared['name']}"] = np.array(strides, np.int64)
    return outcome


def other_result_count(form: Form, returned: Any) -> dict[str, str]:
    """A caller unpacks the results, so equal values are not enough."""
    count = len(returned) if isinstance(returned, list | tuple) else 1
    if form.declaration and form.results and count != len(form.results):
        return {"results": f"in number: {count}, and ours {len(form.results)}"}
    return {}


def run_on_copies(form: Form, call: Call, shared: Collection[str] = ()) -> Outcome:
    """The `shared` arguments are neither copied nor part of the outcome."""
    copies = copied(call, but=shared)
    return outcome_of(form, copies, form.run(*copies.values()), but=shared)
