"""A call that shadow mode found a mismatch in, as a file that can be run again without FastDeploy."""

import json
import os
import zipfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import paddle
from paddle import Tensor

from fastdeploy_ops._drop_in.attention_comparison import differences_in_call
from fastdeploy_ops._drop_in.comparison import Outcome, arrays_of, as_float8, run_on_copies
from fastdeploy_ops._forms import Form, names_of
from fastdeploy_ops._library import declarations

FORMAT_VERSION = 1


def dump(folder: Path, number: int, form: Form, values: Sequence[Any], theirs: Outcome) -> Path:
    named = dict(zip(names_of(form), values, strict=True))
    call = {
        "format_version": FORMAT_VERSION,
        "form": form["entry"],
        "on_gpu": [
            name for name, value in named.items() if isinstance(value, Tensor) and value.place.is_gpu_place()
        ],
        "others": {name: value for name, value in named.items() if not isinstance(value, Tensor)},
    }
    arrays = {f"given/{name}": array for name, array in arrays_of(form, values).items()}
    arrays |= {f"theirs/{name}": array for name, array in theirs.items()}
    arrays["call"] = np.array(json.dumps(call, default=lambda value: np.asarray(value).tolist()))
    folder.mkdir(parents=True, exist_ok=True)
    path = folder / f"{form['name']}-{os.getpid()}-{number}.npz"
    np.savez_compressed(path, **arrays)  # type: ignore[arg-type]
    return path


def replay(path: Path) -> dict[str, str]:
    """Runs our op on the saved arguments. Returns how each tensor differs from FastDeploy's saved outcome."""
    try:
        arrays = dict(np.load(path))
        call = json.loads(arrays["call"].item())
    except (EOFError, KeyError, TypeError, ValueError, zipfile.BadZipFile) as error:
        raise ValueError(f"{path}: expected a call that shadow mode saved, got {error!r}") from None
    if call["format_version"] != FORMAT_VERSION:
        raise ValueError(f"{path}: expected format version {FORMAT_VERSION}, got {call['format_version']}")
    form = declarations()[call["form"]]

    def value_of(param: dict[str, Any]) -> Any:
        if (name := param["name"]) in call["others"]:
            return call["others"][name]
        place = paddle.get_device() if name in call["on_gpu"] else "cpu"
        if param["dtype"] == "float8_e4m3fn":
            return as_float8(paddle.to_tensor(arrays[f"given/{name}"].view(np.uint8), place=place))
        return paddle.to_tensor(arrays[f"given/{name}"], place=place)

    theirs = {
        name.removeprefix("theirs/"): array for name, array in arrays.items() if name.startswith("theirs/")
    }
    values = list(map(value_of, form["params"]))
    return differences_in_call(form, values, theirs, run_on_copies(form, values))
