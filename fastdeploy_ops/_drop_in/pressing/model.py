"""This module finds in one of FastDeploy's models what scorers need to know about it."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from paddle import Tensor

from fastdeploy_ops._arrays import Array
from fastdeploy_ops._drop_in.settings import PRESS
from fastdeploy_ops.presses import ModelInfo


def decoder_layers(model: Any, count: int) -> list[Any]:
    layers = [layer for layer in model.sublayers() if hasattr(getattr(layer, "self_attn", None), "attn")]
    if len(layers) != count:
        raise ValueError(
            f"{PRESS}: expected a model with FastDeploy's attention in each of its {count} layers, got "
            f"{type(model).__name__}, which has it in {len(layers)}"
        )
    return layers


class OutputWeights(Sequence[Tensor]):
    """A projection of the identity gives the weights in any format. They are too large to keep."""

    def __init__(self, layers: Sequence[Any], dtype: Any, place: Any) -> None:
        self._layers, self._dtype, self._place = layers, dtype, place

    def __len__(self) -> int:
        return len(self._layers)

    def __getitem__(self, index: Any) -> Any:
        block = self._layers[index].self_attn
        projection, width = block.o_proj, block.attn.num_heads * block.attn.head_dim
        # A last row of zeros gives the bias.
        identity = Array.full((width + 1, width), 0, self._place, self._dtype)
        Array(identity.source, (width,), (width + 1,))[...] = 1
        rows = Array.of(projection.quant_method.apply(projection, identity.tensor()))
        return (rows[:width] - rows[width]).tensor()


def model_info(
    rotary_embs: Tensor | None, is_neox: bool, head_size: int, weights: OutputWeights
) -> ModelInfo:
    """RoPE's frequencies are the angles of position 1, however the model scales them."""
    if rotary_embs is None:
        return ModelInfo(frequencies=np.zeros(head_size // 2), output_weights=weights)
    cosines, sines = Array.of(rotary_embs)[:, 0, :2, 0, : head_size // 2].numpy().astype(np.float64)
    return ModelInfo(
        frequencies=np.arctan2(sines[1], cosines[1]),
        rope_gain=float(cosines[0, 0]),
        interleaved=not is_neox,
        output_weights=weights,
    )
