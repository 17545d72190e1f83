"""Linear layers and norms, and the residual stream that joins them."""

import copy
import sys
from collections.abc import Callable, Sequence
from typing import Any

import ml_dtypes
import numpy as np
import paddle
from numpy.typing import NDArray
from paddle import Tensor

from fastdeploy_ops import _ops as ops
from fastdeploy_ops._checks import refuse
from fastdeploy_ops.engine._loading.checkpoint import StoredTensor, Weights

Rows = Callable[[Tensor], Tensor]
Arrays = dict[str, NDArray[np.float32]]

# With more rows than this, a GPU's product is no longer bound by reading the weights, and cuBLAS is faster.
_MOST_FUSED_ROWS, _MOST_FUSED_ROWS_ON_HOPPER = 32, 128


def to_tensor(array: NDArray[np.floating], dtype: str, place: Any) -> Tensor:
    if dtype == "bfloat16":
        return paddle.to_tensor(array.astype(ml_dtypes.bfloat16, copy=False).view(np.uint16), place=place)
    return paddle.to_tensor(array.astype(dtype, copy=False), place=place)


def to_float32(tensor: Tensor) -> NDArray[np.float32]:
    array = tensor.numpy()
    # Paddle gives bfloat16 as its bits.
    numbers = array.view(ml_dtypes.bfloat16) if tensor.dtype == paddle.bfloat16 else array
    return numbers.astype(np.float32, copy=False)


def load(parts: Sequence[StoredTensor], dtype: str) -> Tensor:
    """The parts, one below the other. The host holds only a few of their rows at a time."""
    whole = paddle.empty([sum(part.shape[0] for part in parts), *parts[0].shape[1:]], dtype)  # type: ignore[arg-type]
    done = 0
    for part in parts:
        for rows in part.in_pieces():
            whole[done : done + len(rows)].copy_(to_tensor(rows, dtype, whole.place), True)  # type: ignore[call-arg]
            done += len(rows)
    return whole


def matrix_dtype(parts: Sequence[StoredTensor], dtype: str) -> str:
    """The CPU computes in float32, and reads 16-bit weights as they are stored."""
    stored = {part.dtype for part in parts}
    return stored.pop() if dtype == "float32" and len(stored) == 1 else dtype


def _most_fused_rows(place: Any) -> int:
    if not place.is_gpu_place():
        return sys.maxsize
    is_hopper = paddle.device.cuda.get_device_capability(place.gpu_device_id()) == (9, 0)
    return _MOST_FUSED_ROWS_ON_HOPPER if is_hopper else _MOST_FUSED_ROWS


class RmsNorm:
    def __init__(self, weights: Weights, dtype: str, name: str, size: int, epsilon: float) -> None:
        self.weight = load([weights.take(f"{name}.weight", size)], dtype)
        self.epsilon = epsilon

    def per_head(self, heads: Tensor) -> Tensor:
        return ops.rms_norm_per_head(heads, self.weight, self.epsilon)


class Linear:
    """Several projections of one input, as one product. `weight` has a row for each output."""

    def __init__(
        self, weight: Tensor, bias: Tensor | None = None, outputs: dict[str, int] | None = None
    ) -> None:
        self.weight, self.bias, self._outputs = weight, bias, outputs or {}
        self._adapter: tuple[Tensor, Tensor] | None = None
        self._most_rows = _most_fused_rows(weight.place)

    @classmethod
    def read(cls, weights: Weights, dtype: str, inputs: int, outputs: dict[str, int], bias: bool) -> "Linear":
        matrices = [weights.take(f"{name}.weight", size, inputs) for name, size in outputs.items()]
        biases = [weights.take(f"{name}.bias", size) for name, size in outputs.items() if bias]
        return cls(
            load(matrices, matrix_dtype(matrices, dtype)), load(biases, dtype) if bias else None, outputs
        )

    def fuses(self, x: Tensor) -> bool:
        return self._adapter is None and self._suits_our_product(x)

    def __call__(self, x: Tensor) -> Tensor:
        if self._suits_our_product(x):
            y = ops.fused_linear(x, self.weight, bias=self.bias)
        else:
            y = paddle.matmul(x, self.weight, transpose_y=True)
            y = y if self.bias is None else ops.add_rows(y, self.bias)
        if self._adapter is None:
            return y
        down, up = self._adapter
        return ops.fused_linear(ops.fused_linear(x, down), up, residual=y)

    def gated(self, x: Tensor) -> Tensor:
        if self.fuses(x):
            return ops.fused_linear(x, self.weight, bias=self.bias, gated=True)
        return ops.gated_silu(self(x))

    def _suits_our_product(self, x: Tensor) -> bool:
        return x.shape[0] <= self._most_rows

    def adapted(self, caller: str, adapter: Arrays, scale: float, dtype: str) -> "Linear":
        """Adds the LoRA pairs that have these projections' names, and takes them out of `adapter`."""
        downs, ups, start, (width, inputs) = [], [], 0, self.weight.shape
        for name, size in self._outputs.items():
            down, up = (adapter.pop(f"{name}.lora_{half}.weight", None) for half in "AB")
            if (
                down is not None
                and up is not None
                and down.shape[1:] == (inputs,)
                and up.shape == (size, len(down))
            ):
                downs.append(down)
                ups.append(np.pad(up * scale, [(start, width - start - size), (0, 0)]))
            elif down is not None or up is not None:
                expected = f"lora_A of shape [rank, {inputs}] and lora_B of shape [{size}, rank] for {name}"
                refuse(caller, "data", expected, [getattr(half, "shape", None) for half in (down, up)])
            start += size
        if not downs:
            return self
        linear = copy.copy(self)
        place = self.weight.place
        linear._adapter = to_tensor(np.vstack(downs), dtype, place), to_tensor(np.hstack(ups), dtype, place)
        return linear


class ResidualStream:
    """The hidden states between blocks.

    With few rows, each norm and addition is part of a product. With many, the next norm does the adding.
    """

    def __init__(self, hidden: Tensor) -> None:
        self._hidden = hidden
        self._pending: Tensor | None = None

    def normalized(self, norm: RmsNorm) -> Tensor:
        normed, total = ops.rms_norm(self._hidden, norm.weight, norm.epsilon, residual=self._pending)
        self._hidden, self._pending = self._hidden if total is None else total, None
        return normed

    def normalized_rows(self, norm: RmsNorm, wanted: Rows) -> Tensor:
        """It must follow a `project`."""
        return ops.rms_norm(wanted(self._hidden), norm.weight, norm.epsilon)[0]

    def project(self, norm: RmsNorm, linear: Linear, gated: bool = False) -> Tensor:
        if self._pending is None and linear.fuses(self._hidden):
            return ops.fused_linear(
                self._hidden,
                linear.weight,
                bias=linear.bias,
                norm_weight=norm.weight,
                epsilon=norm.epsilon,
                gated=gated,
            )
        return (linear.gated if gated else linear)(self.normalized(norm))

    def add(self, linear: Linear, x: Tensor) -> None:
        """It must follow a `project`, which leaves nothing pending."""
        if linear.fuses(x):
            self._hidden = ops.fused_linear(x, linear.weight, bias=linear.bias, residual=self._hidden)
        else:
            self._pending = linear(x)

    def add_with(self, adder: Callable[[Tensor], Tensor]) -> None:
        """`adder` takes the hidden states, and gives the sum. It must follow `normalized`."""
        self._hidden = adder(self._hidden)

    def keep(self, wanted: Rows) -> None:
        """It too must follow a `project`."""
        self._hidden = wanted(self._hidden)
