"""A target holds the compilers and GPU architectures that the library is built with."""

import os
import re
import shutil
import subprocess
import sysconfig
import tempfile
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import paddle

from fastdeploy_ops._build.environment import absolute_path, path_setting, setting, tool_environment
from fastdeploy_ops._errors import BuildError

OLDEST_ARCHITECTURE = 80
_OR_PREBUILT = "or point FASTDEPLOY_OPS_LIBRARY at a library built with `python setup_ops.py`"


@dataclass(frozen=True)
class Target:
    cxx: str
    nvcc: str | None = None
    architectures: tuple[str, ...] = ()

    def __str__(self) -> str:
        return " and ".join(["the CPU", *(f"sm_{name}" for name in self.architectures)])

    @property
    def cuda_home(self) -> Path:
        assert self.nvcc
        return Path(self.nvcc).parents[1]

    @property
    def compilers(self) -> list[str]:
        return [self.cxx, self.nvcc] if self.nvcc else [self.cxx]

    def compiler_versions(self) -> list[str]:
        return [version_of(compiler) for compiler in self.compilers]

    def compiler_names(self) -> list[str]:
        """Return the line of each version text that has its number."""
        return [next(iter(re.findall(r".*\d\.\d.*", text)), "unknown") for text in self.compiler_versions()]


def version_of(compiler: str) -> str:
    return _output(compiler, "--version")


def find_target(force_cuda: bool = False) -> Target:
    """Choose CUDA if Paddle has it (or `force_cuda` is set) and an architecture is named or present."""
    cxx = _find_cxx()
    if not Path(sysconfig.get_path("include"), "Python.h").exists():
        raise BuildError(
            f"fastdeploy-ops needs Python's C headers. Install them (python3-dev on Debian), {_OR_PREBUILT}."
        )
    if not (force_cuda or paddle.is_compiled_with_cuda()):
        return Target(cxx)
    architectures = {*parse_architectures(os.environ.get("FD_BUILDING_ARCS", "")), *local_architectures()}
    if architectures:
        return Target(cxx, _find_nvcc(), tuple(sorted(architectures, key=lambda name: (_number(name), name))))
    if force_cuda:
        raise BuildError("A CUDA build needs a GPU or FD_BUILDING_ARCS, such as FD_BUILDING_ARCS='[80, 90]'.")
    return Target(cxx)


def parse_architectures(text: str) -> list[str]:
    """Read FastDeploy's `[80, 90]`, or the same without brackets."""
    names = re.findall(r"""[^\s,;\[\]"']+""", text)
    for name in names:
        if not re.fullmatch(r"\d{2,3}[af]?", name) or _number(name) < OLDEST_ARCHITECTURE:
            raise BuildError(
                f"FD_BUILDING_ARCS: expected architectures from {OLDEST_ARCHITECTURE} up, "
                f"such as '[80, 90]', got {text!r}."
            )
    return names


def runs_on(built: Sequence[str], gpu: str) -> bool:
    """Machine code serves one generation, and the newest architecture's PTX all later GPUs."""

    def serves(name: str) -> bool:
        if name.endswith("a"):
            return _number(name) == int(gpu)
        return _number(name) <= int(gpu) and _number(name) // 10 == int(gpu) // 10

    return any(map(serves, built)) or (bool(built) and _number(built[-1]) <= int(gpu))


def without_suffix(architecture: str) -> str:
    return architecture.rstrip("af")


def _number(architecture: str) -> int:
    return int(without_suffix(architecture))


def local_architectures() -> list[str]:
    gpus = range(paddle.device.cuda.device_count()) if paddle.is_compiled_with_cuda() else ()
    names = ("{}{}".format(*paddle.device.cuda.get_device_capability(gpu)) for gpu in gpus)
    return [name for name in names if _number(name) >= OLDEST_ARCHITECTURE]


def _find_cxx() -> str:
    name = setting("CXX") or "g++"
    if path := shutil.which(os.path.expanduser(name)):
        return str(absolute_path("CXX", path))
    raise BuildError(
        f"fastdeploy-ops needs a C++17 compiler, and {name!r} was not found. "
        f"Install g++, name a compiler in CXX, {_OR_PREBUILT}."
    )


def _find_nvcc() -> str:
    home = path_setting("CUDA_HOME") or path_setting("CUDA_PATH")
    candidates = [f"{home}/bin/nvcc"] if home else ["nvcc", "/usr/local/cuda/bin/nvcc"]
    for candidate in candidates:
        if path := shutil.which(candidate):
            # What is on PATH may be a wrapper, so ask nvcc where it lives. Its TMPDIR must exist.
            steps = _output(path, "--dryrun", "-E", "-x", "cu", os.devnull, TMPDIR=tempfile.gettempdir())
            folder = re.search(r"_HERE_=(.+)", steps)
            return str(Path(f"{folder[1]}/nvcc" if folder else path).absolute())
    raise BuildError(
        f"fastdeploy-ops needs the CUDA compiler, and {' or '.join(candidates)} was not found. "
        f"Install the CUDA toolkit, name its folder in CUDA_HOME, {_OR_PREBUILT}."
    )


def _output(*command: str, **variables: str) -> str:
    environment = tool_environment() | variables
    result = subprocess.run(command, env=environment, capture_output=True, text=True, errors="replace")
    output = result.stdout + result.stderr
    if result.returncode != 0:
        failure = f"`{' '.join(command)}` gave status {result.returncode}.\n{output}"
        raise BuildError(f"The compiler does not run: {failure.strip()}")
    return output
