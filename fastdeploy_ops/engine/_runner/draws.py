"""The tokens of a batch on their way to the host."""

from collections.abc import Sequence

import numpy as np
from paddle import Tensor

from fastdeploy_ops._ops.sampling import VerifyResult
from fastdeploy_ops._transfers import Download
from fastdeploy_ops.cache._blocks import Ints
from fastdeploy_ops.engine._outputs import Logprobs
from fastdeploy_ops.engine._runner.logprobs import as_dict
from fastdeploy_ops.engine._scheduler.plan import Draws


class DrawsDownload:
    """It has host memory for one batch at a time, and is used again for later ones."""

    def __init__(self) -> None:
        self._tokens, self._top_ids = Download(np.int64), Download(np.int64)
        self._guesses, self._guessing = Download(np.int64), dict[int, int]()
        self._logprob, self._top_logprobs = Download(np.float32), Download(np.float32)

    def start(
        self, result: VerifyResult, ids: list[int], slots: Ints, likeliest: Sequence[int | None]
    ) -> None:
        """`likeliest` is each sequence's setting `logprobs`. It is empty if none has one."""
        self._ids, self._slots, self._likeliest = ids, slots, likeliest
        self._shape = result.accept_tokens.shape
        self._top_columns = 0 if result.top_ids is None else result.top_ids.shape[2]
        self._tokens.start(result.accept_tokens)
        if likeliest:
            self._logprob.start(result.logprob)
        if self._top_columns:
            self._top_ids.start(result.top_ids)
            self._top_logprobs.start(result.top_logprobs)

    def add_guesses(self, guesses: Tensor, slots: dict[int, int]) -> None:
        """Also read a draft's next guesses, for the sequences whose ids `slots` has."""
        self._guessing, self._guess_columns = slots, guesses.shape[1]
        self._guesses.start(guesses)

    def guesses(self) -> dict[int, list[int]]:
        slots, self._guessing = self._guessing, {}
        if not slots:
            return {}
        rows = self._guesses.wait().reshape(-1, self._guess_columns)
        return {id: rows[slot, 1:].tolist() for id, slot in slots.items()}

    def wait(self) -> Draws:
        drawn = self._tokens.wait().reshape(self._shape).take(self._slots, 0)
        runs = drawn.tolist()
        if drawn.min() < 0:
            runs = [[token for token in run if token >= 0] for run in runs]
        return Draws(self._ids, runs, self._logprobs(runs) if self._likeliest else [None] * len(runs))

    def _logprobs(self, runs: list[list[int]]) -> list[list[Logprobs] | None]:
        logprob = self._logprob.wait().reshape(self._shape)
        top_ids, top_logprobs = (
            (top.wait() if self._top_columns else np.zeros(0)).reshape(*self._shape, self._top_columns)
            for top in (self._top_ids, self._top_logprobs)
        )

        def of_slot(slot: int, count: int | None, run: list[int]) -> list[Logprobs] | None:
            if count is None:
                return None
            tops = (top[slot, :, :count].tolist() for top in (top_ids, top_logprobs))
            return list(map(as_dict, run, logprob[slot].tolist(), *tops))

        return list(map(of_slot, self._slots.tolist(), self._likeliest, runs))
