"""The sources and flags of one build. Paddle's extension builder and CMake both follow it."""

from dataclasses import dataclass
from pathlib import Path

from fastdeploy_ops._build.sources import SOURCE_ROOT, compiled_files
from fastdeploy_ops._build.stamp import stamp_source
from fastdeploy_ops._build.target import Target

MODULE_NAME = "fastdeploy_ops_native"
LIBRARY_NAME = f"{MODULE_NAME}.so"

# No contraction into fused multiply-adds, so that the CPU and the GPU round alike.
_HOST_FLAGS = ["-fvisibility=hidden", "-ffp-contract=off", "-fno-strict-aliasing"]
_LANGUAGE_FLAGS = ["-std=c++17", "-O3", "-DNDEBUG"]


@dataclass(frozen=True)
class Recipe:
    sources: list[str]
    include_dirs: list[str]
    cxx_flags: list[str]
    nvcc_flags: list[str]
    link_flags: list[str]


def write_recipe(target: Target, folder: Path) -> Recipe:
    """Write the translation units into `folder`, and return how to compile them."""
    units = {"stamp.cc": stamp_source(target)}
    for source in compiled_files():
        # Builders pick the compiler by suffix. A unit that includes the source lets `.cu` compile as C++.
        relative = source.relative_to(SOURCE_ROOT)
        suffix = source.suffix if target.nvcc else ".cc"
        units["_".join(relative.with_suffix(suffix).parts)] = f'#include "{relative}"\n'
    folder.mkdir(parents=True, exist_ok=True)
    for name, text in units.items():
        unit = folder / name
        if not unit.exists() or unit.read_text() != text:  # Keeps incremental builds incremental.
            unit.write_text(text)

    cuda_include = [str(target.cuda_home / "include/cccl")] if target.nvcc else []
    return Recipe(
        sources=list(units),
        include_dirs=[str(SOURCE_ROOT), *cuda_include],
        cxx_flags=[*_LANGUAGE_FLAGS, *_HOST_FLAGS, "-g0", "-fopenmp"],
        nvcc_flags=[
            *_LANGUAGE_FLAGS,
            *_architecture_flags(target),
            "--fmad=false",
            f"-Xcompiler={','.join(_HOST_FLAGS)}",
        ],
        link_flags=["-fopenmp", "-s", f"-Wl,--version-script={SOURCE_ROOT / 'binding/exports.map'}"],
    )


def _architecture_flags(target: Target) -> list[str]:
    machine_code = [f"-gencode=arch=compute_{name},code=sm_{name}" for name in target.architectures]
    # The newest architecture's PTX lets later GPUs run the library too.
    ptx = [f"-gencode=arch=compute_{name},code=compute_{name}" for name in target.architectures[-1:]]
    return machine_code + ptx
