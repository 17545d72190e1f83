"""The dense Qwen3 models."""

from fastdeploy_ops.engine._loading.settings import Settings
from fastdeploy_ops.engine._models.families.family import Biases, Family


def _biases(config: Settings) -> Biases:
    in_attention = config.choice("attention_bias", False, True)
    return Biases(qkv=in_attention, output=in_attention)


FAMILY = Family("Qwen3ForCausalLM", _biases, norms_heads=True)
