"""The dense ERNIE 4.5 models, from their PyTorch checkpoints."""

from fastdeploy_ops.engine._loading.settings import Settings
from fastdeploy_ops.engine._models.families.family import Biases, Family


def _biases(config: Settings) -> Biases:
    everywhere = config.choice("use_bias", False, True)
    return Biases(qkv=everywhere, output=everywhere, mlp=everywhere)


FAMILY = Family("Ernie4_5ForCausalLM", _biases, interleaves_rope=True)
