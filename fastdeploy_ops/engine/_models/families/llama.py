"""Llama, and the models that share its layout, such as SmolLM2."""

from fastdeploy_ops.engine._loading.settings import Settings
from fastdeploy_ops.engine._models.families.family import Biases, Family


def _biases(config: Settings) -> Biases:
    in_attention = config.choice("attention_bias", False, True)
    return Biases(qkv=in_attention, output=in_attention, mlp=config.choice("mlp_bias", False, True))


FAMILY = Family("LlamaForCausalLM", _biases)
