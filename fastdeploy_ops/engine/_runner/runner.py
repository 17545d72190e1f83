"""Queues a plan's work on the device, from buffers that keep their addresses, and later reads its results."""

import functools
from collections import deque
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
from paddle import Tensor

from fastdeploy_ops._ops.sampling import VerifyResult
from fastdeploy_ops._transfers import Mirror
from fastdeploy_ops.cache._blocks import Ints
from fastdeploy_ops.engine._runner.draws import DrawsDownload
from fastdeploy_ops.engine._runner.forward import Forward, Watch
from fastdeploy_ops.engine._runner.graphs import MOST_GRAPH_ROWS, Graphs, padded_rows
from fastdeploy_ops.engine._runner.logprobs import score_prompt
from fastdeploy_ops.engine._runner.masks import MaskRows, Words
from fastdeploy_ops.engine._runner.observers import LayerInputs, Observer
from fastdeploy_ops.engine._runner.proposers import Proposer
from fastdeploy_ops.engine._runner.sampler import Features, Sampler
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


@dataclass
class _QueuedStep:
    result: StepResult = field(default_factory=StepResult)
    downloads: list[DrawsDownload] = field(default_factory=list)
    undrawn: list[tuple[_Drawing, Tensor]] = field(default_factory=list)  # With the logits.
    wanted_masks: dict[int, list[int]] = field(default_factory=dict)


class Runner:
    """Each plan goes through `launch`, then `draw_masked` if it wants masks, and `collect`.

    A mask depends on the tokens of the step before, but the forward pass does not. So the next plan can be
    launched before this one is collected, as long as this one has had its masks.
    """

    def __init__(self, forward: Forward, proposer: Proposer, observers: Sequence[Observer]) -> None:
        self._forward, self._proposer, self._observers = forward, proposer, observers
        self.cache, model, place = forward.cache, forward.model, forward.place
        self.graphs = Graphs(model.embeddings) if place.is_gpu_place() else None
        self._sampler = Sampler(forward.slots, model.config.vocab, place)
        self._masks = MaskRows(model.config.vocab, place)
        self._first_rows = Mirror((forward.slots + 1,), np.int32, place)
        self._admissions: dict[int, Admit] = {}  # By slot.
        self._speculating: dict[int, Admit] = {}  # By id.
        self._queued: deque[_QueuedStep] = deque()
        self._spare_downloads: list[DrawsDownload] = []

    def launch(self, step_plan: StepPlan) -> Launch:
        """Only a press, the scores of a prompt or a move of the cache make it wait for the device."""
        self._queued.append(step := _QueuedStep())
        if step_plan.changes:
            self.apply(step_plan.changes)
            for observer in self._observers:
                self._note_reports(step, observer.start_step())
        for batch in step_plan.batches:
            self._run(step, batch)
        sizes = [self.cache.size_of(slot) for slot in step_plan.measured]
        return Launch(Blocks(*self.cache.sizes), sizes, step.wanted_masks)

    def draw_masked(self, masks: Masks) -> None:
        """Draw the tokens of the newest step that have waited for their masks."""
        step = self._queued[-1]
        for drawing, logits in step.undrawn:
            first_rows = self._upload_first_rows(drawing.rows)
            starts = self._first_rows.array.take(drawing.slots).tolist()
            by_row = {
                row: mask
                for id, start in zip(drawing.ids, starts, strict=True)
                for row, mask in enumerate(masks.get(id, ()), start)
                if mask is not None
            }
            allowed = self._masks.tensor(logits.shape[0], by_row) if by_row else None
            self._download(step, drawing, self._sampler.draw(logits, first_rows, drawing.features, allowed))
        step.undrawn.clear()

    def collect(self) -> StepResult:
        """Wait for the oldest step."""
        step = self._queued.popleft()
        step.result.draws += [download.wait() for download in step.downloads]
        self._spare_downloads += step.downloads
        for draws in step.result.draws if self._speculating else ():
            for id, run in zip(draws.ids, draws.runs, strict=True):
                if admission := self._speculating.get(id):
                    most = admission.setup.most_guesses
                    step.result.guesses[id] = self._proposer.propose(admission.slot, run, most)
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

    def close(self) -> None:
        """Free its memory on the device. It may be in any state, and cannot be used afterwards."""
        if self.graphs:
            self.graphs.close()
        self._queued.clear()
        self.cache.close()

    def _admit(self, admission: Admit) -> None:
        slot = admission.slot
        self._admissions[slot] = admission
        self.cache.start(slot, admission.setup.is_quantized)
        if admission.context_slot is not None:
            self.cache.fork(admission.context_slot, slot)
        self._sampler.admit(admission)
        if admission.setup.most_guesses:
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
        features, positions = self._sampler.prepare(batch, slots)
        self._forward.reserve_positions(positions)
        if batch.observed:
            self._run_observed(step, batch, counts, features)
        elif batch.first_columns is None:
            self._run_decodes(step, batch, _Drawing(batch.ids, slots, counts, features))
        else:
            self._run_mixed(step, batch, counts, features, None)

    def _run_decodes(self, step: _QueuedStep, batch: Batch, drawing: _Drawing) -> None:
        """Every row is drawn from, so the step's shape is all that tells it from another."""
        forward, sampler, features = self._forward, self._sampler, drawing.features
        rows, used_slots = sum(batch.counts), padded_rows(max(batch.slots) + 1)
        graphs = self.graphs if rows <= MOST_GRAPH_ROWS else None
        if graphs:
            rows = padded_rows(rows)
        with self.cache.steps.step(drawing.rows, slots=used_slots) as growth:

            def decode() -> tuple[Tensor, VerifyResult | None]:
                logits = forward.logits(*sampler.gather(growth.starts, rows))
                return logits, None if features.masks else sampler.draw(logits, growth.starts, features)

            layout = self.cache.generation, sampler.generation, forward.positions
            shape = rows, used_slots, growth.longest.bit_length(), growth.reads_packed, features
            logits, result = graphs.run(layout, shape, decode) if graphs else decode()
            if result is None:
                self._await_masks(step, batch, drawing, logits)
            else:
                self._download(step, drawing, result)

    def _run_observed(self, step: _QueuedStep, batch: Batch, counts: Ints, features: Features) -> None:
        """Unless they see each layer at once, the observers act after the pass, which then never waits."""
        unseen: dict[int, LayerInputs] = {}
        show = functools.partial(self._show_layer, batch)
        watch = Watch(batch.observed, show if batch.by_layer else unseen.__setitem__, batch.by_layer)
        self._run_mixed(step, batch, counts, features, watch)
        for layer in [*unseen]:
            show(layer, unseen.pop(layer))
        for observer in self._observers:
            self._note_reports(step, observer.end_pass(batch))
        for slot in batch.unshared:
            self.cache.unshare(slot)

    def _run_mixed(
        self, step: _QueuedStep, batch: Batch, counts: Ints, features: Features, watch: Watch | None
    ) -> None:
        """Only some rows need logits: those that are drawn from, and those that score a prompt."""
        starts, drawn_rows = np.cumsum([0, *counts]).tolist(), np.zeros_like(counts)
        slots = [slot for slot in batch.slots if slot not in batch.silent]
        wanted: list[int] = []
        for slot in sorted(slots):
            drawn_rows[slot] = rows = 1 + len(batch.guesses.get(slot, ()))
            wanted += range(starts[slot + 1] - rows, starts[slot + 1])
        drawn = len(wanted)
        first_columns = dict(zip(batch.slots, batch.first_columns or (), strict=False))
        for slot, columns in batch.scored.items():
            first = starts[slot] + columns.start - first_columns[slot]
            wanted += range(first, first + len(columns))

        model = self._forward.model
        stream = self._forward.hidden_states(counts, self._sampler.gather, wanted or [0], watch)
        if batch.scored:
            normed = stream.normalized(model.norm)
            self._score_prompts(step, batch, normed[drawn:])
        if not slots:
            return
        logits = model.head(normed[:drawn]) if batch.scored else stream.project(model.norm, model.head)
        drawing = _Drawing(
            [self._admissions[slot].id for slot in slots], np.array(slots), drawn_rows, features
        )
        if any(self._admissions[slot].setup.is_masked for slot in slots):
            self._await_masks(step, batch, drawing, logits)
        else:
            first_rows = self._upload_first_rows(drawn_rows)
            self._download(step, drawing, self._sampler.draw(logits, first_rows, features))

    def _score_prompts(self, step: _QueuedStep, batch: Batch, normed: Tensor) -> None:
        first = 0
        for slot, columns in batch.scored.items():
            admission, rows = self._admissions[slot], normed[first : first + len(columns)]
            for scores in score_prompt(self._forward.model, admission, columns, rows):
                step.result.scores.append((admission.id, scores))
            first += len(columns)

    def _await_masks(self, step: _QueuedStep, batch: Batch, drawing: _Drawing, logits: Tensor) -> None:
        step.undrawn.append((drawing, logits))
        for id, slot in zip(drawing.ids, drawing.slots.tolist(), strict=True):
            if self._admissions[slot].setup.is_masked:
                step.wanted_masks[id] = batch.guesses.get(slot, [])

    def _download(self, step: _QueuedStep, drawing: _Drawing, result: VerifyResult) -> None:
        likeliest = []
        if drawing.features.logprob_columns:
            likeliest = [self._admissions[slot].setup.sampling.logprobs for slot in drawing.slots.tolist()]
        download = self._spare_downloads.pop() if self._spare_downloads else DrawsDownload()
        step.downloads.append(download)
        download.start(result, drawing.ids, drawing.slots, likeliest)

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
