"""From presses, their classes or their names to presses at each ratio."""

import ast
import contextlib
import copy
import hashlib
import inspect
import pkgutil
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from paddle import Tensor

from fastdeploy_ops import presses
from fastdeploy_ops.presses._data import Data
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
    ratio: float | None  # None for a press that has none to set.
    press: presses.Press | None
    variant: str = ""  # A digest of its settings and data, and of a user's code.


def trials(choices: Sequence[Choice], ratios: Sequence[float], folder: Path | None) -> list[Trial]:
    found: dict[tuple[str, float | None], Trial] = {("none", 0.0): Trial("none", 0.0, None)}
    for choice in choices:
        name, press = named_press("--presses", choice, folder)
        with _blaming("--presses", choice):
            variant = hashlib.sha256(b"\0".join(_contents(press))).hexdigest()[:16]
            # Two presses can differ in what their names do not show.
            if any(own.name == name and own.variant != variant for own in found.values()):
                name = f"{name} {variant[:4]}"
            for ratio, own in _at_ratios(press, ratios):
                found[name, ratio] = Trial(name, ratio, own, variant)
    return list(found.values())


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
        for own in press._walk() if isinstance(choice, str) else ():
            if own._is_built_in and getattr(own, "data", True) is None:
                kind = type(own).__name__.removesuffix("Press")
                where = (
                    f"{kind}.safetensors in --data" if option == "--presses" else "data='FILE' in its call"
                )
                raise ValueError(f"expected {where}, since {kind} needs data from `calibrate`, got none")
    return name, press


def _build(node: ast.expr, folder: Path | None) -> Any:
    """A name, or a call of one with literals and other presses."""
    if isinstance(node, ast.List):
        return [_build(item, folder) for item in node.elts]
    call = ast.Call(node, [], []) if isinstance(node, ast.Name | ast.Attribute) else node
    if not isinstance(call, ast.Call):
        return ast.literal_eval(call)
    kind = _class_of(ast.unparse(call.func))
    options = {str(own.arg): _build(own.value, folder) for own in call.keywords}
    file = folder and folder / f"{kind.__name__.removesuffix('Press')}.safetensors"
    if file and "data" in getattr(kind, "__dataclass_fields__", ()) and file.exists():
        options.setdefault("data", file)
    return kind(*(_build(argument, folder) for argument in call.args), **options)


def _class_of(name: str) -> Any:
    if "." not in name:
        known = {own.lower(): own for own in NAMES}
        if (own := known.get(name.lower().removesuffix("press"))) is None:
            raise ValueError(f"expected one of {', '.join(NAMES)}, or module.Class, got {name}")
        return getattr(presses, f"{own}Press")
    try:
        kind = pkgutil.resolve_name(name)
    except (AttributeError, ImportError) as error:
        raise ValueError(
            f"expected module.Class, in the current folder or on Python's path: {error}"
        ) from error
    if not (isinstance(kind, type) and issubclass(kind, presses.Press)):
        raise ValueError(f"expected a subclass of presses.Press, got {kind!r}")
    return kind


def _call_of(value: Any) -> str:
    """As it would be typed, with the settings that are not defaults."""
    if isinstance(value, list):
        return f"[{', '.join(map(_call_of, value))}]"
    if not isinstance(value, presses.Press):
        return repr(value)
    declared = getattr(value, "__dataclass_fields__", {}).values()
    own = [f for f in declared if f.init and f.name in vars(value)]
    shown = [f for f in own if f.name != "data" and repr(vars(value)[f.name]) != repr(f.default)]
    arguments = ", ".join(f"{f.name}={_call_of(vars(value)[f.name])}" for f in shown)
    name = type(value).__name__.removesuffix("Press" if value._is_built_in else "")
    return f"{name}({arguments})" if arguments else name


def _at_ratios(press: Any, ratios: Sequence[float]) -> Iterator[tuple[float | None, presses.Press]]:
    """A press that was given a ratio or a budget of its own keeps it."""
    name = "compression_ratio" if isinstance(press, RatioPress | Wrapper) else _OTHER_RATIOS.get(type(press))
    if name is None or getattr(press, name) or getattr(press, "token_budget", None):
        yield None, copy.copy(press)
    else:
        yield from ((ratio, retargeted(press, **{name: ratio})) for ratio in ratios)


def _contents(value: Any) -> Iterator[bytes]:
    """All that decides what a press does, but the package's own code."""
    if isinstance(value, presses.Press):
        yield from (_code_of(kind) for kind in type(value).__mro__[:-1])
        # SimLayerKV, DuoAttention and DMS note their latest request's ratio.
        yield from _contents({name: own for name, own in vars(value).items() if name != "_latest"})
    elif isinstance(value, Data):
        yield from _contents(value.arrays)
    elif isinstance(value, Mapping | list | tuple):
        for item in (
            sorted(value.items(), key=lambda pair: repr(pair[0])) if isinstance(value, Mapping) else value
        ):
            yield from _contents(item)
    elif isinstance(value, np.ndarray | Tensor):
        yield hashlib.sha256(np.asarray(value).tobytes()).digest() + repr(value.shape).encode()
    elif inspect.isfunction(value):
        yield value.__code__.co_code
        yield from _contents([value.__code__.co_consts, value.__code__.co_names, value.__defaults__])
    else:
        yield re.sub(r" at 0x\w+", "", repr(value)).encode()


def _code_of(kind: type) -> bytes:
    if kind.__module__.startswith(presses.__name__):
        return kind.__name__.encode()
    members = {name: own for name, own in vars(kind).items() if not name.startswith("__")}
    # A class from a notebook has no file.
    file = Path(getattr(inspect.getmodule(kind), "__file__", None) or "")
    return b"\0".join([*_contents(members), file.read_bytes() if file.is_file() else b""])
