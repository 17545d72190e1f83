"""This module takes the mask of guided decoding from FastDeploy, in place of having it applied."""

from types import ModuleType
from typing import Any, NamedTuple

import numpy as np
from paddle import Tensor

from fastdeploy_ops._transfers import uploaded

MODULE = "fastdeploy.model_executor.guided_decoding.xgrammar_backend"
_TOKENS_IN_WORD = 32
# FastDeploy gets it as the logits, and hands it back if no request has a mask.
_ASKING = object()


class _Masks(NamedTuple):
    words: Any
    slots: list[int]


def hand_masks_over(module: ModuleType) -> None:
    apply = getattr(module, "apply_token_mask", None)
    if apply is None:
        return

    def apply_or_hand_over(logits: Any, token_bitmask: Any, indices: list[int], **keywords: Any) -> Any:
        if logits is _ASKING:
            return _Masks(token_bitmask, indices)
        return apply(logits, token_bitmask, indices=indices, **keywords)

    vars(module).update(apply_token_mask=apply_or_hand_over)


def allowed_mask(guided: Any, prefilled_slots: list[int], logits: Tensor) -> Tensor | None:
    masks = guided.apply_token_mask(_ASKING, prefilled_slots)
    if masks is _ASKING:
        return None
    rows, vocabulary = logits.shape
    allowed = np.full((rows, -(-vocabulary // _TOKENS_IN_WORD)), -1, np.int32)
    # The grammar's vocabulary lacks the padding of the model's.
    slots = [slot for slot in masks.slots if slot < rows]
    words = masks.words.numpy()[slots, : allowed.shape[1]]
    allowed[slots, : words.shape[1]] = words
    return uploaded(allowed, logits.place)
