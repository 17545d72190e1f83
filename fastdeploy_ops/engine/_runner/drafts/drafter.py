"""What all drafts share: a cache beside the model's, and the loop that guesses one token after another."""

import abc
from collections.abc import Hashable
from typing import NamedTuple

import numpy as np
import paddle
from paddle import Tensor

from fastdeploy_ops import _ops as ops
from fastdeploy_ops._ops import internal
from fastdeploy_ops._transfers import Mirror
from fastdeploy_ops.engine._drafts import Draft
from fastdeploy_ops.engine._models.transformer import Attend
from fastdeploy_ops.engine._runner.drafts.cache import DraftCache
from fastdeploy_ops.engine._runner.forward import Angles
from fastdeploy_ops.engine._runner.graphs import padded_rows
from fastdeploy_ops.engine._runner.sampler import Features, Sampler
from fastdeploy_ops.engine._scheduler import plan
from fastdeploy_ops.engine._scheduler.plan import Admit, Batch


class Drafting(NamedTuple):
    """What follows a batch's draws. It tells one graph from another."""

    guesses: int = 0
    slots: int = 0  # Only the first ones can have any.


class ModelPass(NamedTuple):
    """Each slot's first row in the model's pass, and the normalised hidden states that all rows end with."""

    starts: Tensor
    hidden: Tensor


class Drafter(abc.ABC):
    """`prepare` comes before a batch, and `run` after its draws. A graph can hold `run`.

    Attributes:
        drafted: For each slot that the latest batch guesses for: how many tokens.
        caught_up: The tokens that it read before that batch.
    """

    follows_model = False  # Whether `run` needs a `ModelPass`, and must come after every batch.

    def __init__(self, model: Draft, cache: DraftCache, sampler: Sampler, model_page_blocks: int) -> None:
        self._model, self.cache, self._sampler = model, cache, sampler
        self._place, self._slots = model.embeddings.place, len(cache.steps.is_quantized)
        self._angles = Angles(model.config.rope, self._place)
        self._model_page_blocks = model_page_blocks
        self.drafted: dict[int, int] = {}
        self.caught_up = 0
        # For each slot: the column of its cache's first token, and how far it has followed the sequence.
        self._origins = Mirror((self._slots,), np.int64, self._place)
        self._ends = [0] * self._slots
        # For each slot, by column: the ids of its pages in the prefix cache.
        self._page_ids: list[dict[int, int]] = [{} for _ in range(self._slots)]
        self._live_pages: set[int] = set()
        self._adapts = [False] * self._slots
        self._starts = Mirror((2, self._slots + 1), np.int32, self._place)  # For one row a slot, and two.
        lens = np.zeros((self._slots, model.config.kv_heads), np.int32)
        self._lens = paddle.to_tensor(lens, place=self._place)

    @property
    def layout(self) -> Hashable:
        """It changes when a tensor moves."""
        return self.cache.generation, self._angles.positions

    def apply(self, change: plan.Change) -> None:
        match change:
            case plan.Admit():
                self._admit(change)
            case plan.Release(slot):
                self._keep_pages(slot)
                self.cache.clear(slot)
                self._page_ids[slot] = {}
            case plan.KeepPages(slot, columns):
                self._live_pages.update(columns)
                self._page_ids[slot] |= {column: id for id, column in columns.items()}
            case plan.AttachPages(slot, ids, first_column):
                self._page_ids[slot].update(enumerate(ids, first_column))
            case plan.DropPages(ids):
                self._live_pages.difference_update(ids)
                self.cache.drop(ids)
            case plan.Resize(sizes):
                # Guesses can take each slot to its next page sooner than in the model's cache.
                self.cache.grow_to(sum(sizes) // self._model_page_blocks + self._slots)

    def prepare(self, batch: Batch, unsettled: dict[int, int]) -> Drafting:
        guesses = max(batch.drafts.values(), default=0)
        self._angles.reserve(max(batch.lengths) + max(batch.guesses.values(), default=0) + guesses + 1)
        self.caught_up = 0
        slots = self._get_ready(batch, unsettled, guesses)
        self.cache.publish()
        self.drafted = {slot: batch.drafts[slot] for slot in slots}
        if not slots:
            return Drafting()
        has_row = np.zeros(self._slots, np.int32)
        has_row[slots] = 1
        self._starts.array[:, 1:] = np.outer([1, 2], has_row.cumsum())
        self._starts.upload()
        return Drafting(max(self.drafted.values()), min(padded_rows(max(slots) + 1), self._slots))

    def run(self, drafting: Drafting, features: Features, model_pass: ModelPass | None) -> None:
        """Each guess is drawn as the model will draw, with the same noise, so that both often agree."""
        starts, hidden = self._starts.tensor[0][: drafting.slots + 1], None
        for guess in range(1, drafting.guesses + 1):
            logits, hidden = self._logits(drafting.slots, model_pass, hidden, is_first=guess == 1)
            self._sampler.guess(logits, starts, features, guess)

    @abc.abstractmethod
    def _get_ready(self, batch: Batch, unsettled: dict[int, int], guesses: int) -> list[int]:
        """Make room for this many guesses, and return the slots of `batch.drafts` that can have them."""

    @abc.abstractmethod
    def _logits(
        self, slots: int, model_pass: ModelPass | None, hidden: Tensor | None, is_first: bool
    ) -> tuple[Tensor, Tensor | None]:
        """Return those of the next guess, and the `hidden` for the guess after it."""

    def _admit(self, admission: Admit) -> None:
        slot, context = admission.slot, admission.context_slot
        self._ends[slot], self._adapts[slot] = 0, admission.setup.adapts_guesses
        self._page_ids[slot] = {} if context is None else dict(self._page_ids[context])

    def _keep_pages(self, slot: int) -> None:
        live = {column: id for column, id in self._page_ids[slot].items() if id in self._live_pages}
        self.cache.keep(slot, live, self._ends[slot])

    def _gather(
        self, starts: Tensor, columns: Tensor, offset: int, rows: int, **of_model: Tensor
    ) -> list[Tensor]:
        """Return what `gather_draft_tokens` does, and get the cache ready for those tokens."""
        history, origins = self._sampler.history, self._origins.tensor
        return internal.gather_draft_tokens(
            history, starts, columns, offset, origins, self._lens, rows, **of_model
        )

    def _write_cache(self, index: int, qkv: Tensor, starts: Tensor, positions: Tensor) -> Tensor:
        """Return the rotated queries."""
        layer, cache = self._model.layers[index], self.cache.layer(index)
        interleaved = self._model.config.family.interleaves_rope
        return ops.rope_and_cache(
            *layer.split(qkv, normalizes=False), positions, *self._angles.tables, starts, *cache, self._lens,
            interleaved=interleaved, starts_early=True, **layer.norm_keywords(),
        )  # fmt: skip

    def _attention(self, starts: Tensor, positions: Tensor, longest: int) -> Attend:
        def attend(index: int, _: object, qkv: Tensor) -> Tensor:
            q, cache = self._write_cache(index, qkv, starts, positions), self.cache.layer(index)
            return ops.paged_attention(
                q, starts, *cache, self._lens, max_query_len=longest, starts_early=True
            )

        return attend
