"""Time `LLM.step` on a GPU, with random weights: python -m benchmarks.serving"""

import statistics
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any
from unittest import mock

import numpy as np
import paddle

from benchmarks.support import timing
from benchmarks.support.random_models import load_peak_bytes, random_llm, random_matrix
from benchmarks.support.results import Run, run_parser
from benchmarks.support.shapes import CONTEXT, MODELS, SHAPES, Shape
from benchmarks.support.timer import RUNS, microseconds
from fastdeploy_ops import _ops as ops
from fastdeploy_ops.engine import LLM
from fastdeploy_ops.engine._runner.proposers import NgramProposer
from fastdeploy_ops.presses import BlockPress, KeyDiffPress

BATCHES = (1, 8, 32, 128)
LONG_PROMPT, VERY_LONG_PROMPT = 4096, 20_000
SETTINGS_BATCH = 32
WARM_STEPS, TIMED_STEPS = 8, 32
# Bytes a microsecond of a large read, which is faster than a copy.
_READ_RATES = {"H100": 3.10e6, "H200": 4.40e6}
_rng = np.random.default_rng(0)


def random_prompt(length: int) -> list[int]:
    tokens: list[int] = _rng.integers(100, 30_000, length).tolist()
    return tokens


def start_decoding(llm: LLM, batch: int, **settings: Any) -> list[int]:
    """The newest request's context averages CONTEXT over the timed steps. Older ones' are a little longer."""
    length = CONTEXT - WARM_STEPS - TIMED_STEPS // 2
    settings |= {"max_new_tokens": CONTEXT, "end_tokens": []}
    ids = [llm.add_request(random_prompt(length), **settings) for _ in range(batch)]
    while len(llm.step()) < batch:
        pass
    for _ in range(WARM_STEPS):
        llm.step()
    return ids


def stop(llm: LLM, ids: list[int]) -> None:
    for request in ids:
        llm.abort(request)
    while llm.has_unfinished_requests():
        llm.step()


def decode_times(llm: LLM, batch: int, **settings: Any) -> tuple[float, float]:
    """The mean wall time of a step, and the host's part: a step's time when the GPU has caught up."""
    ids = start_decoding(llm, batch, **settings)
    wall = statistics.mean(microseconds(llm.step) for _ in range(TIMED_STEPS))
    host = []
    for _ in range(TIMED_STEPS):
        paddle.device.synchronize()
        host.append(microseconds(llm.step))
    stop(llm, ids)
    return wall, statistics.median(host)


def first_token_time(llm: LLM, prompt: Callable[[], list[int]], **options: Any) -> float:
    def once() -> float:
        tokens = prompt()
        paddle.device.synchronize()
        return microseconds(lambda: llm.generate([tokens], max_new_tokens=1, **options))

    return statistics.median([once() for _ in range(2 + RUNS)][2:])


def products_time(shape: Shape, rows: int) -> float:
    """Of cuBLAS alone, for all the layers."""
    pairs = [
        (random_matrix(rows, inputs), random_matrix(outputs, inputs)) for outputs, inputs in shape.matrices
    ]

    def multiply() -> None:
        for x, weight in pairs * shape.layers:
            paddle.matmul(x, weight, transpose_y=True)

    return timing.eager(multiply)


def experts_read(llm: LLM, batch: int) -> float:
    """By a layer of a decode step, on average. Random weights do not spread the tokens evenly."""
    counts, layer = [], ops.fused_moe_layer

    def counting(x: paddle.Tensor, logits: paddle.Tensor, *arguments: Any, **keywords: Any) -> paddle.Tensor:
        counts.append(len(np.unique(logits.numpy().argsort()[:, -arguments[-1] :])))
        return layer(x, logits, *arguments, **keywords)

    ids = start_decoding(llm, batch)
    with (
        mock.patch.object(llm._core.pipeline.runner, "graphs", None),
        mock.patch.object(ops, "fused_moe_layer", counting),
    ):
        for _ in range(4):
            llm.step()
    stop(llm, ids)
    return statistics.mean(counts)


def add_limit(run: Run, case: str, series: str, batch: int, size: int) -> None:
    for card in filter(run.device.__contains__, _READ_RATES):
        run.add(case, series, batch, size / _READ_RATES[card])


def measure(run: Run, name: str, llm: LLM, batches: list[int]) -> None:
    (shape, quantization), case = MODELS[name], f"LLM.step, {name}"
    for batch in batches:
        decode_times(llm, batch)  # The cache grows to its size.
        step, host = decode_times(llm, batch)
        size = shape.bytes_read(
            batch * CONTEXT, experts_read(llm, batch) if shape.experts else 0, quantization
        )
        for series, value in {"ours, eager": step, "host": host, "bytes": size}.items():
            run.add(case, series, batch, value)
        add_limit(run, case, "bandwidth limit", batch, size)


def measure_first_tokens(run: Run, name: str, llm: LLM) -> None:
    prefix = random_prompt(LONG_PROMPT)
    for series, value in {
        "ours, a new prompt": first_token_time(llm, lambda: random_prompt(LONG_PROMPT)),
        "its cuBLAS products": products_time(MODELS[name][0], LONG_PROMPT),
        "ours, after a prefix hit": first_token_time(llm, lambda: prefix + random_prompt(16)),
        "ours, a repeated prompt": first_token_time(llm, lambda: prefix),
    }.items():
        run.add(f"first token, {name}", series, 1, value)


def measure_settings(run: Run, name: str, llm: LLM) -> None:
    """Time a decode step with guesses and with masks."""
    vocab = SHAPES[name].vocab
    allowed = np.ones(vocab, bool)
    grammars = _rng.integers(-(2**31), 2**31, (7, -(-vocab // 32)), np.int32)
    propose = NgramProposer.propose

    def search_in_vain(*arguments: Any) -> list[int]:
        propose(*arguments)
        return []

    def add(series: str, **settings: Any) -> None:
        times = [decode_times(llm, SETTINGS_BATCH, **settings)[0] for _ in range(1 + RUNS)]
        run.add(f"LLM.step with settings, {name}", series, SETTINGS_BATCH, statistics.median(times[1:]))

    add("ours, plain")
    with mock.patch.object(NgramProposer, "propose", search_in_vain):
        add("ours, guesses never found", guesses=3)
    add("ours, a constant mask", token_mask=lambda _: allowed)
    add("ours, a new mask each step", token_mask=lambda output: grammars[len(output) % len(grammars)])
    # Random weights then draw from the whole vocabulary, so a guess is seldom found and never right.
    add("ours, sampled", temperature=2.0)
    add("ours, sampled, guesses seldom found", temperature=2.0, guesses=3)


def measure_caches(run: Run, name: str, llm: LLM) -> None:
    """Time a very long prompt's first token with each kind of cache."""
    kinds: dict[str, dict[str, Any]] = {
        "ours, plain": {},
        "ours, 4-bit": {"cache": "quantized"},
        "ours, KeyDiff": {"press": KeyDiffPress(0.5)},
        "ours, Block(KeyDiff)": {"press": BlockPress(KeyDiffPress(0.5))},
    }
    for series, options in kinds.items():
        value = first_token_time(llm, lambda: random_prompt(VERY_LONG_PROMPT), **options)
        run.add(f"first token of {VERY_LONG_PROMPT}, {name}", series, 1, value)


def main() -> None:
    parser = run_parser("benchmarks.serving", __doc__)
    parser.add_argument(
        "--models", nargs="+", choices=MODELS, default=list(SHAPES), help="(default: %(default)s)"
    )
    parser.add_argument(
        "--batches", nargs="+", type=int, default=list(BATCHES), help="(default: %(default)s)"
    )
    parser.add_argument("--load", action="store_true", help="measure the host's memory in a load instead")
    options = parser.parse_args()

    run = timing.start_run(options)
    for name in options.models:
        shape, quantization = MODELS[name]
        with tempfile.TemporaryDirectory() as folder:
            if options.load:
                run.figures[f"load, {name}"] = {"ours": load_peak_bytes(shape, Path(folder))}
            else:
                limits: dict[str, Any] = {
                    "max_batch": max(options.batches),
                    "max_batched_tokens": LONG_PROMPT,
                }
                llm = random_llm(shape, Path(folder), quantization=quantization, **limits)
                measure(run, name, llm, options.batches)
                measure_first_tokens(run, name, llm)
                if name == "1B":  # The host and the cache weigh most beside a small model.
                    measure_settings(run, name, llm)
                    measure_caches(run, name, llm)
                del llm
        run.save(options.output)
    print(options.output.read_text())


if __name__ == "__main__":
    main()
