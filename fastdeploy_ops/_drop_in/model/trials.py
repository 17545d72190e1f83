"""A product or a layer serves a configuration once it has agreed with FastDeploy's on random tokens."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray
from paddle import Tensor

from fastdeploy_ops._upstream.calls import floats, tensor_like
from fastdeploy_ops._upstream.record import TRIAL_TOKENS

if TYPE_CHECKING:  # Under Paddle 2.6.2, loading it here could crash.
    from numpy.random import Generator

# The distance between two rows, over their length. FastDeploy rounds to 16 bits between its steps. Where the
# rows then become fp8, a rounding can choose the next code.
_TOLERANCE, _FP8_TOLERANCE = 0.03, 0.1
# A rounding can also give a token another expert.
_MOST_REROUTED = 0.25


def random_rows(
    rng: Generator, width: int, like: Tensor, tokens: int = TRIAL_TOKENS, scale: float = 1
) -> Tensor:
    return tensor_like(like, scale * rng.standard_normal((tokens, width)), like.place)


def numbers_of(rows: Tensor | NDArray[Any]) -> NDArray[np.float64]:
    return floats(rows.numpy() if isinstance(rows, Tensor) else rows)


def rows_differ(
    theirs: Tensor | NDArray[Any], ours: Tensor | NDArray[Any], has_fp8: bool = False, routes: bool = False
) -> str:
    """Say how the rows differ, or nothing if they agree."""
    their_rows, our_rows = numbers_of(theirs), numbers_of(ours)
    if their_rows.shape != our_rows.shape:
        return f"in shape: {list(their_rows.shape)}, and ours {list(our_rows.shape)}"
    distances, lengths = (np.linalg.norm(rows, axis=1) for rows in (their_rows - our_rows, their_rows))
    wrong = ~(distances <= (_FP8_TOLERANCE if has_fp8 else _TOLERANCE) * lengths)
    if wrong.mean() <= (_MOST_REROUTED if routes else 0):
        return ""
    with np.errstate(all="ignore"):
        return f"in {wrong.sum()} of {wrong.size} rows, by up to {np.max(distances / lengths):.0%}"
