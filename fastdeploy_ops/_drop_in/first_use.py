"""Ours serves a configuration only once a trial has shown that it agrees with FastDeploy's there."""

from collections.abc import Callable, Hashable, Sequence
from typing import Any, Protocol

from fastdeploy_ops._dispatch import op
from fastdeploy_ops._drop_in.installed import standing_in_for
from fastdeploy_ops._drop_in.meaning import is_in_graph
from fastdeploy_ops._drop_in.report import Tally, log

Function = Callable[..., Any]
_AGREED = "agreed"


class RefusedError(Exception):
    """Our op does not take the configuration. The cause is its error."""


class Trials(Protocol):
    """The first two methods run on every call."""

    def values_of(self, arguments: tuple[Any, ...], keywords: dict[str, Any]) -> Sequence[Any]: ...

    def key_of(self, values: Sequence[Any]) -> Hashable:
        """Tells calls apart by all that chooses FastDeploy's kernels."""

    def describe(self, values: Sequence[Any]) -> str: ...

    def mismatch(self, values: Sequence[Any]) -> str:
        """Runs both on private tensors. Returns how they differ, if at all."""


class NamedTrials:
    """For an op whose arguments all have names, and no defaults."""

    def __init__(self, names: list[str]) -> None:
        self._names = names

    def values_of(self, arguments: tuple[Any, ...], keywords: dict[str, Any]) -> Sequence[Any]:
        later = self._names[len(arguments) :]
        if len(arguments) > len(self._names) or keywords.keys() != {*later}:
            raise TypeError
        return (*arguments, *(keywords[name] for name in later)) if later else arguments


def after_trial(
    name: str, theirs: Function, serve: Function, trials: Trials, tally: Tally, is_strict: bool
) -> Function:
    # For each configuration: _AGREED, why FastDeploy keeps it, or the error with which ours refuses it.
    verdicts: dict[Hashable, str | BaseException | None] = {}

    def swap(*arguments: Any, **keywords: Any) -> Any:
        try:
            values = trials.values_of(arguments, keywords)
            key = trials.key_of(values)
            verdict = verdicts.get(key)
        except (AttributeError, IndexError, TypeError):
            return serve(*arguments, **keywords)  # Ours refuses it too, and says why.
        if verdict is None and not is_in_graph(values):
            verdict = verdicts[key] = judge(values)
        if verdict is _AGREED:
            return serve(*arguments, **keywords)
        if not isinstance(verdict, Exception):
            tally.delegate(str(verdict or "not compared yet"))
        elif is_strict:
            raise type(verdict)(*verdict.args)
        else:
            tally.pass_back(name, verdict)
        return theirs(*arguments, **keywords)

    def judge(values: Sequence[Any]) -> str | BaseException | None:
        try:
            if not (why := trials.mismatch(values)):
                return _AGREED
        except RefusedError as refusal:
            return refusal.__cause__ and refusal.__cause__.with_traceback(None)
        except Exception as error:
            why = f"the trial raised {error!r}"
        log.warning(
            "fastdeploy-ops: FastDeploy's %s keeps the configuration (%s): %s.",
            name,
            trials.describe(values),
            why,
        )
        return "failed its trial"

    return op(standing_in_for(theirs, swap, name))


def tried(ours: Callable[[], Any]) -> Any:
    try:
        return ours()
    except (TypeError, ValueError) as error:
        raise RefusedError from error


def as_text(differences: dict[str, str]) -> str:
    return "; ".join(f"'{name}' differs {text}" for name, text in differences.items())
