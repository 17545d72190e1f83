"""Finds out how a checkpoint is quantised."""

import re
from collections.abc import Callable

from fastdeploy_ops.engine._loading.checkpoint import Checkpoint, Weights
from fastdeploy_ops.engine._loading.quantized.awq import Awq
from fastdeploy_ops.engine._loading.quantized.compressed_tensors import CompressedTensors
from fastdeploy_ops.engine._loading.quantized.fp8 import Fp8
from fastdeploy_ops.engine._loading.quantized.gptq import Gptq
from fastdeploy_ops.engine._loading.quantized.method import Method
from fastdeploy_ops.engine._loading.settings import Settings

_METHODS: dict[str, Callable[[Settings], Method]] = {
    "fp8": Fp8,
    "fbgemm_fp8": Fp8,
    "awq": Awq,
    "gptq": Gptq,
    "compressed-tensors": CompressedTensors,
}
# Each of these files belongs to a method, which it need not name.
_OWN_FILES = {"quantize_config.json": "gptq", "quant_config.json": "awq"}
# The engine measures the rows of each product as it runs, and keeps its cache in its own formats.
_OF_ACTIVATIONS = re.compile(r"\.(input|output|activation|q|k|v|kv|prob)_(scale|scale_ub|zero_point)$")
# Some tools write these for modules that have none, as zeros.
_OPTIONAL_ZEROS = ".bias", ".weight_zero_point"


def _stated_settings(checkpoint: Checkpoint) -> Settings | None:
    """config.json decides. The method's own file fills in what that leaves out."""
    own_files = {
        checkpoint.folder / name: {"quant_method": method} | values
        for name, method in _OWN_FILES.items()
        if (values := checkpoint.settings(name))
    }
    path = checkpoint.folder / "config.json"
    config = Settings(path, checkpoint.settings("config.json"))
    if config.get("quantization_config"):
        stated = config.section("quantization_config")
        same = (
            own
            for own in own_files.values()
            if own["quant_method"] == stated.get("quant_method", own["quant_method"])
        )
        return Settings(f"{path}: quantization_config", next(same, {}) | stated.values)
    if config.get("compression_config"):
        # Early releases of compressed-tensors write this, and may give the method another name.
        values = config.section("compression_config").values | {"quant_method": "compressed-tensors"}
        return Settings(f"{path}: compression_config", values)
    return next((Settings(path, values) for path, values in own_files.items()), None)


def stated_method(checkpoint: Checkpoint) -> Method | None:
    if (settings := _stated_settings(checkpoint)) is None:
        return None
    return _METHODS[settings.choice("quant_method", *_METHODS, required=True)](settings)


def discard_idle_tensors(weights: Weights) -> None:
    """Call it once the model has taken its tensors."""
    for tensor in weights.left_over():
        if _OF_ACTIVATIONS.search(tensor.name) or (
            tensor.name.endswith(_OPTIONAL_ZEROS) and not tensor.whole().any()
        ):
            weights.discard(tensor.name)
