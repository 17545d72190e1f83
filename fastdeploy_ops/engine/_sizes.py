"""How many slots and blocks a call needs, so that no request ever runs out."""

from collections.abc import Sequence
from dataclasses import dataclass

from fastdeploy_ops.cache._blocks import Ints
from fastdeploy_ops.cache._paged import FULL_RESIDUAL
from fastdeploy_ops.engine._config import Config
from fastdeploy_ops.engine._models.transformer import Model
from fastdeploy_ops.engine._pressing import Framing
from fastdeploy_ops.engine._request import Request
from fastdeploy_ops.engine._runner import BLOCK_SIZE, Runner, blocks_for


@dataclass(frozen=True)
class Limits:
    slots: int
    cache_tokens: int | None = None


class Sizes:
    def __init__(
        self,
        config: Config,
        requests: Sequence[Request],
        limits: Limits,
        context: Sequence[int] | None,
        framing: Framing,
    ) -> None:
        self._config, self._requests, self._context = config, requests, len(context or ())
        self._heads = config.layers * config.kv_heads
        self.slots = min(limits.slots, len(requests))
        self.has_several_presses = len({id(request.press) for request in requests}) > 1
        rooms = [r.press._room(len(r.prompt if context is None else context)) for r in requests if r.press]
        self._staying = max((room.staying for room in rooms), default=0)
        self._passing = max(
            (room.passing + len(framing.suffix.encode()) for room in rooms if room.passing), default=0
        )

        needs = sorted(map(self.need, requests))
        self.request_blocks = sum(needs[-self.slots :])
        if limits.cache_tokens:
            allowed = self._heads * (blocks_for(limits.cache_tokens) - blocks_for(self._context))
            self.request_blocks = min(self.request_blocks, max(allowed, needs[-1]))

    def need(self, request: Request) -> int:
        """The request's blocks, with its copies of the context's."""
        if not request.press or not self._context:
            copied = self._context % BLOCK_SIZE
        else:
            copied = self._context if self.has_several_presses else BLOCK_SIZE - 1
        return self._heads * blocks_for(copied + self._staying + len(request.prompt) + request.limit)

    def need_after(self, request: Request, lengths: Ints) -> int:
        """The same, once its prompt is compressed to these lengths."""
        return int(blocks_for(lengths + request.limit).sum())

    def runner(self, model: Model, quantized: bool) -> Runner:
        heads, context = self._config.kv_heads, self._context + self._staying
        longest = context + max(len(r.prompt) + max(r.limit, self._passing) for r in self._requests)
        blocks = self._heads * blocks_for(context) + self.request_blocks
        # A press's extra pass holds one layer at a time, and may copy a shared last block in each.
        passing = self._passing and heads * blocks_for(self._passing) + self._heads
        if not quantized:
            return Runner(model, self.slots + 1, longest, blocks + passing)
        # Full-precision blocks hold one layer of the context, and later each request's tokens until packed.
        prompt = self._staying + max(len(request.prompt) for request in self._requests)
        residuals = self.slots * blocks_for(max(FULL_RESIDUAL, prompt) + 1) + blocks_for(self._staying)
        plain = max(heads * blocks_for(self._context), self._heads * residuals + passing)
        return Runner(model, self.slots + 1, longest, plain, blocks)
