"""Checks and loads what `LLM`'s argument `draft` names."""

import os
from collections.abc import Callable

from fastdeploy_ops._checks import refuse
from fastdeploy_ops.engine._loading.checkpoint import Checkpoint
from fastdeploy_ops.engine._models.config import Config
from fastdeploy_ops.engine._models.mtp import PROJECTION, Mtp
from fastdeploy_ops.engine._models.reader import Reader
from fastdeploy_ops.engine._models.transformer import Model
from fastdeploy_ops.engine._text.tokenizer import Text

Draft = Model | Mtp
LoadDraft = Callable[[Model], Draft]


def checked_mtp(reader: Reader, name: str) -> LoadDraft:
    if not reader.has_matrix(PROJECTION):
        refuse("LLM", "draft", f"a smaller model, since {name} has no MTP layer ({PROJECTION})", "mtp")
    return lambda model: Mtp(model, reader)


def checked_small_model(
    draft: str | os.PathLike[str],
    of_model: tuple[Config, Text],
    on_gpu: bool,
    dtype: str,
    quantization: str | None,
) -> LoadDraft:
    checkpoint = Checkpoint(draft)
    config = Config(checkpoint, on_gpu)
    if difference := _difference(of_model, (config, Text(checkpoint))):
        raise ValueError(
            f"LLM: argument 'draft': expected the model's vocabulary, got {checkpoint.name}, {difference}"
        )
    if config.quantized_by:
        quantization = None
    return lambda _: Model(config, Reader(checkpoint, config, dtype, quantization), checkpoint.name)


def _difference(model: tuple[Config, Text], draft: tuple[Config, Text]) -> str | None:
    """The models of a series often differ in their added tokens, and in how far they pad the vocabulary."""
    pieces, draft_pieces = model[1].vocabulary(), draft[1].vocabulary()
    if not pieces or not draft_pieces:
        sizes = draft[0].vocab, model[0].vocab
        return "which has {:,} tokens and not {:,}".format(*sizes) if sizes[0] != sizes[1] else None
    if differing := [id for id in pieces.keys() & draft_pieces.keys() if pieces[id] != draft_pieces[id]]:
        id = min(differing)
        return f"whose token {id} is {draft_pieces[id]!r} and not {pieces[id]!r}"
    return None
