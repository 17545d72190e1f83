"""This module finds the C++ and CUDA sources, and the headers that they include."""

import re
from pathlib import Path

_PACKAGE = Path(__file__).resolve().parents[1]
# The sources are inside the package in a wheel, and beside it in a checkout.
SOURCE_ROOT = (
    _PACKAGE / "custom_ops" if (_PACKAGE / "custom_ops").is_dir() else _PACKAGE.parent / "custom_ops"
)


def all_files() -> list[Path]:
    suffixes = {".cc", ".cu", ".cuh", ".h", ".map"}
    return sorted(path for path in SOURCE_ROOT.rglob("[!.]*") if path.suffix in suffixes)


def compiled_files() -> list[Path]:
    return [path for path in all_files() if path.suffix in {".cc", ".cu"}]


def direct_includes(path: Path) -> list[Path]:
    """Return the project's headers that a file names. They are written from SOURCE_ROOT, in quotes."""
    names = re.findall(rb'^\s*#\s*include\s+"([^"]+)"', path.read_bytes(), re.MULTILINE)
    headers = (SOURCE_ROOT / name.decode() for name in names)
    return [header for header in headers if header.is_file()]


def with_includes(*sources: Path) -> list[Path]:
    """Return the sources, and every header of ours that they reach."""
    found = list(sources)
    for path in found:
        found += [header for header in direct_includes(path) if header not in found]
    return found
