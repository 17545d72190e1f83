"""A checkpoint's settings and tokenizer, as Transformers reads them. None of the checkpoint's code runs."""

import functools
import json
import os
import tempfile
from pathlib import Path
from types import ModuleType
from typing import Any
from unittest import mock

from fastdeploy_ops.engine._loading.checkpoint import Checkpoint, CheckpointError, blaming

_TOKENIZER_FILES = "tokenizer.json", "tokenizer_config.json", "special_tokens_map.json", "added_tokens.json"


@functools.cache
def _transformers() -> ModuleType:
    """Transformers takes a second to import, and would warn that PyTorch is missing."""
    with mock.patch.dict(os.environ, TRANSFORMERS_NO_ADVISORY_WARNINGS="1"):
        import transformers

    return transformers


def completed_config(checkpoint: Checkpoint, given: dict[str, Any]) -> dict[str, Any]:
    """Return the settings with their family's defaults, and those of RoPE all in `rope_parameters`."""
    with blaming(checkpoint.folder / "config.json", "is refused by Transformers"):
        config = _transformers().AutoConfig.for_model(**given)
        config.standardize_rope_params()
        return dict(config.to_dict())


def tool_schema(function: Any) -> Any:
    """Return the JSON schema of a tool that is given as a function."""
    return _transformers().utils.get_json_schema(function)


def load_tokenizer(checkpoint: Checkpoint) -> Any:
    """Return the tokenizer, whose `chat_template` is a dict of templates by name, or None if there is none.

    Transformers reads copies of the files, since it refuses those with a byte order mark.
    """
    files = {name: checkpoint.settings(name) for name in _TOKENIZER_FILES}
    if not files["tokenizer.json"]:
        return None
    stated, config = files["tokenizer_config.json"], checkpoint.settings("config.json")
    # The first names code to run. The second would turn a template's own special tokens into text.
    for name in ("auto_map", "split_special_tokens"):
        stated.pop(name, None)
    # Transformers wants a mark on a token that is given as an object, and not every tool writes it.
    for name, token in stated.items():
        if name.endswith("_token") and isinstance(token, dict):
            token["__type"] = "AddedToken"
    transformers = _transformers()
    if stated.get("tokenizer_class"):
        # Transformers corrects the class that some families and repositories state.
        model = transformers.AutoConfig.for_model(config["model_type"], name_or_path=checkpoint.name)
    else:
        # The family would choose a class, which replaces much of tokenizer.json.
        stated["tokenizer_class"], model = "PreTrainedTokenizerFast", transformers.PreTrainedConfig()
    with tempfile.TemporaryDirectory() as folder:
        for name, settings in files.items():
            if settings:
                Path(folder, name).write_text(json.dumps(settings))
        with blaming(checkpoint.folder / "tokenizer.json", "or its tokenizer_config.json cannot be read"):
            tokenizer = transformers.AutoTokenizer.from_pretrained(
                folder, config=model, trust_remote_code=False
            )
            tokenizer.backend_tokenizer.no_truncation()
            tokenizer.backend_tokenizer.no_padding()
    _check_alphabet(checkpoint, files["tokenizer.json"], tokenizer)
    templates = tokenizer.chat_template or {}
    templates = (
        templates if isinstance(templates, dict) else {"default": templates}
    ) | checkpoint.templates()
    if not all(isinstance(template, str) for template in templates.values()):
        raise CheckpointError(f"{checkpoint.folder / 'tokenizer_config.json'}: chat_template: expected text")
    tokenizer.chat_template = {name: template for name, template in templates.items() if template} or None
    return tokenizer


def _check_alphabet(checkpoint: Checkpoint, stored: dict[str, Any], tokenizer: Any) -> None:
    """A class that changes how tokenizer.json writes bytes would silently lose every space."""
    step = tokenizer.backend_tokenizer.pre_tokenizer
    loaded = json.loads(step.__getstate__()) if step is not None else None
    if _is_byte_level(stored.get("pre_tokenizer")) != _is_byte_level(loaded):
        raise CheckpointError(
            f"{checkpoint.folder / 'tokenizer_config.json'}: tokenizer_class: Transformers "
            f"{_transformers().__version__} chose {type(tokenizer).__name__}, which would lose the spaces of "
            "this tokenizer.json. Install Transformers 5.22 or later, or remove the setting."
        )


def _is_byte_level(step: dict[str, Any] | None) -> bool:
    if not step:
        return False
    return step.get("type") == "ByteLevel" or any(map(_is_byte_level, step.get("pretokenizers", [])))
