"""The `convert` command writes a Llama checkpoint as a Qwen2 one, since FastDeploy has no Llama.

Qwen2 is Llama with a bias on its queries, keys and values, so biases of zero give the same model.
"""

import argparse
import json
import shutil
import tempfile
from pathlib import Path
from typing import Any

import numpy as np

from fastdeploy_ops._checks import refuse

_TEXT_FILES = (
    "*token*.json",
    "generation_config.json",
    "vocab.json",
    "merges.txt",
    "tokenizer.model",
    "*.jinja",
    "additional_chat_templates/*.jinja",
)
_WHOLE, _INDEX = "model.safetensors", "model.safetensors.index.json"
_EMBEDDING, _HEAD = "model.embed_tokens.weight", "lm_head.weight"
_SIZES = "vocab_size", "hidden_size", "intermediate_size", "num_hidden_layers", "num_attention_heads"
_TOKEN_IDS = "bos_token_id", "eos_token_id", "pad_token_id"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "model", help="a Llama, such as HuggingFaceTB/SmolLM2-135M-Instruct, by name or folder"
    )
    parser.add_argument("folder", type=Path, help="a new folder for the Qwen2 checkpoint")
    parser.add_argument("--revision", help="the branch, tag or commit of a Hugging Face name")


def run(options: argparse.Namespace) -> None:
    target = options.folder.expanduser().absolute()
    if target.exists() and (not target.is_dir() or any(target.iterdir())):
        refuse("convert", "folder", "a new or empty folder", str(options.folder))
    # The settings come first, so that an unsuitable model fails before its weights are downloaded.
    config = _qwen2_config(_read_json(_fetched(options, "config.json") / "config.json"))
    source = _fetched(options, "model*.safetensors", _INDEX, *_TEXT_FILES)
    target.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=target.parent) as work:
        fresh = Path(work, target.name)
        fresh.mkdir()
        config["torch_dtype"] = _write_weights(source, fresh)
        (fresh / "config.json").write_text(json.dumps(config, indent=2) + "\n")
        for path in (path for pattern in _TEXT_FILES for path in source.glob(pattern)):
            copy = fresh / path.relative_to(source)
            copy.parent.mkdir(exist_ok=True)
            shutil.copyfile(path, copy)
        fresh.replace(target)
    print(f"Wrote {options.model} as a Qwen2 checkpoint to {target}")


def _fetched(options: argparse.Namespace, *patterns: str) -> Path:
    if (folder := Path(options.model).expanduser()).is_dir():
        return folder
    from huggingface_hub import snapshot_download

    return Path(snapshot_download(options.model, revision=options.revision, allow_patterns=list(patterns)))


def _read_json(path: Path) -> dict[str, Any]:
    try:
        return dict(json.loads(path.read_bytes()))
    except (TypeError, ValueError) as error:
        raise ValueError(f"{path}: expected a JSON object, got {error}") from None


def _qwen2_config(llama: dict[str, Any]) -> dict[str, Any]:
    def require(key: str, got: Any, *allowed: Any) -> None:
        if got not in allowed:
            raise ValueError(f"convert: config.json's '{key}': expected {allowed[0]!r}, got {got!r}")

    require("model_type", llama.get("model_type"), "llama")
    if missing := [key for key in _SIZES if key not in llama]:
        raise ValueError(f"convert: config.json: expected {', '.join(missing)}, got none")
    require("hidden_act", llama.get("hidden_act", "silu"), "silu")
    for key in ("attention_bias", "mlp_bias", "quantization_config", "sliding_window"):
        require(key, llama.get(key), None, False)
    require("is_causal", llama.get("is_causal"), True, None)
    head_size = llama["hidden_size"] // llama["num_attention_heads"]
    require("head_dim", llama.get("head_dim"), head_size, None)
    # FastDeploy's Qwen2 scales no positions.
    rope = (llama.get("rope_parameters") or {}) | (llama.get("rope_scaling") or {})
    for settings in (llama.get("rope_parameters") or {}, llama.get("rope_scaling") or {}):
        require("rope_type", settings.get("rope_type", settings.get("type")), "default", None)
    return {
        "architectures": ["Qwen2ForCausalLM"],
        "model_type": "qwen2",
        **{key: llama[key] for key in (*_SIZES, *_TOKEN_IDS) if llama.get(key) is not None},
        "num_key_value_heads": llama.get("num_key_value_heads") or llama["num_attention_heads"],
        "max_position_embeddings": llama.get("max_position_embeddings", 2048),
        "hidden_act": "silu",
        "rms_norm_eps": llama.get("rms_norm_eps", 1e-6),
        "rope_theta": rope.get("rope_theta", llama.get("rope_theta", 10000.0)),
        # FastDeploy 2.3 does not tie Qwen2's output head, so it is written out.
        "tie_word_embeddings": False,
    }


def _write_weights(source: Path, target: Path) -> str:
    """Convert a file at a time, and return the weights' dtype."""
    import ml_dtypes  # noqa: F401  It gives NumPy the bfloat16 that safetensors asks it for.
    from safetensors import SafetensorError
    from safetensors.numpy import load_file, save_file

    is_tied = _read_json(source / "config.json").get("tie_word_embeddings", False)
    is_whole = (source / _WHOLE).exists() or not (source / _INDEX).exists()
    index = {} if is_whole else _read_json(source / _INDEX)["weight_map"]
    homes = {name: Path(file).name for name, file in index.items()}
    weight_map: dict[str, str] = {}
    dtype = ""
    for file in [_WHOLE] if is_whole else sorted(set(homes.values())):
        try:
            weights = load_file(source / file)
        except SafetensorError as error:
            raise ValueError(f"{source / file}: expected a safetensors file, got {error}") from None
        # A shard can hold a stale copy of a tensor that the index puts in another.
        weights = {name: weight for name, weight in weights.items() if homes.get(name, file) == file}
        if is_tied:
            weights.pop(_HEAD, None)
        for name, weight in list(weights.items()):
            if name.endswith(("q_proj.weight", "k_proj.weight", "v_proj.weight")):
                weights[f"{name.removesuffix('weight')}bias"] = np.zeros(len(weight), weight.dtype)
            elif name == _EMBEDDING:
                dtype = weight.dtype.name
                if is_tied:
                    weights[_HEAD] = weight
        save_file(weights, target / file, {"format": "pt"})
        weight_map |= dict.fromkeys(weights, file)
    if missing := [name for name in (_EMBEDDING, _HEAD, *homes) if name not in weight_map]:
        raise ValueError(f"{source}: expected the tensor {missing[0]}, got none")
    if not is_whole:
        (target / _INDEX).write_text(json.dumps({"metadata": {}, "weight_map": weight_map}, indent=2) + "\n")
    return dtype
