"""The tokens of a launched batch, on their way to the host."""

from collections.abc import Iterator

import numpy as np

from fastdeploy_ops._ops.sampling import VerifyResult
from fastdeploy_ops._transfers import Download
from fastdeploy_ops.cache._blocks import Ints
from fastdeploy_ops.engine._logprobs import as_dict
from fastdeploy_ops.engine._outputs import Logprobs
from fastdeploy_ops.engine._request import Drawn, Request
from fastdeploy_ops.engine._sampler import Features


class Downloads:
    """Host memory for one batch at a time."""

    def __init__(self) -> None:
        self.tokens, self.top_ids = Download(np.int64), Download(np.int64)
        self.logprob, self.top_logprobs = Download(np.float32), Download(np.float32)


class Draws:
    def __init__(
        self, requests: list[Request], slots: Ints, features: Features, result: VerifyResult, into: Downloads
    ) -> None:
        self.requests, self._slots, self._features, self._downloads = requests, slots, features, into
        self.delay_next_step = features.need_last_tokens
        self._shape = result.accept_tokens.shape
        into.tokens.start(result.accept_tokens)
        if features.logprob_columns:
            into.logprob.start(result.logprob)
        if features.logprob_columns > 1:
            into.top_ids.start(result.top_ids)
            into.top_logprobs.start(result.top_logprobs)

    def wait(self) -> Iterator[Drawn]:
        drawn = self._downloads.tokens.wait().reshape(self._shape).take(self._slots, 0)
        runs = drawn.tolist()
        if drawn.min() < 0:
            runs = [[token for token in run if token >= 0] for run in runs]
        logprobs = self._logprobs(runs) if self._features.logprob_columns else [None] * len(runs)
        return zip(self.requests, runs, logprobs, strict=True)

    def _logprobs(self, runs: list[list[int]]) -> list[list[Logprobs] | None]:
        downloads, likeliest = self._downloads, self._features.logprob_columns - 1
        logprob = downloads.logprob.wait().reshape(self._shape)
        top_ids, top_logprobs = (
            (top.wait() if likeliest else np.zeros(0)).reshape(*self._shape, likeliest)
            for top in (downloads.top_ids, downloads.top_logprobs)
        )

        def of(request: Request, slot: int, run: list[int]) -> list[Logprobs] | None:
            if (count := request.sampling.logprobs) is None:
                return None
            tops = (top[slot, :, :count].tolist() for top in (top_ids, top_logprobs))
            return list(map(as_dict, run, logprob[slot].tolist(), *tops))

        return list(map(of, self.requests, self._slots.tolist(), runs))
