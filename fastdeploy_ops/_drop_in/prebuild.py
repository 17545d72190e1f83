"""A server's parts of the library are built as it starts, so that no request waits for a compiler."""

import functools
import os
from collections.abc import Iterable
from types import ModuleType
from typing import Any

from fastdeploy_ops._build.parts import families
from fastdeploy_ops._build.stamp import check_architectures, check_stamp
from fastdeploy_ops._library import library_path, load_parts

# The GPU kernels of each of FastDeploy's quantisations.
WEIGHT_FORMATS = {
    "none": "gemm/columns",
    "wint4": "gemm/int4",
    "wint8": "gemm/int8",
    "wfp8afp8": "gemm/fp8",
    "block_wise_fp8": "gemm/fp8",
}
_ENGINE_FAMILIES = {"arrays", "compression"}


def load_server_families() -> None:
    load_parts(*(family for family in families() if family not in _ENGINE_FAMILIES))
    check_architectures(library_path())


def load_formats(parts: Iterable[str]) -> None:
    if check_stamp(library_path())["architectures"]:
        load_parts(*parts)


def weight_formats(quantizations: Iterable[str | None]) -> set[str]:
    """A model's output head is never quantised. The chain serves small batches in any format."""
    parts = {WEIGHT_FORMATS[name] for name in (*quantizations, "none") if name in WEIGHT_FORMATS}
    return parts | {"gemm/chain"}


def formats_of(config: Any) -> set[str]:
    """Return the parts that a FastDeploy configuration needs on a GPU."""
    quantization = config.quant_config
    dense = experts = quantization.name() if quantization else None
    if dense == "mix_quant":
        dense, experts = quantization.dense_quant_type, quantization.moe_quant_type
    parts = weight_formats([dense, experts])
    if cache := getattr(quantization, "kv_cache_quant_type", None):
        parts.add("attention/integer_cache" if cache.startswith("int") else "attention/fp8_cache")
    backend = os.environ.get("FD_ATTENTION_BACKEND", "")
    if backend == "MLA_ATTN":
        parts.add("attention/latent")
    if backend.startswith(("MLA", "FLASH")) or hasattr(config.model_config, "vision_config"):
        parts.add("attention/ragged")
    return parts


def load_formats_with_model(module: ModuleType) -> None:
    runner = getattr(module, "GPUModelRunner", None)
    if not hasattr(runner, "load_model"):
        return
    load_model = module.GPUModelRunner.load_model

    @functools.wraps(load_model)
    def load(self: Any) -> Any:
        load_formats(formats_of(self.fd_config))
        return load_model(self)

    module.GPUModelRunner.load_model = load
