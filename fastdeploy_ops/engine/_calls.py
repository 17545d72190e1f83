"""A call that waits for its requests, while those of other calls share its steps."""

import contextlib
import logging
from collections.abc import Generator, Sequence

from tqdm import tqdm

from fastdeploy_ops.engine._core.core import Core
from fastdeploy_ops.engine._core.request import Request
from fastdeploy_ops.engine._outputs import Completion, Delta

_SECONDS_BEFORE_A_BAR = 2
_logger = logging.getLogger("fastdeploy_ops.engine")


def stream(core: Core, requests: Sequence[Request]) -> Generator[Delta, None, None]:
    """Steps run as it is consumed. If it is closed or raises, its requests are aborted.

    A request that fails does not cost the others their output, so an error is raised only if all have failed.
    """
    if not requests:
        return
    outbox, unfinished = requests[0].outbox, len(requests)
    failures: list[tuple[int, BaseException]] = []
    try:
        core.add(requests)
        while unfinished:
            if not (deltas := outbox.take(core.last_commit, {})):
                core.step()
            for delta in deltas:
                if delta.completion:
                    unfinished -= 1
                    if delta.completion.error:
                        failures.append((delta.index, delta.completion.error))
                    if len(failures) == len(requests):
                        raise failures[0][1]
                yield delta
    finally:
        if unfinished:
            core.abort(requests)
    if failures:
        index, error = failures[0]
        message = "%s: %d of %d requests failed. The first was %s."
        _logger.error(
            message, outbox.caller, len(failures), len(requests), outbox.name(index), exc_info=error
        )


def completions(core: Core, requests: Sequence[Request], progress: bool | None = False) -> list[Completion]:
    """They are in order of prompt, and then of sample. With None, a long batch shows a bar on a terminal."""
    finished, tokens, total = {}, 0, len(requests)
    delay = 0 if progress else _SECONDS_BEFORE_A_BAR
    hidden = None if progress is None and total > 1 else not progress
    with (
        contextlib.closing(stream(core, requests)) as deltas,
        tqdm(total=total, unit="completion", delay=delay, disable=hidden, miniters=0, smoothing=0) as bar,
    ):
        for delta in deltas:
            if delta.completion:
                finished[delta.index, delta.sample] = delta.completion
            if not bar.disable:
                tokens += len(delta.tokens)
                bar.set_postfix_str(f"{tokens:,} tokens", refresh=False)
                bar.update(delta.completion is not None)
    return [finished[key] for key in sorted(finished)]
