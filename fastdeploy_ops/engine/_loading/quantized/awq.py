"""AWQ, as AutoAWQ stores it for its GEMM kernels."""

import numpy as np
from numpy.typing import NDArray

from fastdeploy_ops.engine._loading.checkpoint import Weights
from fastdeploy_ops.engine._loading.quantized.matrix import Codes, QuantizedMatrix
from fastdeploy_ops.engine._loading.quantized.method import (
    Method,
    group_block,
    take_scales,
    take_words,
    words_for,
)
from fastdeploy_ops.engine._loading.settings import Settings


def _unpacked(words: NDArray[np.int32], outputs: int) -> Codes:
    """A word has eight neighbouring outputs, with the even ones in its low half."""
    unsigned = words.view(np.uint32)
    codes = np.empty((*words.shape, 4), np.uint16)
    for pair in range(4):
        both = unsigned >> 4 * pair & 0x000F000F
        codes[..., pair] = both | both >> 8
    return codes.view(np.uint8).reshape(len(words), -1)[:, :outputs].T


class Awq(Method):
    def __init__(self, settings: Settings) -> None:
        # quant_config.json has other names than config.json.
        settings.choice("bits" if "bits" in settings else "w_bit", 4)
        self._block = group_block(settings, "group_size" if "group_size" in settings else "q_group_size", 128)
        for name in ("version", "format", "checkpoint_format"):
            if str(settings.get(name, "gemm")).lower() != "gemm":
                settings.refuse(name, "'gemm'")
        if settings.get("backend") == "llm-awq":
            settings.refuse("backend", "one with AutoAWQ's layout")
        settings.require_absent("rotation", "adapter", "activation")

    def holds(self, weights: Weights, module: str) -> bool:
        return f"{module}.qweight" in weights

    def read(self, weights: Weights, module: str, shape: tuple[int, int]) -> QuantizedMatrix:
        outputs, inputs = shape
        words = take_words(weights, f"{module}.qweight", inputs, words_for(outputs, 4))
        block, scales = take_scales(weights, f"{module}.scales", shape, [self._block], transposed=True)
        zeros = take_words(weights, f"{module}.qzeros", scales.shape[1], words_for(outputs, 4))
        return QuantizedMatrix(
            "int4", shape, lambda: _unpacked(words, outputs), block, scales, _unpacked(zeros, outputs)
        )
