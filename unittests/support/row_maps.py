"""A speculative step's rows of logits, in both of FastDeploy's encodings."""

import numpy as np

from unittests.support.places import i32, offsets

MAX_SEQ_LEN = 64


def rows_per_slot(this_time, encoder):
    return np.where(encoder[: len(this_time)] != 0, np.minimum(this_time, 1), this_time)


def row_map(rows, max_seq_len=MAX_SEQ_LEN):
    """The arguments that describe `rows[b]` consecutive rows for each slot. Like int32 sums, they wrap."""
    starts, slots = offsets(rows), np.arange(len(rows))
    owners, padding = slots.repeat(rows), (slots * max_seq_len - starts[:-1]).astype(np.int32)
    return {
        "output_cum_offsets": padding,
        "output_padding_offset": padding[owners],
        "cu_seqlens_q_output": starts,
        "batch_id_per_token_output": i32(owners),
        "max_seq_len": max_seq_len,
    }


def first_row(arguments, slot):
    if hasattr(arguments, "cu_seqlens_q_output"):
        return int(arguments.cu_seqlens_q_output[slot])
    return (slot * arguments.max_seq_len - int(arguments.output_cum_offsets[slot])) % 2**32
