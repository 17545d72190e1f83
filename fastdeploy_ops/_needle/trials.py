"""A trial is a press at one ratio. Users give presses as objects, classes or names."""

import copy
import functools
import inspect
import sys
import uuid
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from enum import Enum
from numbers import Number
from pathlib import Path
from typing import Any

import numpy as np

from fastdeploy_ops import presses
from fastdeploy_ops._needle.fingerprint import NoFingerprint, fingerprint
from fastdeploy_ops._needle.text import printable
from fastdeploy_ops.presses._naming import blaming, checked_kind, parse_press
from fastdeploy_ops.presses._scorer import RatioPress
from fastdeploy_ops.presses._wrappers import Wrapper, retargeted

_OTHER_RATIOS = {
    presses.ThinKPress: "key_channel_compression_ratio",
    presses.DuoAttentionPress: "head_compression_ratio",
}
Choice = str | presses.Press | type[presses.Press]


@dataclass(frozen=True)
class Trial:
    name: str
    label: str  # This is the name, with a number if an earlier press has it too.
    ratio: float | None  # It is None for a press that has none to set.
    press: presses.Press | None
    variant: str = ""  # This is the press's fingerprint, taken before anything runs.


def trials(choices: Sequence[Choice], ratios: Sequence[float], folder: Path | None) -> list[Trial]:
    found = [Trial("none", "none", 0.0, None)]
    for choice in choices:
        name, press = _named_press(choice, folder)
        label = _unused_label(name, {trial.label for trial in found})
        variant = _variant_of(press, label)
        if any((trial.name, trial.variant) == (name, variant) for trial in found):
            continue
        with blaming("--presses", choice):
            found += [
                Trial(name, label, *pair, variant) for pair in _at_ratios(press, [*dict.fromkeys(ratios)])
            ]
    return found


def _unused_label(name: str, used: set[str]) -> str:
    """Two presses can differ in what their names do not show."""
    label, number = printable(name), 1
    while label in used:
        number += 1
        label = f"{printable(name)} ({number})"
    return label


def _variant_of(press: presses.Press, label: str) -> str:
    try:
        return fingerprint(press)
    except NoFingerprint as error:
        print(
            f"needle cannot tell if {label} has changed, so it runs in full: {printable(str(error))}",
            file=sys.stderr,
        )
        return uuid.uuid4().hex[:16]


def _named_press(choice: Choice, folder: Path | None) -> tuple[str, presses.Press]:
    if isinstance(choice, str):
        return parse_press("--presses", choice, folder)
    with blaming("--presses", choice):
        press = checked_kind(choice() if isinstance(choice, type) else choice)
    return _call_of(press), press


def _call_of(value: Any, outer: tuple[int, ...] = ()) -> str:
    """Write a press as it would be typed, without its defaults. `outer` has the ids of its containers.

    Other objects show only their type, since a repr can hold an address, which would differ on resuming.
    """
    if id(value) in outer:
        return "..."
    show = functools.partial(_call_of, outer=(*outer, id(value)))
    if isinstance(value, list | tuple):
        items = ", ".join(map(show, value))
        return f"[{items}]" if isinstance(value, list) else f"({items})"
    if isinstance(value, dict):
        return "{" + ", ".join(f"{show(key)}: {show(item)}" for key, item in value.items()) + "}"
    if isinstance(value, str | Number | np.bool_ | Path | Enum | None):
        return repr(value)
    if not isinstance(value, presses.Press):
        return value.__name__ if inspect.isroutine(value) or inspect.isclass(value) else type(value).__name__
    arguments = []
    for field in getattr(value, "__dataclass_fields__", {}).values():
        if field.init and field.name != "data" and field.name in vars(value):
            shown = show(vars(value)[field.name])
            if shown != show(field.default):
                arguments.append(f"{field.name}={shown}")
    name = type(value).__name__.removesuffix("Press" if value._is_built_in else "")
    return f"{name}({', '.join(arguments)})" if arguments else name


def _at_ratios(press: Any, ratios: Sequence[float]) -> Iterator[tuple[float | None, presses.Press]]:
    """A press that was given a ratio or a budget keeps it."""
    name = "compression_ratio" if isinstance(press, RatioPress | Wrapper) else _OTHER_RATIOS.get(type(press))
    if name is None or getattr(press, name) or getattr(press, "token_budget", None):
        yield None, copy.copy(press)
    else:
        yield from ((ratio, retargeted(press, **{name: ratio})) for ratio in ratios)
