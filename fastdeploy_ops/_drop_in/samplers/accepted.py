"""This module lays out a speculative step's logprobs and sampling masks as each release does."""

from collections.abc import Sequence
from types import ModuleType
from typing import Any

import numpy as np
import paddle
from paddle import Tensor

from fastdeploy_ops._drop_in.samplers import logprobs
from fastdeploy_ops._drop_in.samplers.calls import Step
from fastdeploy_ops._library import library_with
from fastdeploy_ops._transfers import empty


class AcceptedTokens:
    """These are each slot's new tokens, end to end.

    Args:
        running: In 2.6, a bound on the slots that have tokens. It spares the wait for their count.
    """

    def __init__(self, step: Step, release: str, running: int) -> None:
        self._step, self._release, self._running = step, release, running
        state = step.state
        self._counts = state["accept_num"][: step.slots]
        if release == "2.6":
            self._rows = running * state["accept_tokens"].shape[1]
            self._offsets = state["cu_batch_token_offset"]
        else:
            self._rows = int(self._counts.numpy().sum())
            self._offsets = empty([step.slots + 1], paddle.int32, step.logits.place)

    def _gathered(self, logits: Tensor) -> tuple[Tensor, Tensor]:
        """Return the tokens, and their rows of the logits."""
        state = self._step.state
        tokens, rows = (
            paddle.zeros([self._rows], "int64"),
            paddle.empty([self._rows, logits.shape[1]], logits.dtype),
        )
        op = "speculate_get_accept_tokens_and_logits"
        getattr(library_with(op), op)(
            tokens,
            rows,
            logits,
            self._offsets,
            self._first_rows(),
            state["seq_lens_this_time"],
            state["seq_lens_encoder"],
            state["accept_num"],
            state["accept_tokens"],
        )
        return tokens, rows

    def _first_rows(self) -> Any:
        step = self._step
        if self._release in ("2.5", "2.6"):
            return step.state["cu_seqlens_q_output"]
        starts = paddle.arange(step.slots, dtype="int32") * step.max_model_len
        return starts - step.state["output_cum_offsets"].flatten()[: step.slots]

    def _add_layout(self, output: Any, tokens: Tensor) -> None:
        if self._release == "2.3":
            output.sampled_token_ids = tokens[:, 0].contiguous() if tokens.ndim == 2 else tokens
            output.token_num_per_batch = self._step.state["batch_token_num"] = self._counts
        is_on_host = self._release == "2.6"
        output.cu_batch_token_offset = logprobs.snapshot(self._offsets) if is_on_host else self._offsets

    def add_logprobs(self, output: Any, verified: Sequence[Tensor]) -> None:
        """`verified` are the results of `verify_tokens`."""
        tokens, _, _, logprob, top_ids, top_logprobs, ranks, _ = verified
        results = tokens, logprob, top_ids, top_logprobs, ranks
        packed = logprobs.packed(results, self._rows, self._counts, self._offsets)
        output.logprobs_tensors = logprobs.as_theirs(packed, self._release == "2.6")
        self._add_layout(output, packed[0])

    def add_their_logprobs(self, output: Any) -> None:
        """FastDeploy's methods report on `output.logits`, which are after the penalties."""
        sampler, metadata = self._step.sampler, self._step.metadata
        tokens, scores = self._gathered(output.logits)
        self._add_layout(output, tokens)
        if sampler.logprobs_mode == "raw_logprobs":
            bound = (self._running,) if self._release == "2.6" else ()
            scores = sampler.compute_logprobs(scores, metadata, *bound)
        elif sampler.logprobs_mode != "raw_logits":
            scores = paddle.nn.functional.log_softmax(scores)
        output.logprobs_tensors = sampler.gather_logprobs(scores, metadata.max_num_logprobs, token_ids=tokens)

    def add_sampling_mask(self, output: Any, module: ModuleType) -> None:
        metadata, counts = self._step.metadata, self._counts.numpy().ravel()
        slots = paddle.to_tensor(np.arange(len(counts)).repeat(counts))
        mask = module._compute_sampling_mask(
            paddle.nn.functional.softmax(self._gathered(output.logits)[1][: len(slots)]),
            metadata.top_p[slots],
            top_k=metadata.top_k[slots],
            top_k_list=metadata.top_k_list,
        )
        if self._release == "2.6":
            tokens, is_kept, output.logz_per_batch, rows = mask
            output.sampling_mask = logprobs.snapshot(tokens), logprobs.snapshot(is_kept), rows
        else:
            output.sampling_mask, output.logz_per_batch = mask
