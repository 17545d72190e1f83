"""The JSON-lines file of results. A run appends to it, and skips what it already has."""

import json
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from fastdeploy_ops._commands.shared import read_text

VERSION = 1
Row = dict[str, Any]
_NEEDED = {"key": str, "correct": bool, "cache_bytes_before": int, "cache_bytes_after": int}


class RowFile:
    def __init__(self, path: Path) -> None:
        self._path, self.rows = path, dict[str, Row]()
        path.touch()
        lines = read_text(path).split("\n")
        for number, line in enumerate(lines, 1):
            try:
                row = json.loads(line)
            except ValueError:
                row = None
            if isinstance(row, dict) and row.get("version", VERSION) != VERSION:
                raise ValueError(
                    f"{path}, line {number}: expected format version {VERSION}, got {row['version']}"
                )
            if isinstance(row, dict) and all(
                isinstance(row.get(name), kind) for name, kind in _NEEDED.items()
            ):
                self.rows[row["key"]] = row
            elif line.strip() and number < len(lines):
                raise ValueError(
                    f"{path}, line {number}: expected a row of results. Delete the line to run it again."
                )
        # An interruption can leave half a line.
        if lines[-1]:
            mended = path.with_name(f"{path.name}.part")
            mended.write_text(_lines(self.rows.values()), "utf-8")
            mended.replace(path)

    def add(self, rows: Iterable[Row]) -> None:
        stamped = [{"version": VERSION, **row} for row in rows]
        with self._path.open("a", encoding="utf-8") as file:
            file.write(_lines(stamped))
        self.rows |= {row["key"]: row for row in stamped}


def _lines(rows: Iterable[Row]) -> str:
    return "".join(f"{json.dumps(row)}\n" for row in rows)
