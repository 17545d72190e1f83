"""Cases for the seeded sampler and its verification."""

import itertools
from collections.abc import Iterator
from functools import partial
from typing import Any

import numpy as np
import paddle

import fastdeploy_ops as ops
from benchmarks.sampling.filters import HISTORY, PROMPT
from benchmarks.support import timing
from benchmarks.support.case import Case, tensor
from benchmarks.support.inputs import GUESSES, SMALL_VOCAB, VOCAB, logits, probabilities

ROWS = tuple(itertools.product((VOCAB, SMALL_VOCAB), ("peaked", "flat")))
COMMON = {"top_k": 50, "top_p": 0.9}


def per_row(batch: int, settings: dict[str, Any]) -> dict[str, Any]:
    def spread(name: str, value: float) -> paddle.Tensor:
        return tensor([value] * batch, "int64" if name == "top_k" else "float32")

    return {name: spread(name, value) for name, value in settings.items()}


def sampling(variant: str, scores: paddle.Tensor, settings: dict[str, Any], **others: Any) -> Case:
    batch, vocab = scores.shape
    keywords = per_row(batch, settings) | others
    # The time depends on the draws, so it is averaged over positions.
    turns = [{"positions": tensor([position] * batch, "int64"), **keywords} for position in range(20)]
    arguments = (scores, tensor(range(batch), "int64"))
    size = batch * vocab * scores.element_size()
    return Case(ops.sample_tokens, variant, arguments, size, keywords=turns)


def paddle_chain(scores: paddle.Tensor) -> paddle.Tensor:
    probs = paddle.nn.functional.softmax(scores)
    return paddle.multinomial(paddle.sort(probs, descending=True)[:, : COMMON["top_k"]])


def fused_sampler(batch: int) -> Iterator[Case]:
    for vocab, kind in ROWS:
        rows = f"{kind}, V = {vocab}"
        scores = tensor(logits(kind, batch, vocab), "float32")
        case = sampling(f"top-k 50, top-p 0.9, {rows}", scores, COMMON)
        if not timing.on_gpu():
            case.rivals["Paddle softmax, sort, multinomial"] = partial(paddle_chain, scores)
        yield case
        yield sampling(f"top-p 0.9, {rows}", scores, {"top_p": 0.9})
        yield sampling(f"greedy, {rows}", scores, {"temperature": 0})
        yield sampling(f"temperature, {rows}", scores, {"temperature": 0.8})
        yield sampling(f"top-k 64, {rows}", scores, {"top_k": 64})


def fused_options(batch: int) -> Iterator[Case]:
    scores, halves = (tensor(logits("peaked", batch), dtype) for dtype in ("float32", "bfloat16"))
    mask = tensor(np.random.default_rng(0).integers(-(2**31), 2**31, (batch, VOCAB // 32)))
    yield sampling("top-k 50, top-p 0.9, bfloat16", halves, COMMON)
    yield sampling("top-p 0.9, bfloat16", halves, {"top_p": 0.9})
    yield sampling("temperature, bfloat16", halves, {"temperature": 0.8})
    yield sampling("top-k 1000, top-p 0.9", scores, {"top_k": 1000, "top_p": 0.9})
    yield sampling("top-k 1000", scores, {"top_k": 1000})
    yield sampling("top-k 2048", scores, {"top_k": 2048})
    yield sampling("top-k 5000", scores, {"top_k": 5000})
    yield sampling("top-p 0.5", scores, {"top_p": 0.5})
    yield sampling("min-p 0.05", scores, {"min_p": 0.05})
    yield sampling("top-k 50, top-p 0.9, mask", scores, COMMON, allowed_mask=mask)
    yield sampling("top-k 50, top-p 0.9, 5 logprobs", scores, COMMON, num_logprobs=5)
    yield sampling("top-p 0.9, 5 logprobs", scores, {"top_p": 0.9}, num_logprobs=5)
    yield sampling("top-k 50, top-p 0.9, mask, 5 logprobs", scores, COMMON, allowed_mask=mask, num_logprobs=5)
    yield sampling("top-p 0.9, mask", scores, {"top_p": 0.9}, allowed_mask=mask)
    history = tensor(np.random.default_rng(0).integers(VOCAB, size=(batch, HISTORY)), "int64")
    case = sampling(
        "top-p 0.9, penalties", scores, {"top_p": 0.9, "repetition_penalty": 1.1}, history=history
    )
    case.cold = [history]
    yield case
    penalties = {"repetition_penalty": 1.1, "frequency_penalty": 0.1, "presence_penalty": 0.1}
    reports = {"num_logprobs": 5, "return_rank": True, "masked_logprobs": True}
    name = "top-k 50, top-p 0.9, penalties, mask, 5 logprobs"
    case = sampling(name, scores, COMMON | penalties, history=history, allowed_mask=mask, **reports)
    case.cold = [history]
    yield case


def fused_penalties(batch: int) -> Iterator[Case]:
    for vocab, kind in ROWS:
        ids = np.random.default_rng(0).integers(vocab, size=(batch, HISTORY + PROMPT))
        history = tensor(ids[:, :HISTORY], "int64")
        prompt = tensor(ids[:, HISTORY:], "int64")
        scores, changed = (tensor(logits(kind, batch, vocab), "float32") for _ in range(2))
        penalties = {"repetition_penalty": 1.1, "frequency_penalty": 0.1, "presence_penalty": 0.1}
        settings = {**COMMON, **penalties, "temperature": 0.8}
        case = sampling(
            f"penalties, {kind}, V = {vocab}", scores, settings, history=history, prompt_ids=prompt
        )
        case.cold = history, prompt

        # Settings that change almost nothing cost the same, and keep the logits finite over many calls.
        neutral = (tensor([value] * batch, "float32") for value in (1, 0, 1e-6, 1.001))
        lengths = tensor([PROMPT] * batch, "int64")
        no_ids = tensor([-1], "int64")
        penalize = partial(ops.get_token_penalty_multi_scores, history, prompt, lengths, changed, *neutral)
        case.rivals["our penalty op"] = partial(penalize, no_ids, lengths, lengths, no_ids)
        probs = probabilities(kind, batch)[:, :vocab]
        filters = per_row(batch, COMMON)
        probs_tensor = tensor(probs / probs.sum(1, keepdims=True), "float32")
        sample = partial(ops.rejection_top_p_sampling, probs_tensor, filters["top_p"], filters["top_k"], 1)
        case.rivals["our rejection sampler"] = sample
        yield case


def fused_verification(batch: int) -> Iterator[Case]:
    width = GUESSES + 1
    for vocab, kind in ROWS:
        rows = logits(kind, batch * width, vocab)
        steps = tensor([0] * batch, "int64")
        arguments = (
            tensor(rows, "float32"),
            tensor(np.roll(rows.argmax(1).reshape(batch, width), 1, 1), "int64"),
            tensor(np.arange(batch + 1) * width),
            tensor(range(batch), "int64"),
            steps,
            steps,
            tensor([False] * batch, "bool"),
            tensor([2**30] * batch, "int64"),
            tensor([-1], "int64"),
        )
        for name, settings in (("unfiltered", {"temperature": 0.8}), ("top-k 50, top-p 0.9", COMMON)):
            variant = f"{name}, {kind}, V = {vocab}"
            yield Case(
                ops.verify_tokens, variant, arguments, rows.nbytes, keywords=[per_row(batch, settings)]
            )


GROUPS = (fused_sampler, fused_options, fused_penalties, fused_verification)
