"""Measure time and memory at the usual size and at ten times it: python -m benchmarks.growth

Linear growth is a factor of 10 at most. An input that leaves the cache can add to that.
"""

from collections.abc import Callable
from functools import partial

import numpy as np
import paddle

import fastdeploy_ops as ops
from benchmarks.attention import attention
from benchmarks.kv_cache import pool_for
from benchmarks.support import timing
from benchmarks.support.case import normal, tensor
from benchmarks.support.inputs import HEAD_SIZE, KV_HEADS, QUERY_HEADS, SNAP_KERNEL, SNAP_WINDOW, VOCAB
from benchmarks.support.results import run_parser
from benchmarks.support.timing import Call

USUAL = {"batch": 32, "vocab": VOCAB, "context": 4096}


def rows(batch: int, vocab: int) -> paddle.Tensor:
    weights = np.exp(2 * np.random.default_rng(0).standard_normal(vocab, np.float32))
    return tensor(np.tile(weights / weights.sum(), (batch, 1)), "float32")


def history(batch: int, context: int) -> paddle.Tensor:
    return tensor(np.random.default_rng(0).integers(VOCAB, size=(batch, context)), "int64")


def sample_tokens(batch: int, vocab: int, context: int) -> Call:
    seeds = tensor(range(batch), "int64")
    seen = history(batch, context)
    return partial(
        ops.sample_tokens,
        rows(batch, vocab),
        seeds,
        seeds,
        top_k=50,
        top_p=0.9,
        repetition_penalty=1.1,
        history=seen,
    )


def rejection_sampler(batch: int, vocab: int) -> Call:
    return partial(
        ops.rejection_top_p_sampling, rows(batch, vocab), tensor([0.9] * batch, "float32"), None, 1
    )


def candidates(batch: int, vocab: int) -> Call:
    return partial(
        ops.top_p_candidates, rows(batch, vocab), tensor([0.9] * batch, "float32"), tensor([0] * batch), 5, 1
    )


def packing(batch: int, context: int) -> Call:
    ids = history(batch, context)
    lengths = tensor([context] * batch)
    return partial(ops.speculate_pre_process, batch * context, ids, lengths, ids, lengths, lengths)


def decode(batch: int, context: int) -> Call:
    return attention("", np.full((batch, KV_HEADS), context)).caller()


def snapkv(batch: int, context: int) -> Call:
    lengths = np.full((batch, KV_HEADS), context)
    q = normal(batch, SNAP_WINDOW, QUERY_HEADS * HEAD_SIZE)
    (keys, values, tables, lens) = pool_for(lengths)
    counts = tensor(lengths // 2)

    def compress() -> None:
        scores = ops.window_attention_scores(q, keys, values, tables, lens, context, SNAP_KERNEL)
        ops.compact_cache(keys, values, tables, lens, ops.select_per_head(scores, lens, counts))

    return compress


CASES: dict[Callable[..., Call], tuple[str, ...]] = {
    sample_tokens: ("batch", "vocab", "context"),
    rejection_sampler: ("batch", "vocab"),
    candidates: ("batch", "vocab"),
    packing: ("batch", "context"),
    decode: ("batch", "context"),
    snapkv: ("batch", "context"),
}


def measure(call: Call) -> dict[str, float]:
    """On a GPU, this also measures the memory of results and scratch."""
    if not timing.on_gpu():
        return {"time": timing.eager(call)}
    return {"time": timing.replayed(call, 4, 3), "memory": timing.extra_bytes(call)}


def main() -> None:
    options = run_parser("benchmarks.growth", __doc__).parse_args()
    run, usual = timing.start_run(options), USUAL if timing.on_gpu() else USUAL | {"batch": 1}
    for case, names in CASES.items():
        sizes = {name: usual[name] for name in names}
        small = measure(case(**sizes))
        for name in names:
            for series, large in measure(case(**sizes | {name: 10 * sizes[name]})).items():
                run.add(f"growth, {case.__name__}", series, "usual", small[series])
                run.add(f"growth, {case.__name__}", f"{series} factor", name, large / small[series])
    run.save(options.output)
    print(options.output.read_text())


if __name__ == "__main__":
    main()
