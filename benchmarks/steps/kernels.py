"""This module says which kernel runs for each recorded call."""

from collections.abc import Callable
from types import ModuleType
from typing import Any

import numpy as np
import paddle
from paddle import Tensor

import fastdeploy_ops as ops
from benchmarks.support.case import tensor
from fastdeploy_ops._dispatch import entry_points
from fastdeploy_ops._drop_in.model import machete

Kernel = Callable[..., Any]
_SLOTS = 128
# These work on one number for each slot, and no other kernel needs their results.
_SMALL_CALLS = "__add__ __mod__ __setitem__ add_ assign_out_ greater_equal logical_or where"


class Kernels:
    """Ours stand for Paddle's kernels and Triton's, and for any op that the module `theirs` lacks."""

    def __init__(self, theirs: ModuleType | None) -> None:
        self._theirs, self._ours = theirs, entry_points()
        self._counts, self._limits = (tensor(np.zeros(_SLOTS), "int64") for _ in range(2))
        self._flags = tensor(np.ones(_SLOTS), "bool")
        self._stand_ins: dict[str, Kernel] = {
            "machete_mm": machete.machete_mm,
            "machete_prepack_B": machete.machete_prepack_B,
            "qk_rmsnorm_fused": lambda qkv, gains, _, epsilon, *sizes: ops.rms_norm_per_head(
                qkv, gains, epsilon
            ),
            "paddle.matmul": self._matmul,
            "paddle.copy_": lambda to, source, *_: to.copy_(source, False),
            "paddle.embedding": lambda ids, table, *_: self._ours.embedding_lookup(ids, table),
            "paddle.top_p_sampling": self._sample,
            # A softmax reads and writes as much, and our sampler takes logits.
            **dict.fromkeys(("paddle.astype", "paddle.cast", "paddle.softmax"), self._widen),
            **{f"paddle.{name}": self._small for name in _SMALL_CALLS.split()},
            "paddle.__add__": self._add,
        }

    def __getitem__(self, name: str) -> Kernel:
        op = name if name.startswith("paddle.") else name.partition("__")[0]
        return getattr(self._theirs, op, None) or self._stand_ins.get(name) or getattr(self._ours, name)

    def _matmul(self, x: Tensor, weight: Tensor) -> Any:
        """On a GPU this is cuBLAS. Paddle's CPU build has no product in 16 bits."""
        if x.place.is_gpu_place():
            return paddle.matmul(x, weight)
        return ops.fused_linear(x, weight, weight_format="columns")

    def _widen(self, x: Tensor, *unused: Any) -> Any:
        return self._ours.widen_logits(x, x.shape[1])

    def _small(self, first: Tensor, *unused: Any) -> Tensor:
        self._ours.count_step(self._counts, self._flags, self._limits)
        return first

    def _add(self, x: Tensor, other: Any) -> Any:
        return self._ours.add_rows(x, other) if paddle.is_tensor(other) else self._small(x)

    def _sample(self, logits: Tensor, top_p: Tensor, threshold: None, seeds: Tensor, *unused: Any) -> Any:
        tokens = ops.sample_tokens(logits, seeds, self._counts, top_p=top_p).tokens
        return None, tokens.reshape([-1, 1])
