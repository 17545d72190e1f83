"""These models have real shapes, and random bfloat16 weights."""

import functools
import math
import re
import threading
import time
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any
from unittest import mock

import ml_dtypes
import numpy as np
import paddle
from numpy.typing import NDArray
from safetensors.numpy import save_file

from benchmarks.support.shapes import Shape
from fastdeploy_ops.engine import LLM
from fastdeploy_ops.engine._loading.checkpoint import Checkpoint
from fastdeploy_ops.engine._models.mtp import PROJECTION

_POOL_NUMBERS = 1 << 24


@functools.cache
def _pool() -> NDArray[Any]:
    return (0.02 * np.random.default_rng(0).standard_normal(_POOL_NUMBERS, np.float32)).astype(
        ml_dtypes.bfloat16
    )


def random_matrix(*shape: int) -> paddle.Tensor:
    return paddle.to_tensor(np.resize(_pool().view(np.uint16), shape))


@dataclass
class _RandomTensor:
    shape: tuple[int, ...]
    offset: int  # Equal matrices would send all layers to the same experts.
    dtype = "bfloat16"

    def rows(self, first: int, count: int) -> NDArray[Any]:
        shape = min(count, self.shape[0] - first), *self.shape[1:]
        if len(shape) == 1:
            return np.ones(shape, ml_dtypes.bfloat16)
        return _pool()[self.offset + first :][: math.prod(shape)].reshape(shape)

    def in_pieces(self) -> Iterator[NDArray[Any]]:
        count = _POOL_NUMBERS // 2 // math.prod(self.shape[1:])
        return (self.rows(first, count) for first in range(0, self.shape[0], count))


class _RandomWeights(dict[str, _RandomTensor]):
    def take(self, name: str, *shape: int) -> _RandomTensor:
        return self.setdefault(name, _RandomTensor(shape, 257 * len(self)))

    def check_all_taken(self) -> None:
        """A random weight exists only once it is taken, so none is left over."""


def random_llm(shape: Shape, folder: Path, weights: _RandomWeights | None = None, **options: Any) -> LLM:
    """The weights never touch the disk. A `draft` is a Shape, or "mtp" for a dense ERNIE with that layer."""
    weights = _RandomWeights() if weights is None else weights
    shape.write_config(folder)
    if options.get("draft") == "mtp":
        shape.write_config(folder, model_type="ernie4_5")
        weights.take(f"{PROJECTION}.weight", shape.width, 2 * shape.width)
    elif draft := options.get("draft"):
        options["draft"] = folder / "draft"
        options["draft"].mkdir()
        draft.write_config(options["draft"])
    with mock.patch.object(Checkpoint, "weights", side_effect=[weights, _RandomWeights()]):
        return LLM(folder, **options)


def _private_bytes() -> int:
    return sum(map(int, re.findall(r"Anonymous: *(\d+) kB", Path("/proc/self/smaps").read_text()))) << 10


def load_peak_bytes(shape: Shape, folder: Path) -> dict[str, float]:
    """Return how far the host's memory rises while a checkpoint loads, mapped files aside."""
    weights = _RandomWeights()
    random_llm(shape, folder, weights)
    save_file(
        {name: np.concatenate([*tensor.in_pieces()]) for name, tensor in weights.items()},
        folder / "model.safetensors",
    )
    samples, start = [_private_bytes()], time.perf_counter()
    loader = threading.Thread(target=LLM, args=[folder])
    loader.start()
    while loader.is_alive():
        samples.append(_private_bytes())
        time.sleep(0.002)
    return {
        "peak bytes": max(samples) - samples[0],
        "largest tensor's bytes": 2 * max(math.prod(tensor.shape) for tensor in weights.values()),
        "seconds": time.perf_counter() - start,
    }
