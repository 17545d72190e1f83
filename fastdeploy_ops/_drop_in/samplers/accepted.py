"""This module lays out a speculative step's logprobs and sampling masks as each release does."""

from types import ModuleType
from typing import Any

import numpy as np
import paddle
from paddle import Tensor

from fastdeploy_ops._drop_in.samplers.calls import Step
from fastdeploy_ops._library import library_with


class AcceptedTokens:
    """These are each slot's new tokens, end to end, with their rows of logits.

    Args:
        logits: The step's, after the penalties. FastDeploy reports on those under speculation.
        running: In 2.6, a bound on the slots that have tokens. It spares the wait for their count.
    """

    def __init__(self, step: Step, logits: Tensor, release: str, running: int) -> None:
        self._step, self._release, self._running = step, release, running
        state = step.state
        self._counts = state["accept_num"][: step.slots]
        if release == "2.6":
            rows, self._offsets = running * state["accept_tokens"].shape[1], state["cu_batch_token_offset"]
        else:
            rows, self._offsets = int(self._counts.numpy().sum()), paddle.empty([step.slots + 1], "int32")
        self._tokens = paddle.zeros([rows], "int64")
        self._logits = paddle.empty([rows, logits.shape[1]], logits.dtype)
        op = "speculate_get_accept_tokens_and_logits"
        getattr(library_with(op), op)(
            self._tokens,
            self._logits,
            logits,
            self._offsets,
            self._first_rows(),
            state["seq_lens_this_time"],
            state["seq_lens_encoder"],
            state["accept_num"],
            state["accept_tokens"],
        )

    def _first_rows(self) -> Any:
        step = self._step
        if self._release in ("2.5", "2.6"):
            return step.state["cu_seqlens_q_output"]
        starts = paddle.arange(step.slots, dtype="int32") * step.max_model_len
        return starts - step.state["output_cum_offsets"].flatten()[: step.slots]

    def add_logprobs(self, output: Any) -> None:
        sampler, metadata = self._step.sampler, self._step.metadata
        if self._release == "2.3":
            output.sampled_token_ids = self._tokens
            output.token_num_per_batch = self._step.state["batch_token_num"] = self._counts
        if sampler.logprobs_mode == "raw_logprobs":
            bound = (self._running,) if self._release == "2.6" else ()
            scores = sampler.compute_logprobs(self._logits, metadata, *bound)
        elif sampler.logprobs_mode == "raw_logits":
            scores = self._logits.clone()
        else:
            scores = paddle.nn.functional.log_softmax(self._logits)
        output.logprobs_tensors = sampler.gather_logprobs(
            scores, metadata.max_num_logprobs, token_ids=self._tokens
        )
        output.cu_batch_token_offset = _snapshot(self._offsets) if self._release == "2.6" else self._offsets

    def add_sampling_mask(self, output: Any, module: ModuleType) -> None:
        metadata, counts = self._step.metadata, self._counts.numpy().ravel()
        slots = paddle.to_tensor(np.arange(len(counts)).repeat(counts))
        mask = module._compute_sampling_mask(
            paddle.nn.functional.softmax(self._logits[: len(slots)]),
            metadata.top_p[slots],
            top_k=metadata.top_k[slots],
            top_k_list=metadata.top_k_list,
        )
        if self._release == "2.6":
            tokens, is_kept, output.logz_per_batch, rows = mask
            output.sampling_mask = _snapshot(tokens), _snapshot(is_kept), rows
        else:
            output.sampling_mask, output.logz_per_batch = mask


def _snapshot(tensor: Tensor) -> Tensor:
    """2.6 reads its output on the host, after an event, while the next step runs."""
    place = paddle.CUDAPinnedPlace() if tensor.place.is_gpu_place() else tensor.place
    return tensor._copy_to(place, False)  # type: ignore[no-any-return]
