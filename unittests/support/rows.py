"""Rows of probabilities, arranged in the ways that trouble selection algorithms."""

import numpy as np


def softmax(logits):
    weights = np.exp(logits - logits.max(-1, keepdims=True))
    return (weights / weights.sum(-1, keepdims=True)).astype(np.float32)


def awkward_rows(rng, vocab):
    peaked = softmax(4 * rng.standard_normal(vocab))
    position = np.arange(vocab)
    spikes = np.zeros(vocab)
    spikes[rng.integers(vocab, size=3)] = 0.25
    rows = {
        "peaked": peaked,
        "flat": softmax(0.1 * rng.standard_normal(vocab)),
        "all equal": np.full(vocab, 1 / vocab),
        "many ties": softmax(np.round(2 * rng.standard_normal(vocab))),
        "ascending": np.sort(peaked),
        "descending": np.sort(peaked)[::-1],
        "three spikes": spikes,
        # Every large entry falls to the same few GPU threads.
        "periodic": softmax(np.where(position % 256 < 8, 9 + rng.random(vocab), rng.random(vocab))),
        "periodic ramp": softmax(np.where(position % 256 < 8, 9 + position / vocab, rng.random(vocab))),
    }
    return np.array(list(rows.values()), np.float32)


def draw_probs(rng, batch):
    """Rows of a random width. Rounded logits make ties common."""
    vocab = rng.choice([7, 100, 1001] + [20_001] * (batch < 64))
    return softmax(np.round(24 * rng.standard_normal((batch, vocab))) / 8)


def spoiled_rows(rng, vocab):
    """Sound rows around rows with NaN, infinite, negative, tiny or no mass. The last one's sum overflows."""
    rows = softmax(4 * rng.standard_normal((9, vocab)))
    rows[1], rows[2], rows[3, ::2], rows[4, vocab // 2], rows[8] = np.nan, 0, np.nan, np.inf, 3e38
    rows[5, ::3] *= -1
    rows[6] = np.where(np.arange(vocab) % 1000 == 3, 1e-42, 0)
    return rows
