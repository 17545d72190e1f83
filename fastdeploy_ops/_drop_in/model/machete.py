"""On Hopper FastDeploy packs dense weights for Machete. Our pair of ops keeps the codes and the scales.

Ours store Paddle's layout in a tensor of Machete's shape. So both ops are replaced or neither is, before any
weight is packed, and no call is ever passed back. The load cache then has a folder of its own.
"""

import importlib
import inspect
import sys
from typing import Any

import numpy as np
import paddle
from paddle import Tensor

from fastdeploy_ops._checks import refuse
from fastdeploy_ops._dispatch import entry_points
from fastdeploy_ops._drop_in.model.trials import random_rows, rows_differ
from fastdeploy_ops._upstream.methods import UnknownError, known

MODULE = "fastdeploy.model_executor.layers.quantization.ops.machete_mm"
LOADING_MODULE = "fastdeploy.model_executor.load_weight_utils"
_CACHE_SUFFIX = "-fastdeploy-ops"
_FORMATS = {"uint4b8": "int4", "uint8b128": "int8"}
_CODES_OF_WORD = {"int4": 8, "int8": 4}
_TRIAL_INPUTS, _TRIAL_OUTPUTS, _TRIAL_GROUP = 256, 128, 128


def _format_of(op: str, b_type_str: str) -> str:
    if b_type_str not in _FORMATS:
        refuse(op, "b_type_str", " or ".join(map(repr, _FORMATS)), b_type_str)
    return _FORMATS[b_type_str]


def machete_prepack_B(B: Tensor, a_type_str: Any, b_type_str: str, scales_type_str: str) -> Tensor:
    """Take plain codes as int32 [N, K / codes of a word], with the lowest k in the lowest bits."""
    kind = _format_of("machete_prepack_B", b_type_str)
    outputs, words = B.shape
    codes = B.numpy().view(np.uint8)
    if kind == "int4":
        codes = np.stack([codes & 15, codes >> 4], -1).reshape(outputs, -1)
    columns = paddle.to_tensor(np.ascontiguousarray(codes.T), place=B.place)
    packed = entry_points().weight_pack(columns, f"weight_only_{kind}").numpy()
    return paddle.to_tensor(packed.view(np.int32).reshape(words, outputs), place=B.place)


def packed_view(weight: Tensor, kind: str) -> Tensor:
    """Return the result of `machete_prepack_B` as `fused_linear` takes it."""
    inputs = weight.shape[0] * _CODES_OF_WORD[kind]
    view: Tensor = weight.detach().view("int8").reshape([-1, inputs])
    return view


def machete_mm(
    A: Tensor,
    B: Tensor,
    group_scales: Tensor,
    group_zeros: Tensor | None,
    channel_scales: Tensor | None,
    token_scales: Tensor | None,
    b_type_str: str,
    out_type_str: str,
    group_size: int,
    schedule: str,
) -> Tensor:
    """The shape of the scales gives the groups."""
    others = {"group_zeros": group_zeros, "channel_scales": channel_scales, "token_scales": token_scales}
    for name, tensor in others.items():
        if tensor is not None:
            refuse("machete_mm", f"maybe_{name}", "None", "a tensor")
    if out_type_str and A.dtype != getattr(paddle, out_type_str, None):
        refuse("machete_mm", "maybe_out_type_str", "nothing, or the dtype of 'A'", out_type_str)
    kind = _format_of("machete_mm", b_type_str)
    weight = packed_view(B, kind)
    out: Tensor = entry_points().fused_linear(
        A, weight, None, None, 0.0, False, None, kind, group_scales, None
    )
    return out


def is_used(envs: Any) -> bool:
    return bool(getattr(sys.modules.get(MODULE), "_ENABLE_MACHETE", False) and envs.FD_USE_MACHETE == "1")


def is_replaced() -> bool:
    return getattr(sys.modules.get(MODULE), "machete_prepack_B", None) is machete_prepack_B


def hold_trial(dtype: Any) -> None:
    """Each pair packs the same random codes, and multiplies by them."""
    module, rng = sys.modules[MODULE], np.random.default_rng(0)
    x = random_rows(rng, _TRIAL_INPUTS, paddle.empty([1], dtype))
    scales = random_rows(rng, _TRIAL_OUTPUTS, x, _TRIAL_INPUTS // _TRIAL_GROUP)
    for b_type, kind in _FORMATS.items():
        shape = _TRIAL_OUTPUTS, _TRIAL_INPUTS // _CODES_OF_WORD[kind]
        codes = paddle.to_tensor(rng.integers(-(2**31), 2**31, shape, np.int32))
        pairs = (module.machete_prepack_B, module.machete_mm), (machete_prepack_B, machete_mm)
        packed = [pack(codes, dtype, b_type, "") for pack, _ in pairs]
        if packed[0].shape != packed[1].shape:
            raise UnknownError(f"its packed weight has the shape {packed[0].shape}")
        theirs, ours = (
            multiply(x, weight, scales, None, None, None, b_type, "", _TRIAL_GROUP, "")
            for (_, multiply), weight in zip(pairs, packed, strict=True)
        )
        if why := rows_differ(theirs, ours):
            raise UnknownError(f"failed its trial, in which the product for {b_type} differs {why}")


def replace() -> None:
    module = sys.modules[MODULE]
    known(module.machete_quantize_and_pack)
    known(module.machete_wint_mm)
    find_cache = importlib.import_module(LOADING_MODULE).is_weight_cache_enabled
    known(find_cache)
    if list(inspect.signature(find_cache).parameters)[1:] != ["weight_cache_path"]:
        raise UnknownError("the load cache's folder is chosen in a way that we do not know")
    # Every module that has imported the function shares its default.
    find_cache.__defaults__ = (find_cache.__defaults__[0] + _CACHE_SUFFIX,)
    vars(module).update(machete_prepack_B=machete_prepack_B, machete_mm=machete_mm)
