"""Paddle's extension builder links the cached objects into the library."""

import json
import os
import shlex
import shutil
import sys
from collections.abc import Sequence
from pathlib import Path

from fastdeploy_ops._build.flags import link_flags
from fastdeploy_ops._build.objects import compile_missing, plan_units
from fastdeploy_ops._build.seal import seal
from fastdeploy_ops._build.stamp import stamp_source
from fastdeploy_ops._build.target import Target
from fastdeploy_ops._build.work_area import CommandFailed, WorkArea, open_work_area
from fastdeploy_ops._errors import BuildError

MODULE_NAME = "fastdeploy_ops_native"
LIBRARY_NAME = f"{MODULE_NAME}.so"
_SETUP = Path(__file__).with_name("paddle_setup.py")


def build_library(target: Target, sources: Sequence[Path], objects: Path, library: Path) -> None:
    """The library appears whole or not at all. `objects` is the folder that keeps the objects."""
    for folder in (objects, library.parent):
        folder.mkdir(parents=True, exist_ok=True)
    log = library.with_suffix(".log")
    units = plan_units(target, sources, objects)
    try:
        with open_work_area(library.parent) as area:
            compile_missing(target, units, area)
            _link(target, [unit.object for unit in units], area).replace(library)
    except CommandFailed as failure:
        log.write_text(str(failure))
        lines = str(failure).splitlines()[1:]
        errors = [line for line in lines if "error" in line.lower() and len(line) < 400] or lines[-10:]
        details = "\n".join(errors[:10])
        raise BuildError(
            f"Compiling fastdeploy-ops for {target} failed:\n{details}\nThe full log is {log}."
        ) from None
    log.unlink(missing_ok=True)


def _link(target: Target, objects: Sequence[Path], area: WorkArea) -> Path:
    """Paddle's builder patches setuptools, so it runs in a separate process."""
    settings = {
        "name": MODULE_NAME,
        "has_cuda": bool(target.nvcc),
        "objects": [str(path) for path in objects],
        "link_flags": link_flags(),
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
