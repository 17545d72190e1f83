"""A press's view of a slot, with the extra forward passes that it can ask for."""

import weakref
from collections.abc import Callable, Mapping, Sequence

import numpy as np
from numpy.typing import NDArray

from fastdeploy_ops._checks import refuse
from fastdeploy_ops.engine._compression.jobs import PressJob
from fastdeploy_ops.engine._runner.forward import Forward, Watch
from fastdeploy_ops.engine._runner.observers import LayerInputs
from fastdeploy_ops.presses import Context, Inputs
from fastdeploy_ops.presses._context import press_seed

Encode = Callable[[str], list[int]]


def new_context(forward: Forward, encode: Encode, job: PressJob, slot: int = 0) -> Context:
    context = Context(
        forward.cache,
        slot,
        forward.model.info,
        press_seed(job.seed, job.tokens),
        prompt_tokens=len(job.tokens),
        question_tokens=job.question_tokens,
    )
    context.replay = Replay(forward, encode, job, context)
    return context


class Replay:
    """It implements `Context.replay`."""

    def __init__(self, forward: Forward, encode: Encode, job: PressJob, context: Context) -> None:
        self.tokens, self.opening = job.tokens, job.framing.opening
        self._forward, self._encode, self._job = forward, encode, job
        self._context: Context = weakref.proxy(context)  # A cycle would keep the cache alive.

    def as_request(self, before: str, quoted: Sequence[int]) -> list[int]:
        return [*self._encode(before), *quoted, *self._encode(self._job.framing.suffix)]

    def probe(self, tokens: Sequence[int], observe: Callable[[int, Inputs], None]) -> None:
        cache, slot = self._forward.cache, self._context.slot
        lengths = cache.lengths(slot)

        def drop_and_show(layer: int, inputs: LayerInputs) -> None:
            cache.truncate(slot, lengths)
            observe(layer, Inputs(*inputs[slot]))

        watch = Watch({slot: len(tokens)}, drop_and_show, by_layer=True)
        self._forward.run_aside(slot, tokens, self._position, watch, self._forward.model)

    def append(self, embeddings: NDArray[np.float32], adapter: Mapping[str, NDArray[np.float32]]) -> None:
        caller, model = type(self._job.press).__name__, self._forward.model
        if embeddings.shape[1] != model.config.width:
            refuse(caller, "data", f"embeddings of width {model.config.width}", embeddings.shape[1])
        adapted = model.adapted(caller, embeddings, adapter)
        unwatched = Watch({}, lambda *_: None, by_layer=True)
        self._forward.run_aside(
            self._context.slot, range(len(embeddings)), self._position, unwatched, adapted
        )

    @property
    def _position(self) -> int:
        return len(self.tokens) + self._context.position_shift
