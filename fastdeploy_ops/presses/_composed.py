"""These presses apply several others."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from fastdeploy_ops._checks import refuse
from fastdeploy_ops.presses import _settings as settings
from fastdeploy_ops.presses._context import Context
from fastdeploy_ops.presses._decoding import DecodingPress
from fastdeploy_ops.presses._layer import Layer
from fastdeploy_ops.presses._press import Press
from fastdeploy_ops.presses._replayed import KVzipPress
from fastdeploy_ops.presses._wrappers import AdaKVPress


class _Several(Press):
    @property
    def acts_while_decoding(self) -> bool:
        return any(press.acts_while_decoding for press in self._inner())

    @property
    def reads_question(self) -> bool:
        return any(press.reads_question for press in self._inner())

    @property
    def question_delimiter(self) -> int | None:
        return next((press.question_delimiter for press in self._inner() if press.reads_question), None)

    def after_prefill(self, layer: Layer) -> None:
        for press in self._inner():
            press._apply(layer)

    def _finish(self, context: Context) -> None:
        for press in self._inner():
            press._finish_as_part(context)


def _check_presses(caller: str, name: str, presses: Any) -> list[Press]:
    if not isinstance(presses, Sequence) or not all(isinstance(press, Press) for press in presses):
        refuse(caller, name, "a list of presses", presses, TypeError)
    for press in presses:
        if isinstance(press, AdaKVPress | KVzipPress):
            refuse(caller, name, "presses other than AdaKV, KVzip and RestoreKV", type(press).__name__)
        if press._any("blockwise_prefill"):
            refuse(caller, name, "presses that wait for the whole prefill", press)
    return list(presses)


@dataclass
class ComposedPress(_Several):
    """Each press acts on what the one before it left. Those that evict in `finish` come last."""

    presses: Sequence[Press] = settings.setting(settings.REQUIRED, _check_presses)

    @property
    def compression_ratio(self) -> float:
        return 1 - math.prod(1.0 - getattr(press, "compression_ratio", 0) for press in self.presses)

    def after_step(self, layer: Layer) -> None:
        for press in self.presses:
            press._apply(layer)

    def _inner(self) -> Sequence[Press]:
        return self.presses


@dataclass
class PrefillDecodingPress(_Several):
    """One press acts on the prefill, and the other on every later call. Either may be None."""

    prefilling_press: Press | None = settings.instance(None, "a press", Press)
    decoding_press: DecodingPress | None = settings.instance(
        None, "a DecodingPress or one of its variants", DecodingPress
    )

    @property
    def acts_while_decoding(self) -> bool:
        return self.decoding_press is not None

    def after_step(self, layer: Layer) -> None:
        if self.decoding_press:
            self.decoding_press._apply(layer)

    def prefill_limit(self, tokens: int) -> int | None:
        return self.prefilling_press.prefill_limit(tokens) if self.prefilling_press else None

    def _after_chunk(self, layer: Layer) -> None:
        if self.prefilling_press:
            self.prefilling_press._after_chunk(layer)

    def _inner(self) -> Sequence[Press]:
        return [press for press in (self.prefilling_press, self.decoding_press) if press]
