"""Queues a plan's work on the device, from buffers that keep their addresses, and later reads its results."""

import functools
from collections import deque
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
from paddle import Tensor

from fastdeploy_ops._ops.sampling import VerifyResult
from fastdeploy_ops._transfers import Mirror, uploaded
from fastdeploy_ops.cache._blocks import Ints
from fastdeploy_ops.engine._models.layers import all_rows
from fastdeploy_ops.engine._runner.drafts.drafter import Drafter, Drafting, ModelPass
from fastdeploy_ops.engine._runner.draws import DrawsDownload
from fastdeploy_ops.engine._runner.forward import Forward, Watch
from fastdeploy_ops.engine._runner.graphs import MOST_GRAPH_ROWS, Graphs, padded_rows
from fastdeploy_ops.engine._runner.logprobs import score_prompt
from fastdeploy_ops.engine._runner.masks import MaskRows, Words
from fastdeploy_ops.engine._runner.observers import LayerInputs, Observer
from fastdeploy_ops.engine._runner.proposers import NgramProposer
from fastdeploy_ops.engine._runner.sampler import Features, Prepared, Sampler
from fastdeploy_ops.engine._scheduler import plan
from fastdeploy_ops.engine._scheduler.layout import Blocks
from fastdeploy_ops.engine._scheduler.plan import Admit, Batch, Launch, Report, StepPlan, StepResult

# For each masked sequence's id: a mask for its next token, and one after each guess. None allows all.
Masks = Mapping[int, Sequence[Words | None]]


class _Drawing(NamedTuple):
    """The sequences of a batch that draw. `rows` has each slot's number of rows of logits."""

    ids: list[int]
    slots: Ints
    rows: Ints
    features: Features
    drafting: Drafting
    # The slot of each masked sequence that a draft guesses for, by its id.
    masked_drafts: dict[int, int]


class _Undrawn(NamedTuple):
    drawing: _Drawing
    logits: Tensor
    model_pass: ModelPass | None


@dataclass
class _QueuedStep:
    unsettled: dict[int, int]
    result: StepResult = field(default_factory=StepResult)
    downloads: list[DrawsDownload] = field(default_factory=list)
    undrawn: list[_Undrawn] = field(default_factory=list)
    wanted_masks: dict[int, int] = field(default_factory=dict)
    drafted: dict[int, int] = field(default_factory=dict)
    caught_up: int = 0


class Runner:
    """Each plan goes through `launch`, then `draw_masked` if it wants masks, and `collect`.

    A mask depends on the tokens of the step before, but the forward pass does not. So the next plan can be
    launched before this one is collected, as long as this one has had its masks.

    Guesses come from the drafter, or from n-grams if there is none.
    """

    def __init__(
        self, forward: Forward, sampler: Sampler, drafter: Drafter | None, observers: Sequence[Observer]
    ) -> None:
        self._forward, self._sampler, self._observers = forward, sampler, observers
        self.drafter, self._proposer = drafter, NgramProposer()
        self.cache, model, place = forward.cache, forward.model, forward.place
        self.graphs = Graphs(model.embeddings) if place.is_gpu_place() else None
        self._masks = MaskRows(model.config.vocab, place)
        self._first_rows = Mirror((forward.slots + 1,), np.int32, place)
        self._admissions: dict[int, Admit] = {}  # By slot.
        self._speculating: dict[int, Admit] = {}  # Those that get guesses from n-grams, by id.
        self._queued: deque[_QueuedStep] = deque()
        self._spare_downloads: list[DrawsDownload] = []

    def launch(self, step_plan: StepPlan) -> Launch:
        """Only a press, the scores of a prompt or a move of the cache make it wait for the device."""
        self._queued.append(step := _QueuedStep(step_plan.unsettled))
        if step_plan.changes:
            self.apply(step_plan.changes)
            for observer in self._observers:
                self._note_reports(step, observer.start_step())
        for batch in step_plan.batches:
            self._run(step, batch)
        sizes = [self.cache.size_of(slot) for slot in step_plan.measured]
        return Launch(Blocks(*self.cache.sizes), sizes, step.wanted_masks, step.drafted, step.caught_up)

    def draw_masked(self, masks: Masks) -> None:
        """Draw the tokens of the newest step that have waited for their masks."""
        step = self._queued[-1]
        for drawing, logits, model_pass in step.undrawn:
            first_rows = self._upload_first_rows(drawing.rows)
            starts = self._first_rows.array.take(drawing.slots).tolist()
            by_row = {
                row: mask
                for id, start in zip(drawing.ids, starts, strict=True)
                for row, mask in enumerate(masks.get(id, ()), start)
                if mask is not None
            }
            allowed = self._masks.tensor(logits.shape[0], by_row) if by_row else None
            self._draw_and_draft(step, drawing, logits, first_rows, model_pass, allowed)
        step.undrawn.clear()

    def collect(self) -> StepResult:
        """Wait for the oldest step."""
        step = self._queued.popleft()
        step.result.draws += [download.wait() for download in step.downloads]
        for download in step.downloads:
            step.result.guesses |= download.guesses()
        self._spare_downloads += step.downloads
        for draws in step.result.draws if self._speculating else ():
            for id, run in zip(draws.ids, draws.runs, strict=True):
                if admission := self._speculating.get(id):
                    guesses = self._proposer.propose(admission.slot, run, admission.setup.most_guesses)
                    self._sampler.set_guesses(admission.slot, guesses)
                    step.result.guesses[id] = guesses
        return step.result

    def apply(self, changes: Sequence[plan.Change]) -> None:
        cache = self.cache
        for change in changes:
            match change:
                case plan.Admit():
                    self._admit(change)
                case plan.Release(slot):
                    self._release(slot)
                case plan.Rewind(slot, tokens):
                    cache.rewind(slot, tokens)
                case plan.KeepPages(slot, columns, coming):
                    cache.keep_pages(slot, columns, coming)
                case plan.AttachPages(slot, ids):
                    cache.attach_pages(slot, ids)
                case plan.DropPages(ids):
                    cache.drop_pages(ids)
                case plan.Resize(sizes):
                    cache.resize(sizes)
            if self.drafter:
                self.drafter.apply(change)

    def close(self) -> None:
        """Free its memory on the device. It may be in any state, and cannot be used afterwards."""
        if self.graphs:
            self.graphs.close()
        self._queued.clear()
        self.cache.close()
        if self.drafter:
            self.drafter.cache.close()

    def _admit(self, admission: Admit) -> None:
        slot = admission.slot
        self._admissions[slot] = admission
        self.cache.start(slot, admission.setup.is_quantized)
        if admission.context_slot is not None:
            self.cache.fork(admission.context_slot, slot)
        self._sampler.admit(admission)
        if admission.setup.most_guesses and not self.drafter:
            self._speculating[admission.id] = admission
            self._proposer.admit(slot, admission.tokens)
        for observer in self._observers:
            observer.admit(admission)

    def _release(self, slot: int) -> None:
        self.cache.clear(slot)
        if self._speculating.pop(self._admissions.pop(slot).id, None):
            self._proposer.release(slot)
        for observer in self._observers:
            observer.release(slot)

    def _run(self, step: _QueuedStep, batch: Batch) -> None:
        slots = np.array(batch.slots)
        counts = np.zeros(self._forward.slots, np.int64)
        counts[slots] = batch.counts
        prepared = self._sampler.prepare(batch, slots, step.unsettled)
        self._forward.angles.reserve(prepared.positions)
        drawing = _Drawing(batch.ids, slots, counts, prepared.features, *self._prepare_drafts(step, batch))
        if batch.observed:
            self._run_observed(step, batch, drawing, prepared)
        elif batch.first_columns is None:
            self._run_decodes(step, batch, drawing, prepared)
        else:
            self._run_mixed(step, batch, drawing, prepared, None)

    def _prepare_drafts(self, step: _QueuedStep, batch: Batch) -> tuple[Drafting, dict[int, int]]:
        if not (drafter := self.drafter):
            return Drafting(), {}
        drafting, masked = drafter.prepare(batch, step.unsettled), {}
        step.caught_up += drafter.caught_up
        for slot, count in drafter.drafted.items():
            admission = self._admissions[slot]
            step.drafted[admission.id] = count
            if admission.setup.is_masked:
                masked[admission.id] = slot
        return drafting, masked

    def _run_decodes(self, step: _QueuedStep, batch: Batch, drawing: _Drawing, prepared: Prepared) -> None:
        """Every row is drawn from, so the step's shape is all that tells it from another."""
        model, sampler, features = self._forward.model, self._sampler, drawing.features
        rows, used_slots = sum(batch.counts), padded_rows(max(batch.slots) + 1)
        graphs = self.graphs if rows <= MOST_GRAPH_ROWS else None
        if graphs:
            rows = padded_rows(rows)
        with self.cache.steps.step(drawing.rows, slots=used_slots, surplus=prepared.surplus) as growth:

            def decode() -> tuple[Tensor, Tensor | None, VerifyResult | None]:
                stream = self._forward.decode(*sampler.gather(growth.starts, rows))
                hidden = stream.normalized(model.norm) if self._drafter_follows else None
                logits = stream.project(model.norm, model.head) if hidden is None else model.head(hidden)
                if features.masks:
                    return logits, hidden, None
                result = self._draw(logits, growth.starts, features)
                if self.drafter:
                    model_pass = None if hidden is None else ModelPass(growth.starts, hidden)
                    self.drafter.run(drawing.drafting, features, model_pass)
                return logits, hidden, result

            lengths = rows, used_slots, growth.longest.bit_length()
            shape = *lengths, growth.reads_packed, features, drawing.drafting
            logits, hidden, result = graphs.run(self._layout, shape, decode) if graphs else decode()
            if result is None:
                self._await_masks(step, batch, _Undrawn(drawing, logits, self._kept(drawing.rows, hidden)))
            else:
                self._download(step, drawing, result)

    def _run_observed(self, step: _QueuedStep, batch: Batch, drawing: _Drawing, prepared: Prepared) -> None:
        """Unless they see each layer at once, the observers act after the pass, which then never waits."""
        unseen: dict[int, LayerInputs] = {}
        show = functools.partial(self._show_layer, batch)
        watch = Watch(batch.observed, show if batch.by_layer else unseen.__setitem__, batch.by_layer)
        self._run_mixed(step, batch, drawing, prepared, watch)
        for layer in [*unseen]:
            show(layer, unseen.pop(layer))
        for observer in self._observers:
            self._note_reports(step, observer.end_pass(batch))
        for slot in batch.unshared:
            self.cache.unshare(slot)

    def _run_mixed(
        self, step: _QueuedStep, batch: Batch, drawing: _Drawing, prepared: Prepared, watch: Watch | None
    ) -> None:
        """Only some rows need logits: those that are drawn from, and those that score a prompt."""
        forward, model, counts = self._forward, self._forward.model, drawing.rows
        slots = [slot for slot in batch.slots if slot not in batch.silent]
        wanted, drawn_rows = _wanted_rows(batch, counts, slots)
        pick, drawn = forward.picker(wanted or [0]), drawn_rows.sum().item()
        last_rows = all_rows if self._drafter_follows else pick
        stream = forward.hidden_states(counts, self._sampler.gather, last_rows, watch, prepared.surplus)
        model_pass = None
        if self._drafter_follows:
            model_pass = self._kept(counts, stream.normalized(model.norm))
            stream.keep(pick)
        if batch.scored:
            normed = stream.normalized(model.norm)
            self._score_prompts(step, batch, normed[drawn:])
        ids = [self._admissions[slot].id for slot in slots]
        drawing = drawing._replace(ids=ids, slots=np.array(slots), rows=drawn_rows)
        if not slots:
            self._draft(drawing, model_pass)
            return
        logits = model.head(normed[:drawn]) if batch.scored else stream.project(model.norm, model.head)
        if any(self._admissions[slot].setup.is_masked for slot in slots):
            self._await_masks(step, batch, _Undrawn(drawing, logits, model_pass))
        else:
            self._draw_and_draft(step, drawing, logits, self._upload_first_rows(drawn_rows), model_pass)

    def _draw(
        self, logits: Tensor, first_rows: Tensor, features: Features, masks: Tensor | None = None
    ) -> VerifyResult:
        result = self._sampler.draw(logits, first_rows, features, masks)
        if self.drafter:
            self._sampler.advance(result, first_rows)
        return result

    def _draw_and_draft(
        self,
        step: _QueuedStep,
        drawing: _Drawing,
        logits: Tensor,
        first_rows: Tensor,
        model_pass: ModelPass | None,
        masks: Tensor | None = None,
    ) -> None:
        download = self._download(step, drawing, self._draw(logits, first_rows, drawing.features, masks))
        self._draft(drawing, model_pass)
        if drawing.masked_drafts:
            download.add_guesses(self._sampler.guesses, drawing.masked_drafts)

    def _draft(self, drawing: _Drawing, model_pass: ModelPass | None) -> None:
        """This is for a batch whose own graph, if it has one, ends before the draws."""
        if not self.drafter:
            return
        run = functools.partial(self.drafter.run, drawing.drafting, drawing.features, model_pass)
        # A model's pass has a new address each time, and the MTP layer that reads it needs few calls.
        if self.graphs and drawing.drafting.guesses and model_pass is None:
            self.graphs.run(self._layout, (drawing.drafting, drawing.features), run)
        else:
            run()

    @property
    def _drafter_follows(self) -> bool:
        return self.drafter is not None and self.drafter.follows_model

    @property
    def _layout(self) -> Hashable:
        of_draft = self.drafter.layout if self.drafter else None
        return self.cache.generation, self._sampler.generation, self._forward.angles.positions, of_draft

    def _kept(self, counts: Ints, hidden: Tensor | None) -> ModelPass | None:
        """The cache's own offsets would not outlast the step's next batch."""
        if hidden is None:
            return None
        return ModelPass(uploaded(np.cumsum([0, *counts], dtype=np.int32), hidden.place), hidden)

    def _score_prompts(self, step: _QueuedStep, batch: Batch, normed: Tensor) -> None:
        first = 0
        for slot, columns in batch.scored.items():
            admission, rows = self._admissions[slot], normed[first : first + len(columns)]
            for scores in score_prompt(self._forward.model, admission, columns, rows):
                step.result.scores.append((admission.id, scores))
            first += len(columns)

    def _await_masks(self, step: _QueuedStep, batch: Batch, undrawn: _Undrawn) -> None:
        step.undrawn.append(undrawn)
        # An abort can cancel the draw, and an MTP layer must fill the pages that others will share even so.
        self._draft(undrawn.drawing._replace(drafting=Drafting()), undrawn.model_pass)
        for id, slot in zip(undrawn.drawing.ids, undrawn.drawing.slots.tolist(), strict=True):
            if self._admissions[slot].setup.is_masked:
                step.wanted_masks[id] = batch.guesses.get(slot, 0)

    def _download(self, step: _QueuedStep, drawing: _Drawing, result: VerifyResult) -> DrawsDownload:
        likeliest = []
        if drawing.features.logprob_columns:
            likeliest = [self._admissions[slot].setup.sampling.logprobs for slot in drawing.slots.tolist()]
        download = self._spare_downloads.pop() if self._spare_downloads else DrawsDownload()
        step.downloads.append(download)
        download.start(result, drawing.ids, drawing.slots, likeliest)
        return download

    def _upload_first_rows(self, rows: Ints) -> Tensor:
        self._first_rows.array[1:] = rows.cumsum()
        self._first_rows.upload()
        return self._first_rows.tensor

    def _show_layer(self, batch: Batch, layer: int, inputs: LayerInputs) -> None:
        for observer in self._observers:
            observer.see_layer(batch, layer, inputs)

    def _note_reports(self, step: _QueuedStep, reports: dict[int, Report]) -> None:
        for slot, report in reports.items():
            self._sampler.shift_positions(slot, report.position_shift)
            step.result.reports[self._admissions[slot].id] = report


def _wanted_rows(batch: Batch, counts: Ints, drawing_slots: list[int]) -> tuple[list[int], Ints]:
    """Return the rows that are drawn from, then those that are scored, and each slot's count of the first."""
    starts, drawn_rows = np.cumsum([0, *counts]).tolist(), np.zeros_like(counts)
    wanted: list[int] = []
    for slot in sorted(drawing_slots):
        drawn_rows[slot] = rows = 1 + batch.guesses.get(slot, 0)
        wanted += range(starts[slot + 1] - rows, starts[slot + 1])
    first_columns = dict(zip(batch.slots, batch.first_columns or (), strict=False))
    for slot, columns in batch.scored.items():
        first = starts[slot] + columns.start - first_columns[slot]
        wanted += range(first, first + len(columns))
    return wanted, drawn_rows
