"""From a request's `token_mask` to the sampler's rows of bits."""

from collections.abc import Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fastdeploy_ops._checks import refuse
from fastdeploy_ops.engine._request import Request

Words = NDArray[np.int32]


def words_for(vocab: int) -> int:
    return -(-vocab // 32)


def mask_rows(request: Request, vocab: int) -> Iterator[Words]:
    """One for the next token, and one after each guess that could be accepted."""
    if (token_mask := request.sampling.token_mask) is None:
        return
    output = request.tokens[request.prompt_length :]
    for guess in [*request.guesses, None]:
        bits = _as_bits(token_mask(list(output)), vocab)
        if len(output) < request.sampling.min_tokens:
            without_ends = bits.copy()
            without_ends[[token for token in request.end_tokens if token < vocab]] = False
            bits = without_ends if without_ends.any() else bits
        yield np.packbits(bits, bitorder="little").view(np.int32)
        if guess is None or not bits[guess] or guess in request.end_tokens:
            return
        output.append(guess)


def _as_bits(given: Any, vocab: int) -> NDArray[np.bool_]:
    """Tokens past a mask's end are not allowed. Spare bits, such as llguidance's, are ignored."""
    bits = np.zeros(32 * words_for(vocab), bool)
    mask = np.ones(vocab, bool) if given is None else np.asarray(given)
    if mask.dtype in (np.int32, np.uint32) and mask.ndim == 1:
        mask = np.unpackbits(np.ascontiguousarray(mask).view(np.uint8), bitorder="little")[:vocab]
    elif mask.dtype != bool or mask.ndim != 1 or len(mask) > vocab:
        expected = f"a result of None, up to {vocab:,} bools, or a row of int32 words"
        refuse("Sampling", "token_mask", expected, f"{mask.dtype} {list(mask.shape)}")
    bits[: len(mask)] = mask
    return bits
