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
