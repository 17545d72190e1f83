"""Count the draws of `sample_tokens` on which the CPU and the GPU differ: python -m benchmarks.agreement"""

import itertools
from typing import Any

import numpy as np
import paddle

import fastdeploy_ops as ops
from benchmarks.support.inputs import VOCAB, logits

BATCH = 1024
SETTINGS: tuple[dict[str, Any], ...] = ({"top_k": 50, "top_p": 0.9}, {"top_p": 0.9}, {"temperature": 0.8})


def main() -> None:
    for (vocab, calls), kind in itertools.product(((VOCAB, 8), (1000, 512)), ("peaked", "flat")):
        places = paddle.CPUPlace(), paddle.CUDAPlace(0)
        rows = [paddle.to_tensor(logits(kind, BATCH, vocab), place=place) for place in places]
        for settings in SETTINGS:
            differing = 0
            for call in range(calls):
                seeds = [paddle.to_tensor(call * BATCH + np.arange(BATCH), place=place) for place in places]
                on_cpu, on_gpu = (
                    ops.sample_tokens(scores, place_seeds, place_seeds, **settings).tokens.numpy()
                    for scores, place_seeds in zip(rows, seeds, strict=True)
                )
                differing += int((on_cpu != on_gpu).sum())
            print(f"V = {vocab}, {kind}, {settings}: {differing} of {calls * BATCH:,} differ", flush=True)


if __name__ == "__main__":
    main()
