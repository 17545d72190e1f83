"""This package supplies what FastDeploy needs besides its ops, to run without its extension or a GPU.

Everything here is a hook on one of its modules or of Paddle's. None of its files is changed.
"""

import sys
from types import ModuleType

import paddle

from fastdeploy_ops._drop_in.after_import import after_import
from fastdeploy_ops._drop_in.report import log
from fastdeploy_ops._drop_in.standalone import (
    config,
    cpu_device,
    cpu_kernels,
    cpu_quantization,
    cpu_ranks,
    cpu_vision,
    optional_packages,
    warm_up,
    without_triton,
)
from fastdeploy_ops._upstream.modules import NORM_MODULE, RUNNER_MODULE


def has_gpu() -> bool:
    return paddle.is_compiled_with_cuda() and paddle.device.cuda.device_count() > 0


def _mend_head_norm(module: ModuleType) -> None:
    """GLM-4.5 calls this norm without an argument that it requires and never reads."""
    forward = getattr(getattr(module, "QKRMSNorm", None), "forward", None)
    if forward and forward.__code__.co_varnames[2:4] == ("forward_meta", "proxy_rmsnorm"):
        forward.__defaults__ = None, None


def prepare() -> None:
    """This must run before FastDeploy's first import."""
    on_cpu = not has_gpu()
    dtype = config.chosen_dtype(on_cpu)
    optional_packages.stand_in(on_cpu)
    without_triton.adapt()
    after_import("fastdeploy.config", lambda module: config.adapt(module, on_cpu, dtype))
    after_import(RUNNER_MODULE, warm_up.adapt)
    after_import(NORM_MODULE, _mend_head_norm)
    if dtype:
        after_import("fastdeploy.spec_decode.mtp", lambda module: config.adapt_draft_model(module, dtype))
    if dtype == "float32":
        config.widen_host_cache_arguments()
    if on_cpu:
        if "fastdeploy.platforms" in sys.modules:
            log.warning("fastdeploy-ops: to serve without a GPU, call install() before importing FastDeploy.")
        cpu_device.adapt()
        cpu_kernels.adapt()
        cpu_quantization.adapt()
        cpu_ranks.adapt()
        cpu_vision.adapt()
