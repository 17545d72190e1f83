"""These records cover the ops of a plain step: packing, stopping, scheduling and blocks."""

from typing import Any

import numpy as np
import paddle

from fastdeploy_ops._upstream.calls import Outcome
from fastdeploy_ops._upstream.form import Function
from fastdeploy_ops._upstream.record import Disagreement, KnownDifference, OpRecord, Probe, ProbeInputs, flat


def _record_token(op: Function, x: ProbeInputs) -> tuple[Any, ...]:
    row = x.i64([9, 9, -1, -1, -1])
    op(row, x.i64(7), x.i32(1), x.i32(0), x.i32(2), x.i64(2), x.i64(1), x.flags(False))
    return flat(row)


def _pack_surplus(op: Function, x: ProbeInputs) -> tuple[Any, ...]:
    return flat(*op(x.i64([5, 6]), x.i32(1), None, None, 2))


def _keep_first_token(op: Function, x: ProbeInputs) -> tuple[Any, ...]:
    kept = x.f32([0] * 4)
    lengths = x.i32(0, 2), x.i32(2), x.i32(0), x.i32(2)
    op(x.f32([1] * 4, [2] * 4), *lengths, x.i32(0), kept, 2, True)
    return flat(kept)


def _update_stopped_chunk(op: Function, x: ProbeInputs) -> tuple[Any, ...]:
    sampled = x.i64(2)
    # The releases that take `stop_nums` write the second flag through a host pointer.
    flags = x.flags(True), paddle.to_tensor([True], place=paddle.CPUPlace())
    lengths = x.i32(4), x.i32(4), x.i32(0), x.i32(0), x.i64(8)
    op(*flags, *lengths, sampled, x.i64([3, 4]), x.i32([0, -1]), x.i64(1), x.i64(2), x.flags(False), 64)
    return flat(sampled)


def _stop_sequences_missed(found: Disagreement) -> Outcome:
    if found.form.label == "token_ids_all":
        return found.ours
    lengths = found.given["stop_seqs_len"]
    missed = np.flatnonzero(found.rows_that_differ("stop_flags"))
    lengths[missed[missed > 0]] = 0
    return found.ours_with("stop_seqs_len", lengths)


def _idle_slots_matched(found: Disagreement) -> Outcome:
    """A stopped slot that is not empty gets the end token, as one that matches does."""
    given = found.given
    matched = np.flatnonzero(found.rows_that_differ("topk_ids"))
    given["seq_lens"][matched[(given["stop_seqs_len"][matched] > 0).any(1)]] = 1
    return found.ours_with("seq_lens", given["seq_lens"])


def _blocks_in_another_order(found: Disagreement) -> Outcome:
    theirs, ours, given = (outcome["block_tables"] for outcome in (found.theirs, found.ours, found.given))
    is_new = (ours != given) & (ours >= 0)
    if sorted(theirs[is_new]) != sorted(ours[is_new]):
        return found.ours
    return found.ours | {"block_tables": np.where(is_new, theirs, ours)}


RECORDS = [
    OpRecord(
        "get_padding_offset",
        {"2.3": "", "2.4": "no_cum_offsets", "2.5": "sync_free"},
        probe=Probe(_pack_surplus, {(5, 2, 0, -1, 0, 1, 0, 1): "sync_free"}),
    ),
    OpRecord("get_position_ids_and_mask_encoder_batch"),
    OpRecord("limit_thinking_content_length"),
    OpRecord("limit_thinking_content_length_v1"),
    OpRecord("limit_thinking_content_length_v2"),
    OpRecord(
        "rebuild_padding",
        {"2.3": "", "2.4": "no_first_token", "2.5": "slot_ids"},
        probe=Probe(_keep_first_token, {(1, 1, 1, 1): "", (0, 0, 0, 0): "no_first_token"}),
    ),
    OpRecord("recover_decode_task"),
    OpRecord(
        "set_stop_value_multi_ends",
        {"2.3": "", "2.5": "min_tokens", "2.6": "token_ids_all"},
        known_differences=[
            KnownDifference("stop sequences work in every slot", _stop_sequences_missed),
            KnownDifference("an idle slot matches no stop sequence", _idle_slots_matched),
        ],
    ),
    OpRecord(
        "set_value_by_flags_and_idx",
        {"2.3": "", "2.6": "token_ids_all"},
        probe=Probe(_record_token, {(9, 9, -1, 7, -1): "token_ids_all"}),
    ),
    OpRecord(
        "step_paddle",
        known_differences=[
            KnownDifference("block ids are handed out in slot order", _blocks_in_another_order)
        ],
    ),
    OpRecord("update_inputs", {"2.3": "", "2.5": "no_stop_nums"}),
    OpRecord(
        "update_inputs_v1",
        {"2.3": "", "2.4": "hides_stopped_chunks", "2.5": "no_stop_nums"},
        probe=Probe(_update_stopped_chunk, {(2,): "", (-1,): "hides_stopped_chunks"}),
    ),
]
