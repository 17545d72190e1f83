"""Users name a press as they would write its call, such as "SnapKV(0.5, window_size=32)"."""

import ast
import contextlib
import pkgutil
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from fastdeploy_ops import presses

NAMES = [
    name[:-5] for name in presses.__all__ if name.endswith("Press") and name not in ("Press", "ScorerPress")
]


@contextlib.contextmanager
def blaming(option: str, choice: object) -> Iterator[None]:
    try:
        yield
    except (SyntaxError, TypeError, ValueError) as error:
        raise ValueError(f"{option}: {choice}: {error}") from error


def parse_press(option: str, text: str, folder: Path | None = None) -> tuple[str, presses.Press]:
    """Return the text in a normal form, and its press. `folder` may have the press's data."""
    with blaming(option, text):
        tree = ast.parse(text.strip(), mode="eval").body
        press = checked_kind(_build(tree, folder))
        for part in press._walk():
            if part._is_built_in and getattr(part, "data", True) is None:
                kind = type(part).__name__.removesuffix("Press")
                where = (
                    f"{kind}.safetensors in --data" if option == "--presses" else "data='FILE' in its call"
                )
                raise ValueError(f"expected {where}, since {kind} needs data from `calibrate`, got none")
    return ast.unparse(tree), press


def checked_kind(press: object) -> presses.Press:
    if not isinstance(press, presses.Press):
        raise ValueError(f"expected a press, got {press!r}")
    return press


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
