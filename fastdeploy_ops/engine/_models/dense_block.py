"""A dense layer's products from its attention to the next layer's, as one op."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from paddle import Tensor

from fastdeploy_ops._ops import internal
from fastdeploy_ops.engine._models.layers import Linear, ResidualStream, RmsNorm


class DenseParts(NamedTuple):
    attention_norm: RmsNorm
    qkv: Linear
    output: Linear
    mlp_norm: RmsNorm
    gate_up: Linear
    down: Linear


class DenseBlock:
    """`following` is the next layer, if it is dense too."""

    def __init__(self, own: DenseParts, following: DenseParts | None) -> None:
        linears = {"output": own.output, "up_gate": own.gate_up, "down": own.down}
        keywords: dict[str, Any] = {"mlp_norm_weight": own.mlp_norm.weight, "epsilon": own.mlp_norm.epsilon}
        if following:
            linears["qkv"] = following.qkv
            keywords["qkv_norm_weight"] = following.attention_norm.weight
        for name, linear in linears.items():
            weight = linear.weight
            keywords |= {f"{name}_weight": weight.numbers, f"{name}_bias": linear.bias}
            keywords |= {f"{name}_scale": weight.scales, f"{name}_zero_points": weight.zero_points}
        self._keywords: dict[str, Any] = keywords | {"weight_format": own.output.weight.format}
        self.suits = own.output.fuses

    def __call__(self, stream: ResidualStream, attended: Tensor) -> Tensor | None:
        """Add to the stream, and return the following layer's QKV."""
        stream.hidden, qkv = internal.dense_block(attended, stream.hidden, **self._keywords)
        return qkv


def dense_blocks(layers: Sequence[DenseParts | None]) -> list[DenseBlock | None]:
    """The op takes one format for all its weights, which a partly quantised layer lacks."""
    kinds = [_kind_of(parts) if parts else None for parts in layers]
    blocks: list[DenseBlock | None] = []
    for index, (parts, kind) in enumerate(zip(layers, kinds, strict=True)):
        following = layers[index + 1] if kinds[index + 1 : index + 2] == [kind] else None
        blocks.append(DenseBlock(parts, following) if parts and kind else None)
    return blocks


def _kind_of(parts: DenseParts) -> object:
    kinds = {(part.weight.format, part.weight.numbers.dtype) for part in parts if isinstance(part, Linear)}
    return kinds.pop() if len(kinds) == 1 else None
