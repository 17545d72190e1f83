"""Logprobs of the model's distribution, before any setting changes it."""

from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np
import paddle
from paddle import Tensor

from fastdeploy_ops import _ops as ops
from fastdeploy_ops.engine._models.layers import to_float32
from fastdeploy_ops.engine._models.transformer import Model
from fastdeploy_ops.engine._outputs import Logprobs
from fastdeploy_ops.engine._scheduler.plan import Admit, PromptScores

# The logits of this many of a prompt's rows exist at a time.
_SCORED_ROWS = 256


def as_dict(token: int, logprob: float, top_ids: Iterable[int], top_logprobs: Iterable[float]) -> Logprobs:
    likeliest = {id: value for id, value in zip(top_ids, top_logprobs, strict=True) if id >= 0}
    return likeliest | {token: logprob}


def score_prompt(model: Model, admission: Admit, columns: range, normed: Tensor) -> Iterator[PromptScores]:
    """`normed` has the last hidden state of each of these columns."""
    likeliest = min(admission.setup.sampling.prompt_logprobs or 0, model.config.vocab)
    for first in range(0, len(columns), _SCORED_ROWS):
        part = columns[first : first + _SCORED_ROWS]
        logits = model.head(normed[first : first + len(part)])
        if admission.setup.keeps_logits:
            yield to_float32(logits)
            continue
        targets = admission.tokens[part.start + 1 : part.stop + 1]
        ids = paddle.to_tensor(np.array(targets)[:, None], place=normed.place)
        # An infinite bias makes the sampler draw the given token, and so report its logprob.
        bias = paddle.to_tensor(np.full(ids.shape, np.inf, np.float32), place=normed.place)
        result = ops.sample_tokens(
            logits, ids, ids, temperature=0.0,
            bias_ids=ids, bias_values=bias, return_logprob=True, num_logprobs=likeliest,
        )  # fmt: skip
        assert result.logprob is not None
        # A token whose logit is NaN or -inf cannot be drawn.
        logprobs = np.where(result.tokens.numpy() == targets, result.logprob.numpy(), -np.inf).tolist()
        tops: list[Any] = [
            [()] * len(part) if top is None else top.tolist() for top in (result.top_ids, result.top_logprobs)
        ]
        yield list(map(as_dict, targets, logprobs, *tops))
