"""The presses' mathematics in plain PyTorch, on one dense layer, at ratio 0.5.

It is faster than kvpress: keys are not repeated for each query head, the best are not sorted, and whole rows
are gathered.
"""

from collections.abc import Callable, Iterator
from functools import partial

import torch
from torch import Tensor
from torch.nn import functional

from benchmarks.peers import Call
from benchmarks.support.inputs import (
    CONTEXTS,
    HEAD_SIZE,
    KV_HEADS,
    QUERY_HEADS,
    SINKS,
    SNAP_KERNEL,
    SNAP_WINDOW,
)

TOKENS = CONTEXTS[-1]


def knorm(keys: Tensor) -> Tensor:
    return -keys.norm(dim=-1)


def keydiff(keys: Tensor) -> Tensor:
    units = functional.normalize(keys, dim=-1)
    return -(units @ functional.normalize(units.mean(1), dim=-1)[..., None])[..., 0]


def streaming(keys: Tensor) -> Tensor:
    scores = torch.ones_like(keys[..., 0])
    scores[:, SINKS : SINKS + TOKENS // 2] = 0
    return scores


def window_weights(queries: Tensor, keys: Tensor) -> Tensor:
    window = queries.shape[2]
    logits = ((queries / HEAD_SIZE**0.5).flatten(1, 2) @ keys.mT).unflatten(1, (-1, window))
    logits[..., -window:] += torch.full((window, window), -torch.inf, device="cuda", dtype=keys.dtype).triu(1)
    return logits.softmax(-1, torch.float32)[..., :-window].mean((1, 2))


def with_window(scores: Tensor) -> Tensor:
    return torch.cat([scores, (scores.max() + 1).expand(KV_HEADS, TOKENS - scores.shape[1])], 1)


def snapkv(queries: Tensor, keys: Tensor) -> Tensor:
    return with_window(functional.avg_pool1d(window_weights(queries, keys), SNAP_KERNEL, 1, SNAP_KERNEL // 2))


def tova(queries: Tensor, keys: Tensor) -> Tensor:
    return with_window(window_weights(queries, keys).mean(0).expand(KV_HEADS, -1))


def compress(score: Callable[[Tensor], Tensor], keys: Tensor, values: Tensor, starts: Tensor) -> object:
    rows = (score(keys).topk(TOKENS // 2, sorted=False).indices + starts).flatten()
    return [pool.flatten(0, 1).index_select(0, rows) for pool in (keys, values)]


def cases(batch: int) -> Iterator[tuple[str, str, Call]]:
    if batch > 1:
        return
    normal = partial(torch.randn, device="cuda", dtype=torch.bfloat16)
    keys, values = normal(2, KV_HEADS, TOKENS, HEAD_SIZE)
    starts = torch.arange(KV_HEADS, device="cuda")[:, None] * TOKENS
    scorers: dict[str, Callable[[Tensor], Tensor]] = {
        "Knorm": knorm,
        "KeyDiff": keydiff,
        "StreamingLLM": streaming,
        "SnapKV": partial(snapkv, normal(KV_HEADS, QUERY_HEADS // KV_HEADS, SNAP_WINDOW, HEAD_SIZE)),
        "TOVA": partial(tova, normal(KV_HEADS, QUERY_HEADS // KV_HEADS, 1, HEAD_SIZE)),
    }
    for name, score in scorers.items():
        yield f"compress, {name}, {TOKENS} tokens", "PyTorch", partial(compress, score, keys, values, starts)
