"""Weights in fp8, as vLLM's, DeepSeek's and FBGEMM's tools store them."""

from collections.abc import Collection

import numpy as np

from fastdeploy_ops.engine._loading.checkpoint import Weights
from fastdeploy_ops.engine._loading.quantized.matrix import ALL, Block, QuantizedMatrix
from fastdeploy_ops.engine._loading.quantized.method import Method, stated_block, take_scales
from fastdeploy_ops.engine._loading.settings import Settings


def holds_fp8(weights: Weights, module: str) -> bool:
    return weights.stored_dtype(f"{module}.weight") == "F8_E4M3"


def read_fp8(
    weights: Weights, module: str, shape: tuple[int, int], blocks: Collection[Block]
) -> QuantizedMatrix:
    codes = weights.take_any(f"{module}.weight", ["F8_E4M3"], [shape])
    # Despite its name, the first also multiplies the codes.
    name = (
        f"{module}.weight_scale_inv" if f"{module}.weight_scale_inv" in weights else f"{module}.weight_scale"
    )
    block, scales = take_scales(weights, name, shape, blocks)
    return QuantizedMatrix(
        "fp8", shape, lambda: codes.whole().view(np.uint8), block, scales, np.zeros(scales.shape, np.uint8)
    )


class Fp8(Method):
    def __init__(self, settings: Settings) -> None:
        settings.choice("fmt", "e4m3", "float8_e4m3fn")
        settings.choice("expert_dtype", "fp8")
        # GPTQModel has this setting, and its scales divide the codes.
        settings.require_absent("weight_scale_semantics")
        self._blocks = (ALL, ALL), (1, ALL), stated_block(settings, "weight_block_size", [128, 128])

    def holds(self, weights: Weights, module: str) -> bool:
        return holds_fp8(weights, module)

    def read(self, weights: Weights, module: str, shape: tuple[int, int]) -> QuantizedMatrix:
        return read_fp8(weights, module, shape, self._blocks)
