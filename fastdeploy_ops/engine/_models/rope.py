"""RoPE's frequencies, with the scalings that Llama and Qwen checkpoints use."""

import math

import numpy as np
from numpy.typing import NDArray

from fastdeploy_ops.engine._loading.settings import Settings

Floats = NDArray[np.float32]
SCALINGS = "linear", "llama3", "yarn"


class Rope:
    def __init__(self, rope: Settings, window: int, head_size: int) -> None:
        self.window = window
        rope.choice("partial_rotary_factor", 1)
        kind = rope.choice("rope_type", "default", *SCALINGS)
        theta = rope.number("rope_theta")
        frequencies = 1 / theta ** (np.arange(0, head_size, 2) / head_size)
        self.gain = 1.0

        if kind != "default":
            factor = rope.number("factor")
            trained = rope.count("original_max_position_embeddings", self.window)
            # Each scaling slows some pairs by `factor`, leaves the fast ones, and blends those between.
            slowed: float | NDArray[np.float64] = 1.0
            if kind == "llama3":
                low, high = rope.number("low_freq_factor"), rope.number("high_freq_factor")
                if high <= low:
                    rope.refuse("high_freq_factor", "more than low_freq_factor")
                slowed = np.interp(trained * frequencies / (2 * math.pi), [low, high], [1, 0])
            elif kind == "yarn":
                slowed = _yarn_blend(rope, theta, head_size, trained)
                self.gain = rope.number("attention_factor", 1 + 0.1 * math.log(max(factor, 1)))
                self.window = max(self.window, int(factor * trained))
            frequencies = frequencies * (1 - slowed + slowed / factor)
        self.frequencies = frequencies.astype(np.float32)

    def tables(self, positions: int) -> tuple[Floats, Floats]:
        # Angles are rounded to float32, as they were in training.
        angles = np.arange(positions, dtype=np.float32)[:, None] * self.frequencies
        return np.cos(angles) * self.gain, np.sin(angles) * self.gain


def _yarn_blend(rope: Settings, theta: float, head_size: int, trained: int) -> NDArray[np.float64]:
    def pair_with(turns: float) -> float:
        return head_size / 2 * math.log(trained / (2 * math.pi * turns), theta)

    rope.choice("mscale", None)
    first, last = pair_with(rope.number("beta_fast", 32)), pair_with(rope.number("beta_slow", 1))
    if rope.choice("truncate", True, False):
        first, last = math.floor(first), math.ceil(last)
    first, last = max(first, 0), min(last, head_size - 1)
    return np.interp(np.arange(head_size // 2), [first, max(last, first + 0.001)], [0, 1])
