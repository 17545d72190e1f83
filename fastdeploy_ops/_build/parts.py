"""The library is built and loaded in parts: the core, each family of ops, and each format's GPU kernels."""

import functools
import re
from pathlib import Path

from fastdeploy_ops._build.sources import compiled_files, with_includes

CORE = "core"
_CORE_FOLDERS = {"binding", "runtime", "primitives"}
_FORMAT_SUFFIX = "_kernels"
_DECLARATION = re.compile(rb"^(?:PD_BUILD_STATIC_OP|FD_BUILD_OP_LIKE)\((\w+),", re.MULTILINE)


def part_of(path: Path) -> str:
    """Return a name such as "sampling" for a family, or "gemm/int4" for a format."""
    folder = path.parent.name
    if folder in _CORE_FOLDERS:
        return CORE
    if path.suffix == ".cu" and path.stem.endswith(_FORMAT_SUFFIX):
        return f"{folder}/{path.stem.removesuffix(_FORMAT_SUFFIX)}"
    return folder


def sources_of(part: str) -> list[Path]:
    return [source for source in compiled_files() if part_of(source) == part]


def families() -> list[str]:
    return sorted({source.parent.name for source in compiled_files()} - _CORE_FOLDERS)


@functools.cache
def needs_of(part: str) -> tuple[str, ...]:
    """Return the parts whose headers this one reaches, and those that they need, in the order of loading."""
    reached = {part_of(path) for path in with_includes(*sources_of(part))} - {part}
    return with_needs(*sorted(reached))


def with_needs(*parts: str) -> tuple[str, ...]:
    return tuple(dict.fromkeys(needed for part in parts for needed in (*needs_of(part), part)))


@functools.cache
def families_of_ops() -> dict[str, str]:
    """The sources say which family declares each op, so nothing is compiled to find out."""
    return {
        name.decode(): part_of(source)
        for source in compiled_files()
        for name in _DECLARATION.findall(source.read_bytes())
    }
