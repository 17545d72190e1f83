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
from typing import Any

import numpy as np
from numpy.typing import NDArray
from paddle import Tensor

from fastdeploy_ops._checks import refuse
from fastdeploy_ops.engine._block_manager import BlockManager
from fastdeploy_ops.engine._draws import Draws
from fastdeploy_ops.engine._request import Request
from fastdeploy_ops.engine._runner import Runner, Watch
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
        refuse(caller, "guesses", f"0, since {type(press).__name__} counts steps", guesses)


def counts_steps(press: Press | None) -> bool:
    return press is not None and press.acts_while_decoding


def needs_own_prefill(press: Press | None, tokens: int) -> bool:
    """Whether it cannot act on a context that was computed for others too."""
    return press is not None and (press.reads_question or press.prefill_limit(tokens) is not None)


class Pressing:
    """A press at work on one slot. Without a press, it records a context's inputs."""

    def __init__(
        self, press: Press | None, tokens: list[int], framing: Framing, seed: int, question_tokens: int = 0
    ) -> None:
        self.press, self._tokens, self._framing, self._question_tokens = (
            press,
            tokens,
            framing,
            question_tokens,
        )
        # Requests differ from each other, and each repeats itself.
        self._seed = int.from_bytes(hashlib.sha256(repr((seed, tokens)).encode()).digest()[:8], "little")
        self.prefill_limit = press.prefill_limit(len(tokens)) if press else None
        self.reports_kept = False
        self._newest_inputs: int | None = None
        self._context: Context | None = None
        self._recorded: list[Inputs] = []
        self._has_failed = False

    def check(self, runner: Runner) -> None:
        if self.press:
            context = self._new_context(runner, 0)
            self.press.check_request(context, len(self._tokens))
            self._newest_inputs = self.press.newest_inputs(context)

    def request_fields(self, follows_context: bool = False) -> dict[str, Any]:
        """What the scheduler must know of it."""
        tokens, newest = len(self._tokens), self._newest_inputs
        passing, staying = self.press.extra_room(tokens) if self.press else (0, 0)
        is_ordinary_at_first = newest is not None and not (follows_context or self.prefill_limit)
        return {
            "pressing": self,
            "extra_tokens": (passing and passing + len(self._framing.suffix.encode()), staying),
            "watched_until": sys.maxsize if counts_steps(self.press) else 0 if follows_context else tokens,
            "whole_from": max(tokens - (newest or 1), 0) if is_ordinary_at_first else 0,
            "prefill_limit": None if follows_context else self.prefill_limit,
        }

    def place(self, runner: Runner, request: Request) -> None:
        shared = request.context and request.context.pressing
        if shared is self:
            assert self._context
            self._context.slot = request.slot
            return
        self._context, self._recorded = self._new_context(runner, request.slot), []
        if shared:
            for layer, inputs in enumerate(shared._recorded):
                _compress(runner, [request], layer, [inputs])
            self.finish(runner, request)

    def ends_prefill(self, request: Request, count: int) -> bool:
        return request.fed < len(self._tokens) <= request.fed + count

    def rows(self, request: Request, count: int) -> int | None:
        """Of how many of the request's next tokens it reads the inputs.

        None is all of a prefill's, which are too many to keep for every layer.
        """
        if request.fed >= len(self._tokens) or self.prefill_limit:
            return count
        return None if self._newest_inputs is None else min(self._newest_inputs, count)

    def finish(self, runner: Runner, request: Request) -> None:
        if self.press and self._context and not self._has_failed:
            with _failing(runner, [request]):
                self.press.finish(self._context)
                request.kept_tokens = self._context.kept_tokens() if self.reports_kept else None
            request.position_shift = self._context.position_shift
            runner.sampler.shift_positions(request)
        _measure(runner, request, len(self._tokens))

    def _new_context(self, runner: Runner, slot: int) -> Context:
        lengths = {"prompt_tokens": len(self._tokens), "question_tokens": self._question_tokens}
        context = Context(runner.cache, slot, runner.model.info, self._seed, **lengths)  # type: ignore[arg-type]
        context.replay = _Replay(type(self.press).__name__, runner, context, self._tokens, self._framing)
        return context


def _pressing_of(request: Request) -> Pressing:
    assert request.pressing
    return request.pressing


@contextmanager
def _failing(runner: Runner, requests: Sequence[Request]) -> Iterator[None]:
    """An error ends these requests, and no other."""
    try:
        yield
    except Exception as error:
        for request in requests:
            _pressing_of(request)._has_failed = True
            runner.fail(request, error)


def _compress(runner: Runner, requests: Sequence[Request], layer: int, inputs: Sequence[Inputs]) -> None:
    """The requests have one press."""
    first, contexts = _pressing_of(requests[0]), [_pressing_of(request)._context for request in requests]
    if not first.press:
        first._recorded.append(inputs[0])
    elif not first._has_failed:
        with _failing(runner, requests):
            if len(requests) == 1:
                first.press.compress(contexts[0], layer, *inputs[0])  # type: ignore[arg-type]
            else:
                first.press.compress_batch(contexts, layer, inputs)  # type: ignore[arg-type]


def place(runner: Runner, request: Request) -> None:
    """Give an admitted request its slot on the device."""
    context = request.context
    request.position_shift = context.position_shift if context else 0
    if context:
        request.cache_bytes = context.cache_bytes
        request.kept_tokens = context.kept_tokens if request.sampling.kept_tokens else None
    runner.place(request)
    if request.pressing:
        request.pressing.place(runner, request)


def launch_watched(runner: Runner, blocks: BlockManager, batch: Batch) -> Draws | None:
    """Unless a press reads all of a prefill's inputs, presses act after the pass, which then never waits."""
    groups: dict[int, list[Request]] = {}
    rows, ending, by_layer = {}, list[Request](), False
    for request, count in zip(batch.requests, batch.counts, strict=True):
        own = _pressing_of(request)
        company = own.press if own.press and own.press.compresses_batches else own
        groups.setdefault(id(company), []).append(request)
        ending += [request] * own.ends_prefill(request, count)
        wanted = own.rows(request, count)
        rows[request.slot], by_layer = count if wanted is None else wanted, by_layer or wanted is None

    def compress(layer: int, seen: Mapping[int, tuple[Tensor, ...]]) -> None:
        for group in groups.values():
            _compress(runner, group, layer, [Inputs(*seen.get(r.slot, ())) for r in group])

    waiting: dict[int, Mapping[int, tuple[Tensor, ...]]] = {}
    draws = runner.launch(batch, Watch(rows, compress if by_layer else waiting.__setitem__, by_layer))
    for request in () if by_layer else ending:
        blocks.offer_prompt(request)
    for layer in [*waiting]:
        compress(layer, waiting.pop(layer))
    for request, count in zip(batch.requests, batch.counts, strict=True):
        if request in ending:
            _pressing_of(request).finish(runner, request)
            blocks.leave_prefix_cache(request)
        else:
            _measure(runner, request, request.fed + count)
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

        def drop_and_show(layer: int, seen: Mapping[int, tuple[Tensor, ...]]) -> None:
            cache.truncate(slot, lengths)
            observe(layer, Inputs(*seen[slot]))

        watch = Watch({slot: len(tokens)}, drop_and_show, by_layer=True)
        self._runner.run_aside(slot, tokens, self._position, watch, self._runner.model)

    def append(self, embeddings: NDArray[np.float32], adapter: Mapping[str, NDArray[np.float32]]) -> None:
        caller, model = self._caller, self._runner.model
        if embeddings.shape[1] != model.config.width:
            refuse(caller, "data", f"embeddings of width {model.config.width}", embeddings.shape[1])
        adapted = model.adapted(caller, embeddings, adapter)
        self._runner.run_aside(self._context.slot, range(len(embeddings)), self._position, None, adapted)

    @property
    def _position(self) -> int:
        return len(self.tokens) + self._context.position_shift
