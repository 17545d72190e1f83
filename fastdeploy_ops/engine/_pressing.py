"""A press at work on one slot of the engine, and the extra passes that it can ask for."""

import hashlib
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

import numpy as np
import paddle
from numpy.typing import NDArray

from fastdeploy_ops._checks import refuse
from fastdeploy_ops.engine._runner import Runner
from fastdeploy_ops.presses import Context, Press
from fastdeploy_ops.presses._context import Inputs, Observer


@dataclass(frozen=True)
class Framing:
    """How the chat template surrounds a context: the tokens before it, and the text after a question."""

    encode: Callable[[str], list[int]]
    opening: int = 0
    suffix: str = "\n"


class Pressing:
    def __init__(
        self,
        press: Press,
        runner: Runner,
        slot: int,
        tokens: Sequence[int],
        framing: Framing,
        seed: int | None,
    ) -> None:
        self.press, self.tokens, self.opening = press, tokens, framing.opening
        self._runner, self._framing = runner, framing
        # Requests differ from each other, and each repeats itself.
        digest = hashlib.sha256(repr((seed or 0, list(tokens))).encode()).digest()
        self.context = Context(
            runner.cache, slot, runner.model.info, int.from_bytes(digest[:8], "little"), self
        )

    def observe(self, layer: int, inputs: Inputs) -> None:
        self.press.compress(self.context, layer, *inputs)

    def finish(self) -> None:
        self.press.finish(self.context)
        self._seek()
        self.context.replay = None  # The cycle would keep the cache alive.

    def as_request(self, before: str, quoted: Sequence[int]) -> list[int]:
        return [*self._framing.encode(before), *quoted, *self._framing.encode(self._framing.suffix)]

    def probe(self, tokens: Sequence[int], observe: Observer) -> None:
        cache, slot = self._runner.cache, self.context.slot
        lengths = cache.lengths(slot)

        def drop_and_show(layer: int, inputs: Inputs) -> None:
            cache.truncate(slot, lengths)
            observe(layer, inputs)

        self._seek()
        self._runner.feed_slot(slot, paddle.to_tensor(tokens, "int64"), drop_and_show)

    def append(self, embeddings: NDArray[np.float32], adapter: Mapping[str, NDArray[np.float32]]) -> None:
        caller, model = type(self.press).__name__, self._runner.model
        if embeddings.shape[1] != model.config.width:
            refuse(caller, "data", f"embeddings of width {model.config.width}", embeddings.shape[1])
        self._seek()
        rows = paddle.to_tensor(np.arange(len(embeddings)))
        self._runner.feed_slot(self.context.slot, rows, None, model.adapted(caller, embeddings, adapter))

    def _seek(self) -> None:
        self._runner.positions[self.context.slot] = len(self.tokens) + self.context.position_shift
