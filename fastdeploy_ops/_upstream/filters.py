"""Draws cannot be equal, so each of ours is checked against the set that FastDeploy's filters allow."""

from collections.abc import Iterable
from typing import Any

import numpy as np
from numpy.typing import NDArray

# This leaves room for float32 sums and for ties in the last bits.
_SLACK = 1e-4


def is_allowed(probs: NDArray[Any], token: int, top_k: int, top_p: float, min_p: float = 0) -> bool:
    """FastDeploy's order is min-p, then top-k, which renormalises, and then top-p."""
    if not 0 <= token < len(probs):
        return False
    drawn = probs[token] * (1 + _SLACK)
    larger, floor = probs[probs > drawn], min_p * probs.max()
    if drawn == 0 or drawn < floor or 0 < top_k <= len(larger):
        return False
    total = np.sort(probs[probs >= floor])[-top_k:].sum() if top_k > 0 else 1
    return bool(len(larger) == 0 or larger.sum() < (top_p + _SLACK) * total)


def draws_outside(draws: Iterable[tuple[int, int]]) -> dict[str, str]:
    """Report the rows and tokens that are not allowed, as a comparison does."""
    if not (listed := list(draws)):
        return {}
    row, token = listed[0]
    return {"draws": f"in {len(listed)} that are outside their filters, first token {token} of row {row}"}
