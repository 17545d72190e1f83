"""The families of models, by `model_type`. Each has a file that says what is particular to it."""

from fastdeploy_ops.engine._models.families import ernie4_5, ernie4_5_moe, llama, qwen2, qwen3, qwen3_moe

FAMILIES = {
    "llama": llama.FAMILY,
    "qwen2": qwen2.FAMILY,
    "qwen3": qwen3.FAMILY,
    "qwen3_moe": qwen3_moe.FAMILY,
    "ernie4_5": ernie4_5.FAMILY,
    "ernie4_5_moe": ernie4_5_moe.FAMILY,
}
