"""Observers see the layers of some forward passes, and may change those slots' cache."""

from collections.abc import Mapping
from typing import Protocol

from paddle import Tensor

from fastdeploy_ops.engine._scheduler.plan import Admit, Batch, Report

# For each slot: some last rows of a layer's q, its k and its attention block's input.
LayerInputs = Mapping[int, tuple[Tensor, ...]]


class SharedError(Exception):
    """Work on several sequences has failed, and it is not known which of them is to blame."""


class Observer(Protocol):
    """It reads its work from each sequence's `Setup.observer_job`. Its reports go by slot."""

    def admit(self, admission: Admit) -> None: ...

    def release(self, slot: int) -> None: ...

    def start_step(self) -> dict[int, Report]:
        """It is called after a plan's changes, and before its batches."""

    def see_layer(self, batch: Batch, layer: int, inputs: LayerInputs) -> None:
        """It is called after the layer's attention, for a batch with `observed` slots."""

    def end_pass(self, batch: Batch) -> dict[int, Report]: ...
