"""From press names on the command line to presses at each ratio."""

import ast
import hashlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from fastdeploy_ops import presses
from fastdeploy_ops.presses._press import RatioPress
from fastdeploy_ops.presses._wrappers import Wrapper

NAMES = [
    name[:-5] for name in presses.__all__ if name.endswith("Press") and name not in ("Press", "ScorerPress")
]
_OTHER_RATIOS = {
    presses.ThinKPress: "key_channel_compression_ratio",
    presses.DuoAttentionPress: "head_compression_ratio",
}


@dataclass(frozen=True)
class Trial:
    name: str
    ratio: float | None  # None for a press that has none to set.
    press: presses.Press | None
    data: str = ""  # A digest of its data, so that new data are not taken for a finished run.


def trials(texts: Sequence[str], ratios: Sequence[float], folder: Path | None) -> Iterator[Trial]:
    yield Trial("none", 0.0, None)
    for text in texts:
        for ratio in dict.fromkeys(ratios):
            try:
                tree = ast.parse(text.strip(), mode="eval").body
                press = _build(tree, folder)
            except (SyntaxError, TypeError, ValueError) as error:
                raise ValueError(f"--presses: {text}: {error}") from error
            is_set = _set_ratio(press, ratio)
            yield Trial(ast.unparse(tree), ratio if is_set else None, press, _digest(press))
            if not is_set:
                break


def _build(node: ast.expr, folder: Path | None) -> Any:
    """A name, or a call of one with literals and other presses."""
    if isinstance(node, ast.List):
        return [_build(item, folder) for item in node.elts]
    call = ast.Call(node, [], []) if isinstance(node, ast.Name) else node
    if not isinstance(call, ast.Call):
        return ast.literal_eval(call)
    known = {name.lower(): name for name in NAMES}
    if (name := known.get(ast.unparse(call.func).lower().removesuffix("press"))) is None:
        raise ValueError(f"expected one of {', '.join(NAMES)}, got {ast.unparse(call.func)}")
    kind = getattr(presses, f"{name}Press")
    options = {str(own.arg): _build(own.value, folder) for own in call.keywords}
    if folder and "data" in kind.__dataclass_fields__ and (file := folder / f"{name}.safetensors").exists():
        options.setdefault("data", file)
    return kind(*(_build(argument, folder) for argument in call.args), **options)


def _set_ratio(press: Any, ratio: float) -> bool:
    """A press that was given a ratio or a budget of its own keeps it."""
    if not isinstance(press, presses.Press):
        raise ValueError(f"--presses: expected a press, got {press!r}")
    name = "compression_ratio" if isinstance(press, RatioPress | Wrapper) else _OTHER_RATIOS.get(type(press))
    if name is None or getattr(press, name) or getattr(press, "token_budget", None):
        return False
    setattr(press, name, ratio)
    return True


def _digest(press: presses.Press) -> str:
    arrays = [
        x for inner in press._walk() for x in getattr(getattr(inner, "data", None), "arrays", {}).values()
    ]
    return hashlib.sha256(b"".join(array.tobytes() for array in arrays)).hexdigest()[:16] if arrays else ""
