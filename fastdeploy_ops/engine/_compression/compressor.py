"""The observer that applies presses.

A press acts on a sequence's prompt, or on the context that it follows. If the sequences of a context have one
press, it compresses the context once. If they have several, the context records each layer's inputs, and each
sequence compresses its fork from them.
"""

from collections.abc import Callable
from dataclasses import dataclass, field

from fastdeploy_ops.cache._blocks import blocks_for
from fastdeploy_ops.cache._elastic import BLOCK_SIZE
from fastdeploy_ops.engine._callbacks import error_of
from fastdeploy_ops.engine._compression.jobs import PressJob, Start
from fastdeploy_ops.engine._compression.replay import Encode, new_context
from fastdeploy_ops.engine._runner.forward import Forward
from fastdeploy_ops.engine._runner.observers import LayerInputs, SharedError
from fastdeploy_ops.engine._scheduler.plan import Admit, Batch, Report
from fastdeploy_ops.presses import Context, Inputs


@dataclass(eq=False)
class _Work:
    """A job in progress on one slot."""

    job: PressJob
    context: Context
    is_quantized: bool
    recorded: list[Inputs] = field(default_factory=list)
    report: Report = Report()  # noqa: RUF009  It is immutable.


class Compressor:
    def __init__(self, forward: Forward, encode: Encode) -> None:
        self._forward, self._encode = forward, encode
        self._works: dict[int, _Work] = {}
        # The slots that have just joined a context with a job, and the work on that context.
        self._forks: dict[int, _Work] = {}

    def admit(self, admission: Admit) -> None:
        slot, job = admission.slot, admission.setup.observer_job
        if admission.context_slot in self._works:
            self._forks[slot] = self._works[admission.context_slot]
        if not isinstance(job, PressJob):
            return
        if job.start is Start.CONTEXT:
            self._works[slot] = self._forks[slot]
            self._works[slot].context.slot = slot
        else:
            context = new_context(self._forward, self._encode, job, slot)
            self._works[slot] = _Work(job, context, admission.setup.is_quantized)

    def release(self, slot: int) -> None:
        self._works.pop(slot, None)
        self._forks.pop(slot, None)

    def start_step(self) -> dict[int, Report]:
        forks, self._forks = self._forks, {}
        reports = {}
        for slot, shared in forks.items():
            work = self._works.get(slot, shared)
            if work is not shared:
                for layer, inputs in enumerate(shared.recorded):
                    self._compress([work], layer, [inputs])
                self._finish(work)
                self._measure(work, len(work.job.tokens))
            reports[slot] = work.report
        return reports

    def see_layer(self, batch: Batch, layer: int, inputs: LayerInputs) -> None:
        groups: dict[int, list[int]] = {}
        for slot in batch.slots:
            work = self._works[slot]
            press = work.job.press
            if not work.report.error:
                groups.setdefault(id(press if press and press.compresses_batches else work), []).append(slot)
        for slots in groups.values():
            works = [self._works[slot] for slot in slots]
            self._compress(works, layer, [Inputs(*inputs.get(slot, ())) for slot in slots])

    def end_pass(self, batch: Batch) -> dict[int, Report]:
        first_columns = batch.first_columns or [length - 1 for length in batch.lengths]
        for slot, first, count in zip(batch.slots, first_columns, batch.counts, strict=True):
            work = self._works[slot]
            if first < len(work.job.tokens) <= first + count:
                self._finish(work)
            self._measure(work, first + count)
        return {slot: self._works[slot].report for slot in batch.slots}

    def _compress(self, works: list[_Work], layer: int, inputs: list[Inputs]) -> None:
        """The works have one press."""
        first, press = works[0], works[0].job.press
        if press is None:
            first.recorded.append(inputs[0])
        elif len(works) == 1:
            _call_press(first, lambda: press.compress(first.context, layer, *inputs[0]))
        else:
            try:
                press.compress_batch([work.context for work in works], layer, inputs)
            except MemoryError:
                raise
            except Exception as error:
                raise SharedError(str(error)) from error

    def _finish(self, work: _Work) -> None:
        press, context = work.job.press, work.context
        if press is None:
            return

        def finish() -> None:
            press.finish(context)
            kept_tokens = context.kept_tokens() if work.job.reports_kept else None
            work.report = Report(kept_tokens=kept_tokens, position_shift=context.position_shift)

        _call_press(work, finish)

    def _measure(self, work: _Work, tokens: int) -> None:
        cache, context = self._forward.cache, work.context
        blocks = blocks_for(tokens, BLOCK_SIZE) * context.layers * context.kv_heads
        before = blocks * cache.block_bytes[1 if work.is_quantized else 0]
        work.report = work.report._replace(cache_bytes=(before, cache.bytes_held(context.slot)))


def _call_press(work: _Work, act: Callable[[], None]) -> None:
    """A press's error ends its sequence, and no other. A lack of memory may be the others' doing."""
    if work.report.error:
        return
    error = error_of(act)
    if isinstance(error, MemoryError):
        raise error
    if error:
        work.report = Report(error=error)
