"""These cases time the vision encoders' attention, and the ops for images in a prompt."""

from collections.abc import Iterator

import numpy as np

import fastdeploy_ops as ops
from benchmarks.append_attention import packed_batch, repeated
from benchmarks.support.case import Case, beside_copy, in_order, mover, normal, tensor
from benchmarks.support.inputs import ENCODER_HEAD_SIZES, ENCODER_HEADS, PATCHES
from benchmarks.support.timing import on_gpu

# Each request of a batch has this many tokens, of ERNIE-VL's width.
_TOKENS, _WIDTH = 16, 2560


def ragged(variant: str, lengths: list[int], heads: int, sizes: tuple[int, int], causal: bool) -> Case:
    q, k, v = (repeated(normal(1021, heads, size), sum(lengths)) for size in (sizes[0], *sizes))
    starts = tensor([0, *np.cumsum(lengths)])
    return Case(ops.ragged_attention, variant, (q, k, v, starts, starts), keywords=[{"causal": causal}])


def encoder_attention(batch: int) -> Iterator[Case]:
    if batch > (8 if on_gpu() else 1):
        return
    for size in ENCODER_HEAD_SIZES:
        yield ragged(
            f"{PATCHES} patches, heads of {size}", [PATCHES] * batch, ENCODER_HEADS, (size, size), False
        )
    yield ragged(f"MLA's prefill, {PATCHES} tokens", [PATCHES] * batch, ENCODER_HEADS, (192, 128), True)


def vision_steps(batch: int) -> Iterator[Case]:
    tokens, size, name = _TOKENS * batch, ENCODER_HEAD_SIZES[0], f"{_TOKENS} tokens a request"
    qkv, angles = normal(1, tokens, 3 * ENCODER_HEADS * size), tensor(np.ones((tokens, 1, size)), "float32")
    yield mover(ops.fused_neox_rope_embedding, name, (qkv, angles, angles, ENCODER_HEADS, size), qkv)
    kinds, ranks = tensor(np.arange(tokens) // 9 % 2), [tensor(np.zeros(tokens)) for _ in range(2)]
    ops.text_image_index_out(kinds, *ranks)
    yield beside_copy(Case(ops.text_image_index_out, name, (kinds, *ranks), 8 * tokens))
    rows = [normal(tokens, _WIDTH) for _ in range(3)]
    yield mover(ops.text_image_gather_scatter, name, (*rows, kinds, *ranks, True), rows[0])
    arguments = packed_batch([_TOKENS] * batch, [_TOKENS] * batch)[0] | {
        "ids_remove_padding": tensor(np.zeros(tokens), "int64"),
        "attn_mask_offsets_full": tensor(np.zeros((batch, _TOKENS))),
        "is_block_step": tensor([False] * batch, "bool"),
        "decode_states": tensor(np.zeros((batch, 2))),
    }
    values = in_order("update_attn_mask_offsets__no_rollback", arguments)
    yield beside_copy(Case(ops.update_attn_mask_offsets, name, values, 12 * tokens, version="2.6"))


GROUPS = (encoder_attention, vision_steps)
