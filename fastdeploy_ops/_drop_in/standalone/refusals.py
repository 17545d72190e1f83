"""These configurations need ops that only FastDeploy's extension has, so standalone they stop the start."""

import importlib
from collections.abc import Callable
from typing import Any, NamedTuple

_QUANTIZATION_KEYS = "quantization", "dense_quant_type", "moe_quant_type", "image_moe_quant_type"


class Refusal(NamedTuple):
    """`applies` takes an `FDConfig`, and FastDeploy's environment variables."""

    title: str
    setting: str
    ops: str
    applies: Callable[[Any, Any], object]


def _quantization(name: str, ops: str) -> Refusal:
    def applies(config: Any, envs: Any) -> bool:
        """It may be an option, or the checkpoint's."""
        given = (
            getattr(config.model_config, place, None) for place in ("quantization", "quantization_config")
        )
        settings = (setting if isinstance(setting, dict) else {"quantization": setting} for setting in given)
        return any(setting.get(key) == name for setting in settings for key in _QUANTIZATION_KEYS)

    return Refusal(f"{name} weights", f"--quantization {name}", ops, applies)


def _backend(title: str, name: str, ops: str) -> Refusal:
    return Refusal(
        title, f"FD_ATTENTION_BACKEND={name}", ops, lambda _, envs: name == envs.FD_ATTENTION_BACKEND
    )


def _needs_more_of_the_old_scheduler(config: Any, envs: Any) -> object:
    if envs.ENABLE_V1_KVCACHE_SCHEDULER:
        return False
    return (
        (config.speculative_config and config.speculative_config.method)
        or config.cache_config.enable_prefix_caching
        or (config.model_config.enable_mm and config.cache_config.enable_chunked_prefill)
        or envs.FD_DISABLED_RECOVER == "1"
    )


REFUSALS = (
    _quantization("wint2", "moe_expert_ffn_wint2"),
    _quantization("w4a8", "moe_expert_ffn"),
    _quantization("w4afp8", "w4afp8_gemm_weight_convert scaled_gemm_f8_i4_f16"),
    _quantization("w8a8", "gemm_dequant dequant_int8"),
    _quantization("tensor_wise_fp8", "cutlass_fp8_fp8_half_gemm_fused fused_hadamard_quant_fp8"),
    Refusal(
        "Marlin's experts",
        "FD_MOE_BACKEND=marlin",
        "MoeWna16MarlinGemmApi gptq_marlin_repack",
        lambda _, envs: envs.FD_MOE_BACKEND.lower() == "marlin",
    ),
    _backend("sparse attention in blocks", "PLAS_ATTN", "moba_attention get_cur_cu_seq_len_k"),
    _backend("DeepSeek's sparse attention", "DSA_ATTN", "dsk_attn_write_cache radix_topk_ragged_transform"),
    Refusal(
        "disaggregation",
        "--splitwise-role prefill or decode",
        "init_kv_signal_per_query get_output_kv_signal mtp_save_first_token",
        lambda config, _: config.scheduler_config.splitwise_role != "mixed",
    ),
    Refusal(
        "storage of the cache",
        "--kvcache-storage-backend",
        "swap_cache_layout",
        lambda config, _: getattr(config.cache_config, "kvcache_storage_backend", None),
    ),
    Refusal(
        "the old scheduler with speculation, prefix caching, images in chunks or FD_DISABLED_RECOVER",
        "ENABLE_V1_KVCACHE_SCHEDULER=0",
        "speculate_step_paddle step_system_cache step_reschedule get_mm_split_fuse",
        _needs_more_of_the_old_scheduler,
    ),
)


def refusal_of(config: Any) -> str:
    """Return why a configuration cannot run standalone, or else nothing."""
    envs = importlib.import_module("fastdeploy.envs")
    for refusal in REFUSALS:
        if refusal.applies(config, envs):
            return (
                "FastDeploy runs standalone, without its compiled extension, and fastdeploy-ops "
                f"cannot serve {refusal.title} ({refusal.setting}). Change that, or build the extension."
            )
    return ""
