"""What config.json says about the model. A setting that the engine would get wrong is refused."""

from fastdeploy_ops.engine._checkpoint import Checkpoint, CheckpointError
from fastdeploy_ops.engine._models import FAMILIES
from fastdeploy_ops.engine._rope import Rope
from fastdeploy_ops.engine._settings import Settings

_GPU_HEAD_SIZES = (64, 128)


def _read(checkpoint: Checkpoint, name: str, *, required: bool = False) -> Settings:
    return Settings(checkpoint.folder / name, checkpoint.settings(name, required=required))


class Config:
    def __init__(self, checkpoint: Checkpoint, on_gpu: bool) -> None:
        config = _read(checkpoint, "config.json", required=True)
        self.family = FAMILIES[config.choice("model_type", *FAMILIES, required=True)]
        config = config.with_defaults(self.family.defaults)
        config.choice("architectures", [self.family.architecture])
        config.choice("hidden_act", "silu", "swish")
        config.choice("quantization_config", None)

        self.layers, self.vocab = config.count("num_hidden_layers"), config.count("vocab_size")
        self.width, self.mlp_width = config.count("hidden_size"), config.count("intermediate_size")
        self.heads = config.count("num_attention_heads")
        self.kv_heads = config.count("num_key_value_heads", self.heads)
        self.head_size = config.count("head_dim", self.width // self.heads)
        if self.heads % self.kv_heads:
            config.refuse("num_key_value_heads", f"a divisor of the {self.heads} query heads")
        if self.head_size % 2:
            config.refuse("head_dim", "an even number")
        if on_gpu and self.head_size not in _GPU_HEAD_SIZES:
            raise CheckpointError(
                f"{checkpoint.folder / 'config.json'}: expected heads of 64 or 128 channels on a GPU, got "
                f"{self.head_size}. This model runs on the CPU."
            )

        if "layer_types" in config:
            kinds = config.get("layer_types")
            if not isinstance(kinds, list) or any(kind != "full_attention" for kind in kinds):
                config.refuse("layer_types", "only 'full_attention'")
        elif config.get("max_window_layers") != self.layers:
            config.choice("use_sliding_window", False)

        self.epsilon = config.number("rms_norm_eps", 1e-6)
        self.biases = self.family.biases(config)
        self.mixture = self.family.mixture(config)
        self.ties_embeddings = config.choice("tie_word_embeddings", False, True)
        self.stored_dtype = config.get("dtype", config.get("torch_dtype"))
        self.rope = Rope(config, self.head_size)

        generation = _read(checkpoint, "generation_config.json")
        source = generation if "eos_token_id" in generation else config
        ends = source.get("eos_token_id", [])
        self.end_tokens: list[int] = ends if isinstance(ends, list) else [ends]
        if not all(type(token) is int and 0 <= token < 2**31 for token in self.end_tokens):
            source.refuse("eos_token_id", "a token id or a list of them")
