"""The op that plans FastDeploy's attention launches."""

import inspect
from typing import Any

from fastdeploy_ops._upstream.calls import Outcome
from fastdeploy_ops._upstream.differences import equal_after, first_rows
from fastdeploy_ops._upstream.form import Function
from fastdeploy_ops._upstream.record import OpRecord, Probe, ProbeInputs, flat

PLAN_OP = "get_block_shape_and_split_kv_block"
_LISTS_AND_MAXIMA = (1, 0), (0, 0, 0, 1), (0, 0, 0, 1), (20, 20, 60, 80, 9, 80), False


def _plan_tiles(op: Function, x: ProbeInputs) -> tuple[Any, ...]:
    """FastDeploy clears 1,024 entries a slot. Some builds keep the longest context in a later entry."""
    decoder, encoder, kv = ((x.zeros(4096), x.zeros(4096), x.zeros(1, on_host=True)) for _ in range(3))
    maxima, lengths = x.zeros(9, on_host=True), (x.i32(20, 0), x.i32(60, 9), x.i32(20, 1))
    arguments = *lengths, *decoder, x.zeros(1), x.zeros(1), maxima, *encoder, *kv, 64, 16, 4, 64, 1
    count = len(inspect.signature(op).parameters)
    op(*arguments[:count])
    lists = (
        flat(slots)[:used] + flat(tiles)[:used]
        for slots, tiles, counts in (decoder, encoder, kv)
        for used in flat(counts)
    )
    return count, *lists, flat(maxima)[:6], 80 in flat(maxima)[6:]


def _listed_tiles(outcome: Outcome) -> Outcome:
    outcome = first_rows(outcome, 6, "max_len_tensor_cpu")
    outcome = first_rows(outcome, 0, "decoder_chunk_size_device")
    for name, count in (("decoder", "cpu"), ("encoder", "x_cpu"), ("kv", "x_cpu")):
        used = outcome[f"{name}_num_blocks_{count}"].item()
        outcome = first_rows(outcome, used, f"{name}_batch_ids", f"{name}_tile_ids_per_batch")
    return outcome


PLAN_RECORD = OpRecord(
    PLAN_OP,
    {"2.3": "step_tokens", "2.4": ""},
    probe=Probe(_plan_tiles, {(19, *_LISTS_AND_MAXIMA): "", (20, *_LISTS_AND_MAXIMA): "step_tokens"}),
    compare=equal_after(_listed_tiles),
    not_in_static_graphs="FastDeploy keeps it out of CUDA graphs by its registered name",
)
