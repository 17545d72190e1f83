"""This record covers the op that plans FastDeploy's attention launches."""

import inspect
from typing import Any

from fastdeploy_ops._upstream.calls import Call, Outcome
from fastdeploy_ops._upstream.differences import differences, first_rows
from fastdeploy_ops._upstream.form import Function
from fastdeploy_ops._upstream.record import OpRecord, Probe, ProbeInputs, flat

PLAN_OP = "get_block_shape_and_split_kv_block"
_LISTS = (1, 0), (0, 0, 0, 1), (0, 0, 0, 1)
_MAXIMA = 20, 20, 60, 80, 9
# Each has the number of arguments, the lists, the maxima, and the entry after the decoder's last slot.
_KNOWN_PLANS = {
    (20, *_LISTS, (*_MAXIMA, 0, 0, 0, 80), 0): "step_tokens",
    (19, *_LISTS, (*_MAXIMA, 80), 0): "",
    (19, *_LISTS, (*_MAXIMA, 80), -1): "marked_padding",
}


def _maxima_count(has_step_tokens: bool) -> int:
    """FastDeploy leaves the later entries uninitialised."""
    return 9 if has_step_tokens else 6


def _plan_tiles(op: Function, x: ProbeInputs) -> tuple[Any, ...]:
    """FastDeploy 2.3 clears 1,024 entries a slot."""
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
    return count, *lists, flat(maxima)[: _maxima_count(count == len(arguments))], flat(decoder[0])[1]


def _listed_tiles(call: Call, outcome: Outcome) -> Outcome:
    """A graph launches thread blocks past the decoder's count, so the rest of its slots matter too."""
    decoder_slots = outcome["decoder_batch_ids"]
    outcome = first_rows(outcome, _maxima_count("decoder_step_token_num" in call), "max_len_tensor_cpu")
    outcome = first_rows(outcome, 0, "decoder_chunk_size_device")
    for name, count in (("decoder", "cpu"), ("encoder", "x_cpu"), ("kv", "x_cpu")):
        used = outcome[f"{name}_num_blocks_{count}"].item()
        outcome = first_rows(outcome, used, f"{name}_batch_ids", f"{name}_tile_ids_per_batch")
    return outcome | {"unused entries of decoder_batch_ids": decoder_slots == -1}


def _plan_differences(call: Call, theirs: Outcome, ours: Outcome) -> dict[str, str]:
    return differences(_listed_tiles(call, theirs), _listed_tiles(call, ours))


PLAN_RECORD = OpRecord(
    PLAN_OP,
    {"2.3": "step_tokens", "2.4": "", "2.5": "marked_padding"},
    probe=Probe(_plan_tiles, _KNOWN_PLANS),
    compare=_plan_differences,
    not_in_static_graphs="FastDeploy keeps it out of CUDA graphs by its registered name",
)
