"""A source's folder decides the flags in its compile command."""

import shlex
from pathlib import Path

from paddle.utils import cpp_extension

from fastdeploy_ops._build.environment import setting
from fastdeploy_ops._build.sources import SOURCE_ROOT
from fastdeploy_ops._build.target import Target, without_suffix
from fastdeploy_ops._errors import BuildError

# These folders' results are equal bit for bit on both devices, so neither may fuse a multiply and an add.
BIT_EXACT_FOLDERS = {"step", "speculative", "sampling", "kv_cache", "quantization"}
# These may use instructions that only one architecture has, such as Hopper's `wgmma`. That costs a second
# pass of the compiler, because the PTX for later GPUs must do without them.
ARCHITECTURE_SPECIFIC_FOLDERS = {"attention", "gemm"}

_LANGUAGE_FLAGS = ["-std=c++17", "-O3", "-DNDEBUG", "-D_GLIBCXX_USE_CXX11_ABI=1", "-I."]
_HOST_FLAGS = ["-fPIC", "-fvisibility=hidden", "-fno-strict-aliasing"]


def user_flags() -> list[str]:
    given = setting("CXXFLAGS")
    try:
        return shlex.split(given)
    except ValueError as error:
        raise BuildError(f"CXXFLAGS: expected flags as a shell takes them, got {given!r}: {error}.") from None


def compile_command(target: Target, source: Path) -> list[str]:
    """The command runs in SOURCE_ROOT and names no file, so every copy of the sources has the same."""
    folder = source.parent.name
    is_exact = folder in BIT_EXACT_FOLDERS
    flags = [*_LANGUAGE_FLAGS, f'-DFD_FAMILY="{folder}"']
    host_flags = [*_HOST_FLAGS, "-ffp-contract=off" if is_exact else "-ffp-contract=fast"]
    if source.suffix == ".cu" and target.nvcc:
        return [
            target.nvcc,
            f"-ccbin={target.cxx}",
            *flags,
            *_architecture_flags(target, folder),
            "--expt-relaxed-constexpr",
            "--fmad=false" if is_exact else "--fmad=true",
            f"-Xcompiler={','.join(host_flags)}",
        ]
    if uses_paddle(source):
        flags += _paddle_flags(target)
    return [target.cxx, *user_flags(), *flags, *host_flags, "-fopenmp", "-x", "c++"]


def link_flags() -> list[str]:
    exports = SOURCE_ROOT / "binding/exports.map"
    return [*user_flags(), "-fopenmp", "-s", "-Xlinker", f"--version-script={exports}"]


def uses_paddle(source: Path) -> bool:
    return source.parent.name == "binding"


def _paddle_flags(target: Target) -> list[str]:
    folders = list(cpp_extension.CppExtension(["none.cc"]).include_dirs)
    flags = ["-DPADDLE_WITH_CUSTOM_KERNEL"]
    if target.nvcc:
        folders += [f"{target.cuda_home}/include", f"{target.cuda_home}/include/cccl"]
        flags.append("-DPADDLE_WITH_CUDA")
    return [*flags, *(f"-I{folder}" for folder in folders)]


def _architecture_flags(target: Target, folder: str) -> list[str]:
    flags = []
    for name in target.architectures:
        machine = "90a" if name == "90" else name
        is_shared = name == "90" and folder not in ARCHITECTURE_SPECIFIC_FOLDERS
        flags.append(f"-gencode=arch=compute_{name if is_shared else machine},code=sm_{machine}")
    # The newest architecture's plain PTX lets later GPUs run the library too.
    newest = without_suffix(target.architectures[-1])
    return [*flags, f"-gencode=arch=compute_{newest},code=compute_{newest}"]
