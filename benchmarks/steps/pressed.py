"""Time what a press saves in FastDeploy's decode step, and what it adds to a prefill, on a GPU."""

import copy
import functools
import statistics
from collections.abc import Callable
from typing import Any

import numpy as np
from paddle import Tensor

from benchmarks.append_attention import new_cache, repeated
from benchmarks.steps import recording
from benchmarks.steps.__main__ import step_time
from benchmarks.steps.kernels import Kernels
from benchmarks.steps.replay import Replay, tensors_in
from benchmarks.steps.weights import Weights
from benchmarks.support import timing
from benchmarks.support.case import normal, tensor
from benchmarks.support.inputs import BLOCK_SIZE, HEAD_SIZE, QUERY_HEADS
from benchmarks.support.random_models import random_matrix
from benchmarks.support.results import Run, run_parser
from benchmarks.support.shapes import SHAPES
from benchmarks.support.timer import RUNS, microseconds
from benchmarks.support.timing import TIMER
from fastdeploy_ops import presses
from fastdeploy_ops._drop_in.pressing.worker import NONE_EVICTED
from fastdeploy_ops._library import declarations
from fastdeploy_ops._ops import internal
from unittests.drop_in.fake.runner import Request, Runner

MODEL, BATCH, RATIO = "8B-wint8", 32, 0.5
CHUNK, OPENING = 8192, 30
PRESSES = {"KeyDiff": presses.KeyDiffPress(RATIO), "SnapKV": presses.SnapKVPress(RATIO)}


def with_context(step: recording.Step, tokens: int, evicted: int) -> recording.Step:
    """Return the recorded step as it would be with longer requests, which have lost some tokens."""
    step = copy.deepcopy(step)
    call = next(call for call in step.calls if call.name == "layer_attention")
    names = (param["name"] for param in declarations()[call.name]["params"])
    arguments = dict(zip(names, call.arguments, strict=True))
    held, columns = (tokens - evicted) // BLOCK_SIZE + 1, tokens // BLOCK_SIZE + 4

    def resize(memory: str, axis: int, size: int) -> recording.Buffer:
        step.buffers[memory].shape[axis] = size
        for use in tensors_in([call.arguments for call in step.calls]):
            if use["memory"] == memory:
                use["shape"][axis] = size
        return step.buffers[memory]

    for memory, buffer in step.buffers.items():
        if buffer.name.startswith("caches"):
            resize(memory, 0, BATCH * held)
    resize(arguments["rotary_embs"]["memory"], 2, columns * BLOCK_SIZE)
    tables = resize(arguments["block_tables"]["memory"], 1, columns)
    rows = np.full(tables.shape, -1)
    rows[:BATCH, :held] = np.random.default_rng(0).permutation(BATCH * held).reshape(BATCH, held)
    if evicted:
        rows[:BATCH, -1] = NONE_EVICTED - evicted
    tables.contents = rows.tolist()
    lengths = step.buffers[arguments["seq_lens_decoder"]["memory"]]
    lengths.contents = [[tokens * (slot < BATCH)] for slot in range(lengths.shape[0])]
    return step


def measure_steps(run: Run, tokens: int) -> None:
    """The pressed step uses a part of the other's caches."""
    step, weights = recording.load(MODEL)[str(BATCH)][recording.OURS], Weights()
    for series, evicted in (("ours, no press", 0), ("ours, pressed", int(tokens * RATIO))):
        replay = Replay(with_context(step, tokens, evicted), Kernels(None), weights)
        replay()
        run.add(f"a step of {BATCH} requests, {MODEL}", series, tokens, step_time(replay, str(BATCH)))


class Prefill:
    """This is the 8B's prefill in bfloat16, through the press's worker. The layers share their weights."""

    def __init__(self, tokens: int, cache: str) -> None:
        self._shape, self._tokens = SHAPES["8B"], tokens
        self._blocks = np.random.default_rng(0).permutation(tokens // BLOCK_SIZE + 1).tolist()
        self._caches = [
            new_cache(cache, len(self._blocks)) | {"cache_quant_type": cache}
            for _ in range(self._shape.layers)
        ]
        angles = np.outer(range(tokens), 5e5 ** -np.linspace(0, 1, HEAD_SIZE // 2, endpoint=False))
        self._rope = tensor(np.stack([np.cos(angles), np.sin(angles)])[:, None, :, None], "float32")
        self._weights = [random_matrix(*size) for size in self._shape.matrices]
        self._gains = tensor(np.ones(self._shape.width), "bfloat16")
        self._hidden = repeated(normal(509, self._shape.width), CHUNK)
        self._qkv = internal.layer_linear(self._hidden, self._weights[0])

    def whole_layer(self, index: int, x: Tensor, attend: Callable[..., Tensor]) -> Tensor:
        qkv, output, gate_up, down = self._weights
        normed = functools.partial(internal.layer_linear, norm_weight=self._gains, epsilon=1e-5)
        x = internal.layer_linear(attend(normed(x, qkv)), output, residual=x)
        return internal.layer_linear(normed(x, gate_up, gated=True), down, residual=x)

    def press_alone(self, index: int, x: Tensor, attend: Callable[..., Tensor]) -> Tensor:
        attend(self._qkv, attends=False)
        return x

    def caller(self, run_layer: Any, press: presses.ScorerPress | None, opening: int) -> Callable[[], None]:
        sizes = (1, len(self._blocks) + 2), self._shape.width
        runner = Runner(
            self._caches, len(self._caches), self._rope, QUERY_HEADS, "bfloat16", *sizes, run_layer
        )
        if press:
            runner.press_with(press)
        request = Request(0, self._tokens, self._blocks, press, opening)

        def call() -> None:
            for start in range(0, self._tokens, CHUNK):
                end = min(start + CHUNK, self._tokens)
                runner.insert_tasks_v1([request.task("PREFILL", start, end)])
                runner.execute_model(self._hidden[: end - start])
                TIMER.wait()

        return call


def measure_prefills(run: Run, tokens: int, cache: str) -> None:
    prefill = Prefill(tokens, cache)
    calls = {"ours, no press": prefill.caller(prefill.whole_layer, None, 0)}
    for name, press in PRESSES.items():
        for label, opening in ((name, 0), (f"{name}, in a chat", OPENING)):
            calls[f"ours, {label}"] = prefill.caller(prefill.whole_layer, press, opening)
            calls[f"ours, {label}, alone"] = prefill.caller(prefill.press_alone, press, opening)
    # The variants take turns, since a card slows as it warms.
    turns = [[microseconds(call) for call in calls.values()] for _ in range(1 + RUNS)][1:]
    for series, times in zip(calls, zip(*turns, strict=True), strict=True):
        run.add(f"a prefill, 8B, cache {cache}", series, tokens, statistics.median(times))


def main() -> None:
    parser = run_parser("benchmarks.steps.pressed", __doc__)
    parser.add_argument("--tokens", nargs="+", type=int, default=[2000, 16384], help="(default: %(default)s)")
    parser.add_argument(
        "--caches", nargs="+", default=["none", "block_wise_fp8"], help="(default: %(default)s)"
    )
    options = parser.parse_args()
    run = timing.start_run(options)
    for tokens in options.tokens:
        for cache in options.caches:
            measure_prefills(run, tokens, cache)
            run.save(options.output)
        measure_steps(run, tokens)
        run.save(options.output)
    print(options.output.read_text())


if __name__ == "__main__":
    main()
