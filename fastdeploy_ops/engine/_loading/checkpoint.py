"""The files of a Hugging Face checkpoint."""

import contextlib
import hashlib
import json
import math
import os
from collections.abc import Collection, Iterable, Iterator, Mapping
from pathlib import Path
from types import EllipsisType
from typing import Any, NoReturn

import ml_dtypes  # noqa: F401  Gives NumPy bfloat16 and fp8, by their names.
import numpy as np
from huggingface_hub import snapshot_download
from numpy.typing import NDArray
from safetensors import safe_open
from tqdm.auto import tqdm

from fastdeploy_ops._checks import refuse

_WHOLE, _INDEX = "model.safetensors", "model.safetensors.index.json"
_SETTINGS = "*config.json", "tokenizer.json", "special_tokens_map.json", "added_tokens.json", "*.jinja"
_NAMED_TEMPLATES = "additional_chat_templates/*.jinja"
FLOATS = {"F32": "float32", "F16": "float16", "BF16": "bfloat16"}
_DTYPES = FLOATS | {"F8_E4M3": "float8_e4m3fn", "I8": "int8", "I32": "int32", "I64": "int64"}
_PIECE_NUMBERS = 1 << 23


class CheckpointError(ValueError):
    """A checkpoint is missing, damaged or of a kind that the engine does not run."""


class blaming:
    """It turns an error into a CheckpointError that names its source.

    As a generator it would, under Python 3.12, tie the error and the loading model's frames into a cycle.
    """

    def __init__(self, source: object, problem: str = "cannot be read") -> None:
        self._source, self._problem = source, problem

    def __enter__(self) -> None:
        pass

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        # Some of the libraries raise plain Exception.
        if isinstance(error, Exception) and not isinstance(error, CheckpointError | MemoryError):
            raise CheckpointError(f"{self._source} {self._problem}: {error}") from error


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
        self._fetch(*_SETTINGS, _NAMED_TEMPLATES, _INDEX)

    def settings(self, name: str, *, required: bool = False) -> dict[str, Any]:
        path = self.folder / name
        if not required and not path.exists():
            return {}
        with blaming(path):
            settings = json.loads(path.read_bytes())
        if not isinstance(settings, dict):
            raise CheckpointError(f"{path}: expected a JSON object, got {type(settings).__name__}")
        return settings

    def templates(self) -> dict[str, str]:
        """Return the chat templates that have files of their own, by name."""
        paths = {path.stem: path for path in self.folder.glob(_NAMED_TEMPLATES)}
        if (default := self.folder / "chat_template.jinja").exists():
            paths.setdefault("default", default)
        templates = {}
        for name, path in paths.items():
            with blaming(path):
                templates[name] = path.read_text("utf-8-sig")
        return templates

    def settings_digest(self) -> bytes:
        """Return a digest of all its files but the weights."""
        paths = sorted(
            path for pattern in (*_SETTINGS, _NAMED_TEMPLATES) for path in self.folder.glob(pattern)
        )
        with blaming(self.folder):
            return b"".join(
                hashlib.sha256(bytes(path.relative_to(self.folder)) + path.read_bytes()).digest()
                for path in paths
            )

    def weights(self, other_name: str | None = None) -> "Weights":
        """`other_name` is that of a file which stands in for the usual ones, if they are missing."""
        stated = self.settings("config.json").get("transformers_weights")
        if stated is None:
            # The hub warns if no pattern matches.
            self._fetch(_WHOLE, _INDEX)
            name = self._usual_weights()
            if other_name and _is_file_name(other_name) and not (self.folder / name).exists():
                self._fetch(name := other_name)
        elif _is_file_name(stated):
            self._fetch(stated)
            name = stated
        else:
            raise CheckpointError(
                f"{self.folder / 'config.json'}: transformers_weights: expected a file in the checkpoint's "
                f"own folder, got {stated!r}"
            )
        if not name.endswith(".index.json"):
            return Weights([self.folder / name])
        shard_of = self._weight_map(name)
        shards = sorted({*shard_of.values()})
        self._fetch(*shards)
        return Weights([self.folder / shard for shard in shards], shard_of)

    def _usual_weights(self) -> str:
        """A whole file wins over an index, which may be left from an earlier save, unless it is a shard."""
        if not (self.folder / _WHOLE).exists():
            return _INDEX if (self.folder / _INDEX).exists() else _WHOLE
        with contextlib.suppress(CheckpointError):
            shards = {*self._weight_map(_INDEX).values()}
            if _WHOLE in shards and len(shards) > 1:
                self._fetch(*shards)
                if all((self.folder / shard).exists() for shard in shards):
                    return _INDEX
        return _WHOLE

    def _weight_map(self, index: str) -> dict[str, str]:
        shard_of = self.settings(index, required=True).get("weight_map")
        if not (isinstance(shard_of, dict) and shard_of and all(map(_is_file_name, shard_of.values()))):
            raise CheckpointError(
                f"{self.folder / index} has no usable weight_map: expected a file in the checkpoint's own "
                "folder for each tensor"
            )
        return shard_of

    def _fetch(self, *patterns: str) -> None:
        if self._hub_name is None:
            return
        with blaming(repr(self._hub_name), "is not a folder, and could not be fetched from Hugging Face"):
            folder = snapshot_download(
                self._hub_name,
                revision=self._commit,
                allow_patterns=list(patterns),
                # A star also matches the folders of other formats.
                ignore_patterns="*/*.json",
                tqdm_class=_LateBar,
            )
        self.folder, self._commit = Path(folder), Path(folder).name


def _is_file_name(name: Any) -> bool:
    return isinstance(name, str) and Path(name).name == name


def in_pieces(shape: tuple[int, ...]) -> Iterator[slice]:
    """Yield runs of a tensor's rows that take little memory."""
    count = max(_PIECE_NUMBERS // math.prod(shape[1:]), 1)
    return (slice(first, first + count) for first in range(0, shape[0], count))


class StoredTensor:
    """A tensor in a mapped file, which is read a few rows at a time. `entry` is from the file's header."""

    def __init__(self, path: Path, name: str, entry: dict[str, Any], data: NDArray[np.uint8]) -> None:
        self.path, self.name, self._bytes = path, name, data[slice(*entry["data_offsets"])]
        self.shape: tuple[int, ...] = tuple(entry["shape"])
        self.stored_dtype: str = entry["dtype"]

    @property
    def dtype(self) -> str:
        if self.stored_dtype not in _DTYPES:
            self.refuse(_listed(_DTYPES), self.stored_dtype)
        return _DTYPES[self.stored_dtype]

    def refuse(self, expected: str, got: str) -> NoReturn:
        raise CheckpointError(f"{self.path}: {self.name}: expected {expected}, got {got}")

    def whole(self) -> NDArray[Any]:
        return self._checked(...)

    def rows(self, first: int, count: int) -> NDArray[Any]:
        return self._checked(slice(first, first + count))

    def in_pieces(self) -> Iterator[NDArray[Any]]:
        return map(self._checked, in_pieces(self.shape))

    def _checked(self, index: slice | EllipsisType) -> NDArray[Any]:
        numbers = self._bytes.view(self.dtype).reshape(self.shape)[index]
        if "float" in self.dtype:
            # The largest magnitude has the largest bits, and NumPy is much faster on those.
            magnitudes = (
                numbers.reshape(-1).view(f"i{numbers.itemsize}") & (1 << 8 * numbers.itemsize - 1) - 1
            )
            if not np.isfinite(magnitudes.max(initial=0, keepdims=True).view(self.dtype)).all():
                raise CheckpointError(
                    f"{self.path} is damaged: {self.name} holds numbers that are not finite"
                )
        return numbers


def _listed(choices: Iterable[object]) -> str:
    *others, last = map(str, choices)
    return f"{', '.join(others)} or {last}" if others else last


def _tensors_in(path: Path) -> list[StoredTensor]:
    """safetensors checks the file. It cannot give NumPy an fp8 tensor, so the data are mapped here."""
    if not path.exists():
        raise CheckpointError(f"{path} is missing. The engine reads only safetensors weights.")
    with blaming(path, "is damaged"):
        names = safe_open(path, "np").keys()
        file = np.asarray(np.memmap(path, np.uint8, "r"))
    start = 8 + int.from_bytes(file[:8].tobytes(), "little")
    header, data = json.loads(file[8:start].tobytes()), file[start:]
    return [StoredTensor(path, name, header[name], data) for name in names]


class Weights:
    """Each tensor is handed out once, so that what the model did not use can be reported.

    `shard_of` is the index, if there is one. It decides between copies of a tensor, of which an earlier save
    may have left one.
    """

    def __init__(self, paths: list[Path], shard_of: Mapping[str, str] | None = None) -> None:
        self._folder, self._shard_of = paths[0].parent, shard_of
        self._unread: dict[str, StoredTensor] = {}
        for tensor in (tensor for path in paths for tensor in _tensors_in(path)):
            if tensor.name not in self._unread or self._is_indexed(tensor):
                self._unread[tensor.name] = tensor
        self._lost = {*(shard_of or ())} - self._unread.keys()

    def _is_indexed(self, tensor: StoredTensor) -> bool:
        return self._shard_of is None or self._shard_of.get(tensor.name) == tensor.path.name

    def __contains__(self, name: str) -> bool:
        """A tensor that only the index has counts too, so that taking it reports the loss."""
        return name in self._unread or name in self._lost

    def peek(self, name: str) -> StoredTensor | None:
        return self._unread.get(name)

    def stored_dtype(self, name: str) -> str | None:
        return self._unread[name].stored_dtype if name in self._unread else None

    def take(self, name: str, *shape: int) -> StoredTensor:
        return self.take_any(name, FLOATS, [shape])

    def take_any(
        self, name: str, dtypes: Collection[str], shapes: Collection[tuple[int, ...]]
    ) -> StoredTensor:
        if name not in self._unread:
            raise CheckpointError(f"{self._folder}: the weights lack {name}")
        tensor = self._unread.pop(name)
        if not self._is_indexed(tensor):
            raise CheckpointError(
                f"{tensor.path} holds {name}, which may be stale: the index does not put it there"
            )
        if tensor.stored_dtype not in dtypes or tensor.shape not in shapes:
            expected = f"{_listed(dtypes)} {_listed(map(list, shapes))}, from config.json"
            tensor.refuse(expected, f"{tensor.stored_dtype} {list(tensor.shape)}")
        return tensor

    def left_over(self) -> list[StoredTensor]:
        return [*self._unread.values()]

    def discard(self, name: str) -> None:
        del self._unread[name]

    def check_all_taken(self) -> None:
        # Old checkpoints store RoPE's frequencies, which follow from the config. No MTP layer is run.
        if unused := [
            name for name in self._unread if not name.endswith("rotary_emb.inv_freq") and "mtp" not in name
        ]:
            raise CheckpointError(f"{self._folder}: config.json has no place for the weight {min(unused)}")
