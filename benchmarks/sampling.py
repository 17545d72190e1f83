"""Cases for the ops that pass over logits, probabilities or hidden states in the plain step."""

from collections.abc import Iterator

import numpy as np

import fastdeploy_ops as ops
from benchmarks.case import Case, tensor
from benchmarks.inputs import VOCAB, probabilities
from benchmarks.timing import copier

HISTORY = 4096
PROMPT = 512


def samplers(batch: int) -> Iterator[Case]:
    size = 4 * batch * VOCAB
    top_p, min_p, copy = (
        tensor([0.9] * batch, "float32"),
        tensor([0.05] * batch, "float32"),
        {"copy": copier(size)},
    )
    for kind in ("peaked", "flat"):
        probs = tensor(probabilities(kind, batch), "float32")
        yield Case(
            ops.rejection_top_p_sampling, f"top-p 0.9, {kind}", (probs, top_p, None, 1), size, vary_seed=True
        )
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
    # At temperature 1 the op skips its pass over the logits.
    settings = [("float32", HISTORY, 1.001), ("bfloat16", HISTORY, 1.001), ("float32", 32_768, 1.001)]
    for dtype, width, temperature in (*settings, ("float32", HISTORY, 1)):
        ids = np.full((batch, width), -1)
        ids[:, :HISTORY] = np.random.default_rng(0).integers(VOCAB, size=(batch, HISTORY))
        history, prompt, lengths = (
            tensor(ids, "int64"),
            tensor(ids[:, ::-1][:, -PROMPT:], "int64"),
            tensor([PROMPT] * batch, "int64"),
        )
        logits = tensor(np.log(probabilities("peaked", batch)), dtype)
        # Settings that change nothing cost the same, and keep the logits finite over many calls.
        scores = tensor([1] * batch, dtype), tensor([0] * batch, dtype), tensor([0] * batch, dtype)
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
            variant,
            (history, prompt, lengths, logits, *scores, *rest),
            size,
        )


def hidden_states(batch: int) -> Iterator[Case]:
    for slots, width in ((batch, 8192), (16 * batch, 8192), (32 * batch, 4096)):
        hidden = tensor(np.resize(probabilities("flat", 1), (slots, width)), "bfloat16")
        lengths = tensor(np.arange(slots + 1)), tensor([1] * slots), tensor([9] * slots), tensor([0] * slots)
        size, variant = 2 * slots * width, f"{slots // batch} x B rows of {width} bfloat16"
        yield Case(
            ops.rebuild_padding,
            variant,
            (hidden, *lengths, None, None, 1, False),
            2 * size,
            {"copy": copier(size)},
        )


GROUPS = (samplers, penalties, hidden_states)
