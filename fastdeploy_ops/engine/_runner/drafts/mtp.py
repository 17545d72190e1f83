"""The checkpoint's MTP layer as the draft."""

from paddle import Tensor

from fastdeploy_ops import _ops as ops
from fastdeploy_ops.cache._elastic import BLOCK_SIZE
from fastdeploy_ops.engine._models.mtp import Mtp
from fastdeploy_ops.engine._runner.drafts.drafter import Drafter, Drafting, ModelPass
from fastdeploy_ops.engine._runner.sampler import Features
from fastdeploy_ops.engine._scheduler import plan
from fastdeploy_ops.engine._scheduler.plan import Admit, Batch

# An entry of its cache joins a token's hidden state with the next token, so there is none for column 0.
_FIRST_COLUMN = 1


class MtpDrafter(Drafter):
    """Hidden states cannot be had again, so it caches its keys and values after each of the model's passes.

    A slot whose earlier entries are missing starts anew at its next token, and shares no pages.
    """

    _model: Mtp
    follows_model = True

    def apply(self, change: plan.Change) -> None:
        super().apply(change)
        match change:
            case plan.KeepPages(slot, columns) if self._is_whole(slot):
                # The step that fills them may be the one in which other slots attach them.
                end = (max(columns.values()) + 1) * BLOCK_SIZE
                if self.cache.make_room(slot, end):
                    self.cache.keep(slot, {column: id for id, column in columns.items()}, end)
            case plan.AttachPages(slot, ids, first_column):
                start, end = (column * BLOCK_SIZE for column in (first_column, first_column + len(ids)))
                if not self._is_whole(slot) or self.cache.skip_kept(slot, self._page_ids[slot], start) < end:
                    self._restart(slot, end)
                self._ends[slot] = end

    def run(self, drafting: Drafting, features: Features, model_pass: ModelPass | None) -> None:
        assert model_pass
        starts, hidden = model_pass
        tokens, positions, _ = self._gather(starts, self._sampler.first_columns, 1, hidden.shape[0])
        self._write_cache(0, self._model.qkv(tokens, hidden), starts, positions)
        super().run(drafting, features, model_pass)

    def _admit(self, admission: Admit) -> None:
        super()._admit(admission)
        slot, context = admission.slot, admission.context_slot
        self._restart(slot, 0 if context is None else self._start_of(context))
        if context is not None:
            self.cache.fork_at(context, slot, self._ends[context] - self._start_of(context))
            self._ends[slot] = self._ends[context]

    def _get_ready(self, batch: Batch, unsettled: dict[int, int], guesses: int) -> list[int]:
        first_columns = batch.first_columns or [length - 1 for length in batch.lengths]
        for slot, first, count in zip(batch.slots, first_columns, batch.counts, strict=True):
            self._ends[slot] = end = first + count
            end += guesses if slot in batch.drafts else 0
            if not self.cache.make_room(slot, end - self._start_of(slot)):
                self._restart(slot, first)
                if not self.cache.make_room(slot, end - first):
                    self._restart(slot, first + count)
        return [slot for slot in batch.drafts if self._start_of(slot) < self._ends[slot]]

    def _keep_pages(self, slot: int) -> None:
        """It has kept each page when the model did."""

    def _logits(
        self, slots: int, model_pass: ModelPass | None, hidden: Tensor | None, is_first: bool
    ) -> tuple[Tensor, Tensor]:
        assert model_pass
        starts, sampler = self._starts.tensor[0][: slots + 1], self._sampler
        tokens, positions, model_rows = self._gather(
            starts, sampler.lengths, -1, slots, model_starts=model_pass.starts, rejected=sampler.rejected
        )
        if hidden is None:
            hidden = ops.embedding_lookup(model_rows, model_pass.hidden)
        return self._model.predict(tokens, hidden, self._attention(starts, positions, 1))

    def _start_of(self, slot: int) -> int:
        """Return the column of the hidden state in the slot's first entry."""
        return self._origins.array.item(slot) - _FIRST_COLUMN  # type: ignore[no-any-return]

    def _is_whole(self, slot: int) -> bool:
        return self._start_of(slot) == 0

    def _restart(self, slot: int, start: int) -> None:
        self.cache.clear(slot)
        if start != self._start_of(slot):
            self._origins.array[slot] = start + _FIRST_COLUMN
            self._origins.upload(slot, slot + 1)
