"""Qwen2 and Qwen2.5."""

from fastdeploy_ops.engine._models.family import Biases, Family
from fastdeploy_ops.engine._settings import Settings


def _biases(config: Settings) -> Biases:
    return Biases(qkv=True)


FAMILY = Family("Qwen2ForCausalLM", _biases)
