"""Qwen2 and Qwen2.5."""

from fastdeploy_ops.engine._loading.settings import Settings
from fastdeploy_ops.engine._models.families.family import Biases, Family


def _biases(config: Settings) -> Biases:
    return Biases(qkv=True)


FAMILY = Family("Qwen2ForCausalLM", _biases)
