"""The `doctor` command: what is installed, what would be swapped, and whether the ops work here."""

import importlib
import os
import platform
import textwrap
from collections.abc import Callable, Iterator
from importlib import metadata
from typing import Any

import numpy as np
import paddle

from fastdeploy_ops import __version__
from fastdeploy_ops import _ops as ops
from fastdeploy_ops._build.cache import cache_root
from fastdeploy_ops._build.stamp import check_architectures, check_stamp
from fastdeploy_ops._build.target import local_architectures
from fastdeploy_ops._drop_in import plugin
from fastdeploy_ops._drop_in.installed import fastdeploy_version, has_fastdeploy, is_2_3
from fastdeploy_ops._drop_in.plan import Plan, by_reason
from fastdeploy_ops._drop_in.samplers import Takeover
from fastdeploy_ops._drop_in.settings import SWITCH, Settings, mode
from fastdeploy_ops._drop_in.upstream import SAMPLERS, SAMPLERS_MODULE
from fastdeploy_ops._errors import BuildError
from fastdeploy_ops._library import library, library_path

Lines = Iterator[tuple[str, str]]


def _machine() -> Lines:
    yield "Version", f"fastdeploy-ops {__version__}"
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


def _inspection(settings: Settings) -> Lines:
    """Does what the plugin and the first calls would, and replaces nothing."""
    plan = Plan(settings)
    has_gpu = paddle.is_compiled_with_cuda() and paddle.device.cuda.device_count() > 0
    for meaning in plan.meanings.values():
        meaning.settle_on(paddle.CUDAPlace(0) if has_gpu else paddle.CPUPlace())
    try:
        module = importlib.import_module(SAMPLERS_MODULE)
        reasons = {name: Takeover(name, module, plan).why_left() for name in SAMPLERS}
    except ImportError as error:
        reasons = dict.fromkeys(SAMPLERS, f"cannot be imported: {error}")
    forms = [meaning.form["entry"] for meaning in plan.chosen().values() if meaning.form]
    samplers = [name for name, reason in reasons.items() if not reason]
    yield (
        "Would shadow" if settings.mode == "shadow" else "Would swap",
        f"{len(forms)} ops: {', '.join(forms) or 'none'}",
    )
    yield "Samplers", ", ".join(samplers) or "none"
    yield "Left alone", by_reason(plan.left() | {name: reason for name, reason in reasons.items() if reason})
    if not forms and not samplers:
        raise ValueError("Nothing would be replaced. Use FastDeploy 2.3, 2.5 or 2.6, or exclude less.")


def _loading() -> Lines:
    if fastdeploy_version() is None and not has_fastdeploy():
        return
    points = metadata.entry_points(group=plugin.GROUP)
    names = [point.name for point in points if point.module == plugin.__name__]
    listed = os.environ.get("FD_PLUGINS")
    problem = ""
    if not names:
        problem = "FastDeploy cannot find our entry point. Install this package with pip, beside FastDeploy."
    elif listed is None and not is_2_3(fastdeploy_version()):
        problem = f"This FastDeploy loads only the plugins in FD_PLUGINS. Add: export FD_PLUGINS={names[0]}"
    elif listed is not None and names[0] not in listed.split(","):
        wanted = ",".join(dict.fromkeys([*listed.replace(",", " ").split(), names[0]]))
        problem = f"FD_PLUGINS leaves this package out. Add {names[0]} to it: export FD_PLUGINS={wanted}"
    if problem and mode() != "off":
        raise ValueError(problem)
    unset = f"Some 2.3 builds need it named: export FD_PLUGINS={','.join(names[:1])}"
    yield "Plugin", problem or (unset if listed is None else "named in FD_PLUGINS")


def _drop_in() -> Lines:
    settings = Settings.read()
    version = fastdeploy_version()
    is_installed = version is not None or has_fastdeploy()
    yield "FastDeploy", version or ("unknown version" if is_installed else "not installed")
    yield "Switch", f"{settings.mode}. {SWITCH} can be swap, shadow or off."
    if is_installed:
        yield from _inspection(settings)
    elif settings.mode != "off":
        raise ValueError(f"{SWITCH} is set, but FastDeploy is not installed. Install it, or unset that.")


def run_doctor() -> bool:
    problems = []
    sections: tuple[Callable[[], Lines], ...] = _machine, _library, _drop_in, _loading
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
