"""Runs an op of the model and ours on a few random tokens, with a real call's weights and settings."""

from collections.abc import Hashable, Sequence
from typing import Any

import numpy as np
import paddle
from numpy.typing import ArrayLike
from paddle import Tensor

from fastdeploy_ops._drop_in.comparison import copied, outcome_of, run_on_copies, tensor_like
from fastdeploy_ops._drop_in.first_use import NamedTrials, as_text, tried
from fastdeploy_ops._drop_in.meaning import Meaning
from fastdeploy_ops._drop_in.model_comparison import model_differences
from fastdeploy_ops._forms import forms_of, names_of

# FastDeploy's masked kernels need a multiple of four rows.
_TOKENS, _CAPACITY = 37, 8
# Arguments that change from step to step, or whose last axis does.
_VARYING = {"estimate_total_token_nums", "permute_indices_per_token", "position_ids", "scales", "topk_ids"}
_ACTIVATIONS = ("input", "x", "query", "key", "gating_logits", "gating_output", "permute_input", "ffn_out")
_COUNTS = ("counts", "recv_expert_count", "token_nums_per_expert")


class ModelTrials(NamedTrials):
    def __init__(self, meaning: Meaning, count: int) -> None:
        """The form may wait for a probe. All those with `count` arguments have the same names."""
        super().__init__(
            next(names_of(form) for form in forms_of(meaning.op) if len(form["params"]) == count)
        )
        self._meaning = meaning
        self._steady = [i for i, name in enumerate(self._names) if name not in _VARYING]

    def key_of(self, values: Sequence[Any]) -> Hashable:
        steady = (values[i] for i in self._steady)
        return tuple(
            (own.dtype, own.ndim, *own.shape[1:][-1:]) if hasattr(own, "ndim") else own for own in steady
        )

    def describe(self, values: Sequence[Any]) -> str:
        steady = ((self._names[i], values[i]) for i in self._steady)
        return ", ".join(
            f"{name} {own.dtype} {own.shape}" if isinstance(own, Tensor) else f"{name}={own!r}"
            for name, own in steady
            if own is not None
        )

    def mismatch(self, values: Sequence[Any]) -> str:
        call = _Sample(self._meaning.op, dict(zip(self._names, values, strict=True))).call()
        self._meaning.settle_for([*call.values()])
        if (form := self._meaning.form) is None:
            return ""  # Its probe has left it alone, so the swap only counts its calls.
        values = [*call.values()]
        ours = tried(lambda: run_on_copies(form, values))
        values = copied(values, names_of(form))
        theirs = outcome_of(form, values, self._meaning.theirs(*values))
        return as_text(model_differences(form, call, theirs, ours))


class _Sample:
    """The real call's tokens could be the start-up's placeholders, which would show little."""

    def __init__(self, op: str, real: dict[str, Any]) -> None:
        self._op, self._real, self._rng = op, real, np.random.default_rng(0)
        tensors = [own for own in real.values() if isinstance(own, Tensor) and 0 not in own.shape]
        self._place = tensors[0].place if tensors else paddle.get_device()
        self._is_masked = bool(real.keys() & _COUNTS or real.get("used_in_ep_low_latency"))

    def call(self) -> dict[str, Any]:
        arrays = {name: self._activations(name) for name in _ACTIVATIONS if name in self._real}
        arrays |= {name: self._counts(name) for name in _COUNTS if name in self._real}
        arrays |= self._particular()
        tensors = {name: tensor_like(self._real[name], own, self._place) for name, own in arrays.items()}
        return self._real | tensors

    def _shape(self, name: str) -> list[int]:
        first, *rest = shape = self._real[name].shape
        if self._is_masked:
            return [first, _CAPACITY, *rest[1:]]
        if name == "gating_logits" or "_scaled_" in self._op or self._op == "gelu_tanh":
            return [_TOKENS, shape[-1]]
        return [_TOKENS, *rest]

    def _activations(self, name: str) -> ArrayLike:
        return self._rng.standard_normal(self._shape(name), np.float32)

    def _counts(self, name: str) -> ArrayLike:
        return self._rng.integers(0, _CAPACITY + 1, [*self._real[name].shape])

    def _particular(self) -> dict[str, ArrayLike]:
        real, rng = self._real, self._rng
        if "_scaled_" in self._op:
            scales = (
                {"scales": np.zeros(_TOKENS)}
                if "scales" in real
                else {"scale": [0.01 * self._op.startswith("static")]}
            )
            return {"out": np.zeros(self._shape("input")), **scales}
        if "position_ids" in real:
            return {"position_ids": rng.integers(0, real["cos_sin_cache"].shape[0], _TOKENS)}
        if "scores" in real:
            scores = rng.random(self._shape("scores"))
            return {"scores": scores, "scores_with_bias": scores + 0.2 * rng.random(scores.shape[1])}
        if "topk_ids" in real:
            return {"topk_ids": rng.integers(0, real["num_experts"], (_TOKENS, 2))}
        if "tokens_expert_prefix_sum" in real:
            return self._sorted_rows()
        if "ffn_out" in real:
            choices, bias = real["top_k_weight"].shape[1], real["down_proj_bias"]
            return {
                "ffn_out": rng.standard_normal((_TOKENS * choices, real["ffn_out"].shape[1])),
                "top_k_weight": rng.random((_TOKENS, choices)),
                "permute_indices_per_token": rng.permutation(_TOKENS * choices).reshape(choices, _TOKENS),
                "top_k_indices": rng.integers(0, 1 if bias is None else bias.shape[0], (_TOKENS, choices)),
            }
        return {}

    def _sorted_rows(self) -> dict[str, ArrayLike]:
        name = "tokens_expert_prefix_sum"
        if self._is_masked:
            return {name: self._counts(name)}
        count = self._real[name].shape[0]
        experts = np.sort(self._rng.integers(0, count, _TOKENS))
        ids = {} if self._real["expert_idx_per_token"] is None else {"expert_idx_per_token": experts}
        return {name: np.bincount(experts, minlength=count).cumsum(), **ids}
