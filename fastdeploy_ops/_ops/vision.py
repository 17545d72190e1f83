"""The ops of custom_ops/vision. scripts/generate_api.py writes this file from their declarations."""

# fmt: off
from typing import Any, overload

from paddle import Tensor

from fastdeploy_ops._dispatch import entry_points, op
from fastdeploy_ops._forms import call_form, shown_as


@op
def fused_neox_rope_embedding(
    qkv: Tensor,
    cos_emb: Tensor,
    sin_emb: Tensor,
    num_heads: int,
    head_dim: int,
) -> list[Tensor]:
    """Split a vision encoder's heads, and rotate channels j and j + D / 2 of each query and key by their
    token's angle j.

    Args:
        qkv: float32, float16 or bfloat16 [X?, Y, C]. Each token's queries, keys and values.
        cos_emb: float32 [A?, E?, F?, G]. D numbers for each token, of which the first half are read.
        sin_emb: float32 [I?, J?, K?, L].
        num_heads: int H.
        head_dim: int D.

    Returns:
        q: float32, float16 or bfloat16 [T, H, D]. T is X Y.
        k: float32, float16 or bfloat16 [T, H, D].
        v: float32, float16 or bfloat16 [T, H, D].
    """
    return entry_points().fused_neox_rope_embedding(
        qkv, cos_emb, sin_emb, num_heads, head_dim,
    )


@overload
def get_img_boundaries(
    task_input_ids: Tensor,
    grid_thw: Tensor,
    image_patch_id: int,
) -> Tensor:
    ...
@overload
def get_img_boundaries(
    task_input_ids: Tensor,
    mm_num_token: Tensor,
    image_patch_id: int,
) -> Tensor:
    ...
@op
@shown_as("""
    task_input_ids grid_thw image_patch_id
""")
def get_img_boundaries(*arguments: Any, **keywords: Any) -> Any:
    """List where a prompt's runs of text and its images end.

    An image that reaches past the prompt, or that is not listed, ends with the prompt.

    Args:
        task_input_ids: int64 [X?, T], on the CPU.
        grid_thw: int64 [Y?, I], on the CPU. Each image's frames, height and width. It has height * width / 4
            tokens.
        image_patch_id: int. The token that stands for an image's.

    Returns:
        img_boundaries: int64 [2, N], on the CPU. The boundaries, from 0 on, and below each the number of
            images before it.

    The form `token_counts`, of FastDeploy 2.5, 2.6, takes `(task_input_ids, mm_num_token, image_patch_id)`.
    It takes each image's number of tokens.
        mm_num_token: int64 [Y?, I], on the CPU.
    """
    return call_form("get_img_boundaries", arguments, keywords)


@op
def text_image_gather_scatter(
    input: Tensor,
    text_input: Tensor,
    image_input: Tensor,
    token_type_ids: Tensor,
    text_index: Tensor,
    image_index: Tensor,
    is_scatter: bool,
) -> list[Tensor]:
    """Copy each token's row to that of its modality, or back.

    A token of another kind is skipped, and so is one whose index is no row.

    Args:
        input: float32, float16 or bfloat16 [T, H], written in place, returned.
        text_input: float32, float16 or bfloat16 [U, H], written in place, returned.
        image_input: float32, float16 or bfloat16 [V, H], written in place, returned.
        token_type_ids: int32 [>=T]. 0 is text, and 1 an image.
        text_index: int32 [>=T]. From `text_image_index_out`.
        image_index: int32 [>=T].
        is_scatter: bool. Copy from `input`, and not to it.
    """
    return entry_points().text_image_gather_scatter(
        input, text_input, image_input, token_type_ids, text_index, image_index, is_scatter,
    )


@op
def text_image_index_out(
    token_type_ids: Tensor,
    text_input: Tensor,
    image_input: Tensor,
) -> None:
    """Give each token of text its rank among those, and each token of an image its rank. Other entries are
    kept.

    Args:
        token_type_ids: int32 [T]. 0 is text, and 1 an image.
        text_input: int32 [>=T], written in place.
        image_input: int32 [>=T], written in place.
    """
    return entry_points().text_image_index_out(
        token_type_ids, text_input, image_input,
    )


@overload
def update_attn_mask_offsets(
    ids_remove_padding: Tensor,
    seq_lens_this_time: Tensor,
    seq_lens_encoder: Tensor,
    seq_lens_decoder: Tensor,
    cu_seqlens_q: Tensor,
    attn_mask_offsets_full: Tensor,
    attn_mask_offsets_decoder: Tensor,
    is_block_step: Tensor,
    decode_states: Tensor,
    mask_rollback: Tensor,
) -> Tensor:
    ...
@overload
def update_attn_mask_offsets(
    ids_remove_padding: Tensor,
    seq_lens_this_time: Tensor,
    seq_lens_encoder: Tensor,
    seq_lens_decoder: Tensor,
    cu_seqlens_q: Tensor,
    attn_mask_offsets_full: Tensor,
    is_block_step: Tensor,
    decode_states: Tensor,
) -> Tensor:
    ...
@op
@shown_as("""
    ids_remove_padding seq_lens_this_time seq_lens_encoder seq_lens_decoder cu_seqlens_q
    attn_mask_offsets_full attn_mask_offsets_decoder is_block_step decode_states mask_rollback
""")
def update_attn_mask_offsets(*arguments: Any, **keywords: Any) -> Any:
    """Make the `mask_offset` of `append_attention` for a multimodal model's draft. Each range starts at 0.

    A prompt's token i sees `attn_mask_offsets_full[i] + 1` keys. If the slot has cached tokens and its first
    state is 2, it sees all the slot's. A decoding slot is causal. If it has several tokens, their states
    become 0, and the others -1. Other rows, and those of parked slots, see nothing.

    Args:
        ids_remove_padding: int32 or int64 [T]. Only its size is read.
        seq_lens_this_time: int32 [B].
        seq_lens_encoder: int32 [>=B].
        seq_lens_decoder: int32 [>=B].
        cu_seqlens_q: int32 [>=B].
        attn_mask_offsets_full: int32 [>=B, L].
        attn_mask_offsets_decoder: int32 [>=B], written in place. A decoding slot's keys before this step. It
            loses `mask_rollback` first, and then gains the slot's tokens.
        is_block_step: bool [>=B].
        decode_states: int32 [>=B, S], written in place.
        mask_rollback: int32 [>=B], written in place. It becomes 0 for decoding slots.

    Returns:
        attn_mask_offsets: int32 [N]. Two for each token.

    The form `all_states`, of FastDeploy 2.5, takes the same arguments. The states of a slot with one token
    are set too, and a state of 1 becomes -1.

    The form `no_rollback`, of FastDeploy 2.6, takes `(ids_remove_padding, seq_lens_this_time,
    seq_lens_encoder, seq_lens_decoder, cu_seqlens_q, attn_mask_offsets_full, is_block_step, decode_states)`.
    A decoding slot's keys are counted by `seq_lens_decoder`.
    """
    return call_form("update_attn_mask_offsets", arguments, keywords)
