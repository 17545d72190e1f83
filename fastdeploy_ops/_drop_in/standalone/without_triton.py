"""Paddle's ops replace the Triton kernels that plain text serving needs, where Triton cannot run."""

from collections.abc import Callable
from types import ModuleType
from typing import Any

import paddle
from paddle import Tensor

from fastdeploy_ops._drop_in.after_import import after_import
from fastdeploy_ops._drop_in.standalone.cpu_kernels import top_p_sampling
from fastdeploy_ops._drop_in.standalone.optional_packages import is_placeholder

_SAMPLE = "fastdeploy.model_executor.layers.sample"


def token_ranks(x: Tensor, y: Tensor) -> Tensor:
    """A token's rank counts the logprobs of its row that are at least as large as its logprob."""
    return x.greater_equal(y).count_nonzero(-1)


def stop_early(stopper: Any, probs: Tensor, tokens: Tensor, stop_flags: Tensor) -> None:
    """A slot stops after a whole window of likely tokens. FastDeploy's fallback fails on a partial batch."""
    rows = probs.shape[0]
    window = paddle.concat([stopper.trunc_scores[:rows, 1:], probs.take_along_axis(tokens[:rows], 1)], 1)
    stops = (window > stopper.threshold).all(1, keepdim=True)
    stop_flags[:rows] = stop_flags[:rows] | stops.reshape(stop_flags[:rows].shape)
    stopper.trunc_scores[:rows] = window * (~stops).astype(window.dtype)


def draw_tokens(probs: Tensor, topp_seed: Tensor | None = None) -> Tensor:
    """The samplers of 2.6 draw with this if no request has a top-p, in the calls that ours delegate."""
    return top_p_sampling(probs, paddle.ones([probs.shape[0]], "float32"), topp_seed=topp_seed)[1]


def _hook(name: str, change: Callable[[ModuleType], None]) -> None:
    def change_without_triton(module: ModuleType) -> None:
        if is_placeholder("triton"):
            change(module)

    after_import(name, change_without_triton)


def adapt() -> None:
    _hook(
        "fastdeploy.model_executor.ops.triton_ops",
        lambda module: vars(module).update(_TRITON_AVAILABLE=False),
    )
    _hook(f"{_SAMPLE}.sampler", lambda module: vars(module).update(_random_sample=draw_tokens))
    _hook(f"{_SAMPLE}.logprobs", lambda module: vars(module).update(batched_count_greater_than=token_ranks))
    _hook(
        f"{_SAMPLE}.early_stopper",
        lambda module: setattr(module.RepetitionEarlyStopper, "process", stop_early),
    )
