"""Cases for the ops that pass over logits or probabilities."""

from collections.abc import Iterator

import numpy as np

import fastdeploy_ops as ops
from benchmarks.support.case import Case, tensor
from benchmarks.support.inputs import VOCAB, probabilities
from benchmarks.support.timing import copier

HISTORY = 4096
PROMPT = 512


def samplers(batch: int) -> Iterator[Case]:
    size = 4 * batch * VOCAB
    top_p = tensor([0.9] * batch, "float32")
    min_p = tensor([0.05] * batch, "float32")
    copy = {"copy": copier(size)}
    for kind in ("peaked", "flat"):
        probs = tensor(probabilities(kind, batch), "float32")
        yield Case(
            ops.rejection_top_p_sampling, f"top-p 0.9, {kind}", (probs, top_p, None, 1), size, vary_seed=True
        )
        yield Case(ops.air_top_p_sampling, f"top-p 0.9, {kind}", (probs, top_p, None, None, 1, 0, ""), size)
        for k in (50, 1000):
            top_k = tensor([k] * batch, "int64")
            yield Case(
                ops.rejection_top_p_sampling,
                f"top-k {k}, top-p 0.9, {kind}",
                (probs, top_p, top_k, 1),
                size,
                vary_seed=True,
            )
            yield Case(ops.top_k_renorm_probs, f"k = {k}, {kind}", (probs, top_k), 2 * size, copy)
        yield Case(ops.min_p_sampling, kind, (probs, min_p), 2 * size, copy)


def penalties(batch: int) -> Iterator[Case]:
    # At temperature 1 the op skips its pass over the logits. A tiny penalty costs what any does, and
    # keeps the logits finite over many calls.
    for dtype, width, temperature, penalty in (
        ("float32", HISTORY, 1.001, 1e-6),
        ("bfloat16", HISTORY, 1.001, 1e-6),
        ("float32", 32_768, 1.001, 1e-6),
        ("float32", HISTORY, 1, 1e-6),
        ("float32", HISTORY, 1, 0),
    ):
        ids = np.full((batch, width), -1)
        ids[:, :HISTORY] = np.random.default_rng(0).integers(VOCAB, size=(batch, HISTORY))
        history = tensor(ids, "int64")
        prompt = tensor(ids[:, ::-1][:, -PROMPT:], "int64")
        lengths = tensor([PROMPT] * batch, "int64")
        logits = tensor(np.log(probabilities("peaked", batch)), dtype)
        scores = [tensor([value] * batch, dtype) for value in (1, 0, penalty)]
        rest = (
            tensor([temperature] * batch, "float32"),
            tensor([[-1]] * batch, "int64"),
            lengths,
            lengths,
            tensor([2], "int64"),
        )
        size = batch * (2 * VOCAB * logits.element_size() * (temperature != 1) + 8 * (width + PROMPT))
        variant = f"{dtype}, pre_ids {width} wide" + ", temperature 1" * (temperature == 1)
        yield Case(
            ops.get_token_penalty_multi_scores,
            variant + ", no penalty" * (penalty == 0),
            (history, prompt, lengths, logits, *scores, *rest),
            size,
            {"copy": copier(batch * VOCAB * logits.element_size())},
            cold=(history, prompt),
        )


GROUPS = (samplers, penalties)
