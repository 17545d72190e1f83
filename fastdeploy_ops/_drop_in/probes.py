"""Tiny calls of FastDeploy's own ops, for the meanings that changed under the same parameter names."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
import paddle
from paddle import Tensor

Op = Callable[..., Any]


class Inputs:
    """Makes fresh tensors in one place, with the shapes that FastDeploy gives them."""

    def __init__(self, place: Any) -> None:
        self._place = place

    def of(self, dtype: str, *rows: Any) -> Tensor:
        """A number stands for a row of one column."""
        return paddle.to_tensor(np.array(rows, dtype).reshape(len(rows), -1), place=self._place)

    def i32(self, *rows: Any) -> Tensor:
        return self.of("int32", *rows)

    def i64(self, *rows: Any) -> Tensor:
        return self.of("int64", *rows)

    def f32(self, *rows: Any) -> Tensor:
        return self.of("float32", *rows)

    def zeros(self, size: int, on_host: bool = False) -> Tensor:
        return paddle.to_tensor(np.zeros(size, np.int32), place=paddle.CPUPlace() if on_host else self._place)

    def flags(self, *rows: bool) -> Tensor:
        return self.of("bool", *rows)


def _flat(*tensors: Tensor) -> tuple[Any, ...]:
    return tuple(value for tensor in tensors for value in tensor.numpy().ravel().tolist())


def _record_token(op: Op, x: Inputs) -> tuple[Any, ...]:
    row = x.i64([9, 9, -1, -1, -1])
    op(row, x.i64(7), x.i32(1), x.i32(0), x.i32(2), x.i64(2), x.i64(1), x.flags(False))
    return _flat(row)


def _penalize(op: Op, x: Inputs) -> tuple[Any, ...]:
    scores = x.f32(1), x.f32(1), x.f32(0), x.f32(1)
    lengths = x.i64(1), x.i64(1), x.i64(1), x.i64(0)
    return _flat(op(x.i64([0, -1, 1, -1]), x.f32([0, 0, 0]), *scores, x.i64(-1), *lengths, x.i64(2)))


def _pack_surplus(op: Op, x: Inputs) -> tuple[Any, ...]:
    return _flat(*op(x.i64([5, 6]), x.i32(1), None, None, 2))


def _update_stopped_chunk(op: Op, x: Inputs) -> tuple[Any, ...]:
    sampled = x.i64(2)
    lengths = x.i32(2), x.i32(2), x.i32(0), x.i32(0)
    op(
        x.flags(True),
        x.flags(True),
        *lengths,
        x.i64(5),
        sampled,
        x.i64([3, 4]),
        x.i32([0, -1]),
        x.i64(2),
        x.flags(False),
        64,
    )
    return _flat(sampled)


def _hidden_states(x: Inputs) -> Tensor:
    return x.of("float16", [1] * 8, [2] * 8)


def _rows_and_count(returned: Any) -> tuple[Any, ...]:
    """The first entry of each selected row, and their count if there is one."""
    if isinstance(returned, Tensor):
        return _flat(returned)[::8], None
    rows, count = returned
    return _flat(rows)[::8][: _flat(count)[0]], _flat(count)[0]


def _select_accepted(op: Op, x: Inputs) -> tuple[Any, ...]:
    draft = x.i32(2), x.i32(2), x.i32(0), x.flags(False)
    return _rows_and_count(op(_hidden_states(x), *draft, x.i32(1), x.i32(2), x.i32(2), 1))


def _select_last(op: Op, x: Inputs) -> tuple[Any, ...]:
    return _rows_and_count(op(_hidden_states(x), x.i32(2), x.i32(1), x.i64(5)))


def _limit_run(op: Op, x: Inputs) -> tuple[Any, ...]:
    counts, steps = x.i32(3, 3), x.i64(4, 4)
    limits = x.i32(2, 5), x.i32(-1, -1)
    op(
        x.i64([5] * 3, [5] * 3),
        *limits,
        steps,
        x.i32(0, 0),
        counts,
        x.flags(False, False),
        x.i64(2),
        x.i64(7),
        9,
        False,
    )
    return _flat(counts, steps)


def _stop_inside_run(op: Op, x: Inputs) -> tuple[Any, ...]:
    run, count, stop = x.i64([8, 9, 5]), x.i32(3), x.flags(False)
    history = x.i64([4, 7, -1, -1, -1, -1]), x.i64(0), x.i64(2)
    op(run, count, *history, stop, x.i32(3), x.i64([7, 8]).reshape([1, 1, 2]), x.i32(2), x.i64(2), x.i64(0))
    return _flat(run, count, stop)


def _number_positions(op: Op, x: Inputs) -> tuple[Any, ...]:
    positions = x.i32(-1, -1, -1, -1)
    op(x.i32(2), x.i32(8), x.i32(2), positions)
    return _flat(positions)


def _plan_tiles(op: Op, x: Inputs, *step_tokens: int) -> tuple[Any, ...]:
    """FastDeploy clears 1,024 entries a slot. Some builds keep the longest context in a later entry."""
    decoder, encoder, kv = ((x.zeros(4096), x.zeros(4096), x.zeros(1, on_host=True)) for _ in range(3))
    maxima, lengths = x.zeros(9, on_host=True), (x.i32(20, 0), x.i32(60, 9), x.i32(20, 1))
    op(*lengths, *decoder, x.zeros(1), x.zeros(1), maxima, *encoder, *kv, 64, 16, 4, 64, *step_tokens)
    lists = (
        _flat(slots)[:count] + _flat(tiles)[:count]
        for slots, tiles, own in (decoder, encoder, kv)
        for count in _flat(own)
    )
    return *lists, _flat(maxima)[:6], 80 in _flat(maxima)[6:]


def _count_results(op: Op, x: Inputs) -> tuple[Any, ...]:
    return (len(op(x.of("float16", [1] * 128), x.f32([0] * 8), None, None, 2, False, "none", False)),)


def _align_choices(op: Op, x: Inputs) -> tuple[Any, ...]:
    return tuple(result.shape[0] for result in op(x.i64([1, 0]), 8, 4))


_PLAN = (1, 0), (0, 0, 0, 1), (0, 0, 0, 1), (20, 20, 60, 80, 9, 80), False


@dataclass(frozen=True)
class Probe:
    run: Callable[[Op, Inputs], tuple[Any, ...]]
    labels: dict[tuple[Any, ...], str]  # The form that each known result shows.


_ALIGNMENT = Probe(_align_choices, {(26, 6, 1): "", (8, 2, 1): "later_lengths"})
# By the op and its number of parameters. That of the penalty is for the forms on `token_ids_all`.
PROBES = {
    ("eagle_get_hidden_states", 9): Probe(_select_accepted, {((1, 2), None): "", ((1, 2), 2): "padded"}),
    ("eagle_get_self_hidden_states", 4): Probe(_select_last, {((2,), None): "", ((2,), 1): "padded"}),
    ("get_block_shape_and_split_kv_block", 19): Probe(_plan_tiles, {_PLAN: ""}),
    ("get_block_shape_and_split_kv_block", 20): Probe(
        lambda op, x: _plan_tiles(op, x, 1), {_PLAN: "step_tokens"}
    ),
    ("get_padding_offset", 5): Probe(_pack_surplus, {(5, 2, 0, -1, 0, 1, 0, 1): "sync_free"}),
    ("get_position_ids_and_mask_encoder_batch", 4): Probe(
        _number_positions, {(0, 1, 8, 9): "no_mask", (8, 9, -1, -1): "after_cache"}
    ),
    ("get_token_penalty_multi_scores", 12): Probe(
        _penalize, {(0, -1, 0): "token_ids_all", (0, 0, 0): "up_to_cur_len"}
    ),
    ("moe_expert_dispatch", 8): Probe(_count_results, {(6,): "", (7,): "dequant_scale"}),
    ("set_value_by_flags_and_idx", 8): Probe(
        _record_token, {(9, 9, -1, 7, -1): "token_ids_all", (9, 9, 7, -1, -1): "no_hole"}
    ),
    ("speculate_limit_thinking_content_length", 11): Probe(
        _limit_run, {(2, 3, 3, 4): "", (3, 2, 4, 4): "before_update"}
    ),
    ("speculate_set_stop_value_multi_seqs", 11): Probe(
        _stop_inside_run, {(8, 2, 5, 2, False): "token_ids_all"}
    ),
    ("tritonmoe_preprocess", 3): _ALIGNMENT,
    ("tritonmoe_preprocess_func", 3): _ALIGNMENT,
    ("update_inputs_v1", 13): Probe(
        _update_stopped_chunk, {(-1,): "no_stop_nums", (2,): "reports_stopped_chunks"}
    ),
}
