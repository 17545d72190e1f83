"""Logits and settings for the seeded sampler's tests."""

import numpy as np

from unittests.support.places import FLOAT_DTYPES, f32, i64
from unittests.support.rows import awkward_rows
from unittests.support.seeded_reference import pack_mask

# Each takes another way through the GPU's kernel.
FILTERS = (
    {"temperature": 0},
    {"temperature": 0.8},
    {"top_k": 50, "top_p": 0.9},
    {"top_k": 256, "temperature": 1.5, "min_p": 0.02},
    {"top_k": 257},
    {"top_k": 3000, "top_p": 0.7},
    {"top_p": 0.9},
    {"top_p": 0.03, "temperature": 2},
    {"min_p": 0.1},
    {"top_p": 0.95, "min_p": 0.3},
    {"top_k": 1000, "top_p": 0.95, "min_p": 1e-4, "temperature": 1.5},
    {"top_k": 2048, "temperature": 3},
)
OFF = {"temperature": 1, "top_k": 0, "top_p": 1, "min_p": 0}


def mixed_filters(batch):
    """Row i gets the i-th of FILTERS, in turn."""
    rows = [{**OFF, **FILTERS[row % len(FILTERS)]} for row in range(batch)]
    return {name: (i64 if name == "top_k" else f32)([row[name] for row in rows]) for name in OFF}


def awkward_logits(rng, vocab):
    with np.errstate(divide="ignore"):
        return np.log(awkward_rows(rng, vocab))


def draw_logits(rng, rows):
    """Rows of a random width and dtype. Rounding makes ties common, and a few rows are unusable."""
    vocab = rng.choice([7, 100, 1001] + [20_001] * int(rows < 64))
    logits = np.round(24 * rng.standard_normal((rows, vocab))) / 8
    logits[rng.random(rows) < 0.05] = np.nan
    return logits.astype(FLOAT_DTYPES[rng.integers(3)])


def draw_seeds(rng, batch):
    return {
        "seeds": rng.integers(-(2**63), 2**63, batch),
        "positions": rng.integers(0, rng.choice([100, 2**40]), batch),
    }


def draw_adjustments(rng, batch, rows, vocab, width=40):
    def ids(columns):
        return np.where(
            rng.random((batch, columns)) < 0.3,
            rng.integers(-1, 5, (batch, columns)),
            rng.integers(0, vocab + 2, (batch, columns)),
        )

    return {
        "repetition_penalty": f32(rng.choice([1, 1.3, 0.5], batch)),
        "frequency_penalty": f32(rng.choice([0, 0.25, -0.001], batch)),
        "presence_penalty": f32(rng.choice([0, 0.7, -3], batch)),
        "history": ids(width),
        "history_lens": rng.integers(-1, width + 3, batch),
        "prompt_ids": ids(9),
        "prompt_lens": rng.integers(0, 11, batch),
        "banned_tokens": ids(2),
        "allowed_mask": pack_mask(rng.random((rows, vocab)) < rng.choice([0.1, 0.7, 1], (rows, 1))),
    }


def unset(params):
    """The value that leaves each argument off."""
    return {name: {"int": 0, "bool": False}.get(param["kind"]) for name, param in params.items()}


def draw_serving_settings(rng, batch, vocab):
    """What a server's buffers need, and a logit bias with repeated ids."""
    return {
        "banned_lens": rng.integers(-1, 4, batch),
        "history_starts": rng.integers(0, 9, batch),
        "history_slack": int(rng.integers(3)),
        "bias_ids": rng.integers(-1, rng.choice([5, vocab + 2]), (batch, 6)),
        "bias_values": f32(rng.choice([-np.inf, -2, 0, 0.5, 0.3, 6], (batch, 6))),
        "min_dec_len": rng.choice([0, 4, 50], batch),
        "end_tokens": i64([2, 77]),
    }


def draw_reports(rng, rows, vocab, sources=("raw", "filtered_logprobs", "penalized_logprobs")):
    per_request = (name for name in ("tempered_logprobs", "top_p_logprobs") if rng.random() < 0.25)
    return {
        "num_logprobs": int(rng.choice([1, 5, min(vocab, 300)])),
        "return_rank": True,
        "return_probability": True,
        "masked_logprobs": rng.random() < 0.5,
        str(rng.choice(sources)): True,
    } | {name: rng.random(2 * rows + 9) < 0.5 for name in per_request}


def draw_settings(rng, batch, rows, vocab):
    """Every setting, each as a tensor, a number or None."""
    choices = {
        "temperature": f32([0, 0.6, 1, 1, 3]),
        "top_k": i64([-1, 0, 0, 1, 3, 50, 300]),
        "top_p": f32([0, 1e-5, 0.3, 0.9, 0.9, 1, 1]),
        "min_p": f32([0, 0, 0, 0.05, 1]),
    }
    settings = {name: rng.choice(values, batch + 1) for name, values in choices.items()}
    settings |= draw_adjustments(rng, batch + 1, rows + 1, vocab)
    for name, values in settings.items():
        if (name in choices or name.endswith("_penalty")) and rng.random() < 0.15:
            settings[name] = values[0].item()
        elif name not in ("history", "prompt_ids") and rng.random() < 0.2:
            settings[name] = None
    if rng.random() < 0.3:
        return {name: value if name in choices else None for name, value in settings.items()}
    if settings["banned_tokens"] is not None and settings["history_lens"] is not None:
        settings |= draw_serving_settings(rng, batch + 1, vocab)
    return settings
