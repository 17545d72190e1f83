"""This module says in words how FastDeploy's arrays differ from ours. An empty text means they agree."""

from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fastdeploy_ops._upstream.calls import Call, Outcome, as_numbers

# It takes a call as it was before either op ran, FastDeploy's outcome and ours. It returns what differs.
Comparison = Callable[[Call, Outcome, Outcome], dict[str, str]]
# Relative and absolute. Division and the order of sums can change the last bits.
_TOLERANCES = {"float32": (1e-5, 1e-6), "float16": (2e-3, 1e-4), "uint16": (1.6e-2, 1e-4)}


def differs(theirs: NDArray[Any], ours: NDArray[Any]) -> NDArray[np.bool_]:
    if tolerance := _TOLERANCES.get(ours.dtype.name):
        return np.asarray(~np.isclose(as_numbers(ours), as_numbers(theirs), *tolerance, equal_nan=True))
    return np.asarray(ours != theirs)


def difference(theirs: NDArray[Any], ours: NDArray[Any]) -> str:
    if (theirs.dtype, theirs.shape) != (ours.dtype, ours.shape):
        return f"is {theirs.dtype} {list(theirs.shape)}, and ours {ours.dtype} {list(ours.shape)}"
    if theirs.tobytes() == ours.tobytes() or not (places := differs(theirs, ours)).any():
        return ""
    first = tuple(np.argwhere(places)[0].tolist())
    values = f"{as_numbers(theirs)[first]}, and ours {as_numbers(ours)[first]}"
    return f"at {places.sum()} of {places.size} places, first {list(first)}: {values}"


def row_difference(
    theirs: NDArray[Any], ours: NDArray[Any], size: int, tolerance: float, noun: str = "rows"
) -> str:
    """Compare runs of `size` numbers by the distance between two, over their length."""
    if (theirs.dtype, theirs.shape) != (ours.dtype, ours.shape):
        return difference(theirs, ours)
    their_rows, our_rows = (
        as_numbers(array).astype(np.float64).reshape(-1, size) for array in (theirs, ours)
    )
    with np.errstate(all="ignore"):
        errors = np.linalg.norm(their_rows - our_rows, axis=1) / np.linalg.norm(our_rows, axis=1)
    are_equal = np.isclose(their_rows, our_rows, 0, 1e-6, equal_nan=True).all(1)
    if not (wrong := ~(are_equal | (errors <= tolerance))).any():
        return ""
    first = wrong.argmax()
    place = [*map(int, np.unravel_index(first * size, ours.shape))]
    return f"in {wrong.sum()} of {wrong.size} {noun}, first at {place}: by {errors[first]:.0%}"


def differences(theirs: Outcome, ours: Outcome) -> dict[str, str]:
    found = {
        name: difference(theirs[name], array) if name in theirs else "is missing"
        for name, array in ours.items()
    }
    return {name: text for name, text in found.items() if text}


def all_equal(call: Call, theirs: Outcome, ours: Outcome) -> dict[str, str]:
    """In the usual comparison, integers must be equal, and floats equal but for their last bits."""
    return differences(theirs, ours)


def equal_after(trim: Callable[[Outcome], Outcome]) -> Comparison:
    """Compare as `all_equal`, once `trim` has cut from each outcome what FastDeploy leaves uninitialised."""
    return lambda call, theirs, ours: differences(trim(theirs), trim(ours))


def first_rows(outcome: Outcome, count: Any, *names: str) -> Outcome:
    return outcome | {name: outcome[name][: int(count)] for name in names}


def as_text(found: dict[str, str]) -> str:
    return "; ".join(f"'{name}' differs {text}" for name, text in found.items())
