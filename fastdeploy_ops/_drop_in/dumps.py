"""A call that shadow mode found a mismatch in, as a file that can be run again without FastDeploy."""

import json
import os
import zipfile
from pathlib import Path
from typing import Any

import numpy as np
import paddle
from paddle import Tensor

from fastdeploy_ops._upstream.calls import Call, Outcome, arrays_of, as_float8, run_on_copies
from fastdeploy_ops._upstream.form import Form
from fastdeploy_ops._upstream.records import RECORDS

FORMAT_VERSION = 1


def dump(folder: Path, number: int, form: Form, named: Call, theirs: Outcome) -> Path:
    call = {
        "format_version": FORMAT_VERSION,
        "form": form.entry,
        "on_gpu": [
            name for name, value in named.items() if isinstance(value, Tensor) and value.place.is_gpu_place()
        ],
        "others": {name: value for name, value in named.items() if not isinstance(value, Tensor)},
    }
    arrays = {f"given/{name}": array for name, array in arrays_of(named).items()}
    arrays |= {f"theirs/{name}": array for name, array in theirs.items()}
    arrays["call"] = np.array(json.dumps(call, default=lambda value: np.asarray(value).tolist()))
    folder.mkdir(parents=True, exist_ok=True)
    path = folder / f"{form.op}-{os.getpid()}-{number}.npz"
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
    op, _, label = call["form"].partition("__")
    record = RECORDS[op]
    form = record.form(label)
    dtypes = {param["name"]: param["dtype"] for param in (form.declaration or {}).get("params", ())}

    def value_of(name: str) -> Any:
        if name in call["others"]:
            return call["others"][name]
        place = paddle.get_device() if name in call["on_gpu"] else "cpu"
        if dtypes.get(name) == "float8_e4m3fn":
            return as_float8(paddle.to_tensor(arrays[f"given/{name}"].view(np.uint8), place=place))
        return paddle.to_tensor(arrays[f"given/{name}"], place=place)

    theirs = {
        name.removeprefix("theirs/"): array for name, array in arrays.items() if name.startswith("theirs/")
    }
    given = {name: value_of(name) for name in form.parameters}
    return record.compare(given, theirs, run_on_copies(form, given, record.weights))
