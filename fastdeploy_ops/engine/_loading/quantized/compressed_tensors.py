"""The formats of compressed-tensors, which LLM Compressor writes."""

from typing import NamedTuple

import numpy as np

from fastdeploy_ops.engine._loading.checkpoint import Weights
from fastdeploy_ops.engine._loading.quantized.fp8 import holds_fp8, read_fp8
from fastdeploy_ops.engine._loading.quantized.matrix import ALL, Block, Codes, QuantizedMatrix, unpacked
from fastdeploy_ops.engine._loading.quantized.method import (
    Method,
    group_block,
    require_groups_in_order,
    stated_block,
    take_scales,
    words_for,
)
from fastdeploy_ops.engine._loading.settings import Settings

_FORMATS = {"int": ["pack-quantized"], "float": ["float-quantized", "naive-quantized"]}


class _Scheme(NamedTuple):
    type: str
    bits: int
    block: Block
    is_symmetric: bool


def _block(weights: Settings) -> Block:
    if "strategy" not in weights:
        return group_block(weights) if "group_size" in weights else (ALL, ALL)
    strategy = weights.choice("strategy", "tensor", "channel", "group", "block")
    if strategy == "group":
        return group_block(weights)
    if strategy == "block":
        return stated_block(weights, "block_structure")
    return ALL if strategy == "tensor" else 1, ALL


def _scheme(config: Settings, group: Settings) -> _Scheme:
    weights = group.section("weights")
    kind = weights.choice("type", "int", "float")
    for name in ("input_activations", "output_activations"):
        rows = group.section(name)
        is_fp8 = rows.get("type") == "float" and rows.get("num_bits", 8) == 8
        if name in group and not (is_fp8 and kind == "float"):
            group.refuse(name, "none, or fp8 beside fp8 weights. W8A8 in int8 and W4A8 are not supported")
    # In mixed precision, each group has a format. Without one, its tensors must tell.
    holder = group if "format" in group or config.get("format") == "mixed-precision" else config
    holder.choice("format", *_FORMATS[kind])
    if weights.get("actorder", False) not in (False, "weight", "static"):
        weights.refuse("actorder", "none, 'weight' or 'static'. Activation order by groups is not supported")
    weights.choice("dynamic", False)
    if kind == "float":
        return _Scheme(
            kind, weights.choice("num_bits", 8), _block(weights), weights.choice("symmetric", True)
        )
    return _Scheme(
        kind, weights.choice("num_bits", 8, 4), _block(weights), weights.choice("symmetric", True, False)
    )


class CompressedTensors(Method):
    def __init__(self, settings: Settings) -> None:
        settings.require_absent("transform_config", "moe_sparsity_config")
        # Weights that are sparse but stored whole need nothing more.
        settings.section("sparsity_config").choice("format", "dense")
        # Early releases keep the rest a level further down.
        config = settings.section("quantization_config") if "quantization_config" in settings else settings
        by_name = config.section("config_groups")
        groups = map(by_name.section, by_name.values)
        self._schemes = [_scheme(config, group) for group in groups if "weights" in group]

    def holds(self, weights: Weights, module: str) -> bool:
        if f"{module}.weight_packed" in weights:
            return bool(self._of_type("int"))
        return holds_fp8(weights, module) and bool(self._of_type("float"))

    def read(self, weights: Weights, module: str, shape: tuple[int, int]) -> QuantizedMatrix:
        if f"{module}.weight_packed" in weights:
            matrix = self._read_packed(weights, module, shape)
        else:
            matrix = read_fp8(weights, module, shape, [scheme.block for scheme in self._of_type("float")])
        order = weights.peek(f"{module}.weight_g_idx")
        # An order that was never set is all -1.
        if order and (order.whole() != -1).any():
            require_groups_in_order(weights, order.name, shape[1], matrix.block, "actorder")
        elif order:
            weights.discard(order.name)
        return matrix

    def _of_type(self, kind: str) -> list[_Scheme]:
        return [scheme for scheme in self._schemes if scheme.type == kind]

    def _read_packed(self, weights: Weights, module: str, shape: tuple[int, int]) -> QuantizedMatrix:
        outputs, inputs = shape
        bits_of = {(outputs, words_for(inputs, scheme.bits)): scheme.bits for scheme in self._of_type("int")}
        words = weights.take_any(f"{module}.weight_packed", ["I32"], bits_of)
        bits = bits_of[outputs, words.shape[1]]
        if f"{module}.weight_shape" in weights:
            stated = weights.take_any(f"{module}.weight_shape", ["I64", "I32"], [(2,)])
            if stated.whole().tolist() != [*shape]:
                stated.refuse(f"{[*shape]}, from config.json", str(stated.whole().tolist()))
        schemes = [scheme for scheme in self._of_type("int") if scheme.bits == bits]
        block, scales = take_scales(
            weights, f"{module}.weight_scale", shape, [scheme.block for scheme in schemes]
        )
        name = f"{module}.weight_zero_point"
        if name in weights or not any(scheme.is_symmetric for scheme in schemes):
            zero_points = _take_zero_points(weights, name, bits, *scales.shape)
        else:
            zero_points = np.full(scales.shape, 2 ** (bits - 1), np.uint8)
        return QuantizedMatrix(
            f"int{bits}",
            shape,
            lambda: unpacked(words.whole().T, bits)[:inputs].T,
            block,
            scales,
            zero_points,
        )


def _take_zero_points(weights: Weights, name: str, bits: int, rows: int, groups: int) -> Codes:
    """They are packed along the outputs, or else signed numbers in the scales' shape."""
    if weights.stored_dtype(name) != "I8":
        return unpacked(weights.take_any(name, ["I32"], [(words_for(rows, bits), groups)]).whole(), bits)[
            :rows
        ]
    stored = weights.take_any(name, ["I8"], [(rows, groups), *[(rows,)] * (groups == 1)])
    codes = stored.whole().reshape(rows, groups).astype(np.int32) + 2 ** (bits - 1)
    if codes.min() < 0 or codes.max() >= 2**bits:
        stored.refuse(f"numbers of {bits} bits", "larger ones")
    return np.asarray(codes, np.uint8)
