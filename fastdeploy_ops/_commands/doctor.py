"""The `doctor` command: what is installed, what would be swapped, and whether the ops work here."""

import os
import platform
import textwrap
from collections.abc import Callable, Iterator
from importlib import metadata
from typing import Any

import numpy as np
import paddle

from fastdeploy_ops import _ops as ops
from fastdeploy_ops._build.cache import cache_root
from fastdeploy_ops._build.stamp import check_architectures, check_stamp
from fastdeploy_ops._build.target import local_architectures
from fastdeploy_ops._drop_in import plan, plugin
from fastdeploy_ops._drop_in.upstream import SAMPLER_NOTE
from fastdeploy_ops._errors import BuildError
from fastdeploy_ops._library import library, library_path

Lines = Iterator[tuple[str, str]]


def _machine() -> Lines:
    yield "Python", platform.python_version()
    yield "Paddle", paddle.__version__
    yield "CUDA", paddle.version.cuda() if paddle.is_compiled_with_cuda() else "none in this Paddle"
    yield "GPUs present", ", ".join(f"sm_{name}" for name in local_architectures()) or "none from sm_80 up"
    yield "Cache folder", str(cache_root())


def _library() -> Lines:
    stamp = check_stamp(library_path())
    yield "Library", str(library_path())
    yield "Compilers", "; ".join(stamp["compilers"])
    yield "Built for", ", ".join(["CPU", *(f"sm_{name}" for name in stamp["architectures"])])
    check_architectures(library_path())
    library()
    gpus = range(paddle.device.cuda.device_count() if stamp["architectures"] and local_architectures() else 0)
    for place in (paddle.CPUPlace(), *map(paddle.CUDAPlace, gpus)):
        _self_test(place)
        yield "Self-test", f"passed on {place}"


def _self_test(place: Any) -> None:
    """A sampler, a packing op and attention, against NumPy."""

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
                f"{name} gave a wrong result on {place}. Delete {library_path()}, and build it again."
            )


def _drop_in() -> Lines:
    mode = plan.mode()
    version = plan.fastdeploy_version()
    is_installed = version is not None or plan.has_fastdeploy()
    yield "FastDeploy", version or ("unknown version" if is_installed else "not installed")
    yield "Switch", f"{mode}. {plan.SWITCH} can be swap, shadow or off."
    chosen = plan.plan_for(version if is_installed else "2.3", shadow=mode == "shadow")
    verb = "Would shadow" if mode == "shadow" else "Would swap"
    assumed = "" if is_installed else " of FastDeploy 2.3"
    yield verb, f"{len(chosen.chosen)} ops{assumed}: {', '.join(chosen.chosen) or 'none'}"
    yield "Left alone", chosen.left_alone()
    yield (
        "Sampling",
        f"{SAMPLER_NOTE} FD_SAMPLING_CLASS is {os.environ.get('FD_SAMPLING_CLASS') or 'not set'}.",
    )
    if mode == "off":
        return
    names = [
        point.name for point in metadata.entry_points(group=plugin.GROUP) if point.module == plugin.__name__
    ]
    if not is_installed:
        raise ValueError(f"{plan.SWITCH} is set, but FastDeploy is not installed. Install it, or unset that.")
    if not names:
        raise ValueError(
            "FastDeploy cannot find our entry point. Install this package with pip, beside FastDeploy."
        )
    if "FD_PLUGINS" in os.environ and names[0] not in os.environ["FD_PLUGINS"].split(","):
        raise ValueError(f"FD_PLUGINS keeps FastDeploy from loading this package. Add {names[0]} to it.")
    if not chosen.chosen:
        raise ValueError(
            "No op would be replaced. Use FastDeploy 2.3 to 2.5, exclude fewer ops, or name this release's "
            "meaning in FASTDEPLOY_OPS_UPSTREAM_VERSION and check it in shadow mode."
        )


def run_doctor() -> bool:
    problems = []
    sections: tuple[Callable[[], Lines], ...] = _machine, _library, _drop_in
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
