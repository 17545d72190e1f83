"""A prompt's length settles what it loses, so the scheduler and the workers need not tell each other."""

from typing import Any, NamedTuple

import numpy as np

from fastdeploy_ops.cache._blocks import blocks_for
from fastdeploy_ops.presses import ScorerPress

# A request carries its cut to the workers in this attribute.
_ATTRIBUTE = "fastdeploy_ops_cut"


class Cut(NamedTuple):
    """Each head keeps `kept` of the prompt's `tokens`, among them the first `opening`."""

    tokens: int
    opening: int
    kept: int

    @property
    def evicted(self) -> int:
        return self.tokens - self.kept

    def freed_blocks(self, block_size: int, later_tokens: int = 0) -> int:
        """Return how many blocks can go from the table's end, if some more tokens must still fit."""
        needed = blocks_for(self.kept + later_tokens, block_size)
        return max(int(blocks_for(self.tokens, block_size) - needed), 0)


def plan_cut(request: Any, press: ScorerPress, min_tokens: int, opening: int) -> None:
    """A request that would lose nothing gets no cut, and is served as if there were no press."""
    tokens = len(request.prompt_token_ids)
    scored = tokens - opening
    if tokens < min_tokens or scored <= press._shortest[0]:
        return
    if (kept := opening + int(press._kept_of(np.array([scored]))[0])) < tokens:
        setattr(request, _ATTRIBUTE, (tokens, opening, kept))


def cut_of(request: Any) -> Cut | None:
    numbers = getattr(request, _ATTRIBUTE, None)
    return Cut(*numbers) if numbers else None
