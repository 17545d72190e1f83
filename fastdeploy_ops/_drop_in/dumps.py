"""A dump stores a call that shadow mode found a mismatch in, to run it again without FastDeploy."""

import json
import os
import zipfile
import zlib
from pathlib import Path
from typing import Any

import numpy as np
import paddle
from paddle import Tensor

from fastdeploy_ops._drop_in.dump_migrations import MIGRATIONS, Migration, completed
from fastdeploy_ops._drop_in.report import log
from fastdeploy_ops._library import entries_of
from fastdeploy_ops._upstream.calls import Call, Outcome, arrays_of, as_float8, run_on_copies
from fastdeploy_ops._upstream.form import Form
from fastdeploy_ops._upstream.record import OpRecord
from fastdeploy_ops._upstream.records import RECORDS

FORMAT_VERSION = 2
_FIELDS = {"format_version": int, "form": str, "on_gpu": list, "others": dict}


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


def _read(path: Path) -> tuple[dict[str, Any], Outcome, Outcome]:
    """Return the call's description, its tensors, and FastDeploy's outcome."""
    try:
        with np.load(path) as file:
            arrays = dict(file)
        call = dict(json.loads(arrays["call"].item()))
    except (
        EOFError,
        KeyError,
        NotImplementedError,
        TypeError,
        ValueError,
        zipfile.BadZipFile,
        zlib.error,
    ) as error:
        raise ValueError(f"expected a call that shadow mode saved, got {error!r}") from None
    if call.get("format_version") not in range(1, FORMAT_VERSION + 1):
        raise ValueError(
            f"expected a format version up to {FORMAT_VERSION}, got {call.get('format_version')!r}"
        )
    for name, kind in _FIELDS.items():
        if not isinstance(call.get(name), kind):
            raise ValueError(f"the call's {name!r}: expected a {kind.__name__}, got {call.get(name)!r}")

    def part(prefix: str) -> Outcome:
        return {name.removeprefix(prefix): arrays[name] for name in arrays if name.startswith(prefix)}

    return call, part("given/"), part("theirs/")


def _record_and_form(entry: str) -> tuple[OpRecord, Form]:
    op, _, label = entry.partition("__")
    if op not in RECORDS or not (RECORDS[op].function or entry in entries_of(op)):
        raise ValueError(f"expected a form of one of our ops, got {entry!r}")
    if RECORDS[op].not_shadowed or RECORDS[op].not_swapped:
        raise ValueError(f"expected an op that shadow mode compares, got {op}")
    return RECORDS[op], RECORDS[op].form(label)


def _as_call(form: Form, given: dict[str, Any], on_gpu: set[str]) -> Call:
    dtypes = {param["name"]: param["dtype"] for param in (form.declaration or {}).get("params", ())}

    def value_of(name: str) -> Any:
        if not isinstance(value := given[name], np.ndarray):
            return value
        place = paddle.get_device() if name in on_gpu else "cpu"
        if dtypes.get(name) == "float8_e4m3fn":
            return as_float8(paddle.to_tensor(value.view(np.uint8), place=place))
        return paddle.to_tensor(value, place=place)

    return {name: value_of(name) for name in form.parameters}


def _replay(path: Path) -> dict[str, str]:
    saved, tensors, theirs = _read(path)
    migrations = MIGRATIONS if saved["format_version"] == 1 else {}
    migration = migrations.get(saved["form"], Migration(saved["form"]))
    record, form = _record_and_form(migration.entry)
    given, on_gpu = tensors | saved["others"], set(saved["on_gpu"])
    try:
        converted = migration.arguments(given)
        call = _as_call(form, {**given, **converted}, on_gpu | set(converted if on_gpu else ()))
    except KeyError as error:
        raise ValueError(f"expected the argument {error} of {saved['form']}, got none") from None
    except (AttributeError, IndexError) as error:
        raise ValueError(f"expected the arguments of {saved['form']}, got {error!r}") from None
    if form.entry != saved["form"]:
        otherwise = f" The saved form {migration.difference}." if migration.difference else ""
        log.warning("No release has %s, so the call runs as %s.%s", saved["form"], form.entry, otherwise)
    ours = run_on_copies(form, call, record.weights)
    if saved["format_version"] == 1:
        theirs = completed(form.op, theirs, ours, set(converted))
    if missing := sorted(ours.keys() - theirs.keys()):
        return dict.fromkeys(missing, "is missing")
    try:
        return record.compare(call, theirs, ours)
    except (IndexError, ValueError) as error:
        raise ValueError(f"expected an outcome with the shapes of {form.entry}'s, got {error!r}") from None


def replay(path: Path) -> dict[str, str]:
    """Run our op on the saved arguments. Return how each tensor differs from FastDeploy's saved outcome."""
    try:
        return _replay(path)
    except (TypeError, ValueError) as error:
        raise ValueError(f"{path}: {error}") from None
