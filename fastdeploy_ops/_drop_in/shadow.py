"""Shadow mode: FastDeploy's op serves, and ours is compared with it on copies of the arguments."""

from collections.abc import Callable, Sequence
from typing import Any

from fastdeploy_ops._dispatch import op
from fastdeploy_ops._drop_in import dumps, shadow_draws
from fastdeploy_ops._drop_in.attention_calls import narrowed
from fastdeploy_ops._drop_in.attention_comparison import differences_in_call
from fastdeploy_ops._drop_in.comparison import (
    Mismatch,
    Outcome,
    copied,
    outcome_of,
    run_on_copies,
)
from fastdeploy_ops._drop_in.documented import Call, documented_difference
from fastdeploy_ops._drop_in.installed import standing_in_for
from fastdeploy_ops._drop_in.meaning import Meaning, is_in_graph
from fastdeploy_ops._drop_in.report import log
from fastdeploy_ops._drop_in.settings import Settings
from fastdeploy_ops._drop_in.shadow_report import findings
from fastdeploy_ops._forms import Form, in_order, names_of


def _raised(who: str, error: Exception) -> Mismatch:
    return Mismatch(f"{who} raised {type(error).__name__}", f"{who} raised {error!r}")


def _is_due(name: str, settings: Settings, values: Sequence[Any]) -> bool:
    """A comparison waits for the GPU, which neither kind of graph allows."""
    if findings.is_due(name, settings.shadow_every) and not is_in_graph(values):
        return True
    findings.skip(name)
    return False


def compare(name: str, settings: Settings, values: Sequence[Any], check: Callable[[], str]) -> None:
    """For a sampler. `check` counts its own finding, or else returns why it has none."""
    if not _is_due(name, settings, values):
        return
    try:
        if check():
            findings.skip(name)
    except Exception as error:  # Nothing of ours may disturb the server.
        findings.count(name, _raised("ours", error))


def _mismatch(call: Call) -> Mismatch | None:
    if call.form["name"] == "rejection_top_p_sampling":
        return shadow_draws.rejection_mismatch(call.ours, call.ours[call.form["results"][0]["name"]])
    if not (found := differences_in_call(call.form, call.values, call.theirs, call.ours)):
        return None
    detail = "; ".join(f"'{name}' {text}" for name, text in found.items())
    return Mismatch(", ".join(found), detail, documented_difference(call))


def _saver(settings: Settings, form: Form, values: Sequence[Any], theirs: Outcome) -> Callable[[int], str]:
    def save(number: int) -> str:
        try:
            return (
                str(dumps.dump(settings.dump_folder, number, form, values, theirs))
                if settings.dump_folder
                else ""
            )
        except Exception as error:
            return f"not saved, {error!r}"

    return save


def shadowed(meaning: Meaning, settings: Settings) -> Callable[..., Any]:
    name, theirs = meaning.op, meaning.theirs

    def shadow(*arguments: Any, **keywords: Any) -> Any:
        given = [*arguments, *keywords.values()]
        if meaning.left_because or not _is_due(name, settings, given):
            return theirs(*arguments, **keywords)
        meaning.settle_for(given)
        if (form := meaning.form) is None:
            log.warning("fastdeploy-ops: %s is left alone: %s.", name, meaning.left_because or "no tensors")
            return theirs(*arguments, **keywords)
        try:
            values = in_order(form, arguments, keywords)
            before = copied(narrowed(form, values), names_of(form))
        except Exception as error:  # Nothing of ours may disturb the server.
            findings.count(name, _raised("ours", error))
            return theirs(*arguments, **keywords)

        served = theirs(*arguments, **keywords)
        outcome: Outcome = {}
        who = "reading their outcome"
        try:
            outcome = outcome_of(form, narrowed(form, values), served)
            who = "ours"
            ours = run_on_copies(form, before)
            who = "the comparison"
            mismatch = _mismatch(Call(form, before, outcome, ours))
        except Exception as error:
            mismatch = _raised(who, error)
        findings.count(name, mismatch, _saver(settings, form, before, outcome))
        return served

    return op(standing_in_for(theirs, shadow, name))
