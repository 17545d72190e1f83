"""Continuous batching: a request joins as soon as a slot and its share of the cache are free."""

from collections import deque
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np
import paddle
from paddle import Tensor

from fastdeploy_ops.cache import PagedCache, _blocks
from fastdeploy_ops.cache._paged import FULL_RESIDUAL
from fastdeploy_ops.engine._model import Model, Rows
from fastdeploy_ops.engine._request import Delta, Request
from fastdeploy_ops.engine._slots import Slots

BLOCK_SIZE = 64
# More prompts do not join a step that has this many tokens. It bounds the activations and the others' wait.
_STEP_TOKENS = 2048


def blocks_for(tokens: int) -> int:
    return _blocks.blocks_for(tokens, BLOCK_SIZE)


@dataclass(frozen=True)
class Limits:
    slots: int
    cache_tokens: int | None = None


class Runner:
    """A model with a cache, which knows where each slot's next token goes."""

    def __init__(self, model: Model, slots: int, longest: int, blocks: int, packed_blocks: int = 0) -> None:
        config, self._model = model.config, model
        shape, dtype = [blocks, BLOCK_SIZE, config.head_size], model.embeddings.dtype
        keys, values = paddle.empty(shape, dtype), paddle.empty(shape, dtype)
        sizes = {"layers": config.layers, "kv_heads": config.kv_heads, "slots": slots, "max_length": longest}
        self.cache = PagedCache(keys, values, **sizes, packed_blocks=packed_blocks)
        self._angles = [paddle.to_tensor(table) for table in config.rope.tables(longest)]
        self._positions = np.zeros(slots, np.int64)

    def feed(self, tokens: Tensor, counts: Sequence[int], wanted: Rows) -> Tensor:
        runs = [start + np.arange(count) for start, count in zip(self._positions, counts, strict=True)]
        with self.cache.step(counts):
            positions = paddle.to_tensor(np.concatenate(runs))
            logits = self._model.logits(tokens, positions, self._angles, self.cache, wanted)
        self._positions += counts
        return logits

    def fork(self, source: int, target: int) -> None:
        self.cache.fork(source, target)
        self._positions[target] = self._positions[source]

    def rewind(self, slot: int, tokens: int) -> None:
        self.cache.truncate(slot, self.cache.lengths(slot) - tokens)
        self._positions[slot] -= tokens


def run_batch(
    model: Model,
    requests: Sequence[Request],
    limits: Limits,
    ends: list[int],
    guesses: int = 0,
    context: Sequence[int] = (),
    quantized: bool = False,
) -> Iterator[Delta]:
    """Every prompt follows `context`, which is computed once and whose blocks they share."""
    yield from (request.add([], ends) for request in requests if request.finish_reason)
    waiting = deque(request for request in requests if not request.finish_reason)
    if not waiting:
        return

    def need(request: Request) -> int:
        """Blocks in each head, with the copy of the context's last one."""
        return blocks_for(len(context) % BLOCK_SIZE + len(request.prompt) + request.limit)

    size = min(limits.slots, len(waiting))
    needs = sorted(map(need, waiting))
    budget = sum(needs[-size:])
    if limits.cache_tokens:
        budget = min(budget, max(blocks_for(limits.cache_tokens) - blocks_for(len(context)), needs[-1]))
    runner = _runner_for(model, waiting, size, budget, len(context), quantized)
    # The slot after the requests' holds the context.
    if context:
        runner.feed(paddle.to_tensor(context, "int64"), [0] * size + [len(context)], lambda rows: rows[-1:])

    ends = ends or [-1]
    slots, running = Slots(size, waiting, guesses, ends), dict[int, Request]()
    while waiting or running:
        counts: list[int] = slots.this_time.numpy().tolist()
        for slot in sorted({*range(size)} - running.keys()):
            if not waiting or need(waiting[0]) > budget or sum(counts) >= _STEP_TOKENS:
                break
            request = running[slot] = waiting.popleft()
            budget, counts[slot] = budget - need(request), len(request.prompt)
            slots.admit(slot, request)
            runner.fork(size, slot)

        tokens, wanted, first_rows = slots.pack(sum(counts))
        outcomes = slots.accept(runner.feed(tokens, [*counts, 0], wanted), first_rows)

        for slot, request in list(running.items()):
            accepted, stopped, invalid = outcomes[slot]
            refused = counts[slot] - len(accepted) if request.steps else 0
            request.steps += 1
            if invalid:
                yield request.add([], ends, "invalid")
            else:
                yield request.add(accepted, ends, "stop" if stopped else None)
            if request.finish_reason:
                budget += need(running.pop(slot))
                slots.clear(slot)
                runner.cache.release(slot)
            elif refused:
                runner.rewind(slot, refused)
        slots.propose()


def _runner_for(
    model: Model, requests: Sequence[Request], size: int, budget: int, context: int, quantized: bool
) -> Runner:
    heads, layers = model.config.kv_heads, model.config.layers
    longest = context + max(len(request.prompt) + request.limit for request in requests)
    blocks = layers * heads * (blocks_for(context) + budget)
    if not quantized:
        return Runner(model, size + 1, longest, blocks)
    # Full-precision blocks hold one layer of the context, and later each request's tokens until packed.
    residual = blocks_for(max(FULL_RESIDUAL, *(len(request.prompt) for request in requests)) + 1)
    return Runner(
        model, size + 1, longest, heads * max(blocks_for(context), layers * size * residual), blocks
    )
