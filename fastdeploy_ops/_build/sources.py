"""Where the C++ and CUDA sources are."""

from pathlib import Path

_PACKAGE = Path(__file__).resolve().parents[1]
# Inside the package in a wheel, beside it in a checkout.
SOURCE_ROOT = _PACKAGE / "custom_ops" if (_PACKAGE / "custom_ops").is_dir() else _PACKAGE.parent / "custom_ops"


def all_files() -> list[Path]:
    suffixes = {".cc", ".cu", ".cuh", ".h", ".map"}
    return sorted(path for path in SOURCE_ROOT.rglob("[!.]*") if path.suffix in suffixes)


def compiled_files() -> list[Path]:
    return [path for path in all_files() if path.suffix in {".cc", ".cu"}]
