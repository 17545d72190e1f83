"""The recipe as a file that CMakeLists.txt includes."""

import os
from collections.abc import Sequence
from pathlib import Path

from paddle.utils import cpp_extension

from fastdeploy_ops._build.recipe import MODULE_NAME, write_recipe
from fastdeploy_ops._build.sources import all_files
from fastdeploy_ops._build.target import Target


def write_cmake_recipe(target: Target, folder: Path) -> None:
    recipe = write_recipe(target, folder)
    if target.nvcc:
        os.environ["CUDA_HOME"] = str(target.cuda_home)
    # Paddle adds its own folders and link flags to an extension.
    describe = cpp_extension.CUDAExtension if target.nvcc else cpp_extension.CppExtension
    extension = describe(recipe.sources, include_dirs=recipe.include_dirs, extra_link_args=recipe.link_flags)
    variables: dict[str, Sequence[object]] = {
        "NAME": [MODULE_NAME],
        "CXX": [target.cxx],
        "NVCC": [target.nvcc] if target.nvcc else [],
        "SOURCES": [folder / unit for unit in recipe.sources],
        "STAMPED_FILES": all_files(),
        "INCLUDE_DIRS": extension.include_dirs,
        "LIBRARY_DIRS": extension.library_dirs,
        "CXX_FLAGS": recipe.cxx_flags,
        "NVCC_FLAGS": recipe.nvcc_flags,
        "LINK_FLAGS": extension.extra_link_args,
    }
    lines = (
        f"set(FD_{name} {' '.join(f'[[{value}]]' for value in values)})\n" for name, values in variables.items()
    )
    (folder / "recipe.cmake").write_text("".join(lines))
