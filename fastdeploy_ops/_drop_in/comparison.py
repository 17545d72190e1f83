"""Runs one of our forms on copies of a call's arguments, and compares the outcome with FastDeploy's."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import paddle
from numpy.typing import ArrayLike, NDArray
from paddle import Tensor
from paddle.base.data_feeder import convert_dtype

from fastdeploy_ops._drop_in.upstream import PLAN_OP
from fastdeploy_ops._forms import Form, names_of
from fastdeploy_ops._library import library

# By name: the results, and the tensors among the arguments.
Outcome = dict[str, NDArray[Any]]
# Relative and absolute. Division and the order of sums can change the last bits.
_TOLERANCES = {"float32": (1e-5, 1e-6), "float16": (2e-3, 1e-4), "uint16": (1.6e-2, 1e-4)}
# No op writes them, and they can take gigabytes. So they are neither copied nor compared.
_WEIGHTS = ("up_gate_proj_weight", "down_proj_weight")


@dataclass(frozen=True)
class Mismatch:
    kind: str  # What differs. Mismatches of one kind are detailed once.
    detail: str
    documented: str = ""


def numpy_dtype(tensor: Tensor) -> str:
    """Paddle takes bfloat16 as uint16."""
    return "uint16" if tensor.dtype == paddle.bfloat16 else str(convert_dtype(tensor.dtype))


def as_float8(codes: Tensor) -> Tensor:
    """Paddle makes no fp8 tensor from an array, and Paddle 2 has no such dtype."""
    return codes.view(paddle.float8_e4m3fn) if hasattr(paddle, "float8_e4m3fn") else codes


def tensor_like(real: Tensor, values: ArrayLike, place: Any) -> Tensor:
    """In the dtype of `real`. For fp8, the values are its codes."""
    if (dtype := numpy_dtype(real)) == "float8_e4m3fn":
        return as_float8(paddle.to_tensor(np.asarray(values, np.uint8), place=place))
    if dtype == "uint16":
        values = np.asarray(values, np.float32).view(np.uint32) >> 16
    return paddle.to_tensor(np.asarray(values).astype(dtype), place=place)


def copied(values: Sequence[Any], names: Sequence[str] = ()) -> list[Any]:
    """A tensor that is passed twice stays one tensor."""
    twins: dict[Any, Tensor] = {}

    def twin(value: Any) -> Any:
        if not isinstance(value, Tensor) or 0 in value.shape:
            return value
        key = value.data_ptr(), tuple(value.shape), tuple(value.strides), value.dtype
        if key not in twins:
            # Paddle 2 copies a view with gaps wrongly on some GPUs.
            source = value if value.is_contiguous() else paddle.to_tensor(value.numpy().copy(), place="cpu")
            twins[key] = source._copy_to(value.place, True)
        return twins[key]

    shared = {i for i, name in enumerate(names) if name in _WEIGHTS}
    return [value if i in shared else twin(value) for i, value in enumerate(values)]


def arrays_of(form: Form, values: Sequence[Any], but: Sequence[str] = ()) -> Outcome:
    named = zip(names_of(form), values, strict=True)
    return {name: value.numpy() for name, value in named if isinstance(value, Tensor) and name not in but}


def outcome_of(form: Form, values: Sequence[Any], returned: Any) -> Outcome:
    """Leaves out what FastDeploy leaves uninitialised."""
    results = [] if returned is None else returned if isinstance(returned, list | tuple) else [returned]
    outcome = {own["name"]: result.numpy() for own, result in zip(form["results"], results, strict=False)}
    outcome |= arrays_of(form, values, but=_WEIGHTS)
    if form["family"] == "quantization" and "codes" in outcome and outcome["codes"].size:
        # DeepGEMM reads the scales by their address.
        sizes = zip(results[1].shape, results[1].strides, strict=True)
        outcome["strides of scales"] = np.array([stride for size, stride in sizes if size > 1], np.int64)

    def keep(count: Any, *names: str) -> None:
        outcome.update({name: outcome[name][: int(count)] for name in names})

    if form["entry"].startswith("eagle_get") and "output_token_num" in outcome:
        keep(outcome["output_token_num"].item(), "out")
    elif form["name"] == "speculate_pre_process":
        keep(outcome["seq_len"].sum(), "ids_remove_padding", "batch_id_per_token")
        keep(outcome["real_output_token_num"].item(), "batch_id_per_token_output")
    elif form["name"] == "build_sampling_params":
        rows = outcome["cu_seqlens_q_output"].ravel()[len(outcome["seq_lens_this_time"])]
        keep(rows, "top_p_padding", "top_k_padding", "topp_seed")
    elif form["name"] == PLAN_OP:
        keep(6, "max_len_tensor_cpu")
        keep(0, "decoder_chunk_size_device")
        for name, count in (("decoder", "cpu"), ("encoder", "x_cpu"), ("kv", "x_cpu")):
            keep(
                outcome[f"{name}_num_blocks_{count}"].item(),
                f"{name}_batch_ids",
                f"{name}_tile_ids_per_batch",
            )
    return outcome


def run_on_copies(form: Form, values: Sequence[Any]) -> Outcome:
    copies = copied(values, names_of(form))
    return outcome_of(form, copies, getattr(library(), form["entry"])(*copies))


def as_numbers(array: NDArray[Any]) -> NDArray[Any]:
    """Paddle gives bfloat16 as uint16."""
    return (array.astype(np.uint32) << 16).view(np.float32) if array.dtype == np.uint16 else array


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
    """For runs of `size` numbers: the distance between two, over their length."""
    if (theirs.dtype, theirs.shape) != (ours.dtype, ours.shape):
        return difference(theirs, ours)
    their_rows, our_rows = (as_numbers(own).astype(np.float64).reshape(-1, size) for own in (theirs, ours))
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
        name: difference(theirs[name], own) if name in theirs else "is missing" for name, own in ours.items()
    }
    return {name: text for name, text in found.items() if text}
