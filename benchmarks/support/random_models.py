"""Models of real shapes, with random bfloat16 weights."""

import functools
import json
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

from fastdeploy_ops.engine import LLM
from fastdeploy_ops.engine._checkpoint import Checkpoint

_POOL_NUMBERS = 1 << 24


@functools.cache
def _pool() -> NDArray[Any]:
    return (0.02 * np.random.default_rng(0).standard_normal(_POOL_NUMBERS, np.float32)).astype(
        ml_dtypes.bfloat16
    )


@dataclass(frozen=True)
class Shape:
    layers: int
    width: int
    mlp_width: int
    head_size: int
    is_tied: bool
    heads: int = 32
    kv_heads: int = 8
    vocab: int = 128_256
    # With experts, the model is a Qwen3 one, and `mlp_width` is that of each.
    experts: int = 0
    top_k: int = 0

    @property
    def matrices(self) -> list[tuple[int, int]]:
        """A layer's dense products, as outputs and inputs."""
        q, kv = self.heads * self.head_size, self.kv_heads * self.head_size
        mlp = [] if self.experts else [(2 * self.mlp_width, self.width), (self.width, self.mlp_width)]
        return [(q + 2 * kv, self.width), (self.width, q), *mlp]

    @property
    def expert_bytes(self) -> int:
        return 6 * self.width * self.mlp_width

    def bytes_read(self, cached_tokens: int, experts: float = 0) -> int:
        """`experts` is how many a layer reads."""
        layer = sum(map(math.prod, self.matrices)) + 2 * cached_tokens * self.kv_heads * self.head_size
        return int(self.layers * (2 * layer + experts * self.expert_bytes)) + 2 * self.vocab * self.width

    @staticmethod
    def random(*shape: int) -> paddle.Tensor:
        return paddle.to_tensor(np.resize(_pool().view(np.uint16), shape))

    def write_config(self, folder: Path) -> None:
        config = {
            "model_type": "llama",
            "num_hidden_layers": self.layers,
            "hidden_size": self.width,
            "intermediate_size": self.mlp_width,
            "num_attention_heads": self.heads,
            "num_key_value_heads": self.kv_heads,
            "head_dim": self.head_size,
            "vocab_size": self.vocab,
            "tie_word_embeddings": self.is_tied,
            "max_position_embeddings": 131_072,
        }
        if self.experts:
            config |= {"model_type": "qwen3_moe", "num_experts": self.experts, "norm_topk_prob": True}
            config |= {"num_experts_per_tok": self.top_k, "moe_intermediate_size": self.mlp_width}
        (folder / "config.json").write_text(json.dumps(config))


# Those of Llama 3.2 1B, Llama 3.1 8B and Qwen3-30B-A3B.
SHAPES = {
    "1B": Shape(16, 2048, 8192, 64, is_tied=True),
    "8B": Shape(32, 4096, 14_336, 128, is_tied=False),
    "30B-A3B": Shape(48, 2048, 768, 128, is_tied=False, kv_heads=4, vocab=151_936, experts=128, top_k=8),
}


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
        """There are only those that were taken."""


def random_llm(shape: Shape, folder: Path, weights: _RandomWeights | None = None, **options: Any) -> LLM:
    """The weights never touch the disk."""
    shape.write_config(folder)
    with mock.patch.object(
        Checkpoint, "weights", return_value=_RandomWeights() if weights is None else weights
    ):
        return LLM(folder, **options)


def _private_bytes() -> int:
    return sum(map(int, re.findall(r"Anonymous: *(\d+) kB", Path("/proc/self/smaps").read_text()))) << 10


def load_peak_bytes(shape: Shape, folder: Path) -> dict[str, float]:
    """How far the host's memory rises while a checkpoint loads, mapped files aside."""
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
