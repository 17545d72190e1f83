"""Evicts marked tokens from one layer of some slots. The marks stay on the device."""

from collections.abc import Callable, Sequence
from functools import partial

import numpy as np
from paddle import Tensor

from fastdeploy_ops import _ops as ops
from fastdeploy_ops._ops import internal
from fastdeploy_ops._transfers import uploaded
from fastdeploy_ops.cache._blocks import Ints
from fastdeploy_ops.cache._pool import Pool, Slots

# The entries that need a new block, and each head's new length if the host knows it.
Plan = tuple[dict[int, Ints], Ints | None]


def compact(pools: Sequence[Pool], layer: int, slots: Slots, keep: Tensor, kept: Ints | None) -> None:
    """`pools` are in the order of a head's tokens. `kept` is each head's new length, if that is known."""
    if len(pools) == 1:
        steps: list[tuple[Pool, Callable[..., Tensor]]] = [(pools[0], partial(ops.compact_cache, keep=keep))]
        starts: list[Ints | int] = [0]
    else:
        packed, plain = pools
        packed_lens = packed.lengths_of(layer, slots)
        steps, starts = [(packed, partial(ops.compact_packed_cache, keep=keep))], [0]
        if plain.lengths_of(layer, slots).any():
            steps.append(
                (plain, partial(ops.compact_cache, keep=keep, packed_lens=packed.constant(packed_lens)))
            )
            starts.append(packed_lens.astype(np.int64))
            kept = None
    plans = [
        _plan(pool, layer, slots, keep, start, kept) for (pool, _), start in zip(steps, starts, strict=True)
    ]
    for (pool, move), plan in zip(steps, plans, strict=True):
        pool.compact(layer, slots, *plan, move)


def _plan(pool: Pool, layer: int, slots: Slots, keep: Tensor, start: Ints | int, kept: Ints | None) -> Plan:
    """Find the shared blocks that the move would write to. This may raise, and changes nothing."""
    blocks = pool.ledger.blocks
    if not blocks.shares:
        return {}, kept
    lengths = pool.lengths_of(layer, slots).astype(np.int64)
    # Without the marks, any survivor of a head that loses tokens may move.
    entries = pool.shared_entries(
        layer, slots, 0 * lengths, lengths if kept is None else kept * (kept < lengths)
    )
    count = sum(map(len, entries.values()))
    if not count or (kept is not None and count <= blocks.free):
        return entries, kept

    bounds = uploaded(np.array([start + 0 * lengths, start + lengths], np.int32), pool.place)
    unmoved, staying = internal.plan_compaction(keep, bounds).numpy().astype(np.int64)
    entries = pool.shared_entries(layer, slots, unmoved, staying)
    if (count := sum(map(len, entries.values()))) > blocks.free:
        pool.settle()
    blocks.require("compact", count)
    return entries, staying
