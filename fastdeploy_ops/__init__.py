"""Fast, checked drop-in replacements for FastDeploy's custom operators, on GPU and CPU."""

import sys as _sys
import warnings as _warnings
from importlib import import_module as _import_module
from importlib.util import find_spec as _find_spec

if _find_spec("paddle") is None:
    raise ModuleNotFoundError(
        "fastdeploy-ops needs PaddlePaddle. Install it with this package's extra `cpu` or `gpu`.",
        name="paddle",
    )

# Paddle 2.6.2 exports part of a zlib, which can crash a later import of this module.
if "paddle" not in _sys.modules:
    _import_module("numpy.random")

# Paddle warns on this import if ccache is missing. Our build has a cache of its own.
with _warnings.catch_warnings():
    _warnings.filterwarnings("ignore", "No ccache found")
    _import_module("paddle.utils.cpp_extension")

from fastdeploy_ops import _ops
from fastdeploy_ops._drop_in.install import install as install
from fastdeploy_ops._drop_in.report import shadow_report as shadow_report
from fastdeploy_ops._drop_in.report import swap_report as swap_report
from fastdeploy_ops._errors import BuildError as BuildError
from fastdeploy_ops._forms import set_upstream_version as set_upstream_version
from fastdeploy_ops._host_ops.adapters import ep_moe_expert_dispatch as ep_moe_expert_dispatch
from fastdeploy_ops._host_ops.adapters import flash_mask_attention as flash_mask_attention
from fastdeploy_ops._host_ops.adapters import pre_cache_len_concat as pre_cache_len_concat
from fastdeploy_ops._host_ops.block_swap import swap_cache_all_layers as swap_cache_all_layers
from fastdeploy_ops._host_ops.copies import custom_numpy_to_tensor as custom_numpy_to_tensor
from fastdeploy_ops._host_ops.copies import get_stop as get_stop
from fastdeploy_ops._host_ops.copies import set_stop as set_stop
from fastdeploy_ops._host_ops.host_memory import cuda_host_alloc as cuda_host_alloc
from fastdeploy_ops._host_ops.host_memory import cuda_host_free as cuda_host_free
from fastdeploy_ops._host_ops.shared_tensors import set_data_ipc as set_data_ipc
from fastdeploy_ops._host_ops.shared_tensors import share_external_data as share_external_data
from fastdeploy_ops._host_ops.shared_tensors import unset_data_ipc as unset_data_ipc
from fastdeploy_ops._ops import *  # noqa: F403
from fastdeploy_ops._ops.model import NormResult as NormResult
from fastdeploy_ops._ops.quantization import QuantizedNormResult as QuantizedNormResult
from fastdeploy_ops._ops.sampling import SampleResult as SampleResult
from fastdeploy_ops._ops.sampling import VerifyResult as VerifyResult
from fastdeploy_ops._weight_only import weight_dequantize as weight_dequantize
from fastdeploy_ops._weight_only import weight_only_linear as weight_only_linear
from fastdeploy_ops._weight_only import weight_quantize as weight_quantize

__version__ = "0.1.0"

__all__ = [
    "BuildError",
    "NormResult",
    "QuantizedNormResult",
    "SampleResult",
    "VerifyResult",
    "cuda_host_alloc",
    "cuda_host_free",
    "custom_numpy_to_tensor",
    "ep_moe_expert_dispatch",
    "flash_mask_attention",
    "get_stop",
    "install",
    "pre_cache_len_concat",
    "set_data_ipc",
    "set_stop",
    "set_upstream_version",
    "shadow_report",
    "share_external_data",
    "swap_cache_all_layers",
    "swap_report",
    "unset_data_ipc",
    "weight_dequantize",
    "weight_only_linear",
    "weight_quantize",
]
__all__ += _ops.__all__
