"""A press's work on one sequence, and the cache policy that follows from it."""

import enum
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

from fastdeploy_ops._checks import refuse
from fastdeploy_ops.engine._scheduler.policies import CachePolicy, PressedPolicy
from fastdeploy_ops.presses import Context, Press


class Framing(NamedTuple):
    """How the chat template surrounds a context: the tokens before it, and the text after a question."""

    opening: int = 0
    suffix: str = "\n"


class Start(enum.Enum):
    """Where a sequence's press finds its tokens."""

    PREFILL = enum.auto()
    # The context has recorded each layer's inputs, and the press compresses the sequence's fork from them.
    RECORDING = enum.auto()
    # The press has compressed the context, and goes on in the sequence's steps.
    CONTEXT = enum.auto()


@dataclass(frozen=True)
class PressJob:
    """It is plain data. A job without a press records a context's inputs.

    Attributes:
        tokens: Those that the press compresses.
        question_tokens: How many of them, at the end, are a question that steers it.
        reports_kept: The result says which of them stayed.
    """

    press: Press | None
    tokens: list[int]
    framing: Framing
    seed: int
    question_tokens: int = 0
    reports_kept: bool = False
    start: Start = Start.PREFILL


def checked_press(caller: str, argument: str, press: Any, guesses: int = 0) -> Press | None:
    """Return a snapshot, which the caller's later changes do not reach."""
    if not isinstance(press, Press | None):
        refuse(caller, argument, "a press from fastdeploy_ops.presses, or None", press, TypeError)
    if guesses and counts_steps(press):
        refuse(caller, "guesses", f"0, since {type(press).__name__} counts steps", guesses)
    return press.snapshot() if press else None


def counts_steps(press: Press | None) -> bool:
    return press is not None and press.acts_while_decoding


def evicted_in_prefill(press: Press | None, tokens: int) -> int:
    """How many of a prefill's tokens the cache need never have room for."""
    limit = press.prefill_limit(tokens) if press else None
    return 0 if limit is None else max(tokens - limit, 0)


def policy_for(
    job: PressJob, storage: CachePolicy, new_context: Callable[[PressJob], Context]
) -> PressedPolicy:
    """It raises if the press cannot act on these tokens, or on this model."""
    press, tokens, layout = job.press, len(job.tokens), storage.layout
    if press is None:
        return PressedPolicy(layout, storage=storage, pressed_tokens=tokens)
    if job.start is Start.CONTEXT:
        return PressedPolicy(layout, storage=storage, pressed_tokens=0, acts_while_decoding=True)
    context = new_context(job)
    press.check_request(context, tokens)
    passing, staying = press.extra_room(tokens)
    if passing:
        # An extra pass ends with the suffix, whose tokens have a byte or more.
        passing += len(job.framing.suffix.encode())
    return PressedPolicy(
        layout,
        storage=storage,
        pressed_tokens=tokens if job.start is Start.PREFILL else 0,
        read_tokens=press.newest_inputs(context),
        passing_tokens=passing,
        staying_tokens=staying,
        prefill_limit=press.prefill_limit(tokens),
        acts_while_decoding=press.acts_while_decoding,
    )
