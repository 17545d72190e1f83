"""Shadow mode: FastDeploy's op serves, and ours is compared with it on copies of the arguments."""

import atexit
import dataclasses
import functools
import logging
import threading
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import paddle
from numpy.typing import NDArray
from paddle import Tensor

from fastdeploy_ops._dispatch import op
from fastdeploy_ops._drop_in.upstream import OPS
from fastdeploy_ops._forms import choose_form
from fastdeploy_ops._library import library

_REPORT_SECONDS = 60
# Relative and absolute. Division and the order of sums can change the last bits.
_TOLERANCES = {"float32": (1e-5, 1e-6), "float16": (2e-3, 1e-4), "uint16": (1.6e-2, 1e-4)}
_log = logging.getLogger("fastdeploy_ops")


@dataclasses.dataclass
class Tally:
    calls: int = 0
    mismatches: int = 0
    skipped: int = 0
    first_mismatch: str = ""
    documented_difference: str = ""


class _Report:
    def __init__(self) -> None:
        self.tallies: dict[str, Tally] = {}
        self.lock = threading.Lock()
        self._logged = time.monotonic()

    def count(self, name: str, mismatch: str = "", skipped: bool = False) -> None:
        with self.lock:
            if not self.tallies:
                atexit.register(self.log)
            tally = self.tallies.setdefault(name, Tally(documented_difference=OPS[name].difference))
            tally.calls += not skipped
            tally.skipped += skipped
            tally.mismatches += bool(mismatch)
            if mismatch and not tally.first_mismatch:
                tally.first_mismatch = mismatch
                _log.warning("fastdeploy-ops shadow: %s differs%s: %s", name, _label(tally), mismatch)
        # Workers are often killed, and then log nothing at exit.
        if time.monotonic() - self._logged > _REPORT_SECONDS:
            self.log()

    def log(self) -> None:
        with self.lock:
            self._logged = time.monotonic()
            parts = [
                f"{name} {own.calls} calls, {own.mismatches} mismatches{_label(own) * bool(own.mismatches)}"
                + f", {own.skipped} skipped" * bool(own.skipped)
                for name, own in sorted(self.tallies.items())
            ]
        _log.warning("fastdeploy-ops shadow: %s", "; ".join(parts))


_report = _Report()


def shadow_report() -> dict[str, dict[str, Any]]:
    """For each op that this process has shadowed: its calls, mismatches and skipped calls, so far."""
    with _report.lock:
        return {name: dataclasses.asdict(tally) for name, tally in _report.tallies.items()}


def _label(tally: Tally) -> str:
    difference = tally.documented_difference
    return f" (documented difference: {difference})" if difference else " (not documented)"


def is_shadow(function: Any) -> bool:
    return getattr(function, "__module__", None) == __name__


def shadowed(name: str, theirs: Callable[..., Any]) -> Callable[..., Any]:
    def shadow(*arguments: Any, **keywords: Any) -> Any:
        tensors = [value for value in (*arguments, *keywords.values()) if isinstance(value, Tensor)]
        # A comparison waits for the GPU, which neither kind of graph allows.
        if not paddle.in_dynamic_mode() or any(_has_data(x) and library().is_capturing(x) for x in tensors):
            _report.count(name, skipped=True)
            return theirs(*arguments, **keywords)
        try:
            differences = _run_ours(name, arguments, keywords)
        except Exception as error:  # Nothing of ours may disturb the server.
            _report.count(name, f"ours raised {error!r}")
            return theirs(*arguments, **keywords)
        served = theirs(*arguments, **keywords)
        try:
            _report.count(name, next(differences(served), ""))
        except Exception as error:
            _report.count(name, f"the comparison raised {error!r}")
        return served

    shadow.__name__ = shadow.__qualname__ = name
    return op(shadow)


def _has_data(tensor: Tensor) -> bool:
    return 0 not in tensor.shape


def _run_ours(
    name: str, arguments: Sequence[Any], keywords: Mapping[str, Any]
) -> Callable[[Any], Iterator[str]]:
    """Returns what compares the outcome with that of FastDeploy's op."""
    form, values = choose_form(name, arguments, keywords)
    twins: dict[Any, Tensor] = {}

    def twin(value: Any) -> Any:
        if not isinstance(value, Tensor) or not _has_data(value):
            return value
        # A tensor that is passed twice stays one tensor.
        key = value.data_ptr(), tuple(value.shape), tuple(value.strides), value.dtype
        if key not in twins:
            twins[key] = value._copy_to(value.place, True)
        return twins[key]

    copies = list(map(twin, values))
    returned = getattr(library(), form["entry"])(*copies)
    return functools.partial(_differences, form, values, copies, _as_list(returned))


def _differences(
    form: Mapping[str, Any], values: Sequence[Any], copies: Sequence[Any], ours: list[Any], served: Any
) -> Iterator[str]:
    names = [result["name"] for result in form["results"]]
    theirs = _as_list(served)
    if len(theirs) < len(names):
        yield f"{len(theirs)} results, and ours has {len(names)}"
    if form["entry"].endswith("__padded"):  # Rows past the count are uninitialised.
        theirs[0], ours[0] = (rows[: int(count.numpy().item())] for rows, count in (theirs[:2], ours[:2]))
    params = [param["name"] for param in form["params"]]
    for name, their, our in (
        *zip(names, theirs, ours, strict=False),
        *zip(params, values, copies, strict=True),
    ):
        if (
            isinstance(our, Tensor)
            and their is not our
            and (problem := _difference(their.numpy(), our.numpy()))
        ):
            yield f"'{name}' {problem}"


def _difference(theirs: NDArray[Any], ours: NDArray[Any]) -> str:
    if (theirs.dtype, theirs.shape) != (ours.dtype, ours.shape):
        return f"is {theirs.dtype} {list(theirs.shape)}, and ours {ours.dtype} {list(ours.shape)}"
    if theirs.tobytes() == ours.tobytes():
        return ""
    tolerance = _TOLERANCES.get(ours.dtype.name)
    if ours.dtype == np.uint16:  # Paddle's bfloat16.
        theirs, ours = ((bits.astype(np.uint32) << 16).view(np.float32) for bits in (theirs, ours))
    differs = ~np.isclose(ours, theirs, *tolerance, equal_nan=True) if tolerance else ours != theirs
    if not differs.any():
        return ""
    first = tuple(np.argwhere(differs)[0].tolist())
    places = f"{differs.sum()} of {differs.size} places"
    return f"at {places}, first {list(first)}: {theirs[first]}, and ours {ours[first]}"


def _as_list(returned: Any) -> list[Any]:
    return [] if returned is None else list(returned) if isinstance(returned, list | tuple) else [returned]
