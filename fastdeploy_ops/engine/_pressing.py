"""All that the engine knows of presses. It uses only their public hooks.

A press acts on a request's prompt, or on the context that it follows. If the requests of a context have one
press, it compresses the context once. If they have several, the context keeps each layer's inputs, and each
request compresses its own fork from them.
"""

import hashlib
import sys
import weakref
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray
from paddle import Tensor

from fastdeploy_ops._checks import refuse
from fastdeploy_ops.engine._draws import Draws
from fastdeploy_ops.engine._request import Request
from fastdeploy_ops.engine._runner import Runner
from fastdeploy_ops.engine._scheduler import Batch
from fastdeploy_ops.presses import Context, Inputs, Press


@dataclass(frozen=True)
class Framing:
    """How the chat template surrounds a context: the tokens before it, and the text after a question."""

    encode: Callable[[str], list[int]]
    opening: int = 0
    suffix: str = "\n"


def check_press(caller: str, argument: str, press: Any, guesses: int = 0) -> None:
    if not isinstance(press, Press | None):
        refuse(caller, argument, "a press from fastdeploy_ops.presses, or None", press, TypeError)
    if guesses and counts_steps(press):
        refuse(caller, "guesses", "0, since DecodingPress counts steps", guesses)


def counts_steps(press: Press | None) -> bool:
    return press is not None and press.acts_while_decoding


class Pressing:
    """A press at work on one slot. Without a press, it records a context's inputs."""

    def __init__(self, press: Press | None, tokens: list[int], framing: Framing, seed: int) -> None:
        self.press, self._tokens, self._framing = press, tokens, framing
        # Requests differ from each other, and each repeats itself.
        self._seed = int.from_bytes(hashlib.sha256(repr((seed, tokens)).encode()).digest()[:8], "little")
        self._context: Context | None = None
        self._recorded: list[Inputs] = []
        self._has_failed = False

    def check(self, runner: Runner) -> None:
        if self.press:
            self.press.check_request(self._new_context(runner, 0), len(self._tokens))

    def request_fields(self, follows_context: bool = False) -> dict[str, Any]:
        """What the scheduler must know of it."""
        passing, staying = self.press.extra_room(len(self._tokens)) if self.press else (0, 0)
        prefill = 0 if follows_context else len(self._tokens)
        return {
            "pressing": self,
            "extra_tokens": (passing and passing + len(self._framing.suffix.encode()), staying),
            "watched_until": sys.maxsize if counts_steps(self.press) else prefill,
        }

    def _new_context(self, runner: Runner, slot: int) -> Context:
        context = Context(runner.cache, slot, runner.model.info, self._seed)
        context.replay = _Replay(type(self.press).__name__, runner, context, self._tokens, self._framing)
        return context

    def place(self, runner: Runner, request: Request) -> None:
        shared = request.context and request.context.pressing
        if shared is self:
            assert self._context
            self._context.slot = request.slot
            return
        self._context, self._recorded = self._new_context(runner, request.slot), []
        if shared:
            for layer, inputs in enumerate(shared._recorded):
                self.watch(runner, request, layer, *inputs)
            self.finish(runner, request)

    def watch(self, runner: Runner, request: Request, layer: int, *inputs: Tensor | None) -> None:
        if not self.press:
            self._recorded.append(Inputs(*inputs))
        elif self._context and not self._has_failed:
            with self._failing_alone(runner, request):
                self.press.compress(self._context, layer, *inputs)

    def finish(self, runner: Runner, request: Request) -> None:
        if self.press and self._context and not self._has_failed:
            with self._failing_alone(runner, request):
                self.press.finish(self._context)
            request.position_shift = self._context.position_shift
            runner.sampler.shift_positions(request)
        _measure(runner, request, len(self._tokens))

    @contextmanager
    def _failing_alone(self, runner: Runner, request: Request) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            self._has_failed = True
            runner.fail(request, error)


def place(runner: Runner, request: Request) -> None:
    """Give an admitted request its slot on the device."""
    context = request.context
    request.position_shift = context.position_shift if context else 0
    if context:
        request.cache_bytes = context.cache_bytes
    runner.place(request)
    if request.pressing:
        request.pressing.place(runner, request)


def launch_watched(runner: Runner, batch: Batch) -> Draws | None:
    watchers = {r.slot: partial(r.pressing.watch, runner, r) for r in batch.requests if r.pressing}
    draws = runner.launch(batch, watchers)
    for request, count in zip(batch.requests, batch.counts, strict=True):
        assert request.pressing
        if request.fed:
            _measure(runner, request, request.fed + count)
        else:
            request.pressing.finish(runner, request)
    return draws


def _measure(runner: Runner, request: Request, tokens: int) -> None:
    cache = runner.cache
    request.cache_bytes = cache.prompt_bytes(tokens, request.is_quantized), cache.bytes_held(request.slot)


class _Replay:
    """The extra passes that a press can ask for."""

    def __init__(
        self, caller: str, runner: Runner, context: Context, tokens: list[int], framing: Framing
    ) -> None:
        self.tokens, self.opening = tokens, framing.opening
        self._caller, self._runner, self._framing = caller, runner, framing
        self._context: Context = weakref.proxy(context)  # A cycle would keep the cache alive.

    def as_request(self, before: str, quoted: Sequence[int]) -> list[int]:
        return [*self._framing.encode(before), *quoted, *self._framing.encode(self._framing.suffix)]

    def probe(self, tokens: Sequence[int], observe: Callable[[int, Inputs], None]) -> None:
        cache, slot = self._runner.cache, self._context.slot
        lengths = cache.lengths(slot)

        def drop_and_show(layer: int, *inputs: Tensor) -> None:
            cache.truncate(slot, lengths)
            observe(layer, Inputs(*inputs))

        self._runner.run_aside(slot, tokens, self._position, drop_and_show, self._runner.model)

    def append(self, embeddings: NDArray[np.float32], adapter: Mapping[str, NDArray[np.float32]]) -> None:
        caller, model = self._caller, self._runner.model
        if embeddings.shape[1] != model.config.width:
            refuse(caller, "data", f"embeddings of width {model.config.width}", embeddings.shape[1])
        adapted = model.adapted(caller, embeddings, adapter)
        self._runner.run_aside(self._context.slot, range(len(embeddings)), self._position, None, adapted)

    @property
    def _position(self) -> int:
        return len(self.tokens) + self._context.position_shift
