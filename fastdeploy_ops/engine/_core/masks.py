"""From a request's `token_mask` to the sampler's rows of bits."""

from typing import Any

import numpy as np

from fastdeploy_ops._checks import refuse
from fastdeploy_ops.engine._callbacks import error_of
from fastdeploy_ops.engine._core.request import Request
from fastdeploy_ops.engine._runner.masks import Words, words_for


def mask_rows(request: Request, guesses: list[int], vocab: int) -> list[Words | None] | BaseException:
    """Return a mask for the next token, and one after each guess that could be accepted. None allows all.

    If the request's mask fails for the next token, that error is returned instead.
    """
    rows: list[Words | None] = []

    def add_rows() -> None:
        for count, guess in enumerate([*guesses, None]):
            rows.append(mask := _mask_after(request, guesses[:count], vocab))
            # A draft's vocabulary may be padded further than the model's.
            if guess is None or not 0 <= guess < vocab:
                return
            if guess in request.end_tokens or not _allows(mask, guess):
                return

    if error := error_of(add_rows):
        if not rows:
            return error
        # The output may never get this far. An empty mask ends the run here, and the next step asks again.
        rows.append(np.zeros(words_for(vocab), np.int32))
    return rows


def _allows(mask: Words | None, token: int) -> bool:
    return mask is None or bool(mask[token // 32] >> token % 32 & 1)


def _mask_after(request: Request, guesses: list[int], vocab: int) -> Words | None:
    sampling, output = request.sampling, request.output
    output += guesses
    bans_ends = len(output) < sampling.min_tokens
    assert sampling.token_mask
    given = sampling.token_mask(output)
    if given is None and not bans_ends:
        return None
    words = _as_words(np.ones(vocab, bool) if given is None else given, vocab)
    if not bans_ends:
        return words
    without_ends = words.copy()
    for token in request.end_tokens:
        if token < vocab:
            without_ends.view(np.uint8)[token // 8] &= 255 - (1 << token % 8)
    return without_ends if without_ends.any() else words


def _as_words(given: Any, vocab: int) -> Words:
    """Tokens past a mask's end are not allowed. Spare bits, such as llguidance's, are ignored."""
    mask, words = np.asarray(given), np.zeros(words_for(vocab), np.int32)
    if mask.ndim == 1 and mask.dtype in (np.int32, np.uint32):
        words[: len(mask)] = mask[: len(words)].view(np.int32)
        if vocab % 32:
            words[-1] &= (1 << vocab % 32) - 1
    elif mask.ndim == 1 and mask.dtype == bool and len(mask) <= vocab:
        packed = np.packbits(mask, bitorder="little")
        words.view(np.uint8)[: len(packed)] = packed
    else:
        expected = f"a result of None, up to {vocab:,} bools, or a row of int32 words"
        refuse("Sampling", "token_mask", expected, f"{mask.dtype} {list(mask.shape)}")
    return words
