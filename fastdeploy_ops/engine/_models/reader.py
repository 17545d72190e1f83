"""Reads a model's weights in the format that they will run in. The layers know nothing of formats."""

import warnings
from collections.abc import Iterator, Sequence

from paddle import Tensor

from fastdeploy_ops._arrays import Array
from fastdeploy_ops.engine._loading.checkpoint import Checkpoint, CheckpointError
from fastdeploy_ops.engine._loading.quantized.methods import discard_idle_tensors
from fastdeploy_ops.engine._models.config import Config
from fastdeploy_ops.engine._models.quantizing import Stack, Unsuitable, quantized
from fastdeploy_ops.engine._models.repacking import repacked
from fastdeploy_ops.engine._models.uploads import Stored, load, matrix_dtype
from fastdeploy_ops.engine._models.weight import Weight, stacked


class Reader:
    """Each tensor can be read once. `dtype` is the one that the model computes in."""

    def __init__(
        self, checkpoint: Checkpoint, config: Config, dtype: str, quantization: str | None = None
    ) -> None:
        self.dtype, self._quantization, self._method = dtype, quantization, config.quantized_by
        if self._method and quantization:
            raise CheckpointError(
                f"LLM: argument 'quantization': expected None, since {checkpoint.name} is already quantised "
                f"and loads as it is, got {quantization!r}"
            )
        self._weights = checkpoint.weights(self._method.weights_file if self._method else None)
        self._has_warned = False

    def __contains__(self, name: str) -> bool:
        return name in self._weights

    def tensor(self, name: str, *shape: int, dtype: str | None = None) -> Tensor:
        return load([self._weights.take(name, *shape)], dtype or self.dtype)

    def biases(self, outputs: dict[str, int]) -> Tensor:
        return load([self._weights.take(f"{name}.bias", size) for name, size in outputs.items()], self.dtype)

    def has_matrix(self, module: str) -> bool:
        return f"{module}.weight" in self or bool(self._method and self._method.holds(self._weights, module))

    def matrix(self, module: str, outputs: int, inputs: int) -> Stored:
        """Return a module's weight, of which `load` gives plain numbers however it is stored."""
        if self._method and self._method.holds(self._weights, module):
            return self._method.read(self._weights, module, (outputs, inputs))
        return self._weights.take(f"{module}.weight", outputs, inputs)

    def projections(self, inputs: int, outputs: dict[str, int]) -> Weight:
        """Return the weights of the modules that `outputs` names, one below the other."""
        parts = [self.matrix(name, size, inputs) for name, size in outputs.items()]
        if stacks := self._quantized(next(iter(outputs)), [[parts]]):
            return next(stacks[0])
        return Weight(load(parts, matrix_dtype(parts, self.dtype)))

    def experts(self, modules: Sequence[str], width: int, inner: int) -> tuple[Weight, Weight]:
        """Return the stacked weights of these gated MLPs: `gate_proj` with `up_proj`, and `down_proj`."""
        gate_ups = [[self.matrix(f"{mlp}.{x}_proj", inner, width) for x in ("gate", "up")] for mlp in modules]
        downs = [[self.matrix(f"{mlp}.down_proj", width, inner)] for mlp in modules]
        dtype = matrix_dtype([part for parts in gate_ups + downs for part in parts], self.dtype)
        stacks = self._quantized(modules[0], [gate_ups, downs]) or [
            _transposed(gate_ups, dtype),
            _transposed(downs, dtype),
        ]
        return stacked(stacks[0], len(modules)), stacked(stacks[1], len(modules))

    def check_all_taken(self) -> None:
        if self._method:
            discard_idle_tensors(self._weights)
        self._weights.check_all_taken()

    def _quantized(self, module: str, stacks: Sequence[Stack]) -> list[Iterator[Weight]]:
        """Return the stacks' weights in one quantised format, or nothing if they must be plain numbers."""
        try:
            if self._quantization:
                return [quantized(stack, self._quantization, self.dtype) for stack in stacks]
            return repacked(stacks, self.dtype)
        except Unsuitable as reason:
            if not self._has_warned:
                message = f"{module} and others like it run unquantised, with more memory and time: {reason}."
                warnings.warn(message, stacklevel=2)
            self._has_warned = True
            return []


def _transposed(experts: Stack, dtype: str) -> Iterator[Weight]:
    """The op takes each unquantised expert as [inputs, outputs]."""
    return (Weight(Array.of(load(parts, dtype)).transpose(1, 0).tensor()) for parts in experts)
