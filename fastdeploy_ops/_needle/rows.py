"""A results folder holds a JSON-lines file that runs append to, and the tokens that each press kept."""

import json
import re
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import numpy as np
from filelock import FileLock
from numpy.typing import NDArray

from fastdeploy_ops._text_files import decoded, writing

VERSION = 2
# Rows of version 1 stay in the file. Their keys miss most of what decides an answer, so none matches again.
_VERSIONS = (1, VERSION)
_KEPT_VERSION = 1
SERVER = "server"  # This stands for the press in the rows of a server.
Row = dict[str, Any]
_NEEDED = {"version": int, "key": str, "correct": bool}
# A server does not tell these.
_SIZES = "cache_bytes_before", "cache_bytes_after"
_ROW_START = b'{"version": '


class RowFile:
    """Several processes can share the file."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self._lock = FileLock(path.with_name(".lock"))
        self.rows: dict[str, Row] = {}
        self.reload()

    def reload(self) -> None:
        with self._lock:
            content = self._path.read_bytes() if self._path.exists() else b""
            whole = _without_torn_line(content)
            for number, line in enumerate(decoded(self._path, whole).split("\n"), 1):
                if line.strip():
                    row = self._parse(line, number)
                    self.rows[row["key"]] = row
            if whole != content or content[-1:] not in b"\n":
                self._rewrite()

    def add(self, rows: Iterable[Row]) -> None:
        stamped = [{"version": VERSION, **row} for row in rows]
        with self._lock, writing(self._path), self._path.open("a", encoding="utf-8") as file:
            file.write(_lines(stamped))
        self.rows |= {row["key"]: row for row in stamped}

    def share_lock(self, rank: int) -> FileLock:
        """Return the lock under which a rank's share of the prompts is run."""
        return FileLock(self._path.with_name(f".lock{rank}"))

    def put_last(self, headings: Iterable[Row]) -> None:
        """Give these rows their present labels, and an order that does not show which rank ran which."""
        with self._lock:
            self.reload()
            for heading in headings:
                self.rows[heading["key"]] = self.rows.pop(heading["key"]) | heading
            self._rewrite()

    def _parse(self, line: str, number: int) -> Row:
        row, source = _json_of(line), f"{self._path}, line {number}"
        if isinstance(row, dict) and "key" in row and row.get("version", VERSION) not in _VERSIONS:
            raise ValueError(f"{source}: expected format version 1 or {VERSION}, got {row['version']}")
        if isinstance(row, dict):
            needed = _NEEDED if row.get("press") == SERVER else _NEEDED | dict.fromkeys(_SIZES, int)
            if all(isinstance(row.get(name), kind) for name, kind in needed.items()):
                return row
        raise ValueError(
            f"{source}: expected a row of needle's results. If the file is another program's, choose another "
            "output folder. Otherwise delete the line to run it again."
        )

    def _rewrite(self) -> None:
        unfinished = self._path.with_name(f"{self._path.name}.part")
        with writing(self._path):
            unfinished.write_text(_lines(self.rows.values()), "utf-8")
            unfinished.replace(self._path)


def write_kept(path: Path, kept: NDArray[np.bool_]) -> None:
    with writing(path):
        path.parent.mkdir(exist_ok=True)
        np.savez_compressed(path, version=_KEPT_VERSION, tokens=kept.shape[2], bits=np.packbits(kept, axis=2))


def read_kept(path: Path) -> NDArray[np.bool_]:
    with np.load(path) as file:
        if file["version"] != _KEPT_VERSION:
            raise ValueError(f"{path}: expected format version {_KEPT_VERSION}, got {file['version']}")
        return np.unpackbits(file["bits"], axis=2, count=int(file["tokens"])).astype(bool)


def _without_torn_line(content: bytes) -> bytes:
    """An interruption can leave the start of a last row, and a crash a run of zeros in it."""
    last = content.rstrip(b"\r\n").rpartition(b"\n")[2]
    start, *rest = re.split(b"\0+", last)
    is_ours = start.startswith(_ROW_START) or _ROW_START.startswith(start)
    is_torn = len(rest) == 1 or (not rest and content.endswith(last) and _json_of(last) is None)
    return content[: content.rindex(last)] if is_ours and is_torn else content


def _json_of(line: str | bytes) -> Any:
    try:
        return json.loads(line)
    except ValueError:
        return None


def _lines(rows: Iterable[Row]) -> str:
    return "".join(f"{json.dumps(row)}\n" for row in rows)
