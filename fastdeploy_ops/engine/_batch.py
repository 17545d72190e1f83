"""Continuous batching: a request joins as soon as a slot and its share of the cache are free."""

from collections import deque
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np
import paddle

from fastdeploy_ops.engine._models.transformer import Model
from fastdeploy_ops.engine._pressing import Framing, Pressing
from fastdeploy_ops.engine._request import Delta, Request
from fastdeploy_ops.engine._sizes import Limits, Sizes
from fastdeploy_ops.engine._slots import Slots
from fastdeploy_ops.presses import Context
from fastdeploy_ops.presses._context import Inputs

# More prompts do not join a step that has this many tokens. It bounds the activations and the others' wait.
_STEP_TOKENS = 2048


@dataclass
class _Running:
    request: Request
    blocks: int  # Set aside for it.
    pressing: Pressing | None


def run_batch(
    model: Model,
    requests: Sequence[Request],
    limits: Limits,
    ends: list[int],
    framing: Framing,
    guesses: int = 0,
    context: Sequence[int] | None = None,
    quantized: bool = False,
) -> Iterator[Delta]:
    """Every prompt follows `context`, which is computed once and whose blocks they share.

    A request's press acts on the context or, without one, on its prompt.
    """
    yield from (request.add([], ends) for request in requests if request.finish_reason)
    if unfinished := [request for request in requests if not request.finish_reason]:
        sizes = Sizes(model.config, unfinished, limits, context, framing)
        yield from _Batch(model, unfinished, sizes, framing, context, quantized).run(ends or [-1], guesses)


class _Batch:
    def __init__(
        self,
        model: Model,
        requests: Sequence[Request],
        sizes: Sizes,
        framing: Framing,
        context: Sequence[int] | None,
        quantized: bool,
    ) -> None:
        self._waiting, self._running = deque(requests), dict[int, _Running]()
        self._sizes, self._framing, self._context = sizes, framing, context
        self._runner, self._free_blocks = sizes.runner(model, quantized), sizes.request_blocks
        # The slot after the requests' holds the context.
        self._context_slot = sizes.slots
        self._shared: Pressing | None = None
        self._recorded: list[Inputs] = []
        empty = Context(self._runner.cache, 0, model.info)
        for request in requests:
            if request.press and (tokens := self._pressed_tokens(request)):
                empty.replay = self._pressing(request, 0)
                request.press._check_request(empty, len(tokens))

    def run(self, ends: list[int], guesses: int) -> Iterator[Delta]:
        self._prefill_context()
        slots = Slots(self._sizes.slots, self._waiting, guesses, ends)
        while self._waiting or self._running:
            counts: list[int] = slots.this_time.numpy().tolist()
            self._admit(slots, counts)
            tokens, wanted, first_rows = slots.pack(sum(counts))
            observers = {slot: own.pressing.observe for slot, own in self._running.items() if own.pressing}
            logits = self._runner.feed(tokens, [*counts, 0], wanted, observers)
            outcomes = slots.accept(logits, first_rows)

            for slot, running in list(self._running.items()):
                request, (accepted, stopped, invalid) = running.request, outcomes[slot]
                refused = counts[slot] - len(accepted) if request.steps else 0
                self._after_step(slot, running, counts[slot])
                if invalid:
                    yield request.add([], ends, "invalid")
                else:
                    yield request.add(accepted, ends, "stop" if stopped else None)
                if request.finish_reason:
                    self._free_blocks += self._running.pop(slot).blocks
                    slots.clear(slot)
                    self._runner.cache.release(slot)
                elif refused:
                    self._runner.rewind(slot, refused)
            slots.propose()

    def _prefill_context(self) -> None:
        """One press for all acts now. For several, each layer's inputs are kept."""
        first = self._waiting[0]
        if first.press and self._context is not None and not self._sizes.has_several_presses:
            self._shared = self._pressing(first, self._context_slot)
        if self._context:
            record = (
                (lambda _, inputs: self._recorded.append(inputs)) if self._sizes.has_several_presses else None
            )
            observe = self._shared.observe if self._shared else record
            self._runner.feed_slot(self._context_slot, paddle.to_tensor(self._context, "int64"), observe)
            if self._shared:
                self._shared.finish()

    def _admit(self, slots: Slots, counts: list[int]) -> None:
        for slot in sorted({*range(self._sizes.slots)} - self._running.keys()):
            if not self._waiting or sum(counts) >= _STEP_TOKENS:
                break
            if (blocks := self._sizes.need(self._waiting[0])) > self._free_blocks:
                break
            request = self._waiting.popleft()
            self._free_blocks, counts[slot] = self._free_blocks - blocks, len(request.prompt)
            slots.admit(slot, request)
            self._runner.fork(self._context_slot, slot)
            if not self._waiting:  # Blocks that it still shared could not be freed.
                self._runner.cache.release(self._context_slot)
            self._running[slot] = _Running(request, blocks, self._start_pressing(request, slot))

    def _start_pressing(self, request: Request, slot: int) -> Pressing | None:
        """Return what must see the request's next step."""
        pressing = self._shared or (self._pressing(request, slot) if request.press else None)
        if self._context is None:
            return pressing
        if pressing and self._recorded:
            for layer, inputs in enumerate(self._recorded):
                pressing.observe(layer, inputs)
            pressing.finish()
        self._measure(request, slot, len(self._context))
        if not pressing or not pressing.press._any("_watches_steps"):
            return None
        pressing.context.slot = slot
        return pressing

    def _after_step(self, slot: int, running: _Running, tokens: int) -> None:
        request, pressing = running.request, running.pressing
        request.steps, request.fed = request.steps + 1, request.fed + tokens
        if self._context is None and request.steps == 1:
            if pressing:
                pressing.finish()
                # Others can now have the blocks that it gave up.
                blocks = min(
                    self._sizes.need_after(request, self._runner.cache.lengths(slot)), running.blocks
                )
                self._free_blocks, running.blocks = self._free_blocks + running.blocks - blocks, blocks
                running.pressing = pressing if pressing.press._any("_watches_steps") else None
            self._measure(request, slot, request.fed)
        elif pressing:
            self._measure(request, slot, len(self._context or ()) + request.fed)

    def _measure(self, request: Request, slot: int, tokens: int) -> None:
        cache = self._runner.cache
        request.cache_bytes = (
            cache.bytes_for(np.full_like(cache.lengths(slot), tokens)),
            cache.bytes_held(slot),
        )

    def _pressed_tokens(self, request: Request) -> Sequence[int]:
        return request.prompt if self._context is None else self._context

    def _pressing(self, request: Request, slot: int) -> Pressing:
        assert request.press
        tokens, seed = self._pressed_tokens(request), request.sampling.seed
        return Pressing(request.press, self._runner, slot, tokens, self._framing, seed)
