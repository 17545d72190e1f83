"""A checkpoint's settings and tokenizer, as Transformers reads them. None of the checkpoint's code runs."""

import json
import os
import tempfile
from pathlib import Path
from types import ModuleType
from typing import Any
from unittest import mock

from fastdeploy_ops.engine._loading.checkpoint import Checkpoint, blaming


def _transformers() -> ModuleType:
    """It takes a second to import, and would warn that PyTorch is missing."""
    with mock.patch.dict(os.environ, TRANSFORMERS_NO_ADVISORY_WARNINGS="1"):
        import transformers

    return transformers


def completed_config(checkpoint: Checkpoint, given: dict[str, Any]) -> dict[str, Any]:
    """With its family's defaults, and RoPE's settings all in `rope_parameters`."""
    with blaming(checkpoint.folder / "config.json", "is refused by Transformers"):
        config = _transformers().AutoConfig.for_model(**given)
        config.standardize_rope_params()
        return dict(config.to_dict())


def load_tokenizer(checkpoint: Checkpoint) -> Any:
    """Or None. Transformers reads copies of the files, since it refuses those with a byte order mark."""
    names = "tokenizer.json", "tokenizer_config.json", "special_tokens_map.json"
    files = {name: checkpoint.settings(name) for name in names}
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
        if (template := checkpoint.folder / "chat_template.jinja").exists():
            with blaming(template):
                Path(folder, template.name).write_text(template.read_text("utf-8-sig"), "utf-8")
        with blaming(checkpoint.folder / "tokenizer.json", "or its tokenizer_config.json cannot be read"):
            tokenizer = transformers.AutoTokenizer.from_pretrained(
                folder, config=model, trust_remote_code=False
            )
            tokenizer.backend_tokenizer.no_truncation()
            tokenizer.backend_tokenizer.no_padding()
    return tokenizer
