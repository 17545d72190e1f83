"""Both sides of a replay have the same random weights and caches, so their logits must agree."""

import functools
import math
import zlib
from collections.abc import Callable, Hashable, Mapping
from typing import Any

import ml_dtypes
import numpy as np
import paddle
from numpy.typing import NDArray
from paddle import Tensor

from benchmarks.steps.recording import Buffer
from benchmarks.support.timing import TIMER

# It is a prime, so that no two rows are equal.
_POOL_NUMBERS = 1_000_003
# Each layer has the same numbers. Beside a small embedding, they would send all tokens to the same experts.
_EMBEDDING_SIZE = 8
_MACHETE_GROUP = 128


@functools.cache
def _normal_pool() -> NDArray[np.float32]:
    return np.random.default_rng(0).standard_normal(_POOL_NUMBERS, np.float32)


def _filled(pool: NDArray[Any], buffer: Buffer, shape: list[int]) -> Tensor:
    """The recordings are in float16, which FastDeploy can run on a CPU."""
    is_short = buffer.dtype == "float16"
    pool = pool.astype(ml_dtypes.bfloat16).view(np.uint16) if is_short else pool.astype(buffer.dtype)
    return paddle.to_tensor(np.resize(np.roll(pool, zlib.crc32(buffer.name.encode())), shape))


@functools.cache
def _code_pool(is_int4: bool) -> NDArray[np.uint8]:
    """The weights have a mean of 0. Any other would soon give all tokens the same hidden state."""
    rng, size = np.random.default_rng(0), 4 * _POOL_NUMBERS
    if not is_int4:
        return rng.integers(1, 256, size, np.uint8)
    low, high = rng.integers(1, 16, (2, size))
    return np.asarray(low + 16 * high, np.uint8)


def _inputs_of(codes: Buffer, named: Mapping[str, Buffer]) -> int:
    if codes.dtype == "int8":
        return codes.shape[-1]
    return named[f"{codes.name}_scale"].shape[0] * _MACHETE_GROUP


def _is_int4(codes: Buffer, named: Mapping[str, Buffer]) -> bool:
    outputs = named[f"{codes.name}_scale"].shape[-1]
    return (
        2 * math.prod(codes.shape[-2:]) * np.dtype(codes.dtype).itemsize == _inputs_of(codes, named) * outputs
    )


def _scale(buffer: Buffer, named: Mapping[str, Buffer]) -> float:
    """With it, a product of random codes is about as large as its input."""
    codes = named[buffer.name.removesuffix("_scale")]
    return math.sqrt(12 / _inputs_of(codes, named)) / (16 if _is_int4(codes, named) else 256)


class Weights:
    """Every layer has memory of its own, so that a step finds its weights cold."""

    def __init__(self) -> None:
        self._tensors: dict[Hashable, Tensor] = {}

    def get(
        self, buffer: Buffer, repeat: int, named: Mapping[str, Buffer], prepack: Callable[..., Tensor]
    ) -> Tensor:
        """`prepack` is the side's `machete_prepack_B`. `repeat` counts the copies of the second layer."""
        key = buffer.name, repeat, prepack if buffer.dtype == "int32" else None
        if key not in self._tensors:
            if repeat > 0:
                self._tensors[key] = TIMER.clone(self.get(buffer, 0, named, prepack))
            else:
                self._tensors[key] = self._random(buffer, named, prepack)
        return self._tensors[key]

    def _random(self, buffer: Buffer, named: Mapping[str, Buffer], prepack: Callable[..., Tensor]) -> Tensor:
        name, shape = buffer.name, buffer.shape
        if buffer.dtype.startswith("int"):
            codes = _code_pool(_is_int4(buffer, named)).view(buffer.dtype)
            if buffer.dtype == "int8":
                return _filled(codes, buffer, shape)
            b_type = "uint4b8" if _is_int4(buffer, named) else "uint8b128"
            return prepack(_filled(codes, buffer, shape[::-1]), "bfloat16", b_type, "")
        if name.endswith("_scale"):
            return _filled(np.full(4096, _scale(buffer, named)), buffer, shape)
        if name.endswith("norm.weight"):
            return _filled(np.ones(1), buffer, shape)
        if name.endswith("bias"):
            return _filled(np.zeros(1), buffer, shape)
        if not name:  # This is the table of rotations.
            return _filled(np.full(4096, math.sqrt(0.5)), buffer, shape)
        size = 1 if name.startswith("caches") else _EMBEDDING_SIZE if "embed" in name else shape[0] ** -0.5
        return _filled(size * _normal_pool(), buffer, shape)
