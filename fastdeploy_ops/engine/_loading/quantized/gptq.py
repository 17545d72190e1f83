"""GPTQ, as AutoGPTQ and GPTQModel store it."""

import numpy as np
from numpy.typing import NDArray

from fastdeploy_ops.engine._loading.checkpoint import Weights
from fastdeploy_ops.engine._loading.quantized.matrix import ALL, Codes, QuantizedMatrix, unpacked
from fastdeploy_ops.engine._loading.quantized.method import (
    Method,
    group_block,
    require_groups_in_order,
    take_scales,
    take_words,
    words_for,
)
from fastdeploy_ops.engine._loading.settings import Settings


class Gptq(Method):
    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        self._format_name = "checkpoint_format" if "checkpoint_format" in settings else "format"
        stated = settings.choice(self._format_name, "gptq", "gptq_v2")
        settings.choice("format", stated)
        self._is_first_format = stated == "gptq"
        self._is_by_gptqmodel = "gptqmodel" in str(settings.section("meta").get("quantizer"))
        self._may_reorder = bool(settings.get("desc_act"))
        settings.choice("is_marlin_format", False)
        settings.choice("pack_dtype", "int32")
        self._bits = {settings.choice("bits", 4, 8, required=True)}
        self._blocks = {group_block(settings, default=-1)}
        # These change the settings for the modules that match a pattern.
        dynamic = settings.section("dynamic")
        changes = [dynamic.section(pattern) for pattern in dynamic.values if dynamic.get(pattern)]
        self._bits |= {change.choice("bits", 4, 8) for change in changes if "bits" in change}
        self._blocks |= {group_block(change) for change in changes if "group_size" in change}
        for part in (settings, *changes):
            part.require_absent("rotation", "adapter", "activation")
        if stem := settings.get("model_file_base_name"):
            self.weights_file = f"{stem}.safetensors"

    def holds(self, weights: Weights, module: str) -> bool:
        return f"{module}.qweight" in weights

    def read(self, weights: Weights, module: str, shape: tuple[int, int]) -> QuantizedMatrix:
        outputs, inputs = shape
        bits_of = {(words_for(inputs, bits), outputs): bits for bits in sorted(self._bits)}
        words = weights.take_any(f"{module}.qweight", ["I32"], bits_of)
        bits = bits_of[words.shape[0], outputs]
        block, scales = take_scales(weights, f"{module}.scales", shape, self._blocks, transposed=True)
        if f"{module}.g_idx" in weights or (self._may_reorder and block[1] != ALL):
            require_groups_in_order(weights, f"{module}.g_idx", inputs, block, "desc_act")
        zeros = take_words(weights, f"{module}.qzeros", scales.shape[1], words_for(outputs, bits))
        zero_points = self._zero_points(zeros, bits)[:outputs]
        # A symmetric weight's zero points are in the middle, unless the file is in the other format.
        if self._settings.get("sym") and (abs(zero_points.astype(int) - 2 ** (bits - 1)) == 1).all():
            self._settings.refuse(
                self._format_name, f"the other format, by the zero points in {module}.qzeros"
            )
        return QuantizedMatrix(
            f"int{bits}", shape, lambda: unpacked(words.whole(), bits)[:inputs].T, block, scales, zero_points
        )

    def _zero_points(self, words: NDArray[np.int32], bits: int) -> Codes:
        """The first format stores each less 1. The tools differ in what that makes of a 0."""
        if not self._is_first_format:
            return unpacked(words.T, bits)
        if self._is_by_gptqmodel:
            # It subtracts from whole words, so a 0 borrows from its neighbour.
            return unpacked(words.T + np.int32(0x11111111 if bits == 4 else 0x01010101), bits)
        return (unpacked(words.T, bits) + np.uint8(1)) & np.uint8(2**bits - 1)
