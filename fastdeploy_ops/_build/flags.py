"""These are the commands that compile and link. A source's folder and headers decide its flags."""

import shlex
from collections.abc import Sequence
from pathlib import Path

from paddle.utils import cpp_extension

from fastdeploy_ops._build.environment import setting
from fastdeploy_ops._build.sources import SOURCE_ROOT, with_includes
from fastdeploy_ops._build.target import Target, without_suffix
from fastdeploy_ops._errors import BuildError

# These folders' results are equal bit for bit on both devices, so neither may fuse a multiply and an add.
BIT_EXACT_FOLDERS = {"step", "speculative", "sampling", "kv_cache", "quantization"}
# Only Hopper has these instructions. They cost a second pass of the compiler, because the PTX for later GPUs
# must do without them.
_WGMMA_HEADER = "wgmma.cuh"

_LANGUAGE_FLAGS = ["-std=c++17", "-O3", "-DNDEBUG", "-D_GLIBCXX_USE_CXX11_ABI=1", "-I."]
_HOST_FLAGS = ["-fPIC", "-fvisibility-inlines-hidden", "-fno-semantic-interposition", "-fno-strict-aliasing"]


def user_flags(variable: str = "CXXFLAGS") -> list[str]:
    given = setting(variable)
    try:
        return shlex.split(given)
    except ValueError as error:
        raise BuildError(
            f"{variable}: expected flags as a shell takes them, got {given!r}: {error}."
        ) from None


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
            *_architecture_flags(target, source),
            "--expt-relaxed-constexpr",
            "--fmad=false" if is_exact else "--fmad=true",
            f"-Xcompiler={','.join(host_flags)}",
        ]
    if uses_paddle(source):
        flags += _paddle_flags(target)
    return [target.cxx, *user_flags(), *flags, *host_flags, "-fopenmp", "-x", "c++"]


def link_flags(name: str) -> list[str]:
    """A part finds the loaded ones that it needs by their names, wherever the cache has been moved."""
    exports = SOURCE_ROOT / "binding/exports.map"
    linker_flags = f"-Wl,-Bsymbolic-functions,-soname={name}"
    return [*user_flags(), "-fopenmp", "-s", linker_flags, "-Xlinker", f"--version-script={exports}"]


def part_link_command(target: Target, name: str, inputs: Sequence[Path]) -> list[str]:
    command = [target.cxx, "-shared", *map(str, inputs), *link_flags(name), "-Wl,--no-undefined"]
    if target.nvcc:
        command += [f"-L{target.cuda_home}/lib64", "-lcudart"]
    return [*command, *user_flags("LDFLAGS")]


def uses_paddle(source: Path) -> bool:
    return source.parent.name == "binding"


def _paddle_flags(target: Target) -> list[str]:
    folders = list(cpp_extension.CppExtension(["none.cc"]).include_dirs)
    flags = ["-DPADDLE_WITH_CUSTOM_KERNEL"]
    if target.nvcc:
        folders += [f"{target.cuda_home}/include", f"{target.cuda_home}/include/cccl"]
        flags.append("-DPADDLE_WITH_CUDA")
    return [*flags, *(f"-I{folder}" for folder in folders)]


def _architecture_flags(target: Target, source: Path) -> list[str]:
    uses_wgmma = any(path.name == _WGMMA_HEADER for path in with_includes(source))
    flags = []
    for name in target.architectures:
        machine = "90a" if name == "90" else name
        is_shared = name == "90" and not uses_wgmma
        flags.append(f"-gencode=arch=compute_{name if is_shared else machine},code=sm_{machine}")
    # The newest architecture's plain PTX lets later GPUs run the library too.
    newest = without_suffix(target.architectures[-1])
    return [*flags, f"-gencode=arch=compute_{newest},code=compute_{newest}"]
