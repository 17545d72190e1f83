"""This module recognises the methods of FastDeploy's layers and scheduler whose work we can take over.

A method is known if it uses no name that it lacks in the releases. So a build between two releases is known
unless its method has gained a feature. methods.json has the names, and scripts/extract_methods.py writes it.
"""

import functools
import json
from collections.abc import Iterable, Iterator
from pathlib import Path
from types import CodeType
from typing import Any

from fastdeploy_ops._upstream.modules import PREFIX_CACHE_MODULE, SCHEDULER_MODULE

NAMES_FILE = Path(__file__).with_name("methods.json")
RELEASES = "2.5", "2.6"
_ROOT = "fastdeploy.model_executor"
_LAYER_METHODS = {
    "layers.activation": "SiluAndMul.forward_cuda",
    "layers.attention.append_attn_backend": "AppendAttentionBackend.forward_mixed",
    "layers.attention.attention": "Attention.forward",
    "layers.attention.base_attention_backend": "AttentionBackend.forward",
    "layers.attention.ops.append_attention": "append_attention",
    "layers.linear": "LinearBase.forward_cuda RowParallelLinear.forward_cuda UnquantizedLinearMethod.apply",
    "layers.moe.fused_moe_backend_base": "MoEMethodBase.apply",
    "layers.moe.fused_moe_cutlass_backend": "CutlassMoEMethod.apply_tp CutlassMoEMethod.compute_ffn",
    "layers.moe.fused_moe_triton_backend": "BlockWiseFP8MoEMethod.apply Wfp8Afp8MoEMethod.apply",
    "layers.moe.moe": "FusedMoE.forward FusedMoE.forward_normal",
    "layers.normalization": "QKRMSNorm.forward RMSNorm.forward",
    "layers.quantization.block_wise_fp8": "BlockWiseFP8LinearMethod.apply",
    "layers.quantization.ops.machete_mm": "machete_quantize_and_pack machete_wint_mm",
    "layers.quantization.weight_only": "MacheteWeightOnlyLinearMethod.apply WeightOnlyLinearMethod.apply",
    "layers.quantization.wfp8afp8": "WFP8AFP8LinearMethod.apply",
    "load_weight_utils": "is_weight_cache_enabled",
    "models.ernie4_5_moe": "Ernie4_5_Attention.forward Ernie4_5_DecoderLayer.forward Ernie4_5_MLP.forward "
    "Ernie4_5_MoE.forward Ernie4_5_Model.forward Ernie4_5_MoeForCausalLM.compute_logits",
    "models.ernie4_5_mtp": "Ernie4_5_MTPForCausalLM.compute_logits Ernie4_5_MTPModel.forward",
    "models.qwen2": "Qwen2Attention.forward Qwen2DecoderLayer.forward Qwen2MLP.forward Qwen2Model.forward "
    "Qwen2ForCausalLM.compute_logits",
    "models.qwen3": "Qwen3Attention.forward Qwen3ForCausalLM.compute_logits Qwen3Model.forward",
    "models.qwen3moe": "Qwen3DecoderLayer.forward Qwen3MLP.forward Qwen3MoeBlock.forward "
    "Qwen3MoeForCausalLM.compute_logits Qwen3MoeModel.forward",
    "pre_and_post_process": "post_process_normal",
}
_METHODS = {f"{_ROOT}.{module}": names for module, names in _LAYER_METHODS.items()} | {
    SCHEDULER_MODULE: "ResourceManagerV1._free_blocks ResourceManagerV1._prepare_decode_task "
    "ResourceManagerV1._prepare_prefill_task ResourceManagerV1._trigger_preempt ResourceManagerV1.schedule "
    "ResourceManagerV1.allocated_slots ResourceManagerV1.get_new_block_nums "
    "ResourceManagerV1.finish_requests ResourceManagerV1.cache_output_tokens "
    "ResourceManagerV1.get_prefix_cached_blocks",
    PREFIX_CACHE_MODULE: "PrefixCacheManager.request_match_blocks PrefixCacheManager.update_cache_blocks",
}


class UnknownError(Exception):
    """A layer has something that our code does not stand for. The message names it, for the report."""


def _inner(code: CodeType) -> Iterator[CodeType]:
    return (constant for constant in code.co_consts if isinstance(constant, CodeType))


def names_in(code: CodeType) -> set[str]:
    return set(code.co_names).union(*map(names_in, _inner(code)))


def extract_names(checkouts: Iterable[Path]) -> dict[str, list[str]]:
    """The sources are compiled, and never run."""
    names: dict[str, set[str]] = {}
    for checkout in checkouts:
        for module, methods in _METHODS.items():
            path = checkout.joinpath(*module.split(".")).with_suffix(".py")
            whole = compile(path.read_bytes(), path, "exec")
            for method in methods.split():
                code = whole
                for part in method.split("."):
                    code = next(inner for inner in _inner(code) if inner.co_name == part)
                names.setdefault(f"{module}:{method}", set()).update(names_in(code))
    return {method: sorted(used) for method, used in names.items()}


@functools.cache
def known_names() -> dict[str, list[str]]:
    return dict(json.loads(NAMES_FILE.read_text()))


def known(method: Any, *expected: str) -> str:
    """Return the method's name, such as "RMSNorm.forward". If any are `expected`, it must be among them."""
    function = getattr(method, "__func__", method)
    if not hasattr(function, "__code__"):
        raise UnknownError(f"a method is a {type(function).__name__}")
    # A wrapper can copy a function's module, but not its globals.
    module, name = function.__globals__["__name__"], str(function.__qualname__)
    names = known_names().get(f"{module}:{name}")
    if names is None or (expected and name not in expected):
        raise UnknownError(f"{name} of {module} is a method that we do not know")
    if new := names_in(function.__code__).difference(names):
        raise UnknownError(f"{name} has changed, and uses {', '.join(sorted(new))}")
    return name


def all_known(owner: type) -> None:
    """Check each method that is listed for a class's module."""
    for name in _METHODS[owner.__module__].split():
        known(getattr(owner, name.partition(".")[2]))
