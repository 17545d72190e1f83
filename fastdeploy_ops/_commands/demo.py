"""The demo runs one speculative step on random numbers in place of the models, and checks it with NumPy."""

import statistics
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import paddle
from numpy.typing import ArrayLike, NDArray

from fastdeploy_ops import _ops as ops
from fastdeploy_ops._library import load_parts

GUESSES = 3
CANDIDATES = 5
TOP_P = 0.8
PROMPT = 48
MAX_SEQ_LEN = 64


@dataclass
class Stage:
    """A stage is a call, and what its results (or else the tensors in `written`) must hold afterwards."""

    op: Callable[..., Any]
    arguments: Sequence[Any]
    expected: Sequence[ArrayLike]
    written: Sequence[paddle.Tensor] = ()

    def is_correct(self) -> bool:
        outputs = self.op(*self.arguments) or self.written
        return all(
            np.array_equal(got.numpy(), want) for got, want in zip(outputs, self.expected, strict=True)
        )

    def microseconds(self, on_gpu: bool) -> float:
        calls = 50 if on_gpu else 3
        times = []
        for _ in range(5):
            start = time.perf_counter()
            for _ in range(calls):
                self.op(*self.arguments)
            if on_gpu:
                paddle.device.synchronize()
            times.append((time.perf_counter() - start) / calls * 1e6)
        return statistics.median(times)


def _tensor(values: ArrayLike, dtype: str = "int32") -> paddle.Tensor:
    return paddle.to_tensor(np.asarray(values, dtype))


def _offsets(counts: NDArray[Any]) -> NDArray[Any]:
    return np.concatenate([[0], np.cumsum(counts)])


def _stages(batch: int, vocab: int) -> Iterator[Stage]:
    """Every eighth slot is prefilling, and the others each verify three guesses."""
    rng = np.random.default_rng(0)
    slots = np.arange(batch)
    prefill = slots % 8 == 7
    lengths = np.where(prefill, PROMPT, 1 + GUESSES)
    this_time = _tensor(lengths)
    encoder = _tensor(prefill * PROMPT)

    ids = rng.integers(vocab, size=(batch, MAX_SEQ_LEN))
    token_num = paddle.to_tensor(np.array([lengths.sum()]), place=paddle.CPUPlace())
    packed = ids[np.arange(MAX_SEQ_LEN) < lengths[:, None]]
    yield Stage(
        ops.get_padding_offset,
        (_tensor(ids, "int64"), _tensor(np.cumsum(MAX_SEQ_LEN - lengths)), token_num, this_time),
        (packed, slots.repeat(lengths), _offsets(lengths), _offsets(lengths)),
    )

    rows = np.where(prefill, 1, lengths)
    starts = _offsets(rows)
    logits = 4 * rng.standard_normal((starts[-1], vocab), np.float32)
    probs = np.exp(logits - logits.max(1, keepdims=True))
    probs /= probs.sum(1, keepdims=True)
    scores, tokens, counts = _candidates(probs)
    padding = _tensor((slots * MAX_SEQ_LEN - starts[:-1]).repeat(rows))
    yield Stage(
        ops.top_p_candidates,
        (_tensor(probs, "float32"), _tensor([TOP_P] * batch, "float32"), padding, CANDIDATES, MAX_SEQ_LEN),
        (scores, tokens, counts),
    )

    accepted = rng.integers(1, rows + 1)
    kept = np.concatenate([start + np.arange(count) for start, count in zip(starts, accepted, strict=False)])
    all_logits = _tensor(logits, "float32")
    target = paddle.empty([len(kept), vocab], "float32")
    runs = _tensor(_offsets(accepted)), _tensor(starts)
    yield Stage(
        ops.speculate_get_target_logits,
        (target, all_logits, *runs, this_time, encoder, _tensor(accepted)),
        (logits[kept],),
        written=(target,),
    )

    first_logits = rng.standard_normal((batch, vocab), np.float32)
    first_rows = starts[:-1][prefill]
    draft = paddle.empty([len(logits) + len(first_rows), vocab], "float32")
    plan = [_tensor(np.zeros(size)) for size in (batch, batch, batch + 1, batch + 1)]
    yield Stage(
        ops.speculate_get_logits,
        (draft, *plan, all_logits, _tensor(first_logits, "float32"), this_time, encoder),
        (np.insert(logits, first_rows, first_logits[prefill], axis=0),),
        written=(draft,),
    )

    token_ids = paddle.empty([draft.shape[0]], "int64")
    yield Stage(
        ops.speculate_insert_first_token,
        (token_ids, _tensor(ids, "int64"), _tensor(tokens[:, 0], "int64"), *plan[2:], this_time, encoder),
        (np.insert(tokens[:, 0], first_rows, ids[prefill, 0]),),
        written=(token_ids,),
    )

    drafted = rng.integers(1, GUESSES + 2, size=batch)
    drafts = np.where(np.arange(1 + GUESSES) < drafted[:, None], ids[:, : 1 + GUESSES], -1)
    yield Stage(
        ops.draft_model_postprocess,
        (_tensor(drafts, "int64"), this_time, encoder, _tensor([False] * batch, "bool")),
        (np.where(prefill, PROMPT, drafted),),
        written=(this_time,),
    )


def _candidates(probs: NDArray[np.float32]) -> tuple[NDArray[Any], NDArray[Any], NDArray[Any]]:
    scores = np.zeros((len(probs), CANDIDATES), np.float32)
    tokens = np.zeros(scores.shape, np.int64)
    counts = np.zeros(len(probs), np.int32)
    for index, row in enumerate(probs):
        contenders = np.flatnonzero(row >= np.sort(row)[-CANDIDATES:][0])
        best = contenders[np.argsort(-row[contenders], kind="stable")][:CANDIDATES]
        best = best[: 1 + np.count_nonzero(np.cumsum(row[best]) < np.float32(TOP_P))]
        scores[index, : len(best)] = row[best]
        tokens[index, : len(best)] = best
        counts[index] = len(best)
    return scores, tokens, counts


def run_demo(batch: int, vocab: int) -> bool:
    """Print each op's verdict and eager time. Return whether all were correct."""
    load_parts("speculative", "sampling")
    on_gpu = paddle.get_device().startswith("gpu")
    device = paddle.device.cuda.get_device_name() if on_gpu else "the CPU"
    print(f"One speculative step on {device}: {batch} slots, {GUESSES} guesses, {vocab:,} tokens\n")
    wrong = 0
    total = 0.0
    for stage in _stages(batch, vocab):
        correct = stage.is_correct()
        elapsed = stage.microseconds(on_gpu)
        print(f"  {stage.op.__name__:30} {'ok' if correct else 'WRONG':6} {elapsed:10,.1f} us")
        wrong += not correct
        total += elapsed
    print(f"  {'whole step':37} {total:10,.1f} us\n")
    print(f"{wrong} ops disagree with NumPy." if wrong else "Every result equals NumPy's.")
    return not wrong
