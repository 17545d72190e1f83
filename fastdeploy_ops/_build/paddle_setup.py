"""The setup.py of one build. It is copied beside recipe.json, and runs there."""

import json
import multiprocessing
import os
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

import paddle
from paddle.utils import cpp_extension

_compile_sources: Callable[[list[str]], list[str]]


def _compile_one(source: str) -> str:
    return _compile_sources([source])[0]


def _compile_in_parallel() -> None:
    """Paddle 2 takes one file at a time. It changes the compiler object for each, which rules out threads."""
    from distutils.ccompiler import CCompiler  # The one that setuptools supplies.

    serial = CCompiler.compile

    def parallel(compiler: Any, sources: list[str], *arguments: Any, **keywords: Any) -> list[str]:
        global _compile_sources

        def _compile_sources(some: list[str]) -> list[str]:
            return serial(compiler, some, *arguments, **keywords)

        jobs = int(os.environ.get("MAX_JOBS") or min(len(os.sched_getaffinity(0)), 16))
        with ProcessPoolExecutor(jobs, multiprocessing.get_context("fork")) as pool:
            return list(pool.map(_compile_one, sources))

    CCompiler.compile = parallel  # type: ignore[method-assign, assignment]


if __name__ == "__main__":
    recipe = json.loads(Path("recipe.json").read_bytes())
    if paddle.__version__.startswith("2."):
        _compile_in_parallel()
    extension = (cpp_extension.CUDAExtension if recipe["has_cuda"] else cpp_extension.CppExtension)(
        recipe["sources"],
        include_dirs=recipe["include_dirs"],
        extra_compile_args={"cxx": recipe["cxx_flags"], "nvcc": recipe["nvcc_flags"]},
        extra_link_args=recipe["link_flags"],
    )
    cpp_extension.setup(name=recipe["name"], ext_modules=extension)
