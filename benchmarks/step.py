"""These cases time the ops that update per-slot state. Every slot is decoding."""

from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray

import fastdeploy_ops as ops
from benchmarks.support.case import Case, host_tensor, tensor
from benchmarks.support.inputs import probabilities
from benchmarks.support.timing import Call, copier
from fastdeploy_ops._library import declarations
from fastdeploy_ops._upstream.records import RECORDS

WIDTH = 1024
BLOCK_SIZE = 64
HELD_BLOCKS = 8


def declaration_of(op: Callable[..., Any], form: str) -> dict[str, Any]:
    return declarations()["__".join(filter(None, (op.__name__, form)))]


def by_name(
    op: Callable[..., Any], variant: str, state: dict[str, Any], form: str = "", **overrides: Any
) -> Case:
    """Return a case that takes each of the form's parameters by name from `overrides`, or else `state`."""
    known = state | overrides
    declaration = declaration_of(op, form)
    case = Case(op, variant, tuple(known[param["name"]] for param in declaration["params"]))
    if record := RECORDS.get(op.__name__):
        case.version = record.first_release(form)
    return case


def restorable(arrays: dict[str, NDArray[Any]], dtype: str) -> tuple[dict[str, Any], Call]:
    """Return views of one buffer, and the single copy that restores them all."""
    flat = np.concatenate([array.ravel() for array in arrays.values()])
    start = tensor(flat, dtype)
    working = tensor(flat, dtype)
    ends = np.cumsum([array.size for array in arrays.values()]).tolist()
    views = {
        name: working[end - array.size : end].reshape(array.shape)
        for (name, array), end in zip(arrays.items(), ends, strict=True)
    }
    return views, lambda: working.copy_(start, False)  # type: ignore[call-arg]


def per_slot(batch: int, names: str, value: Any, dtype: str = "int32", *shape: int) -> dict[str, Any]:
    return {name: tensor(np.full((batch, *shape), value), dtype) for name in names.split()}


def decoding_state(batch: int) -> dict[str, Any]:
    return {
        **per_slot(batch, "stop_flags is_block_step", False, "bool"),
        **per_slot(batch, "seq_lens seq_lens_this_time encoder_block_lens", 1),
        **per_slot(
            batch, "seq_lens_encoder limit_think_status need_block_list recover_block_list step_block_list", 0
        ),
        **per_slot(batch, "seq_lens_decoder step_seq_lens_decoder ori_seq_lens_encoder", 100),
        **per_slot(batch, "max_think_lens position_ids mask_encoder_batch", 500),
        **per_slot(batch, "step_idx prompt_lens topk_ids next_tokens first_token_ids", 50, "int64"),
        **per_slot(batch, "input_ids pre_ids pre_ids_all", 7, "int64", WIDTH),
        **per_slot(batch, "block_tables", 3, "int32", WIDTH // BLOCK_SIZE),
        **per_slot(batch, "stop_seqs", 8, "int64", 5, 8),
        **per_slot(batch, "stop_seqs_len", 3, "int32", 5),
        **{name: tensor([0]) for name in ("step_lens", "recover_lens", "need_block_len")},
        **dict.fromkeys(("draft_tokens", "step_draft_tokens", "step_seq_lens_this_time")),
        **dict.fromkeys(("end_ids", "eos_token_ids"), tensor([2, 3], "int64")),
        **dict.fromkeys(
            ("think_end_id", "line_break_id", "max_draft_tokens", "encoder_decoder_block_num"), 0
        ),
        "not_need_stop": tensor([True], "bool"),
        "stop_nums": tensor([batch], "int64"),
        "block_size": 2**30,  # No slot runs out of blocks however often an op is called.
        "beam_search": False,
    }


def busy_pool(batch: int, op: Callable[..., Any], state: dict[str, Any], finished_flags: str) -> Case:
    """Of every 16 slots, one asks for a block and one gives its blocks back."""
    slots = np.arange(batch)
    columns = np.arange(WIDTH // BLOCK_SIZE)
    pool = {
        "block_tables": np.tile(np.where(columns <= HELD_BLOCKS, columns, -1), (batch, 1)),
        "encoder_block_lens": np.ones(batch),
        "used_list_len": np.full(batch, HELD_BLOCKS),
        "free_list": np.arange(batch * HELD_BLOCKS * 2),
        "free_list_len": np.array([batch]),
    }
    views, reset = restorable(pool, "int32")
    lengths = tensor(np.where(slots % 16 == 0, (1 + HELD_BLOCKS) * BLOCK_SIZE, 100))
    views[finished_flags] = tensor(slots % 16 == 5, "bool")
    case = by_name(op, "grants and releases", state, **views, seq_lens_decoder=lengths, block_size=BLOCK_SIZE)
    case.reset = reset
    return case


def state_ops(batch: int) -> Iterator[Case]:
    for op in (
        ops.set_value_by_flags_and_idx,
        ops.limit_thinking_content_length_v1,
        ops.limit_thinking_content_length_v2,
        ops.set_stop_value_multi_ends,
        ops.update_inputs,
        ops.update_inputs_v1,
        ops.recover_decode_task,
        ops.get_position_ids_and_mask_encoder_batch,
    ):
        yield by_name(op, "decoding", decoding_state(batch))
    flag_on_host = by_name(
        ops.update_inputs, "flag on the CPU", decoding_state(batch), not_need_stop=host_tensor([1], "bool")
    )
    flag_on_host.capturable = False
    yield flag_on_host
    yield busy_pool(batch, ops.step_paddle, decoding_state(batch), "stop_flags")


def hidden_states(batch: int) -> Iterator[Case]:
    for slots, width in ((batch, 8192), (16 * batch, 8192), (32 * batch, 4096)):
        hidden = tensor(np.resize(probabilities("flat", 1), (slots, width)), "bfloat16")
        lengths = tensor(np.arange(slots + 1)), tensor([1] * slots), tensor([9] * slots), tensor([0] * slots)
        size = 2 * slots * width
        variant = f"{slots // batch} x B rows of {width} bfloat16"
        yield Case(
            ops.rebuild_padding,
            variant,
            (hidden, *lengths, None, None, 1, False),
            2 * size,
            {"copy": copier(size)},
        )


GROUPS = (
    hidden_states,
    state_ops,
)
