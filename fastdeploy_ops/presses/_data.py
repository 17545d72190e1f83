"""Some presses need data for each model, as arrays or as a safetensors file."""

import os
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
import paddle
from numpy.typing import ArrayLike, NDArray

from fastdeploy_ops._arrays import Array
from fastdeploy_ops._checks import refuse
from fastdeploy_ops._text_files import writing
from fastdeploy_ops.presses import _settings as settings
from fastdeploy_ops.presses._context import ModelInfo

FORMAT = "fastdeploy-ops press data"
VERSION = "1"
Arrays = dict[str, NDArray[np.float32]]
Source = Mapping[str, ArrayLike] | ArrayLike | str | os.PathLike[str]


@dataclass(eq=False)
class Data:
    """The data are named float32 arrays, with the labels of their file."""

    arrays: Arrays = field(repr=False)
    origin: str = "the arrays"
    labels: Mapping[str, str] = field(default_factory=dict, repr=False)
    _uploaded: dict[object, Array] = field(default_factory=dict, repr=False)
    # The sizes that a press has found the arrays to fit.
    fitting: set[object] = field(default_factory=set, repr=False)

    def on_device(
        self, name: str, layer: int, place: Any, dtype: Any = paddle.float32, flip: bool = False
    ) -> Array:
        """Return one layer of an array that `take` has checked, transposed if `flip`. It is uploaded once."""
        key = name, layer, str(place), dtype, flip
        if key not in self._uploaded:
            values = self.arrays[name][layer]
            self._uploaded[key] = Array.from_host(values.T if flip else values, place).astype(dtype)
        return self._uploaded[key]

    def share_of(self, rank: int, ranks: int, axes: Mapping[str, int]) -> "Data":
        """Return one rank's heads. With fewer heads than ranks, neighbours have the same one."""
        arrays = dict(self.arrays)
        for name, axis in axes.items():
            if name in arrays and axis < arrays[name].ndim:
                heads = arrays[name].shape[axis]
                first = rank * heads // ranks
                arrays[name] = arrays[name].take(range(first, first + max(heads // ranks, 1)), axis)
        return Data(arrays, self.origin, self.labels)

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_uploaded": {}}

    def check_model(self, caller: str, model: ModelInfo) -> None:
        made_for = self.labels.get("model")
        fingerprint = self.labels.get("fingerprint")
        # A folder has only the last part of a hub name.
        if made_for and model.name and made_for.split("/")[-1] != model.name.split("/")[-1]:
            raise ValueError(
                f"{caller}: {self.origin}: expected data for {model.name}, got data for {made_for}"
            )
        if fingerprint and model.fingerprint and fingerprint != model.fingerprint:
            raise ValueError(f"{caller}: {self.origin} was made for other weights of the name {made_for}")

    def take(self, caller: str, name: str, *shape: int | None) -> NDArray[np.float32]:
        """None stands for any size but 0."""
        array = self.arrays.get(name)
        fits = array is not None and array.ndim == len(shape) and array.size > 0
        if (
            array is None
            or not fits
            or any(n not in (None, m) for n, m in zip(shape, array.shape, strict=True))
        ):
            expected = f"'{name}' of shape {list(shape)}".replace("None", "any")
            got = f"only {sorted(self.arrays)[:8]}" if array is None else list(array.shape)
            raise ValueError(f"{caller}: {self.origin}: expected {expected}, got {got}")
        return array


def data_setting(kind: str, lone: str | None = None) -> Any:
    """Declare a parameter for the data of the press `kind`. An array by itself has the name `lone`."""

    def check(caller: str, name: str, source: Any) -> Data:
        if isinstance(source, str | os.PathLike):
            source = _read(caller, Path(source).expanduser())
        elif not isinstance(source, Data):
            if lone is None and not isinstance(source, Mapping):
                refuse(caller, name, "a dict of arrays or a safetensors file", type(source), TypeError)
            source = _converted(
                caller, source if isinstance(source, Mapping) else {lone: source}, "the arrays", {}
            )
        if (found := source.labels.get("press", kind)) != kind:
            raise ValueError(f"{caller}: {source.origin}: expected data for {kind}, got data for {found}")
        return source  # type: ignore[no-any-return]

    return settings.setting(None, check, keyword=True)


def write_data(path: Path, kind: str, model: ModelInfo, arrays: Mapping[str, ArrayLike]) -> None:
    from safetensors.numpy import save

    labels = {"format": FORMAT, "version": VERSION, "press": kind}
    labels |= {"model": model.name or "", "fingerprint": model.fingerprint or ""}
    unfinished = path.with_name(f"{path.name}.part")
    content = save({name: np.array(x, np.float32, order="C") for name, x in arrays.items()}, labels)
    with writing(path):
        unfinished.write_bytes(content)
        unfinished.replace(path)


def _read(caller: str, path: Path) -> Data:
    import ml_dtypes  # noqa: F401  Gives NumPy the bfloat16 that safetensors asks it for.
    from safetensors import SafetensorError, safe_open

    try:
        with safe_open(path, "np") as file:
            labels = file.metadata() or {}
            names = file.keys()
            arrays = {name: file.get_tensor(name) for name in names}
    except (OSError, SafetensorError) as error:
        raise ValueError(f"{caller}: {path} cannot be read as a safetensors file: {error}") from error
    if labels.get("format") != FORMAT:
        labels = {}
    elif labels.get("version") != VERSION:
        raise ValueError(f"{caller}: {path}: expected format version {VERSION}, got {labels.get('version')}")
    return _converted(caller, arrays, str(path), labels)


def _converted(caller: str, given: Mapping[Any, Any], origin: str, labels: Mapping[str, str]) -> Data:
    arrays = {}
    for name, values in given.items():
        try:
            arrays[name] = np.array(
                values.cpu().astype("float32") if isinstance(values, paddle.Tensor) else values, np.float32
            )
        except (TypeError, ValueError) as error:
            raise ValueError(f"{caller}: {origin}: expected numbers in '{name}', got {error}") from error
        if not np.isfinite(arrays[name]).all():
            raise ValueError(f"{caller}: {origin}: expected finite numbers in '{name}', got NaN or infinity")
    return Data(arrays, origin, labels)


def data_for(press: Any, model: ModelInfo, can_calibrate: bool = False) -> Data:
    """Return the press's data, if it has some and they are this model's."""
    caller = type(press).__name__
    if press.data is None:
        hint = ", which `python -m fastdeploy_ops calibrate` makes" if can_calibrate else ""
        refuse(caller, "data", f"arrays or a safetensors file{hint}", None)
    data: Data = press.data
    data.check_model(caller, model)
    return data
