"""This rival is the presses' mathematics in plain PyTorch, on one dense layer, at ratio 0.5.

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
    WIDTH,
    ZAP_UNITS,
)

TOKENS = CONTEXTS[-1]
GROUP = QUERY_HEADS // KV_HEADS
CHUNK, SKETCH = 256, 48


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


def expected_attention(queries: Tensor, rotation: Tensor, values: Tensor, keys: Tensor) -> Tensor:
    """`queries` is [tokens, heads, D], as the projection leaves them."""
    queries, keys = queries[SINKS:], keys[:, SINKS:]
    mean = queries.mean(0)
    centred = (queries - mean).transpose(0, 1)
    covariance = rotation @ (centred.mT @ centred / len(queries)) @ rotation.T / (2 * HEAD_SIZE)
    side_by_side = covariance.unflatten(0, (KV_HEADS, GROUP)).transpose(1, 2).flatten(2)
    offsets = (mean @ rotation.T / HEAD_SIZE**0.5).reshape(KV_HEADS, 1, -1)
    turned = torch.baddbmm(offsets, keys, side_by_side).unflatten(2, (GROUP, HEAD_SIZE))
    logits = (turned * keys[:, :, None]).sum(-1).mT
    scores = logits.softmax(-1, torch.float32).mean(1) * values[:, SINKS:].norm(dim=-1)
    return torch.cat([(scores.max() + 1).expand(KV_HEADS, SINKS), scores], 1)


def kvzap(network: torch.nn.Module, hidden: Tensor, keys: Tensor) -> Tensor:
    scores: Tensor = network(hidden)
    return scores.T


def standardized(scores: Tensor) -> Tensor:
    return (scores - scores.mean()) / scores.std().clamp_min(1e-6)


def compactor(
    queries: Tensor, cos: Tensor, sin: Tensor, raw_keys: Tensor, values: Tensor, keys: Tensor
) -> Tensor:
    """Compactor scores all the tokens, so its chunks need no padding."""
    first, second = queries.chunk(2, -1)
    rotated = torch.addcmul(queries * cos, torch.cat([-second, first], -1), sin)
    chunks = rotated.reshape(-1, CHUNK, KV_HEADS, GROUP, HEAD_SIZE).permute(2, 0, 1, 3, 4).flatten(2, 3)
    weights = (chunks @ keys.unflatten(1, (-1, CHUNK)).mT).softmax(-1)
    received = weights.sum(2, dtype=torch.float32).flatten(1) / GROUP * values.norm(dim=-1)

    sketch = torch.randn(KV_HEADS, HEAD_SIZE, SKETCH, device="cuda", dtype=keys.dtype) / SKETCH**0.5
    sketched = ((raw_keys - raw_keys.mean(1, keepdim=True)) @ sketch).float()
    identity = torch.eye(SKETCH, device="cuda")
    factor = torch.linalg.cholesky_ex(sketched.mT @ sketched + 0.01 * identity).L
    inverse = torch.linalg.solve_triangular(factor, identity, upper=False)
    leverages = (sketched @ inverse.mT).square().sum(-1)
    return 0.5 * standardized(leverages) + standardized(functional.avg_pool1d(received, 3, 1, 1))


def compress(score: Callable[[Tensor], Tensor], keys: Tensor, values: Tensor, starts: Tensor) -> object:
    rows = (score(keys).topk(TOKENS // 2, sorted=False).indices + starts).flatten()
    return [pool.flatten(0, 1).index_select(0, rows) for pool in (keys, values)]


def cases(batch: int) -> Iterator[tuple[str, str, Call]]:
    if batch > 1:
        return
    torch.set_grad_enabled(False)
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
    queries, angles = normal(TOKENS, QUERY_HEADS, HEAD_SIZE), normal(2, TOKENS, 1, HEAD_SIZE)
    linear = partial(torch.nn.Linear, device="cuda", dtype=torch.bfloat16)
    mlp = torch.nn.Sequential(linear(WIDTH, ZAP_UNITS), torch.nn.GELU(), linear(ZAP_UNITS, KV_HEADS))
    scorers |= {
        "ExpectedAttention": partial(
            expected_attention, queries, normal(HEAD_SIZE, HEAD_SIZE) / HEAD_SIZE**0.5, values
        ),
        "KVzap, MLP": partial(kvzap, mlp, queries.flatten(1)),
        "KVzap, linear": partial(kvzap, linear(WIDTH, KV_HEADS), queries.flatten(1)),
        "Compactor": partial(
            compactor, queries, angles[0], angles[1], normal(KV_HEADS, TOKENS, HEAD_SIZE), values
        ),
    }
    for name, score in scorers.items():
        yield f"compress, {name}, {TOKENS} tokens", "PyTorch", partial(compress, score, keys, values, starts)
