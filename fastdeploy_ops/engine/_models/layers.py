"""Linear layers and norms, and the residual stream that joins them."""

import copy
import sys
from collections.abc import Callable
from typing import Any

import ml_dtypes
import numpy as np
import paddle
from numpy.typing import NDArray
from paddle import Tensor

from fastdeploy_ops import _ops as ops
from fastdeploy_ops._checks import refuse
from fastdeploy_ops._ops import internal
from fastdeploy_ops.engine._models.reader import Reader
from fastdeploy_ops.engine._models.uploads import to_tensor
from fastdeploy_ops.engine._models.weight import Weight

Rows = Callable[[Tensor], Tensor]
Arrays = dict[str, NDArray[np.float32]]

# With more rows than this, a GPU's product is no longer bound by reading the weights, and cuBLAS is faster.
_MOST_FUSED_ROWS, _MOST_FUSED_ROWS_ON_HOPPER = 32, 128


def all_rows(rows: Tensor) -> Tensor:
    return rows


def to_float32(tensor: Tensor) -> NDArray[np.float32]:
    array = tensor.numpy()
    # Paddle gives bfloat16 as its bits.
    numbers = array.view(ml_dtypes.bfloat16) if tensor.dtype == paddle.bfloat16 else array
    return numbers.astype(np.float32, copy=False)


def _most_fused_rows(place: Any) -> int:
    if not place.is_gpu_place():
        return sys.maxsize
    is_hopper = paddle.device.cuda.get_device_capability(place.gpu_device_id()) == (9, 0)
    return _MOST_FUSED_ROWS_ON_HOPPER if is_hopper else _MOST_FUSED_ROWS


class RmsNorm:
    def __init__(self, reader: Reader, name: str, size: int, epsilon: float) -> None:
        self.weight = reader.tensor(f"{name}.weight", size)
        self.epsilon = epsilon

    def tensors(self) -> list[Tensor]:
        return [self.weight]

    def per_head(self, heads: Tensor) -> Tensor:
        return ops.rms_norm_per_head(heads, self.weight, self.epsilon)


class Linear:
    """Several projections of one input, as one product."""

    def __init__(
        self, weight: Weight, bias: Tensor | None = None, outputs: dict[str, int] | None = None
    ) -> None:
        self.weight, self.bias, self._outputs = weight, bias, outputs or {}
        self._adapter: tuple[Tensor, Tensor] | None = None
        self._most_rows = sys.maxsize if weight.format else _most_fused_rows(weight.numbers.place)

    @classmethod
    def read(cls, reader: Reader, inputs: int, outputs: dict[str, int], bias: bool) -> "Linear":
        return cls(reader.projections(inputs, outputs), reader.biases(outputs) if bias else None, outputs)

    def tensors(self) -> list[Tensor]:
        return self.weight.tensors() + ([] if self.bias is None else [self.bias])

    def fuses(self, x: Tensor) -> bool:
        return self._adapter is None and self._suits_our_product(x)

    def fused(self, x: Tensor, **neighbours: Any) -> Tensor:
        """Multiply by our GEMM, without the adapter. `neighbours` are keywords of `fused_linear`."""
        keywords = self.weight.keywords
        return internal.layer_linear(
            x, self.weight.numbers, bias=self.bias, settled_weight=True, **keywords, **neighbours
        )

    def __call__(self, x: Tensor) -> Tensor:
        if self._suits_our_product(x):
            y = self.fused(x)
        else:
            y = paddle.matmul(x, self.weight.numbers, transpose_y=True)
            y = y if self.bias is None else ops.add_rows(y, self.bias)
        if self._adapter is None:
            return y
        down, up = self._adapter
        return ops.fused_linear(ops.fused_linear(x, down), up, residual=y)

    def gated(self, x: Tensor) -> Tensor:
        if self.fuses(x):
            return self.fused(x, gated=True)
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
        place = self.weight.numbers.place
        linear._adapter = to_tensor(np.vstack(downs), dtype, place), to_tensor(np.hstack(ups), dtype, place)
        return linear


class ResidualStream:
    """The hidden states between blocks.

    With few rows, each norm and addition is part of a product. With many, the next norm does the adding.
    After a `project`, `hidden` lacks nothing.
    """

    def __init__(self, hidden: Tensor) -> None:
        self.hidden = hidden
        self._pending: Tensor | None = None

    def normalized(self, norm: RmsNorm) -> Tensor:
        normed, total = ops.rms_norm(self.hidden, norm.weight, norm.epsilon, residual=self._pending)
        self.hidden, self._pending = self.hidden if total is None else total, None
        return normed

    def normalized_rows(self, norm: RmsNorm, wanted: Rows) -> Tensor:
        """It must follow a `project`."""
        return ops.rms_norm(wanted(self.hidden), norm.weight, norm.epsilon)[0]

    def project(self, norm: RmsNorm, linear: Linear, gated: bool = False) -> Tensor:
        if self._pending is None and linear.fuses(self.hidden):
            return linear.fused(self.hidden, norm_weight=norm.weight, epsilon=norm.epsilon, gated=gated)
        return (linear.gated if gated else linear)(self.normalized(norm))

    def add(self, linear: Linear, x: Tensor) -> None:
        """It must follow a `project`, which leaves nothing pending."""
        if linear.fuses(x):
            self.hidden = linear.fused(x, residual=self.hidden)
        else:
            self._pending = linear(x)

    def add_with(self, adder: Callable[[Tensor], Tensor]) -> None:
        """`adder` takes the hidden states, and gives the sum. It must follow `normalized`."""
        self.hidden = adder(self.hidden)

    def keep(self, wanted: Rows) -> None:
        """It too must follow a `project`."""
        self.hidden = wanted(self.hidden)
