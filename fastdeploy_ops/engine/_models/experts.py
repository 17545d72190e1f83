"""A layer's router and experts."""

from paddle import Tensor

from fastdeploy_ops import _ops as ops
from fastdeploy_ops._arrays import Array
from fastdeploy_ops.engine._loading.checkpoint import StoredTensor, Weights
from fastdeploy_ops.engine._models.families.family import Mixture
from fastdeploy_ops.engine._models.layers import load, matrix_dtype


def _side_by_side(experts: list[list[StoredTensor]], dtype: str) -> Tensor:
    """[expert, input, output], from each expert's matrices of [output, input]."""
    dtype, stacked = matrix_dtype([part for parts in experts for part in parts], dtype), None
    for expert, parts in enumerate(experts):
        matrix = Array.of(load(parts, dtype)).transpose(1, 0)
        if stacked is None:
            stacked = Array.empty((len(experts), *matrix.shape), matrix.place, matrix.dtype)
        stacked[expert] = matrix
    assert stacked is not None
    return stacked.tensor()


class Experts:
    def __init__(self, weights: Weights, dtype: str, name: str, width: int, mixture: Mixture) -> None:
        self._mixture, count, inner = mixture, mixture.experts, mixture.width

        def matrices(projections: list[str], outputs: int, inputs: int) -> Tensor:
            names = (
                [f"{name}.experts.{expert}.{part}_proj.weight" for part in projections]
                for expert in range(count)
            )
            return _side_by_side(
                [[weights.take(part, outputs, inputs) for part in parts] for parts in names], dtype
            )

        self.router = load([weights.take(f"{name}.gate.weight", count, width)], "float32")
        bias = f"{name}.moe_statics.e_score_correction_bias"
        self.bias = load([weights.take(bias, 1, count)], "float32") if bias in weights else None
        self.gate_up = matrices(["gate", "up"], inner, width)
        self.down = matrices(["down"], width, inner)

    def added_to(self, x: Tensor, residual: Tensor) -> Tensor:
        return ops.fused_moe_layer(
            x,
            ops.moe_router_logits(x, self.router),
            self.gate_up,
            self.down,
            self._mixture.top_k,
            bias=self.bias,
            raw_weights=not self._mixture.normalizes,
            residual=residual,
        )
