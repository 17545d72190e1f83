"""A trial is a press at one ratio. Users give presses as objects, classes or names."""

import ast
import contextlib
import copy
import functools
import inspect
import pkgutil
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
from fastdeploy_ops.presses._scorer import RatioPress
from fastdeploy_ops.presses._wrappers import Wrapper, retargeted

NAMES = [
    name[:-5] for name in presses.__all__ if name.endswith("Press") and name not in ("Press", "ScorerPress")
]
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
        name, press = named_press("--presses", choice, folder)
        label = _unused_label(name, {trial.label for trial in found})
        variant = _variant_of(press, label)
        if any((trial.name, trial.variant) == (name, variant) for trial in found):
            continue
        with _blaming("--presses", choice):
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


@contextlib.contextmanager
def _blaming(option: str, choice: Choice) -> Iterator[None]:
    try:
        yield
    except (SyntaxError, TypeError, ValueError) as error:
        raise ValueError(f"{option}: {choice}: {error}") from error


def named_press(option: str, choice: Choice, folder: Path | None) -> tuple[str, presses.Press]:
    with _blaming(option, choice):
        if isinstance(choice, str):
            tree = ast.parse(choice.strip(), mode="eval").body
            name, press = ast.unparse(tree), _build(tree, folder)
        else:
            press = choice() if isinstance(choice, type) else choice
            name = _call_of(press)
        if not isinstance(press, presses.Press):
            raise ValueError(f"expected a press, got {press!r}")
        for part in press._walk() if isinstance(choice, str) else ():
            if part._is_built_in and getattr(part, "data", True) is None:
                kind = type(part).__name__.removesuffix("Press")
                where = (
                    f"{kind}.safetensors in --data" if option == "--presses" else "data='FILE' in its call"
                )
                raise ValueError(f"expected {where}, since {kind} needs data from `calibrate`, got none")
    return name, press


def _build(node: ast.expr, folder: Path | None) -> Any:
    """Evaluate a name, or a call of one with literals and other presses."""
    if isinstance(node, ast.List):
        return [_build(item, folder) for item in node.elts]
    call = ast.Call(node, [], []) if isinstance(node, ast.Name | ast.Attribute) else node
    if not isinstance(call, ast.Call):
        return ast.literal_eval(call)
    kind = _class_of(ast.unparse(call.func))
    options = {str(keyword.arg): _build(keyword.value, folder) for keyword in call.keywords}
    file = folder and folder / f"{kind.__name__.removesuffix('Press')}.safetensors"
    if file and "data" in getattr(kind, "__dataclass_fields__", ()) and file.exists():
        options.setdefault("data", file)
    return kind(*(_build(argument, folder) for argument in call.args), **options)


def _class_of(name: str) -> Any:
    if "." not in name:
        known = {spelling.lower(): spelling for spelling in NAMES}
        if (spelling := known.get(name.lower().removesuffix("press"))) is None:
            raise ValueError(f"expected one of {', '.join(NAMES)}, or module.Class, got {name}")
        return getattr(presses, f"{spelling}Press")
    try:
        kind = pkgutil.resolve_name(name)
    except (AttributeError, ImportError) as error:
        raise ValueError(
            f"expected module.Class, in the current folder or on Python's path: {error}"
        ) from error
    if not (isinstance(kind, type) and issubclass(kind, presses.Press)):
        raise ValueError(f"expected a subclass of presses.Press, got {kind!r}")
    return kind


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
