"""The `doctor` command shows what is installed, what would be swapped, and whether the ops work here."""

import platform
import textwrap
from collections.abc import Callable
from typing import Any

import numpy as np
import paddle

from fastdeploy_ops import __version__
from fastdeploy_ops import _ops as ops
from fastdeploy_ops._build.cache import cache_root
from fastdeploy_ops._build.stamp import check_stamp
from fastdeploy_ops._build.target import local_architectures
from fastdeploy_ops._commands.doctor_fastdeploy import Lines, fastdeploy_lines
from fastdeploy_ops._drop_in.prebuild import load_formats, load_server_families, weight_formats
from fastdeploy_ops._errors import BuildError
from fastdeploy_ops._library import library_path


def _machine() -> Lines:
    yield "Version", f"fastdeploy-ops {__version__}"
    yield "Python", platform.python_version()
    yield "Paddle", paddle.__version__
    yield "CUDA", paddle.version.cuda() if paddle.is_compiled_with_cuda() else "none in this Paddle"
    yield "GPUs present", ", ".join(f"sm_{name}" for name in local_architectures()) or "none from sm_80 up"
    yield "Cache folder", str(cache_root())


def _library(quantizations: list[str]) -> Lines:
    load_server_families()
    if quantizations:
        load_formats(weight_formats(quantizations))
    stamp = check_stamp(library_path())
    yield "Library", str(library_path())
    yield "Compilers", "; ".join(stamp["compilers"])
    yield "Built for", ", ".join(["CPU", *(f"sm_{name}" for name in stamp["architectures"])])
    gpus = range(paddle.device.cuda.device_count() if stamp["architectures"] and local_architectures() else 0)
    for place in (paddle.CPUPlace(), *map(paddle.CUDAPlace, gpus)):
        _self_test(place)
        yield "Self-test", f"passed on {place}"


def _self_test(place: Any) -> None:
    """Check a sampler, a packing op and attention against NumPy."""

    def tensor(values: object, dtype: str) -> paddle.Tensor:
        return paddle.to_tensor(np.asarray(values, dtype), place=place)

    rng = np.random.default_rng(0)
    zeros = tensor([0] * 3, "int64")
    logits = rng.standard_normal((3, 50_000))
    (keys, values) = rng.standard_normal((2, 1, 16, 64))
    tokens = ops.sample_tokens(tensor(logits, "float32"), zeros, zeros, temperature=0.0).tokens
    packed = ops.get_padding_offset(
        tensor([[7, 8], [9, 0]], "int64"),
        tensor([0, 1], "int32"),
        tensor([3], "int64"),
        tensor([2, 1], "int32"),
    )[0]
    cache = (
        tensor(keys, "float16"),
        tensor(values, "float16"),
        tensor([[[0]]], "int32"),
        tensor([[15]], "int32"),
    )
    attended = ops.paged_attention(tensor(np.ones((1, 64)), "float16"), tensor([0, 1], "int32"), *cache)
    weights = np.exp(keys[0].sum(1) / 8)
    for name, got, expected in (
        ("sample_tokens", tokens, logits.argmax(1)),
        ("get_padding_offset", packed, [7, 8, 9]),
        ("paged_attention", attended, weights @ values[0] / weights.sum()),
    ):
        if not np.allclose(got.numpy(), expected, rtol=0, atol=0.01):
            raise BuildError(
                f"{name} gave a wrong result on {place}. Delete {library_path().parent}, and build it again."
            )


def run_doctor(quantizations: list[str]) -> bool:
    problems = []
    sections: tuple[Callable[[], Lines], ...] = _machine, lambda: _library(quantizations), fastdeploy_lines
    for section in sections:
        try:
            for label, text in section():
                print(
                    textwrap.fill(
                        text,
                        110,
                        initial_indent=f"{label:14}",
                        subsequent_indent=" " * 14,
                        break_long_words=False,
                        break_on_hyphens=False,
                    ),
                    flush=True,
                )
        except (BuildError, ImportError, RuntimeError, ValueError) as error:
            problems.append(f"Problem: {error}")
    print("", *problems or ["All is well."], sep="\n")
    return not problems
