"""This module holds what the swap and shadow mode know about a call of `append_attention`."""

from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import paddle
from numpy.typing import NDArray
from paddle import Tensor

from fastdeploy_ops._upstream.calls import Call, numpy_dtype

TOKEN_SCALES = "cache_k_quant_scales", "cache_v_quant_scales"


def cache_names(cache_type: str) -> tuple[str, ...]:
    """Return the arguments that have an entry for each block."""
    return "key_cache", "value_cache", *(TOKEN_SCALES if cache_type == "block_wise_fp8" else ())


def head_size(call: Mapping[str, Any]) -> int:
    """Two 4-bit codes share a byte."""
    return int(call["key_cache"].shape[-1]) * (2 if call["cache_quant_type"] == "cache_int4_zp" else 1)


def slot_lengths(call: Mapping[str, Any]) -> NDArray[np.int64]:
    """Return each slot's tokens after the call, or 0 if it takes no part."""
    added = np.ravel(call["seq_lens_this_time"]).astype(np.int64)
    prefilled, cached = (
        np.ravel(call[name])[: len(added)] for name in ("seq_lens_encoder", "seq_lens_decoder")
    )
    return np.where((added > 0) & ((prefilled > 0) | (cached > 0)), cached + added, 0)


def used_tokens(call: Mapping[str, Any]) -> NDArray[np.bool_]:
    """Return whether a slot of the call has a token at each block and offset."""
    blocks, _, size, _ = call["key_cache"].shape
    used = np.zeros((blocks, size), bool)
    for table, length in zip(np.asarray(call["block_tables"]), slot_lengths(call), strict=False):
        positions = np.arange(min(length, len(table) * size))
        positions = positions[np.isin(table, range(blocks))[positions // size]]
        used[table[positions // size], positions % size] = True
    return used


def narrowed(whole: Call) -> Call:
    """A cache can fill the GPU, so attention gets copies of only the blocks and positions that it uses."""
    call = dict(whole)
    lengths = ("seq_lens_this_time", "seq_lens_encoder", "seq_lens_decoder", "block_tables")
    on_host = call | {name: call[name].numpy() for name in lengths}
    # An unused block keeps the copies from being empty.
    kept = np.flatnonzero(used_tokens(on_host).any(1)).tolist() or [0]
    tables = on_host["block_tables"]
    tables = np.where(np.isin(tables, kept), np.searchsorted(kept, tables), -1).astype(np.int32)
    call["block_tables"] = paddle.to_tensor(tables, place=call["block_tables"].place)
    for name in cache_names(call["cache_quant_type"]):
        call[name] = _gathered(call[name], list(_runs(kept)))
    if (rotary := call["rotary_embs"]) is not None:
        *leading, length, _, width = rotary.shape
        count = int(np.clip(slot_lengths(on_host).max(initial=0), 1, length))
        runs = [range(first, first + count) for first in range(0, int(np.prod(leading)) * length, length)]
        call["rotary_embs"] = _gathered(rotary.reshape([-1, width]), runs).reshape(
            [*leading, count, 1, width]
        )
    return call


def _runs(ascending: list[int]) -> Iterator[range]:
    for run in np.split(ascending, np.flatnonzero(np.diff(ascending) > 1) + 1):
        yield range(run[0], run[-1] + 1)


def _gathered(source: Tensor, runs: list[range]) -> Tensor:
    """Gather by plain copies, which need none of Paddle's kernels."""
    shape = [sum(map(len, runs)), *source.shape[1:]]
    target = paddle.to_tensor(np.empty(shape, numpy_dtype(source)), place=source.place)
    done = 0
    for run in runs:
        target[done : done + len(run)].copy_(source[int(run.start) : int(run.stop)], False)  # type: ignore[call-arg]
        done += len(run)
    return target
