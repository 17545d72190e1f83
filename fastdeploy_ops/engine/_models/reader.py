"""Reads a model's weights in the format that they will run in. The layers know nothing of formats."""

import warnings
from collections.abc import Sequence

from paddle import Tensor

from fastdeploy_ops._arrays import Array
from fastdeploy_ops.engine._loading.checkpoint import Checkpoint, StoredTensor
from fastdeploy_ops.engine._models.config import Config
from fastdeploy_ops.engine._models.quantizing import quantized
from fastdeploy_ops.engine._models.uploads import load, matrix_dtype
from fastdeploy_ops.engine._models.weight import Weight, stacked

# The matrices of one product, one below the other.
Parts = Sequence[StoredTensor]


class Reader:
    """Each tensor can be read once. `dtype` is the one that the model computes in."""

    def __init__(
        self, checkpoint: Checkpoint, config: Config, dtype: str, quantization: str | None = None
    ) -> None:
        self.dtype, self._quantization = dtype, quantization
        self._weights = checkpoint.weights()
        self._has_warned = False

    def __contains__(self, name: str) -> bool:
        return name in self._weights

    def tensor(self, name: str, *shape: int, dtype: str | None = None) -> Tensor:
        return load([self._weights.take(name, *shape)], dtype or self.dtype)

    def biases(self, outputs: dict[str, int]) -> Tensor:
        return load([self._weights.take(f"{name}.bias", size) for name, size in outputs.items()], self.dtype)

    def has_matrix(self, module: str) -> bool:
        return f"{module}.weight" in self._weights

    def matrix(self, module: str, outputs: int, inputs: int) -> StoredTensor:
        """Return a module's weight, for `load`. It is never quantised by that."""
        return self._weights.take(f"{module}.weight", outputs, inputs)

    def projections(self, inputs: int, outputs: dict[str, int]) -> Weight:
        """Return the weights of the modules that `outputs` names, one below the other."""
        parts = [self.matrix(name, size, inputs) for name, size in outputs.items()]
        if self._can_quantize(next(iter(outputs)), [parts]):
            return self._quantized(parts)
        return Weight(load(parts, matrix_dtype(parts, self.dtype)))

    def experts(self, modules: Sequence[str], width: int, inner: int) -> tuple[Weight, Weight]:
        """Return the stacked weights of these gated MLPs: `gate_proj` with `up_proj`, and `down_proj`."""
        gate_ups = [[self.matrix(f"{mlp}.{x}_proj", inner, width) for x in ("gate", "up")] for mlp in modules]
        downs = [[self.matrix(f"{mlp}.down_proj", width, inner)] for mlp in modules]
        # The op takes one format for all.
        if self._can_quantize(modules[0], gate_ups + downs):
            return stacked(map(self._quantized, gate_ups), len(modules)), stacked(
                map(self._quantized, downs), len(modules)
            )
        dtype = matrix_dtype([part for parts in gate_ups + downs for part in parts], self.dtype)
        return _side_by_side(gate_ups, dtype), _side_by_side(downs, dtype)

    def check_all_taken(self) -> None:
        self._weights.check_all_taken()

    def _can_quantize(self, module: str, products: Sequence[Parts]) -> bool:
        if self._quantization is None:
            return False
        multiple = 16 if self._quantization == "fp8" else 64
        for parts in products:
            outputs, inputs = sum(part.shape[0] for part in parts), parts[0].shape[1]
            if outputs % 16 or inputs % multiple:
                if not self._has_warned:
                    warnings.warn(
                        f"{module} and others like it stay unquantised. {self._quantization} needs multiples "
                        f"of 16 outputs and {multiple} inputs, and it has {outputs} and {inputs}.",
                        stacklevel=2,
                    )
                self._has_warned = True
                return False
        return True

    def _quantized(self, parts: Parts) -> Weight:
        assert self._quantization
        return quantized(load(parts, self.dtype), self._quantization)


def _side_by_side(experts: Sequence[Parts], dtype: str) -> Weight:
    """The op takes each unquantised expert as [inputs, outputs]."""
    matrices = (Array.of(load(parts, dtype)).transpose(1, 0).tensor() for parts in experts)
    return stacked(map(Weight, matrices), len(experts))
