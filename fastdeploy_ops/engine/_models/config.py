"""What config.json says about the model. A setting that the engine would get wrong is refused."""

from typing import Any

from fastdeploy_ops.engine._loading.checkpoint import Checkpoint, CheckpointError
from fastdeploy_ops.engine._loading.settings import Settings
from fastdeploy_ops.engine._loading.transformers import completed_config
from fastdeploy_ops.engine._models.families import FAMILIES
from fastdeploy_ops.engine._models.rope import SCALINGS, Rope

_GPU_HEAD_SIZES = (64, 128)
# Transformers makes lists of this length.
_MOST_LAYERS = 10_000
# Transformers would refuse odd values of these, which the engine does not take from it.
_TRAINING_SETTINGS = "attention_dropout", "initializer_range", "output_router_logits", "router_aux_loss_coef"
_HEAD_SETTINGS = "id2label", "label2id", "num_labels", "num_mtp_layers", "problem_type"
_RUN_SETTINGS = "dtype", "torch_dtype", "output_attentions", "pretraining_tp", "use_cache", "use_return_dict"
_UNUSED = {*_TRAINING_SETTINGS, *_HEAD_SETTINGS, *_RUN_SETTINGS, "layer_types"}
# It would also refuse 0 and 1 for these.
_FLAGS = (
    "attention_bias",
    "mlp_bias",
    "norm_topk_prob",
    "tie_word_embeddings",
    "use_bias",
    "use_sliding_window",
)


def _read(checkpoint: Checkpoint, name: str, *, required: bool = False) -> Settings:
    return Settings(checkpoint.folder / name, checkpoint.settings(name, required=required))


def _without_nulls(settings: dict[str, Any]) -> dict[str, Any]:
    """A null counts as absent, but for a window, where it means none."""
    return {
        name: _without_nulls(value) if isinstance(value, dict) else value
        for name, value in settings.items()
        if value is not None or name == "sliding_window"
    }


def _rope_name(stated: Settings) -> str:
    return "rope_scaling" if stated.get("rope_scaling") else "rope_parameters"


def _completed(checkpoint: Checkpoint, stated: Settings) -> Settings:
    """What has no sensible default is checked first, since our errors say more."""
    for name in ("vocab_size", "hidden_size", "intermediate_size"):
        stated.count(name)
    if stated.count("num_hidden_layers") > _MOST_LAYERS:
        stated.refuse("num_hidden_layers", f"at most {_MOST_LAYERS:,}")
    rope = stated.section(_rope_name(stated))
    if rope.get("rope_type", rope.get("type")) in SCALINGS:
        rope.number("factor")
    given = _without_nulls(checkpoint.settings("config.json"))
    given = {name: value for name, value in given.items() if name not in _UNUSED}
    given |= {name: bool(given[name]) for name in _FLAGS if given.get(name) in (0, 1)}
    if "rms_norm_eps" in stated:
        given["rms_norm_eps"] = stated.number("rms_norm_eps")
    # Transformers wants a width that the heads divide, which matters only if it gives their size.
    if "head_dim" in stated:
        given["hidden_size"] = stated.count("num_attention_heads") * stated.count("head_dim")
    # Qwen's own default is 32, whatever the query heads.
    if given["model_type"] in ("qwen2", "qwen3"):
        given.setdefault("num_key_value_heads", stated.count("num_attention_heads"))
    # The ids of the family's own vocabulary would be wrong for any other.
    given |= dict.fromkeys(("bos_token_id", "eos_token_id", "pad_token_id"))
    completed = completed_config(checkpoint, given)
    # Errors then use the name that the file has.
    return Settings(
        checkpoint.folder / "config.json", completed | {_rope_name(stated): completed["rope_parameters"]}
    )


def _require_full_attention(stated: Settings, config: Settings) -> None:
    has_window = config.get("use_sliding_window") and "sliding_window" in config
    # Without a list of the layers' types, a window applies to all.
    kinds = stated.get("layer_types", config.get("layer_types", ["sliding_attention"] if has_window else []))
    if not isinstance(kinds, list) or any(kind != "full_attention" for kind in kinds):
        name = "layer_types" if "layer_types" in stated else "use_sliding_window"
        stated.refuse(name, "full attention in every layer")


class Config:
    def __init__(self, checkpoint: Checkpoint, on_gpu: bool) -> None:
        stated = _read(checkpoint, "config.json", required=True)
        self.family = FAMILIES[stated.choice("model_type", *FAMILIES, required=True)]
        config = _completed(checkpoint, stated)
        config.choice("architectures", [self.family.architecture])
        config.choice("hidden_act", "silu", "swish")
        config.choice("quantization_config", None)

        self.layers, self.vocab = config.count("num_hidden_layers"), config.count("vocab_size")
        self.width, self.mlp_width = stated.count("hidden_size"), config.count("intermediate_size")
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

        _require_full_attention(stated, config)
        self.epsilon = config.number("rms_norm_eps")
        self.biases = self.family.biases(config)
        self.mixture = self.family.mixture(config)
        self.ties_embeddings = config.choice("tie_word_embeddings", False, True)
        self.stored_dtype = stated.get("dtype", stated.get("torch_dtype"))
        self.rope = Rope(
            config.section(_rope_name(stated)), config.count("max_position_embeddings"), self.head_size
        )

        generation = _read(checkpoint, "generation_config.json")
        source = generation if "eos_token_id" in generation else stated
        ends = source.get("eos_token_id", [])
        self.end_tokens: list[int] = ends if isinstance(ends, list) else [ends]
        if not all(type(token) is int and 0 <= token < 2**31 for token in self.end_tokens):
            source.refuse("eos_token_id", "a token id or a list of them")
