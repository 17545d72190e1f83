"""A layer's router and experts."""

from paddle import Tensor

from fastdeploy_ops import _ops as ops
from fastdeploy_ops.engine._models.families.family import Mixture
from fastdeploy_ops.engine._models.reader import Reader
from fastdeploy_ops.engine._models.uploads import load
from fastdeploy_ops.engine._models.weight import keywords_of_experts


class Experts:
    def __init__(self, reader: Reader, name: str, width: int, mixture: Mixture) -> None:
        self._mixture, count = mixture, mixture.experts
        self.router = load([reader.matrix(f"{name}.gate", count, width)], "float32")
        bias = f"{name}.moe_statics.e_score_correction_bias"
        self.bias = reader.tensor(bias, 1, count, dtype="float32") if bias in reader else None
        modules = [f"{name}.experts.{expert}" for expert in range(count)]
        self.gate_up, self.down = reader.experts(modules, width, mixture.width)
        self._format_keywords = keywords_of_experts(self.gate_up, self.down)

    def tensors(self) -> list[Tensor]:
        routing = [self.router] if self.bias is None else [self.router, self.bias]
        return routing + self.gate_up.tensors() + self.down.tensors()

    def added_to(self, x: Tensor, residual: Tensor) -> Tensor:
        return ops.fused_moe_layer(
            x,
            ops.moe_router_logits(x, self.router),
            self.gate_up.numbers,
            self.down.numbers,
            self._mixture.top_k,
            bias=self.bias,
            raw_weights=not self._mixture.normalizes,
            residual=residual,
            **self._format_keywords,
        )
