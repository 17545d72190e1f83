"""This module turns off the settings of FastDeploy's that need its extension or a GPU, and sets the dtype."""

import functools
import os
import sys
from pathlib import Path
from types import ModuleType
from typing import Any

from fastdeploy_ops._checks import refuse
from fastdeploy_ops._drop_in.hooks import after_method
from fastdeploy_ops._drop_in.replace import is_standalone
from fastdeploy_ops._drop_in.standalone.refusals import refusal_of

_DTYPE = "FASTDEPLOY_OPS_DTYPE"
_DTYPES = "bfloat16", "float16", "float32"
_CPU_QUANTIZATIONS = "wint8", "wint4", "block_wise_fp8", "wfp8afp8"
# Models with these settings run much of their work in Paddle, whose CPU build has it only in float32.
_NEED_FLOAT32 = "kv_lora_rank", "vision_config"
# The last number of each gives a block's size.
_SIZE_OPTIONS = "--head_dim", "--bytes_per_layer_per_block", "--key_cache_shape", "--value_cache_shape"


def chosen_dtype(on_cpu: bool) -> str | None:
    given = os.environ.get(_DTYPE, "").strip()
    allowed = _DTYPES if on_cpu else _DTYPES[:2]
    if given and given not in allowed:
        device = "the CPU" if on_cpu else "a GPU"
        raise ValueError(f"{_DTYPE}: expected one of {', '.join(allowed)} on {device}, got {given!r}")
    return given or None


def adapt(module: ModuleType, on_cpu: bool, dtype: str | None) -> None:
    postprocess = module.FDConfig.postprocess

    def set_dtype(self: Any, *arguments: Any, **keywords: Any) -> None:
        self.dtype = dtype or self.dtype
        if on_cpu and any(hasattr(self, name) for name in _NEED_FLOAT32):
            if dtype != "float32":
                refuse("FastDeploy", _DTYPE, "float32, for MLA or images on the CPU", dtype)
            self.torch_dtype = dtype
        if on_cpu:
            _check_quantization(getattr(self, "quantization", None), self.dtype)

    @functools.wraps(postprocess)
    def postprocess_without_extension(self: Any) -> None:
        if on_cpu:
            # They come from CUDA_VISIBLE_DEVICES, which may be empty in order to hide the GPUs.
            self.parallel_config.device_ids = ",".join(map(str, range(self.worker_num_per_node)))
        if on_cpu and self.graph_opt_config:
            graphs = self.graph_opt_config
            graphs.use_cudagraph = graphs.draft_model_use_cudagraph = graphs.cudagraph_only_prefill = False
            graphs.graph_opt_level = 0
        if self.parallel_config.tensor_parallel_size > 1 and is_standalone():
            self.parallel_config.disable_custom_all_reduce = True
        postprocess(self)
        if (refusal := refusal_of(self)) and is_standalone():
            raise ValueError(refusal)
        if on_cpu:
            _check_parallelism(self.parallel_config, self.model_config)

    after_method(module.ModelConfig, "__init__", set_dtype)
    module.FDConfig.postprocess = postprocess_without_extension


def _check_parallelism(parallel: Any, model: Any) -> None:
    if parallel.enable_expert_parallel:
        refuse("FastDeploy", "enable_expert_parallel", "False on the CPU, since DeepEP needs GPUs", True)
    # Its encoder's parallel layers need cuBLAS and NCCL.
    if parallel.tensor_parallel_size > 1 and hasattr(model, "vision_config") and "ernie" in model.model_type:
        refuse(
            "FastDeploy", "tensor_parallel_size", "1, for ERNIE-VL on the CPU", parallel.tensor_parallel_size
        )


def _check_quantization(setting: Any, dtype: str) -> None:
    """Other settings would fail in a worker, with an error of Paddle's that names no option."""
    method = setting.get("quantization") if isinstance(setting, dict) else setting
    # The last may quantise only the cache.
    if method in (None, "None", "mix_quant"):
        return
    if method not in _CPU_QUANTIZATIONS:
        refuse("FastDeploy", "quantization", f"one of {', '.join(_CPU_QUANTIZATIONS)} on the CPU", method)
    if dtype == "float32":
        refuse("FastDeploy", _DTYPE, f"bfloat16 or float16 with {method}", dtype)


def adapt_draft_model(module: ModuleType, dtype: str) -> None:
    """FastDeploy keeps the target's hidden states for the draft model in bfloat16, whatever the dtype."""

    def set_dtype(self: Any, *arguments: Any, **keywords: Any) -> None:
        self.model_inputs["target_hidden_states"] = self.model_inputs["target_hidden_states"].astype(dtype)

    after_method(module.MTPProposer, "__init__", set_dtype)


def widen_host_cache_arguments() -> None:
    """The process that moves cache blocks knows no float32, so it is told of bfloat16 heads twice as long."""
    if Path(sys.argv[0]).name != "cache_transfer_manager.py":
        return
    options = {word: position + 1 for position, word in enumerate(sys.argv[:-1])}
    if "--default_dtype" in options:
        sys.argv[options["--default_dtype"]] = "bfloat16"
    if "--cache_dtype" in options and sys.argv[options["--cache_dtype"]] != "bfloat16":
        return
    for position in (options[option] for option in _SIZE_OPTIONS if option in options):
        *leading, last = sys.argv[position].split(",")
        if last.isdecimal():
            sys.argv[position] = ",".join([*leading, str(2 * int(last))])
