"""The JSON-lines file of results. A run appends to it, and skips what it already has."""

import json
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from filelock import FileLock

from fastdeploy_ops._text_files import read_text

VERSION = 1
Row = dict[str, Any]
_NEEDED = {"key": str, "correct": bool, "cache_bytes_before": int, "cache_bytes_after": int}


class RowFile:
    """Several processes can share one."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self._lock = FileLock(path.with_name(".lock"))
        self.rows: dict[str, Row] = {}
        self.reload()

    def reload(self) -> None:
        with self._lock:
            self._path.touch()
            lines = read_text(self._path).split("\n")
            for number, line in enumerate(lines, 1):
                if row := self._parse(line, number, is_last=number == len(lines)):
                    self.rows[row["key"]] = row
            if lines[-1]:
                self._rewrite()

    def add(self, rows: Iterable[Row]) -> None:
        stamped = [{"version": VERSION, **row} for row in rows]
        with self._lock, self._path.open("a", encoding="utf-8") as file:
            file.write(_lines(stamped))
        self.rows |= {row["key"]: row for row in stamped}

    def put_last(self, keys: Iterable[str]) -> None:
        """Order these rows, so that the file does not show who ran which."""
        with self._lock:
            self.reload()
            for key in keys:
                self.rows[key] = self.rows.pop(key)
            self._rewrite()

    def _parse(self, line: str, number: int, is_last: bool) -> Row | None:
        try:
            row = json.loads(line)
        except ValueError:
            row = None
        source = f"{self._path}, line {number}"
        if isinstance(row, dict) and row.get("version", VERSION) != VERSION:
            raise ValueError(f"{source}: expected format version {VERSION}, got {row['version']}")
        if isinstance(row, dict) and all(isinstance(row.get(name), kind) for name, kind in _NEEDED.items()):
            return row
        # An interruption can leave half a last line.
        if line.strip() and not is_last:
            raise ValueError(f"{source}: expected a row of results. Delete the line to run it again.")
        return None

    def _rewrite(self) -> None:
        unfinished = self._path.with_name(f"{self._path.name}.part")
        unfinished.write_text(_lines(self.rows.values()), "utf-8")
        unfinished.replace(self._path)


def _lines(rows: Iterable[Row]) -> str:
    return "".join(f"{json.dumps(row)}\n" for row in rows)
