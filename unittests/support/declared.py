"""Arguments for any op, made from its declaration alone."""

import re

import numpy as np

from unittests.support.declared_weights import draw_weights, sizes_beside_weights
from unittests.support.places import BFLOAT16, FLOAT8, FLOAT_DTYPES, OnHost

_AXIS = re.compile(r"(>=)?([A-Za-z]\w*|)\+?(\d*)(\?)?")
_SMALL, _ROUND = (1, 2, 3, 5, 9, 33), (1, 1, 2, 2, 4, 16, 16, 16, 64, 64)
# What the shapes cannot say: a cache's head size and blocks, and the widths that follow from them.
_CACHE_SIZES = {"S": 16, "D": 64, "W": 16, "G": 4, "H": 2, "E": 128, "C": 256}
# The same for `append_attention`, by its cache type.
_SERVED_SIZES = {"H": 2, "S": 64, "E": 128, "C": 1024, "F": 512, "G": 4, "D": 128, "K": 200, "R": 64, "M": 64}
_SERVED_SIZES |= {"P": 1, "Q": 1, "U": 1, "V": 1, "X": 256, "Y": 2, "Z": 256}
_SERVED_SIZES_OF = {"block_wise_fp8": {"N": 3, "P": 3, "Q": 2, "X": 64}, "cache_int4_zp": {"E": 64}}
# And for the model's and the presses' ops, by a word of their names. One of the alternatives is drawn.
_TENSOR_CORE_SIZES = [{"D": 64}, {"D": 128}]
_MODEL_SIZES = {
    "noaux": [{"E": 16, "K": 2, "X": 16, "Y": 2, "U": 16, "V": 16}],
    "redundant_topk": [{"E": 16, "X": 16, "Y": 2, "U": 16, "V": 16}],
    "rotary": [{"A": 5, "B": 5, "T": 5, "C": 16, "D": 16}],
    "neox": [{"X": 1, "Y": 5, "C": 48, "H": 2, "D": 8, "G": 64, "L": 64}],
    "mla_write": [{"T": 5, "X": 5, "Y": 1, "C": 48, "R": 16}],
    "latent": [{"C": 256}],
    "ragged": [{"G": 4, "H": 2, "D": size, "E": 64, "K": 200} for size in (64, 72)],
    "scaled": [{"A": 1, "B": 2, "X": 2, "Y": 1, "U": 2, "V": 1}],
    "pack_blocks": [{"A": 6, "B": 3, "H": 2}],
    "gelu": [{"A": 1, "B": 2}],
    "received": _TENSOR_CORE_SIZES,
    "moments": [*_TENSOR_CORE_SIZES, {}],
    "quadratic_forms": [*_TENSOR_CORE_SIZES, {}],
    "projected_squares": [*_TENSOR_CORE_SIZES, {"D": 64, "K": 150}, {}],
    "expected_forms": [{"D": 16, "R": 8}, {"D": 6, "R": 1}],
}
_REFUSED = ("air_top_p_sampling", "threshold"), ("multi_head_latent_attention", "attn_mask")
# NumPy cannot describe stacks of much larger square matrices, even empty ones.
_HUGE_SIDE = 2**25
_HOSTILE_INTEGERS = (-(2**63), -(2**31), -1000, -2, -1, 0, 1000, 2**31 - 2, 2**31 - 1, 2**62, 2**63 - 1)


def is_left_out(declaration, name):
    """Whether the argument is refused, or can be given only in place of another."""
    is_alternative = (declaration["name"], name) == ("verify_tokens", "output_cum_offsets")
    is_refused = (declaration["name"], name) in _REFUSED or name in ("qkv_bias", "qkv_out_scales")
    return is_alternative or is_refused


def is_queue_op(declaration):
    return bool(re.search("(save|get)_output($|_dynamic|_ep|_topk)", declaration["name"]))


def axes_of(param):
    """(is a lower bound, symbol, offset, can be left out) for each axis."""
    found = (_AXIS.fullmatch(axis) for axis in param["shape"].strip("[]").split(", ") if axis)
    return [(bool(axis[1]), axis[2], int(axis[3] or 0), bool(axis[4])) for axis in found]


def dtypes_of(param):
    names = re.findall(r"bool|b?float\d+|u?int\d+", param["dtype"]) or ["int32"]
    return [{"bfloat16": BFLOAT16, "float8": FLOAT8}.get(name) or np.dtype(name) for name in names]


def spoil(rng, array):
    if array.dtype in (*FLOAT_DTYPES, FLOAT8):
        values = [np.nan, np.inf, -np.inf, -1, 0, 60000]
    else:
        limits = np.iinfo(array.dtype)
        values = [limits.min + 1, *(n for n in _HOSTILE_INTEGERS if limits.min <= n <= limits.max)]
    chosen = rng.random(array.shape) < rng.choice([0.1, 1])
    array[chosen] = rng.choice(np.array(values, array.dtype), chosen.sum())


def empty_with_huge_axes(rng, declaration, huge):
    """Yield sizes by symbol. One is huge, and each tensor that has it also has one of 0."""
    tensors = [[axis[1:3] for axis in axes_of(param)] for param in declaration["params"] if param["dtype"]]
    for symbol in sorted({symbol for axes in tensors for symbol, _ in axes if symbol}):
        others = [
            [other for other, offset in axes if other not in ("", symbol) and not offset]
            for axes in tensors
            if symbol in dict(axes)
        ]
        if all(others):
            is_square = any([other for other, _ in axes].count(symbol) > 1 for axes in tensors)
            size = _HUGE_SIDE if is_square else huge
            yield {str(rng.choice(symbols)): 0 for symbols in others} | {symbol: size}


def draw(rng, declaration, hostile, fixed=None):
    """The shapes agree, but the op may still refuse the sizes. Hostile ones include 0."""
    params, pool = declaration["params"], [_SMALL, _ROUND][rng.integers(2)]
    is_cache = any(param["shape"].endswith(("S, D]", "S, W]")) for param in params)
    sizes, arguments = dict(_CACHE_SIZES) if is_cache and rng.random() < 0.9 else {}, {}
    if is_cache and "C" in sizes and declaration["name"].startswith("write"):
        sizes |= {"B": 2, "R": 4}
    for word, alternatives in _MODEL_SIZES.items():
        if word in declaration["name"] and rng.random() < 0.9:
            sizes |= alternatives[rng.integers(len(alternatives))]
    precision, skips_all = rng.integers(6), rng.random() < 0.3
    names = [param["name"] for param in params]
    texts = {param["name"]: str(rng.choice(param["choices"])) for param in params if param["choices"]}
    if kind := texts.get("cache_quant_type") or ("qkv" in names and texts.get("cache_quant_type_str")):
        sizes |= _SERVED_SIZES | _SERVED_SIZES_OF.get(kind, {}) if rng.random() < 0.9 else {}
    beside_weights = None if fixed else sizes_beside_weights(rng, declaration["name"])
    fits_weights = beside_weights is not None and rng.random() < 0.9
    sizes |= beside_weights if fits_weights else fixed or {}

    def size_of(at_least, symbol, offset, _):
        size = (
            sizes.setdefault(symbol, int(rng.choice(pool)) * (not hostile or rng.random() > 0.08))
            if symbol
            else 0
        )
        return int(size + offset + (at_least and not fixed) * rng.integers(2))

    for param in params:
        name, shape = param["name"], [size_of(*axis) for axis in axes_of(param)]
        if param["kind"] == "bool":
            arguments[name] = bool(rng.integers(2))
        elif param["kind"] == "str":
            arguments[name] = texts.get(name, "")
        elif name == "out_linear_in_scale":
            arguments[name] = -1.0
        elif param["kind"] == "float":
            arguments[name] = float(rng.choice([1e-6, 0, -1, np.nan, np.inf] if hostile else [1e-6, 0.5]))
        elif param["kind"] == "int":
            # An integer that sizes a result gets as much memory as it asks for.
            is_wild = hostile and not shape and rng.random() < 0.2
            arguments[name] = shape[0] if shape else int(rng.choice(_HOSTILE_INTEGERS if is_wild else pool))
        elif is_left_out(declaration, name) or (param["optional"] and skips_all):
            arguments[name] = None
        else:
            dtypes = dtypes_of(param)
            if kind and name.endswith("_cache"):
                dtypes = [arguments["qkv"].dtype if kind == "none" else np.dtype("uint8")]
            dtype, shape = dtypes[-1 - precision % len(dtypes)], shape or [1]
            numbers = (
                rng.random(shape)
                if dtype in FLOAT_DTYPES
                else rng.integers(0, 2 if dtype == "bool" else 6, shape)
            )
            arguments[name] = array = numbers.astype(dtype)
            if hostile and dtype != "bool" and not param["may_stay_on_host"] and rng.random() < 0.4:
                spoil(rng, array)
            if declaration["host_only"]:
                arguments[name] = array.view(OnHost)
    if fits_weights:
        for name, value in draw_weights(rng, declaration["name"], arguments).items():
            arguments[name] = value
            if hostile and isinstance(value, np.ndarray) and rng.random() < 0.4:
                spoil(rng, value)
    return arguments
