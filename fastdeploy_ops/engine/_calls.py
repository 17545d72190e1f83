"""A call that waits for its own requests, while those of other calls share its steps."""

from collections.abc import Iterator, Sequence
from typing import cast

from tqdm import tqdm

from fastdeploy_ops.engine._core import Core
from fastdeploy_ops.engine._outputs import Completion, Delta
from fastdeploy_ops.engine._request import Outbox, Request

_SECONDS_BEFORE_A_BAR = 2


def submit(core: Core, requests: Sequence[Request], always_runs: bool = False) -> None:
    """A request that wants nothing from the model ends at once."""
    for request in requests:
        if not (always_runs or request.limit or request.prompt_logprobs):
            request.cache_bytes = 0, 0
            request.finish("length")
    core.add(request for request in requests if not request.finish_reason)


def first_error(outbox: Outbox) -> Exception | None:
    if {*map(type, outbox)} <= {Delta}:
        return None
    return next(error for error in outbox if isinstance(error, Exception))


def take_deltas(outbox: Outbox, unfinished: dict[int, list[Request]]) -> list[Delta]:
    """Empty the outbox and forget the ids that have ended, or else raise its first error."""
    if error := first_error(outbox):
        outbox.remove(error)
        raise error
    deltas = cast("list[Delta]", list(outbox))
    outbox.clear()
    for index in {delta.index for delta in deltas if delta.completion}:
        if all(request.finish_reason for request in unfinished[index]):
            del unfinished[index]
    return deltas


def stream(
    core: Core, requests: Sequence[Request], outbox: Outbox, always_runs: bool = False
) -> Iterator[Delta]:
    """Steps run as it is consumed. If it is closed or raises, its requests are aborted."""
    unfinished = len(requests)
    try:
        submit(core, requests, always_runs)
        while unfinished:
            with core.lock:
                while not outbox:
                    core.step()
            if isinstance(delta := outbox.popleft(), Exception):
                raise delta
            unfinished -= delta.completion is not None
            yield delta
    finally:
        core.abort(requests)


def completions(deltas: Iterator[Delta], total: int, progress: bool | None) -> list[Completion]:
    """In order of prompt, and then of sample. By default, a long batch shows a bar on a terminal."""
    finished, tokens = {}, 0
    delay = 0 if progress else _SECONDS_BEFORE_A_BAR
    hidden = None if progress is None and total > 1 else not progress
    with tqdm(total=total, unit="completion", delay=delay, disable=hidden, miniters=0, smoothing=0) as bar:
        for delta in deltas:
            if delta.completion:
                finished[delta.index, delta.sample] = delta.completion
            if not bar.disable:
                tokens += len(delta.tokens)
                bar.set_postfix_str(f"{tokens:,} tokens", refresh=False)
                bar.update(delta.completion is not None)
    return [finished[key] for key in sorted(finished)]
