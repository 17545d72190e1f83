"""The cached objects are linked into parts. Paddle's extension builder links the one that is a module."""

import contextlib
import json
import os
import shlex
import shutil
import sys
from collections.abc import Iterator, Sequence
from pathlib import Path

from fastdeploy_ops._build.flags import link_flags, part_link_command
from fastdeploy_ops._build.objects import Unit, compile_missing, plan_units
from fastdeploy_ops._build.parts import CORE, needs_of, part_of, sources_of
from fastdeploy_ops._build.seal import seal
from fastdeploy_ops._build.stamp import stamp_source
from fastdeploy_ops._build.target import Target
from fastdeploy_ops._build.work_area import CommandFailed, WorkArea, open_work_area
from fastdeploy_ops._errors import BuildError

MODULE_NAME = "fastdeploy_ops_native"
LIBRARY_NAME = f"{MODULE_NAME}.so"
_SETUP = Path(__file__).with_name("paddle_setup.py")


def file_name(part: str) -> str:
    return LIBRARY_NAME if part == CORE else f"fastdeploy_ops_{part.replace('/', '_')}.so"


def build_library(target: Target, sources: Sequence[Path], objects: Path, library: Path) -> None:
    """The library appears whole or not at all. `objects` is the folder that keeps the objects."""
    units = plan_units(target, sources, objects)
    with _compiled(target, units, library.parent) as area:
        _link_module(target, [unit.object for unit in units], area).replace(library)


def build_parts(target: Target, parts: Sequence[str], objects: Path, folder: Path) -> None:
    """Each part comes after those that it needs, unless they are in the folder."""
    units = plan_units(target, [source for part in parts for source in sources_of(part)], objects)
    with _compiled(target, units, folder) as area:
        for part in parts:
            inputs = [unit.object for unit in units if part_of(unit.sources[0]) == part]
            if part == CORE:
                built = _link_module(target, inputs, area)
            else:
                inputs += [folder / file_name(needed) for needed in needs_of(part)]
                built = _link_part(target, file_name(part), inputs, area)
            built.replace(folder / file_name(part))


@contextlib.contextmanager
def _compiled(target: Target, units: Sequence[Unit], folder: Path) -> Iterator[WorkArea]:
    for needed in {folder, *(unit.object.parent for unit in units)}:
        needed.mkdir(parents=True, exist_ok=True)
    log = folder / f"{MODULE_NAME}.log"
    try:
        with open_work_area(folder) as area:
            compile_missing(target, units, area)
            yield area
    except CommandFailed as failure:
        log.write_text(str(failure))
        lines = str(failure).splitlines()[1:]
        errors = [line for line in lines if "error" in line.lower() and len(line) < 400] or lines[-10:]
        details = "\n".join(errors[:10])
        raise BuildError(
            f"Compiling fastdeploy-ops for {target} failed:\n{details}\nThe full log is {log}."
        ) from None
    log.unlink(missing_ok=True)


def _link_part(target: Target, name: str, inputs: Sequence[Path], area: WorkArea) -> Path:
    area.run([*part_link_command(target, name, inputs), "-o", name], area.folder)
    seal(area.folder / name)
    return area.folder / name


def _link_module(target: Target, objects: Sequence[Path], area: WorkArea) -> Path:
    """Paddle's builder patches setuptools, so it runs in a separate process."""
    settings = {
        "name": MODULE_NAME,
        "has_cuda": bool(target.nvcc),
        "objects": [str(path) for path in objects],
        "link_flags": link_flags(LIBRARY_NAME),
    }
    (area.folder / "settings.json").write_text(json.dumps(settings))
    (area.folder / "stamp.cc").write_text(stamp_source(target))
    shutil.copyfile(_SETUP, area.folder / "setup.py")
    # Setuptools splits CC and CXX into words.
    variables = dict.fromkeys(("CC", "CXX"), shlex.quote(target.cxx))
    variables["PYTHONPATH"] = os.pathsep.join(map(os.path.abspath, sys.path))
    if target.nvcc:
        variables |= {"CUDA_HOME": str(target.cuda_home), "PADDLE_CUDA_ARCH_LIST": ""}
    command = [sys.executable, "setup.py", "build_ext", "--build-lib", "out", "--build-temp", "out"]
    area.run(command, area.folder, variables)
    built = area.folder / "out" / LIBRARY_NAME
    seal(built)
    return built
