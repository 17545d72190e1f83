"""On the CPU the vision encoders stay in float32, since Paddle lacks their kernels in 16 bits."""

import contextlib
from types import ModuleType

import paddle

from fastdeploy_ops._drop_in.after_import import after_import
from fastdeploy_ops._drop_in.standalone.overlay import Overlay
from fastdeploy_ops._upstream.modules import MODELS_MODULE, RUNNER_MODULE


def _without_mixed_precision(module: ModuleType) -> None:
    amp = Overlay(
        paddle.amp,
        auto_cast=lambda *arguments, **keywords: contextlib.nullcontext(),
        decorate=lambda models, **keywords: models,
    )
    vars(module).update(paddle=Overlay(paddle, amp=amp))


def adapt() -> None:
    after_import(RUNNER_MODULE, _without_mixed_precision)
    after_import(f"{MODELS_MODULE}.ernie4_5_vl.ernie4_5_vl_moe", _without_mixed_precision)
