"""What config.json says about the model. A setting that the engine would get wrong is refused."""

from typing import Any

from fastdeploy_ops.engine._loading.checkpoint import Checkpoint, CheckpointError
from fastdeploy_ops.engine._loading.quantized.methods import stated_method
from fastdeploy_ops.engine._loading.settings import Settings
from fastdeploy_ops.engine._loading.transformers import completed_config
from fastdeploy_ops.engine._models.families import FAMILIES
from fastdeploy_ops.engine._models.families.family import Family
from fastdeploy_ops.engine._models.rope import SCALINGS, Rope

_GPU_HEAD_SIZES = (64, 128)
# Transformers makes lists of this length.
_MOST_LAYERS = 10_000
# Transformers would refuse odd values of these, which the engine does not take from it.
_TRAINING_SETTINGS = "attention_dropout", "initializer_range", "output_router_logits", "router_aux_loss_coef"
_HEAD_SETTINGS = "id2label", "label2id", "num_labels", "num_mtp_layers", "problem_type"
_RUN_SETTINGS = "dtype", "torch_dtype", "output_attentions", "pretraining_tp", "use_cache", "use_return_dict"
# The engine checks these itself.
_CHECKED_HERE = (
    "architectures",
    "layer_types",
    "per_layer_config",
    "quantization_config",
    "compression_config",
)
_UNUSED = {*_TRAINING_SETTINGS, *_HEAD_SETTINGS, *_RUN_SETTINGS, *_CHECKED_HERE}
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


def _with_base(stated: Settings) -> dict[str, Any]:
    """Return `rope_scaling` with the rest of `rope_parameters`, which Transformers would drop beside it."""
    scaling, parameters = _without_nulls(stated.get("rope_scaling")), stated.section("rope_parameters")
    for name in ("rope_theta", "partial_rotary_factor"):
        if name in parameters and name not in scaling:
            if stated.get(name, parameters.get(name)) != parameters.get(name):
                stated.refuse(name, f"the {parameters.get(name)!r} of rope_parameters")
            scaling[name] = parameters.get(name)
    return scaling


def _completed(checkpoint: Checkpoint, stated: Settings) -> Settings:
    """What has no sensible default is checked first, since our errors say more."""
    for name in ("vocab_size", "hidden_size", "intermediate_size"):
        stated.count(name)
    if stated.count("num_hidden_layers") > _MOST_LAYERS:
        stated.refuse("num_hidden_layers", f"at most {_MOST_LAYERS:,}")
    rope = stated.section(_rope_name(stated))
    if rope.get("rope_type", rope.get("type")) in SCALINGS:
        rope.number("factor")
    for name in ("rope_scaling", "rope_parameters"):
        if isinstance(section := stated.get(name), dict) and dict in map(type, section.values()):
            stated.refuse(name, "one set of parameters for all layers")
    given = _without_nulls(checkpoint.settings("config.json"))
    if _rope_name(stated) == "rope_scaling":
        given["rope_scaling"] = _with_base(stated)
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


def _require_causal_model(stated: Settings, architecture: str) -> None:
    """As in Transformers, `model_type` chooses the model. A name may tell of another head or other code."""
    names = stated.get("architectures") or [architecture]
    if not isinstance(names, list) or not all(isinstance(name, str) for name in names):
        stated.refuse("architectures", f"a list of names, such as {[architecture]}")
    spellings = [name.replace("_", "").lower() for name in names]
    if architecture.replace("_", "").lower() in spellings:
        return
    has_other_code = "AutoModelForCausalLM" in stated.section("auto_map")
    if has_other_code or not any(name.endswith("forcausallm") for name in spellings):
        stated.refuse("architectures", repr([architecture]))


def _require_full_attention(stated: Settings, config: Settings, family: Family, window: int) -> None:
    """Transformers honours these settings in every family, in its masks or in its cache."""
    stated.choice("is_causal", True)
    for name in ("per_layer_config", "kv_sharing_modes", "num_kv_shared_layers"):
        if stated.get(name):
            stated.refuse(name, "none, so that all layers are alike")
    expected = "full attention in every layer"
    kinds = stated.get("layer_types") or config.get("layer_types", [])
    if not isinstance(kinds, list) or any(kind != "full_attention" for kind in kinds):
        stated.refuse("layer_types" if stated.get("layer_types") else "use_sliding_window", expected)
    if family.ignores_layer_types and "sliding_window" in config:
        stated.refuse("use_sliding_window", expected)
    # Without a list of the layers' types, a span applies to all. One as long as the window hides nothing.
    for name in ("sliding_window", "attention_chunk_size"):
        span = config.get(name, window)
        if not kinds and not (type(span) is int and span >= window):
            config.refuse(name, f"none, or at least the model's {window:,} positions")


class Config:
    def __init__(self, checkpoint: Checkpoint, on_gpu: bool) -> None:
        stated = _read(checkpoint, "config.json", required=True)
        self.family = FAMILIES[stated.choice("model_type", *FAMILIES, required=True)]
        _require_causal_model(stated, self.family.architecture)
        config = _completed(checkpoint, stated)
        config.choice("hidden_act", "silu", "swish")
        self.quantized_by = stated_method(checkpoint)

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

        self.epsilon = config.number("rms_norm_eps")
        self.biases = self.family.biases(config)
        self.mixture = self.family.mixture(config)
        self.ties_embeddings = config.choice("tie_word_embeddings", False, True)
        self.stored_dtype = stated.get("dtype", stated.get("torch_dtype"))
        self.rope = Rope(
            config.section(_rope_name(stated)), config.count("max_position_embeddings"), self.head_size
        )
        _require_full_attention(stated, config, self.family, self.rope.window)

        generation = _read(checkpoint, "generation_config.json")
        source = generation if "eos_token_id" in generation else stated
        ends = source.get("eos_token_id", [])
        self.end_tokens: list[int] = ends if isinstance(ends, list) else [ends]
        if not all(type(token) is int and 0 <= token < 2**31 for token in self.end_tokens):
            source.refuse("eos_token_id", "a token id or a list of them")
