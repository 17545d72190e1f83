"""The dense ERNIE 4.5 models, from their PyTorch checkpoints."""

from fastdeploy_ops.engine._models.family import Biases, Family
from fastdeploy_ops.engine._settings import Settings


def _biases(config: Settings) -> Biases:
    everywhere = config.choice("use_bias", False, True)
    return Biases(qkv=everywhere, output=everywhere, mlp=everywhere)


FAMILY = Family(
    "Ernie4_5ForCausalLM",
    _biases,
    {
        "head_dim": 128,
        "num_key_value_heads": 2,
        "rms_norm_eps": 1e-5,
        "rope_theta": 500_000,
        "tie_word_embeddings": True,
    },
    interleaves_rope=True,
)
