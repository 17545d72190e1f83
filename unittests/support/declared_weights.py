"""A GEMM's weight must suit its format, which no declared shape can say."""

import itertools

import numpy as np

from unittests.support import gemm_weights
from unittests.support.gemm_weights import Kind

_K, _N, _EXPERTS = 128, 64, 4
_DENSE = [("weight", "weight_scale", "zero_points", _K, _N)]
_SCALED = [("b", "b_scales", None, _K, _N)]
_MLP = [
    (f"{name}_weight", f"{name}_scale", f"{name}_zero_points", *sizes)
    for name, sizes in {"up_gate_proj": (_K, 2 * _N), "down_proj": (_N, _K)}.items()
]
_BLOCK = [
    (f"{name}_weight", f"{name}_scale", f"{name}_zero_points", *sizes)
    for name, sizes in {
        "output": (_N, _K),
        "up_gate": (_K, 2 * _N),
        "down": (_N, _K),
        "qkv": (_K, _N),
    }.items()
]
# Each op's weights, and the sizes of its other arguments beside them.
_OPS = {
    "fused_linear": (_DENSE, [{"K": _K, "W": _N, "R": _N}, {"K": _K, "W": _N, "R": _N // 2}]),
    "layer_linear": (_DENSE, [{"K": _K, "W": _N, "R": _N}]),
    "dense_block": (_BLOCK, [{"A": _N, "H": _K, "W1": 2 * _N, "W3": _N}]),
    "weight_only_linear": (_DENSE, [{"K": _K, "N": _N, "A": 1}]),
    "weight_dequantize": ([("x", "scale", "zero_points", _K, _N)], [{}]),
    "unpack_weight": (_DENSE, [{"K": _K, "N": _N}]),
    "cutlass_scaled_mm": (_SCALED, [{"K": _K, "N": _N, "M": m, "R": m, "G": 1} for m in (1, 9, 70)]),
    "grouped_scaled_mm": (
        _SCALED,
        [{"K": _K, "N": _N, "R": m, "S": m, "G": 1} | dict.fromkeys("EXY", _EXPERTS) for m in (1, 9, 70)],
    ),
    "moe_expert_ffn": (
        _MLP,
        [{"E": _EXPERTS, "H": _K, "U": 1, "V": _EXPERTS, "W": 2 * _N, "X": x} for x in (1, _EXPERTS)],
    ),
    "fused_moe_layer": (_MLP, [{"E": _EXPERTS, "H": _K}]),
    "moe_block": (_MLP, [{"E": _EXPERTS, "H": _K}]),
}


def sizes_beside_weights(rng, op):
    """Return the sizes that `draw_weights` assumes, or None if the op has no such weights."""
    if op not in _OPS:
        return None
    alternatives = _OPS[op][1]
    return alternatives[rng.integers(len(alternatives))]


def draw_weights(rng, op, arguments):
    """Return a format and its tensors, to replace those among the arguments."""
    weights = _OPS[op][0]
    if weights is _SCALED:
        kind = gemm_weights.FP8_KINDS[rng.integers(3)]
    elif op.startswith(("fused", "unpack", "dense")) and rng.random() < 0.2:
        kind = Kind("fp8")
    elif op.startswith(("fused", "layer", "moe", "dense")) and rng.random() < 0.2:
        kind = Kind("columns")
    else:
        kind = gemm_weights.PACKED_KINDS[rng.integers(len(gemm_weights.PACKED_KINDS))]
    method = f"weight_only_{kind.format}"
    is_unnamed = kind.format == "columns" and weights is _MLP
    drawn = dict.fromkeys(("weight_format", "weight_dtype"), "" if is_unnamed else kind.format)
    drawn |= {"algo": method, "quant_method": method}
    drawn["group_size"] = kind.scaled if kind.scaled in (64, 128) else -1
    dtype = arguments["scale" if op == "weight_dequantize" else next(iter(arguments))].dtype
    for *names, depth, width in weights:
        parts = gemm_weights.random_weight(rng, kind, depth, width, dtype)
        if weights is _MLP or op == "grouped_scaled_mm":
            parts = [None if part is None else np.stack([part] * _EXPERTS) for part in parts]
        drawn |= dict(zip(names, parts, strict=True))
    if op == "dense_block":
        drawn["qkv_norm_weight"] = arguments["mlp_norm_weight"]
    if op == "moe_block":
        drawn |= {"shared_format": kind.format, "router_weight": np.float32(arguments["router_weight"])}
        for name, part in itertools.product(("up_gate", "down"), ("weight", "scale")):
            stack = drawn[f"{name}_proj_{part}"]
            drawn[f"shared_{name}_{part}"] = None if stack is None else stack[0]
    return {name: value for name, value in drawn.items() if name in arguments}
