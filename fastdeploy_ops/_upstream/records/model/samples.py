"""The trials of the model's ops run a few random tokens, with a real call's weights and settings.

The real call's tokens could be the start-up's placeholders, which would show little.
"""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
import paddle
from numpy.typing import ArrayLike
from paddle import Tensor

from fastdeploy_ops._upstream.calls import Call, copied, has_data, tensor_like
from fastdeploy_ops._upstream.form import Function
from fastdeploy_ops._upstream.record import TRIAL_TOKENS, Trial

if TYPE_CHECKING:  # Under Paddle 2.6.2, loading it here could crash.
    from numpy.random import Generator

# It returns new contents for the arguments that hold a step's tokens.
Sample = Callable[[Call, "Generator"], dict[str, ArrayLike]]
EXPERT_WEIGHTS = "up_gate_proj_weight", "down_proj_weight"
FP8_WEIGHTS = ("b",)
# FastDeploy's masked kernels need a multiple of four rows.
_CAPACITY = 8


def trial_on(sample: Sample, varying: Sequence[str] = ()) -> Trial:
    """A configuration is each tensor's dtype, rank and width, and the other arguments, but for `varying`."""

    def configuration(names: list[str]) -> Callable[[Sequence[Any]], Hashable]:
        steady = [position for position, name in enumerate(names) if name not in varying]
        return lambda values: tuple(_traits(values[position]) for position in steady)

    def samples(call: Call, find_op: Callable[[str], Function]) -> Iterator[tuple[str, Call]]:
        place = next((value.place for value in call.values() if has_data(value)), paddle.get_device())
        arrays = sample(call, np.random.default_rng(0))
        tensors = {
            name: tensor_like(call[name], value, place) if isinstance(call[name], Tensor) else value
            for name, value in arrays.items()
        }
        yield (
            f"{TRIAL_TOKENS} random tokens",
            copied(call | tensors, but=[*tensors, *EXPERT_WEIGHTS, *FP8_WEIGHTS]),
        )

    return Trial(configuration, samples)


def _traits(value: Any) -> Hashable:
    if not hasattr(value, "ndim"):
        return value  # type: ignore[no-any-return]
    return value.dtype, value.ndim, *value.shape[1:][-1:]


def rows(*names: str) -> Sample:
    def sample(call: Call, rng: Generator) -> dict[str, ArrayLike]:
        return {name: rng.standard_normal([TRIAL_TOKENS, *call[name].shape[1:]]) for name in names}

    return sample


def flat_rows(name: str) -> Sample:
    """The op takes any number of leading axes."""
    return lambda call, rng: {name: rng.standard_normal([TRIAL_TOKENS, call[name].shape[-1]])}


def masked_rows(name: str, counts: str) -> Sample:
    def sample(call: Call, rng: Generator) -> dict[str, ArrayLike]:
        experts, _, *rest = call[name].shape
        return {
            name: rng.standard_normal([experts, _CAPACITY, *rest]),
            counts: rng.integers(0, _CAPACITY + 1, [*call[counts].shape]),
        }

    return sample


def rows_to_scale(name: str, scales: ArrayLike) -> Sample:
    def sample(call: Call, rng: Generator) -> dict[str, ArrayLike]:
        shape = TRIAL_TOKENS, call["input"].shape[-1]
        return {"input": rng.standard_normal(shape), "out": np.zeros(shape), name: scales}

    return sample


rows_with_a_scale_each = rows_to_scale("scales", np.zeros(TRIAL_TOKENS))


def fp8_rows(call: Call, rng: Generator) -> dict[str, ArrayLike]:
    # Codes below 0x60 are finite numbers under 32, and 0x80 is the sign.
    shape = TRIAL_TOKENS, call["a"].shape[1]
    codes = rng.integers(0, 0x60, shape) | 0x80 * rng.integers(0, 2, shape)
    scales = rng.uniform(0.05, 0.2, [TRIAL_TOKENS, *call["a_scales"].shape[1:]])
    return {"c": np.zeros((TRIAL_TOKENS, call["c"].shape[1])), "a": codes, "a_scales": scales}


def rotated_rows(call: Call, rng: Generator) -> dict[str, ArrayLike]:
    positions = rng.integers(0, call["cos_sin_cache"].shape[0], TRIAL_TOKENS)
    return rows("query", "key")(call, rng) | {"position_ids": positions}


def biased_scores(call: Call, rng: Generator) -> dict[str, ArrayLike]:
    scores = rng.random([TRIAL_TOKENS, *call["scores"].shape[1:]])
    return {"scores": scores, "scores_with_bias": scores + 0.2 * rng.random(scores.shape[1])}


def chosen_experts(call: Call, rng: Generator) -> dict[str, ArrayLike]:
    return {"topk_ids": rng.integers(0, call["num_experts"], (TRIAL_TOKENS, 2))}


def sorted_rows(call: Call, rng: Generator) -> dict[str, ArrayLike]:
    ends = "tokens_expert_prefix_sum"
    if call["used_in_ep_low_latency"]:
        return masked_rows("permute_input", ends)(call, rng)
    count = call[ends].shape[0]
    experts = np.sort(rng.integers(0, count, TRIAL_TOKENS))
    arrays = rows("permute_input")(call, rng) | {ends: np.bincount(experts, minlength=count).cumsum()}
    if call["expert_idx_per_token"] is not None:
        arrays["expert_idx_per_token"] = experts
    return arrays


def expert_outputs(call: Call, rng: Generator) -> dict[str, ArrayLike]:
    choices, bias = call["top_k_weight"].shape[1], call["down_proj_bias"]
    return {
        "ffn_out": rng.standard_normal((TRIAL_TOKENS * choices, call["ffn_out"].shape[1])),
        "top_k_weight": rng.random((TRIAL_TOKENS, choices)),
        "permute_indices_per_token": rng.permutation(TRIAL_TOKENS * choices).reshape(choices, TRIAL_TOKENS),
        "top_k_indices": rng.integers(0, 1 if bias is None else bias.shape[0], (TRIAL_TOKENS, choices)),
    }
