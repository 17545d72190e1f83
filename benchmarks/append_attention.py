"""These cases time `append_attention` as FastDeploy 2.5 calls it, in bfloat16, on shuffled blocks."""

import dataclasses
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import paddle
from numpy.typing import NDArray

import fastdeploy_ops as ops
from benchmarks.attention import attention, fits
from benchmarks.support.case import Case, in_order, normal, tensor
from benchmarks.support.inputs import BLOCK_SIZE, CHUNK, CONTEXTS, HEAD_SIZE, KV_HEADS, QUERY_HEADS
from benchmarks.support.timing import on_gpu

_DISTINCT_BLOCKS = 16
_BYTES_PER_NUMBER = {"none": 2, "cache_int8": 1, "cache_fp8": 1, "block_wise_fp8": 1, "cache_int4_zp": 0.5}
_WINDOW = 1024


def repeated(pattern: paddle.Tensor, rows: int) -> paddle.Tensor:
    """Uploading gigabytes is slow, so the device repeats a few rows."""
    whole = paddle.empty([rows, *pattern.shape[1:]], pattern.dtype)
    done = min(rows, pattern.shape[0])
    whole[:done].copy_(pattern[:done], True)  # type: ignore[call-arg]
    while count := min(done, rows - done):
        whole[done : done + count].copy_(whole[:count], True)  # type: ignore[call-arg]
        done += count
    return whole


def new_cache(kind: str, blocks: int) -> dict[str, paddle.Tensor]:
    shape = _DISTINCT_BLOCKS, KV_HEADS, BLOCK_SIZE
    if kind == "none":
        pattern = normal(*shape, HEAD_SIZE)
    else:
        codes = np.random.default_rng(0).integers(
            256, size=(*shape, int(HEAD_SIZE * _BYTES_PER_NUMBER[kind]))
        )
        pattern = tensor(codes, "uint8")
    cache = {"key_cache": repeated(pattern, blocks), "value_cache": repeated(pattern, blocks)}
    count, scale = (KV_HEADS * HEAD_SIZE, 4) if kind == "cache_int4_zp" else (KV_HEADS, 64)
    for side in "kv":
        if kind == "block_wise_fp8":
            cache[f"cache_{side}_quant_scales"] = repeated(
                tensor(np.full(shape, 1 / scale), "bfloat16"), blocks
            )
        elif kind != "none":
            for name, value in (("quant_scales", scale), ("dequant_scales", 1 / scale), ("zp", -0.5)):
                cache[f"cache_{side}_{name}"] = tensor([value] * count, "bfloat16")
    return cache


def packed_batch(runs: Sequence[int], lengths: Sequence[int]) -> tuple[dict[str, Any], int]:
    """Return the lengths and tables, and the number of blocks.

    `lengths` count each slot's new tokens. A run of more than four is a prefill.
    """
    counts, totals = np.array(runs), np.array(lengths)
    held = -(-totals // BLOCK_SIZE)
    tables: NDArray[Any] = np.full((len(runs), held.max()), -1)
    tables[np.arange(held.max()) < held[:, None]] = np.random.default_rng(0).permutation(held.sum())
    batch = {
        "seq_lens_encoder": tensor(counts * (counts > 4)),
        "seq_lens_decoder": tensor(totals - counts),
        "seq_lens_this_time": tensor(counts),
        "batch_id_per_token": tensor(np.repeat(np.arange(len(runs)), counts)),
        "cu_seqlens_q": tensor([0, *counts.cumsum()]),
        "block_tables": tensor(tables),
    }
    return batch, int(held.sum())


def served(runs: Sequence[int], lengths: Sequence[int], kind: str = "none") -> dict[str, Any]:
    batch, blocks = packed_batch(runs, lengths)
    angles = np.arange(max(lengths))[:, None] * 0.86 ** np.arange(HEAD_SIZE // 2)
    draft_rows = max((run for run in runs if run <= 4), default=1)
    return (
        batch
        | new_cache(kind, blocks)
        | {
            "qkv": repeated(normal(256, (QUERY_HEADS + 2 * KV_HEADS) * HEAD_SIZE), sum(runs)),
            "rotary_embs": tensor(np.stack([np.cos(angles), np.sin(angles)])[:, None, :, None], "float32"),
            "cache_quant_type": kind,
            "speculate_max_draft_token_num": draft_rows,
            "speculate_decoder": draft_rows > 1,
            "causal": True,
        }
    )


def append(
    variant: str, runs: Sequence[int], lengths: Sequence[int], kind: str = "none", window: int = 0
) -> Case:
    arguments, totals = served(runs, lengths, kind), np.array(lengths)
    arguments["sliding_window"] = window
    tokens = np.minimum(totals, window or totals).sum()
    size = int(tokens * 2 * KV_HEADS * HEAD_SIZE * _BYTES_PER_NUMBER[kind])
    cold = [arguments["key_cache"], arguments["value_cache"]] if (totals > runs).any() else []
    return Case(
        ops.append_attention, variant, in_order("append_attention__sink_size", arguments), size, cold=cold
    )


def append_decode(batch: int) -> Iterator[Case]:
    short, long = CONTEXTS
    if not fits(short, batch):
        return
    one, context = [1] * batch, [short] * batch
    case = append(f"decode, {short} tokens", one, context)
    case.rivals["paged_attention"] = attention("", np.full((batch, KV_HEADS), short)).caller()
    yield case
    yield append(f"3 guesses, {short} tokens", [4] * batch, context)
    for kind in list(_BYTES_PER_NUMBER)[1:]:
        yield append(f"decode, {short} tokens, {kind}", one, context, kind)
    yield append(f"decode, {_WINDOW} tokens", one, [_WINDOW] * batch)
    if fits(long, batch):
        yield append(f"decode, a window of {_WINDOW} in {long} tokens", one, [long] * batch, window=_WINDOW)


def append_prefill(batch: int) -> Iterator[Case]:
    short, long = CONTEXTS
    if batch <= (8 if on_gpu() else 1):
        yield append(f"prefill, {short} tokens", [short] * batch, [short] * batch)
    if batch == 1 and on_gpu():
        for kind in ("cache_int8", "cache_int4_zp"):
            yield append(f"prefill, {short} tokens, {kind}", [short], [short], kind)
        yield append(f"prefill, {long} tokens", [long], [long])
    if batch == 128 and on_gpu():
        case = append(
            f"a chunk of {CHUNK} beside decoding, {short} tokens", [CHUNK] + [1] * 127, [short] * 128
        )
        case.rivals["the chunk alone"] = append("", [CHUNK], [short]).caller()
        case.rivals["the decoding alone"] = append("", [1] * 127, [short] * 127).caller()
        yield case


def append_host_time(batch: int) -> Iterator[Case]:
    """The GPU's work is so short that eager calls wait only for the host."""
    if batch == 1:
        yield dataclasses.replace(append("decode, 64 tokens", [1], [64]), cold=())


GROUPS = (append_decode, append_prefill, append_host_time)
