"""This module makes the rows that our ops and their peers are timed on."""

import functools

import numpy as np
from numpy.typing import NDArray

VOCAB = 151_936
SMALL_VOCAB = 32_000
GUESSES = 3
BATCHES = (1, 8, 32, 128, 256)
QUERY_HEADS = 32
KV_HEADS = 8
HEAD_SIZE = 128
BLOCK_SIZE = 64
CONTEXTS = (4096, 32_768)
CHUNK = 2048
SNAP_WINDOW = 64
SNAP_KERNEL = 5
SINKS = 4
# DeepSeek-V3's cache, and its heads on eight cards and on one.
LATENT_SIZE, ROTARY_SIZE, LATENT_HEADS = 512, 64, (16, 128)
# The encoders of PaddleOCR-VL and ERNIE-VL.
PATCHES, ENCODER_HEADS, ENCODER_HEAD_SIZES = 4096, 16, (72, 80)
_DISTINCT_ROWS = 64


@functools.cache
def _rows(kind: str) -> NDArray[np.float32]:
    if kind == "sorted":
        return np.sort(_rows("peaked"))
    spread = {"peaked": 4.0, "flat": 0.5, "tied": 0.0}[kind]
    weights = np.exp(spread * np.random.default_rng(0).standard_normal((_DISTINCT_ROWS, VOCAB)))
    probs: NDArray[np.float32] = (weights / weights.sum(1, keepdims=True)).astype(np.float32)
    return probs


def probabilities(kind: str, batch: int) -> NDArray[np.float32]:
    """Return softmaxes of normal logits times 4 (peaked), 0.5 (flat) or 0 (tied), or sorted peaked rows."""
    return _rows(kind)[np.arange(batch) % _DISTINCT_ROWS]


def logits(kind: str, rows: int, vocab: int = VOCAB) -> NDArray[np.float32]:
    return np.log(_rows(kind)[:, :vocab])[np.arange(rows) % _DISTINCT_ROWS]


# The width of the 8B model, and the hidden units of KVzap's MLP for it.
WIDTH, ZAP_UNITS = 4096, 512
