"""FastDeploy quantises weights as it loads them, with kernels that Paddle's CPU build has only in float32."""

import functools
from types import ModuleType
from typing import Any

from paddle import Tensor

from fastdeploy_ops._drop_in.after_import import after_import
from fastdeploy_ops._weight_only import weight_quantize

_LAYERS = "fastdeploy.model_executor.layers"


def _pack_with_our_op(module: ModuleType) -> None:
    """Ours gives the bytes of Paddle's, which would ask for a GPU's architecture."""
    vars(module).update(weight_quantize=weight_quantize)


def _widen_casts_to_fp8(module: ModuleType) -> None:
    """Both functions compute in float32 on a GPU too, so the codes are the same."""

    def widened(cast: Any) -> Any:
        @functools.wraps(cast)
        def call(x: Tensor, *arguments: Any) -> Any:
            return cast(x.astype("float32"), *arguments)

        return call

    for name in ("per_token_cast_to_fp8", "per_block_cast_to_fp8"):
        vars(module)[name] = widened(getattr(module, name))


def adapt() -> None:
    after_import(f"{_LAYERS}.quantization.weight_only", _pack_with_our_op)
    after_import(f"{_LAYERS}.moe.fused_moe_cutlass_backend", _pack_with_our_op)
    after_import(f"{_LAYERS}.utils", _widen_casts_to_fp8)
