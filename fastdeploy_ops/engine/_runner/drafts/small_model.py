"""A smaller model as the draft. It costs nothing while it does not guess, and then catches up."""

import functools
from typing import Any

import numpy as np
import paddle
from paddle import Tensor

from fastdeploy_ops import _ops as ops
from fastdeploy_ops._transfers import uploaded
from fastdeploy_ops.engine._models.layers import all_rows
from fastdeploy_ops.engine._models.transformer import Model
from fastdeploy_ops.engine._runner.drafts.drafter import Drafter, ModelPass
from fastdeploy_ops.engine._scheduler.plan import Admit, Batch

# So few tokens cost about as much as a guess, so no budget is asked for them.
_FREE_TOKENS = 64


class SmallModelDrafter(Drafter):
    """A step's accepted guesses are in its cache already, but for the last. So it starts with two tokens."""

    _model: Model

    def __init__(self, *arguments: Any, step_tokens: int) -> None:
        super().__init__(*arguments)
        self._step_tokens = step_tokens
        self._up_to_date = np.zeros(self._slots, bool)  # It has guessed in the slot's latest step.
        self._second_rows = paddle.to_tensor(np.arange(1, 2 * self._slots, 2), place=self._place)

    def _admit(self, admission: Admit) -> None:
        super()._admit(admission)
        self._up_to_date[admission.slot] = False

    def _get_ready(self, batch: Batch, unsettled: dict[int, int], guesses: int) -> list[int]:
        lengths = dict(zip(batch.slots, batch.lengths, strict=True))
        window, ready, behind = self._model.config.rope.window, list[int](), list[int]()
        for slot in batch.drafts:
            if lengths[slot] < window:
                (ready if self._up_to_date[slot] else behind).append(slot)
        behind.sort(key=lambda slot: lengths[slot] - self._ends[slot])
        ready += self._catch_up({slot: lengths[slot] for slot in behind}, unsettled, batch.catch_up_tokens)
        ready = [
            slot
            for slot in ready
            if self.cache.make_room(slot, lengths[slot] + batch.guesses.get(slot, 0) + guesses)
        ]
        self._up_to_date[batch.slots], self._up_to_date[ready] = False, True
        for slot in ready:
            self._ends[slot] = lengths[slot] - unsettled.get(slot, 0) - 1
        return ready

    def _catch_up(self, lengths: dict[int, int], unsettled: dict[int, int], budget: int) -> list[int]:
        """Read what these slots have gained, as far as a step's tokens go. Return those that are done."""
        done, (columns, counts) = [], np.zeros((2, self._slots), np.int64)
        for slot, length in lengths.items():
            first = self._ends[slot] = self.cache.skip_kept(slot, self._page_ids[slot], self._ends[slot])
            missing = max(length - 1 - first, 0)
            if self._adapts[slot] and missing > _FREE_TOKENS:
                if missing > budget:
                    continue
                budget -= missing
            count = min(missing, self._step_tokens - self.caught_up)
            if not self.cache.make_room(slot, first + count):
                continue
            columns[slot], counts[slot] = first, count
            self.caught_up += count
            self._ends[slot] = max(min(first + count, length - unsettled.get(slot, 0)), first)
            # A pass writes all its keys before it reads any, so the next slots can share these pages.
            self._keep_pages(slot)
            if count == missing:
                done.append(slot)
        if self.caught_up:
            self.cache.publish()
            starts = uploaded(np.cumsum([0, *counts], dtype=np.int32), self._place)
            tokens, positions, _ = self._gather(starts, uploaded(columns, self._place), 0, self.caught_up)
            attend = self._attention(starts, positions, int(counts.max()))
            self._model.hidden_states(tokens, attend, lambda rows: rows[-1:])
        return done

    def _logits(
        self, slots: int, model_pass: ModelPass | None, hidden: Tensor | None, is_first: bool
    ) -> tuple[Tensor, None]:
        count = 2 if is_first else 1
        starts = self._starts.tensor[count - 1][: slots + 1]
        tokens, positions, _ = self._gather(starts, self._sampler.lengths, -count, count * slots)
        attend = self._attention(starts, positions, count)
        if is_first:
            newest = functools.partial(ops.embedding_lookup, self._second_rows[:slots])
            return self._model.logits(tokens, attend, newest), None
        return self._model.logits(tokens, attend, all_rows), None
