"""Our `swap_cache_all_layers` in the place of FastDeploy's."""

import inspect
from collections.abc import Hashable, Sequence
from typing import Any

import numpy as np
import paddle
from numpy.typing import NDArray

from fastdeploy_ops._block_swap import swap_cache_all_layers
from fastdeploy_ops._drop_in.comparison import differences, tensor_like
from fastdeploy_ops._drop_in.first_use import Function, NamedTrials, after_trial, as_text, tried
from fastdeploy_ops._drop_in.installed import Installed
from fastdeploy_ops._drop_in.report import Tally
from fastdeploy_ops._drop_in.settings import Settings
from fastdeploy_ops._drop_in.swap import passing_back
from fastdeploy_ops._drop_in.upstream import BLOCK_SWAP

_NAMES = [*inspect.signature(swap_cache_all_layers).parameters]
_BLOCKS, _ON_DEVICE, _ON_HOST = 5, [1, 2, 4], [3, 4, 0]


class _Trials(NamedTrials):
    def __init__(self, theirs: Function) -> None:
        super().__init__(_NAMES)
        self._theirs = theirs

    def key_of(self, values: Sequence[Any]) -> Hashable:
        return values[0][0].dtype, *values[0][0].shape[1:], values[-1] == 0

    def describe(self, values: Sequence[Any]) -> str:
        return f"{values[0][0].dtype} blocks of {values[0][0].shape[1:]}, mode {values[-1]}"

    def mismatch(self, values: Sequence[Any]) -> str:
        ours = tried(lambda: self._outcome(swap_cache_all_layers, values))
        return as_text(differences(self._outcome(self._theirs, values), ours))

    @staticmethod
    def _outcome(swap: Function, values: Sequence[Any]) -> dict[str, NDArray[Any]]:
        real, rng = values[0][0], np.random.default_rng(0)
        host = paddle.CUDAPinnedPlace() if real.place.is_gpu_place() else real.place
        caches, copies = (
            [tensor_like(real, rng.integers(0, 100, [_BLOCKS, *real.shape[1:]]), place) for _ in range(2)]
            for place in (real.place, host)
        )
        swap(caches, [own.data_ptr() for own in copies], _BLOCKS, _ON_DEVICE, _ON_HOST, *values[-2:])
        both = {"cache_gpu_tensors": caches, "cache_cpu_ptrs": copies}
        return {name: np.stack([own.numpy() for own in tensors]) for name, tensors in both.items()}


def why_block_swap_stays(installed: Installed, settings: Settings) -> str:
    if settings.excludes(BLOCK_SWAP):
        return "excluded"
    if settings.mode == "shadow":
        return "host memory"
    names = installed.names(BLOCK_SWAP)
    return "" if len(names) == len(_NAMES) else f"unknown signature ({', '.join(names)})"


def swapped_block_swap(theirs: Function, tally: Tally, is_strict: bool) -> Function:
    tally.form = BLOCK_SWAP
    serve = passing_back(BLOCK_SWAP, theirs, swap_cache_all_layers, tally, is_strict)
    return after_trial(BLOCK_SWAP, theirs, serve, _Trials(theirs), tally, is_strict)
