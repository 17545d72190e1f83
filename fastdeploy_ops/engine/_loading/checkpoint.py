"""The files of a Hugging Face checkpoint."""

import contextlib
import hashlib
import json
import math
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import ml_dtypes  # noqa: F401  Gives NumPy the bfloat16 that safetensors asks it for.
import numpy as np
from huggingface_hub import snapshot_download
from numpy.typing import NDArray
from safetensors import safe_open
from tqdm.auto import tqdm

from fastdeploy_ops._checks import refuse

_WHOLE, _INDEX = "model.safetensors", "model.safetensors.index.json"
_SETTINGS = "*config.json", "tokenizer.json", "special_tokens_map.json", "*.jinja"
_DTYPES = {"F32": "float32", "F16": "float16", "BF16": "bfloat16"}
_PIECE_NUMBERS = 1 << 23


class CheckpointError(ValueError):
    """A checkpoint is missing, damaged or of a kind that the engine does not run."""


@contextlib.contextmanager
def blaming(source: object, problem: str = "cannot be read") -> Iterator[None]:
    # Some of the libraries raise plain Exception.
    try:
        yield
    except (CheckpointError, MemoryError):
        raise
    except Exception as error:
        raise CheckpointError(f"{source} {problem}: {error}") from error


class _LateBar(tqdm):  # type: ignore[type-arg]
    """It shows only if a download takes a while, so a cached model loads without one."""

    def __init__(self, *arguments: Any, name: str | None = None, **keywords: Any) -> None:
        keywords["delay"] = 2
        super().__init__(*arguments, **keywords)

    def display(self, msg: str | None = None, pos: int | None = None) -> None:
        """The hub redraws its bars itself, which `delay` does not hold back."""
        if self.format_dict["elapsed"] >= self.delay:
            super().display(msg, pos)


class Checkpoint:
    """A folder, or a model on the hub. Weights are fetched last, so an unsupported model fails early."""

    def __init__(self, model: str | os.PathLike[str], revision: str | None = None) -> None:
        self._hub_name = None if Path(model).expanduser().is_dir() else os.fspath(model)
        self.folder = Path(model).expanduser()
        # The hub's cache keeps a model in models--OWNER--NAME/snapshots/COMMIT.
        path = self.folder.resolve()
        cached = path.parent.parent.name.split("--")[1:] if path.parent.name == "snapshots" else []
        self.name = self._hub_name or "/".join(cached) or path.name
        if revision is not None and self._hub_name is None:
            refuse("LLM", "revision", f"None, since {model} is a folder", revision)
        self._commit = revision
        self._fetch(*_SETTINGS, _INDEX)

    def settings(self, name: str, *, required: bool = False) -> dict[str, Any]:
        path = self.folder / name
        if not required and not path.exists():
            return {}
        with blaming(path):
            settings = json.loads(path.read_bytes())
        if not isinstance(settings, dict):
            raise CheckpointError(f"{path}: expected a JSON object, got {type(settings).__name__}")
        return settings

    def settings_digest(self) -> bytes:
        """Of all its files but the weights."""
        paths = sorted(path for pattern in _SETTINGS for path in self.folder.glob(pattern))
        with blaming(self.folder):
            return b"".join(hashlib.sha256(path.name.encode() + path.read_bytes()).digest() for path in paths)

    def weights(self) -> "Weights":
        with blaming(self.folder / _INDEX, "has no usable weight_map"):
            self._fetch(_WHOLE)
            names = self._weight_files()
            for name in names:
                if Path(name).name != name:
                    raise ValueError(f"{name} is not in the checkpoint's own folder")
        self._fetch(*names)
        return Weights([self.folder / name for name in names])

    def _weight_files(self) -> list[str]:
        """A whole file wins over an index, which may be left from an earlier save, unless it is a shard."""
        has_whole = (self.folder / _WHOLE).exists()
        with contextlib.suppress(*[Exception] * has_whole):
            index = self.settings(_INDEX)
            names = sorted({*index["weight_map"].values()}) if index else [_WHOLE]
            if not has_whole or (_WHOLE in names and all((self.folder / name).exists() for name in names)):
                return names
        return [_WHOLE]

    def _fetch(self, *patterns: str) -> None:
        if self._hub_name is None:
            return
        with blaming(repr(self._hub_name), "is not a folder, and could not be fetched from Hugging Face"):
            folder = snapshot_download(
                self._hub_name,
                revision=self._commit,
                allow_patterns=list(patterns),
                ignore_patterns="*/*",
                tqdm_class=_LateBar,
            )
        self.folder, self._commit = Path(folder), Path(folder).name


class StoredTensor:
    """A tensor in a mapped file, which is read a few rows at a time."""

    def __init__(self, path: Path, name: str, stored: Any) -> None:
        self._path, self._name, self._stored = path, name, stored
        self.shape: list[int] = stored.get_shape()
        self.dtype = _DTYPES[stored.get_dtype()]

    def rows(self, first: int, count: int) -> NDArray[np.floating]:
        rows: NDArray[np.floating] = self._stored[first : min(first + count, self.shape[0])]
        if not np.isfinite(rows).all():
            raise CheckpointError(f"{self._path} is damaged: {self._name} holds numbers that are not finite")
        return rows

    def in_pieces(self) -> Iterator[NDArray[np.floating]]:
        count = max(_PIECE_NUMBERS // math.prod(self.shape[1:]), 1)
        return (self.rows(first, count) for first in range(0, self.shape[0], count))


class Weights:
    """Hands out each tensor once, so that what the model did not use can be reported."""

    def __init__(self, paths: list[Path]) -> None:
        self._folder = paths[0].parent
        self._unread: dict[str, tuple[Path, Any]] = {}
        for path in paths:
            if not path.exists():
                raise CheckpointError(f"{path} is missing. The engine reads only safetensors weights.")
            with blaming(path, "is damaged"):
                file = safe_open(path, "np")
                self._unread |= dict.fromkeys(file.keys(), (path, file))

    def __contains__(self, name: str) -> bool:
        return name in self._unread

    def take(self, name: str, *shape: int) -> StoredTensor:
        if name not in self._unread:
            raise CheckpointError(f"{self._folder}: the weights lack {name}")
        path, file = self._unread.pop(name)
        stored = file.get_slice(name)
        if stored.get_dtype() not in _DTYPES or stored.get_shape() != list(shape):
            raise CheckpointError(
                f"{path}: {name}: expected F32, F16 or BF16 {list(shape)}, from config.json, "
                f"got {stored.get_dtype()} {stored.get_shape()}"
            )
        return StoredTensor(path, name, stored)

    def check_all_taken(self) -> None:
        # Old checkpoints store RoPE's frequencies, which follow from the config. No MTP layer is run.
        if unused := [
            name for name in self._unread if not name.endswith("rotary_emb.inv_freq") and "mtp" not in name
        ]:
            raise CheckpointError(f"{self._folder}: config.json has no place for the weight {min(unused)}")
