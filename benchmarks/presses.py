"""Time presses by the calls that users make, on a GPU: python -m benchmarks.presses"""

import statistics
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any
from unittest import mock

import numpy as np
import paddle

from benchmarks.serving import random_prompt, stop
from benchmarks.support import timing
from benchmarks.support.case import normal
from benchmarks.support.inputs import BLOCK_SIZE, CONTEXTS, HEAD_SIZE, KV_HEADS, QUERY_HEADS, WIDTH, ZAP_UNITS
from benchmarks.support.random_models import random_llm
from benchmarks.support.results import Run, run_parser
from benchmarks.support.shapes import SHAPES
from benchmarks.support.timer import microseconds
from fastdeploy_ops import presses as p
from fastdeploy_ops.cache import PagedCache
from fastdeploy_ops.engine import LLM
from fastdeploy_ops.engine._text.tokenizer import Text

TOKENS, LAYERS, RUNS = CONTEXTS[-1], 32, 3
DECODE_BATCH, DECODE_CONTEXT, DECODE_STEPS = 32, 8192, 32
BLOCK_PRESS_TOKENS = 20_000
FirstToken = Callable[[list[int]], object]
_rng = np.random.default_rng(0)


def layer_presses() -> dict[str, tuple[p.Press, int]]:
    """Each with how many of the layers it is timed on."""

    def weights(*shape: int) -> Any:
        return np.broadcast_to(_rng.standard_normal(shape, np.float32) / shape[0] ** 0.5, (LAYERS, *shape))

    linear = {"weight": weights(WIDTH, KV_HEADS), "bias": weights(KV_HEADS)}
    mlp = {"hidden_weight": weights(WIDTH, ZAP_UNITS), "hidden_bias": weights(ZAP_UNITS)}
    mlp |= {"output_weight": weights(ZAP_UNITS, KV_HEADS), "output_bias": weights(KV_HEADS)}
    tuned = {
        name: getattr(p, f"{name}Press")(0.5)
        for name in ("Knorm", "KeyDiff", "StreamingLLM", "SnapKV", "TOVA")
    }
    tuned |= {
        "AdaKV(SnapKV)": p.AdaKVPress(p.SnapKVPress(0.5)),
        "ExpectedAttention": p.ExpectedAttentionPress(0.5),
        "KVzap, MLP": p.KVzapPress(0.5, data=mlp),
        "KVzap, linear": p.KVzapPress(0.5, model_type="linear", data=linear),
        "Compactor": p.CompactorPress(0.5),
    }
    others = {
        name: getattr(p, f"{name}Press")(0.5)
        for name in ("LagKV", "CUR", "Cap", "ThinK", "ObservedAttention")
    }
    for name in ("Chunk", "ChunkKV", "Block", "KeyRerotation", "CriticalKV", "CriticalAdaKV", "Merging"):
        others[f"{name}(KeyDiff)"] = getattr(p, f"{name}Press")(p.KeyDiffPress(0.5))
    others |= {"DMS(KeyDiff)": p.DMSPress(p.KeyDiffPress(), 0.0), "Finch": p.FinchPress(0.5)}
    return {name: (press, LAYERS if name in tuned else 2) for name, press in (tuned | others).items()}


class Prefill:
    """A request's layers, which are filled anew before each run."""

    def __init__(self) -> None:
        blocks = LAYERS * KV_HEADS * TOKENS // BLOCK_SIZE
        keys, values = (paddle.empty([blocks, BLOCK_SIZE, HEAD_SIZE], "bfloat16") for _ in range(2))
        self._pools = keys, values
        self._keys = normal(KV_HEADS * TOKENS // BLOCK_SIZE, BLOCK_SIZE, HEAD_SIZE)
        self._q, self._k = normal(TOKENS, QUERY_HEADS * HEAD_SIZE), self._keys.reshape([TOKENS, -1])
        self._model = p.ModelInfo(
            frequencies=0.8 ** np.arange(HEAD_SIZE // 2), output_weights=[normal(WIDTH, WIDTH)] * LAYERS
        )
        self._caches: dict[int, PagedCache] = {}

    def filled(self, layers: int) -> PagedCache:
        if layers not in self._caches:
            sizes = {"layers": layers, "kv_heads": KV_HEADS, "slots": 1, "max_length": TOKENS + 1}
            self._caches[layers] = PagedCache(self._pools[0], self._pools[1], **sizes)
        cache = self._caches[layers]
        cache.release(0)
        with cache.step([TOKENS]):
            pass
        dense = self._keys.reshape([KV_HEADS, TOKENS, HEAD_SIZE])
        for layer in range(layers):
            cache.write_keys(0, layer, dense)
            cache.write_values(0, layer, dense)
        paddle.device.synchronize()
        return cache

    def compress(self, press: p.Press, cache: PagedCache) -> float:
        """Returns the host's time until the last layer is queued."""
        context, start = p.Context(cache, 0, self._model, question_tokens=32), time.perf_counter()
        for layer in range(context.layers):
            press.compress(context, layer, self._q, self._k, self._q)
        queued = time.perf_counter()
        press.finish(context)
        paddle.device.synchronize()
        return (queued - start) * 1e6


def time_layers(run: Run, names: list[str] | None) -> None:
    """Per layer, from the first `compress` until the blocks are free. Also the extra memory."""
    prefill = Prefill()
    for name, (press, layers) in layer_presses().items():
        if names and name not in names:
            continue
        runs = []
        for _ in range(1 + (RUNS if layers == LAYERS else 1)):
            cache, start = prefill.filled(layers), time.perf_counter()
            host = prefill.compress(press, cache)
            runs.append(((time.perf_counter() - start) * 1e6 / layers, host / layers))
        cache = prefill.filled(layers)
        memory = timing.extra_bytes(lambda: prefill.compress(press, cache))  # noqa: B023
        wall, host = map(statistics.median, zip(*runs[1:], strict=True))
        for series, value in {"ours, eager": wall, "host": host, "extra bytes": memory}.items():
            run.add(f"press.compress, {name}", series, 1, value)


def under(llm: LLM, press: p.Press | None) -> FirstToken:
    return lambda prompt: llm.generate([prompt], press=press, max_new_tokens=1)


def first_token_times(calls: dict[str, FirstToken], runs: int, tokens: int = TOKENS) -> dict[str, float]:
    """The calls take turns, since a GPU slows down as it warms up."""
    times: dict[str, list[float]] = {name: [] for name in calls}
    for _ in range(1 + runs):
        for name, call in calls.items():
            prompt = random_prompt(tokens)
            paddle.device.synchronize()
            start = time.perf_counter()
            call(prompt)
            paddle.device.synchronize()
            times[name].append((time.perf_counter() - start) * 1e6)
    return {name: statistics.median(samples[1:]) for name, samples in times.items()}


class UnscoredKVzip(p.KVzipPress):
    """Only its extra forward passes."""

    def newest_inputs(self, context: p.Context) -> int:
        return 0

    def _evict(self, context: p.Context) -> None:
        self._scores(context)

    def _most_attention(self, probe: p.Layer, start: int, end: int) -> Any:
        return 0


class UnevenPress(p.KnormPress):
    """Each layer's heads keep from a fifth of the mean to 1.8 times it."""

    def _counts(self, heads: Any) -> Any:
        return (super()._counts(heads) * _rng.permutation(np.linspace(0.2, 1.8, heads.kv_heads))).astype(
            np.int64
        )


def decode_time(llm: LLM, press: p.Press) -> float:
    prompts = [random_prompt(DECODE_CONTEXT) for _ in range(DECODE_BATCH)]
    ids = [llm.add_request(prompt, press=press, max_new_tokens=10**4, end_tokens=[]) for prompt in prompts]
    while len(llm.step()) < DECODE_BATCH:
        pass
    times = [microseconds(llm.step) for _ in range(8 + DECODE_STEPS)][8:]
    stop(llm, ids)
    return statistics.mean(times)


def time_model(run: Run, parts: list[str]) -> None:
    figures: dict[str, dict[str, float]] = {}
    # The random model has no tokenizer. KVzip's instructions get a token for every four letters.
    words = mock.patch.object(Text, "encode", lambda _, text: random_prompt(len(text) // 4 + 1))
    with tempfile.TemporaryDirectory() as folder, words:
        llm = random_llm(SHAPES["8B"], Path(folder), max_batch=DECODE_BATCH)
        if "prefill" in parts:
            figures["a prefill under a press"] = first_token_times(
                {"none": under(llm, None), "SnapKV": under(llm, p.SnapKVPress(0.5))}, RUNS
            )
        if "kvzip" in parts:
            calls = {"unscored": under(llm, UnscoredKVzip(0.5)), "KVzip": under(llm, p.KVzipPress(0.5))}
            figures["a prefill and KVzip"] = first_token_times(calls, 1)
        if "decode" in parts:
            presses = {"even": p.KnormPress(0.5), "ragged": UnevenPress(0.5)}
            figures["a decode step after a press"] = {
                name: decode_time(llm, press) for name, press in presses.items()
            }
    for case, times in figures.items():
        for series, value in times.items():
            run.add(case, series, 1, value)


def time_block_press(run: Run) -> None:
    """A small model's prefill is the shortest beside the press's many rounds."""
    with tempfile.TemporaryDirectory() as folder:
        llm = random_llm(SHAPES["1B"], Path(folder))
        calls = {"none": under(llm, None), "Block(KeyDiff)": under(llm, p.BlockPress(p.KeyDiffPress(0.5)))}
        for series, value in first_token_times(calls, RUNS, BLOCK_PRESS_TOKENS).items():
            run.add(f"a 1B prefill of {BLOCK_PRESS_TOKENS} tokens under a press", series, 1, value)


def main() -> None:
    parts = ["layers", "prefill", "kvzip", "decode", "blocks"]
    parser = run_parser("benchmarks.presses", __doc__)
    parser.add_argument("--parts", nargs="+", choices=parts, default=parts, help="(default: all)")
    parser.add_argument("--presses", nargs="+", metavar="NAME", help="of those timed by layer (default: all)")
    options = parser.parse_args()
    run = timing.start_run(options)
    if "layers" in options.parts:
        time_layers(run, options.presses)
        run.save(options.output)
    if "blocks" in options.parts:
        time_block_press(run)
        run.save(options.output)
    if set(options.parts) - {"layers", "blocks"}:
        time_model(run, options.parts)
        run.save(options.output)
    print(options.output.read_text())


if __name__ == "__main__":
    main()
