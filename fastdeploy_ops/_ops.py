"""The ops. scripts/generate_api.py writes this file from the declarations in custom_ops/ops."""

# fmt: off
from paddle import Tensor

from fastdeploy_ops._dispatch import entry_points, op

__all__ = [
    "draft_model_postprocess",
    "get_padding_offset",
    "speculate_get_logits",
    "speculate_get_target_logits",
    "speculate_insert_first_token",
    "top_p_candidates",
]


@op
def draft_model_postprocess(
    base_model_draft_tokens: Tensor,
    base_model_seq_lens_this_time: Tensor,
    base_model_seq_lens_encoder: Tensor,
    base_model_stop_flags: Tensor,
) -> None:
    """Set how many tokens each slot feeds the target model next.

    A stopped slot gets 0, a decoding slot the number of entries other than -1 in its whole row, and a
    prefilling slot keeps its length.

    Args:
        base_model_draft_tokens: int64 [>=B, D].
        base_model_seq_lens_this_time: int32 [B], written in place.
        base_model_seq_lens_encoder: int32 [>=B]. Not 0 for a prefilling slot.
        base_model_stop_flags: bool [>=B].
    """
    return entry_points().draft_model_postprocess(
        base_model_draft_tokens, base_model_seq_lens_this_time, base_model_seq_lens_encoder,
        base_model_stop_flags
    )


@op
def get_padding_offset(
    input_ids: Tensor,
    cum_offsets: Tensor,
    token_num: Tensor,
    seq_len: Tensor,
) -> list[Tensor]:
    """Pack the first `seq_len[b]` tokens of each slot into one vector.

    Positions past the sum of the lengths hold 0, and tokens past T are dropped. A negative length counts as
    0.

    Args:
        input_ids: int64 [>=B, L].
        cum_offsets: int32 [>=B]. Not read: `seq_len` implies it.
        token_num: int64 [1], CPU or GPU. T, the sum of `seq_len`. Reading it from a GPU waits for the stream
            and rules out graph capture.
        seq_len: int32 [B].

    Returns:
        x_remove_padding: int64 [T].
        batch_id_per_token: int32 [T].
        cu_seqlens_q: int32 [B+1]. The running sum of `seq_len`, from 0.
        cu_seqlens_k: int32 [B+1]. The same, in a buffer of its own.
    """
    return entry_points().get_padding_offset(
        input_ids, cum_offsets, token_num, seq_len
    )


@op
def speculate_get_logits(
    draft_logits: Tensor,
    next_token_num: Tensor,
    batch_token_num: Tensor,
    cu_next_token_offset: Tensor,
    cu_batch_token_offset: Tensor,
    logits: Tensor,
    first_token_logits: Tensor,
    seq_lens_this_time: Tensor,
    seq_lens_encoder: Tensor,
) -> None:
    """Gather the draft model's logits, slot after slot, and record where each slot's rows are.

    A prefilling slot (`seq_lens_encoder > 0`) contributes its row of `first_token_logits` and then its one
    row of `logits`. Any other slot contributes its `seq_lens_this_time` rows of `logits`. Rows that fall
    outside `logits` or `draft_logits` are skipped.

    Args:
        draft_logits: float32 [N, V], written in place.
        next_token_num: int32 [>=B], written in place. The rows that each slot reads.
        batch_token_num: int32 [>=B], written in place. The rows that each slot writes.
        cu_next_token_offset: int32 [>=B+1], written in place. The running sum of `next_token_num`. Entry 0 is
            not written; keep it 0.
        cu_batch_token_offset: int32 [>=B+1], written in place. The same for `batch_token_num`.
        logits: float32 [R, V].
        first_token_logits: float32 [>=B, V]. By slot.
        seq_lens_this_time: int32 [B].
        seq_lens_encoder: int32 [>=B].
    """
    return entry_points().speculate_get_logits(
        draft_logits, next_token_num, batch_token_num, cu_next_token_offset, cu_batch_token_offset, logits,
        first_token_logits, seq_lens_this_time, seq_lens_encoder
    )


@op
def speculate_get_target_logits(
    target_logits: Tensor,
    logits: Tensor,
    cu_batch_token_offset: Tensor,
    ori_cu_batch_token_offset: Tensor,
    seq_lens_this_time: Tensor,
    seq_lens_encoder: Tensor,
    accept_num: Tensor,
) -> None:
    """Gather the target model's logits for the accepted tokens.

    Each slot copies its first `accept_num` rows, and a prefilling slot (`seq_lens_encoder > 0`) at most one.
    Rows that fall outside a tensor, or into the next slot's run, are skipped.

    Args:
        target_logits: float32 [N, V], written in place.
        logits: float32 [R, V].
        cu_batch_token_offset: int32 [>=B+1]. Where each slot writes: the running sum of `accept_num`, from 0.
        ori_cu_batch_token_offset: int32 [>=B+1]. Where each slot reads.
        seq_lens_this_time: int32 [B]. Gives B; not read.
        seq_lens_encoder: int32 [>=B].
        accept_num: int32 [>=B].
    """
    return entry_points().speculate_get_target_logits(
        target_logits, logits, cu_batch_token_offset, ori_cu_batch_token_offset, seq_lens_this_time,
        seq_lens_encoder, accept_num
    )


@op
def speculate_insert_first_token(
    token_ids: Tensor,
    accept_tokens: Tensor,
    next_tokens: Tensor,
    cu_next_token_offset: Tensor,
    cu_batch_token_offset: Tensor,
    seq_lens_this_time: Tensor,
    seq_lens_encoder: Tensor,
) -> None:
    """Gather the tokens that go with the rows of `speculate_get_logits`, using its offsets.

    A prefilling slot (`seq_lens_encoder != 0`) contributes `accept_tokens[b, 0]` and then its one entry of
    `next_tokens`. Any other slot contributes its `seq_lens_this_time` entries. Entries that fall outside a
    tensor, or into the next slot's run, are skipped.

    Args:
        token_ids: int64 [N], written in place.
        accept_tokens: int64 [>=B, D].
        next_tokens: int64 [R].
        cu_next_token_offset: int32 [>=B+1]. Where each slot reads.
        cu_batch_token_offset: int32 [>=B+1]. Where each slot writes.
        seq_lens_this_time: int32 [B].
        seq_lens_encoder: int32 [>=B].
    """
    return entry_points().speculate_insert_first_token(
        token_ids, accept_tokens, next_tokens, cu_next_token_offset, cu_batch_token_offset,
        seq_lens_this_time, seq_lens_encoder
    )


@op
def top_p_candidates(
    probs: Tensor,
    top_p: Tensor,
    output_padding_offset: Tensor,
    candidates_len: int,
    max_seq_len: int,
) -> list[Tensor]:
    """Find each row's most likely tokens, up to its slot's top_p.

    Values are taken largest first and summed in float32 until the sum reaches `top_p` or K are taken. They
    need not be probabilities. Equal values come lowest token first, and NaN comes last. Unused columns hold
    score 0 and token 0.

    Args:
        probs: float32, float16 or bfloat16 [R, V].
        top_p: float32, float16 or bfloat16 [S]. By slot.
        output_padding_offset: int32 [>=R]. Row r belongs to slot `(r + offset[r]) // max_seq_len`, clamped to
            the S slots.
        candidates_len: int K.
        max_seq_len: int.

    Returns:
        verify_scores: float32, float16 or bfloat16 [R, K].
        verify_tokens: int64 [R, K].
        actual_candidate_lens: int32 [R].
    """
    return entry_points().top_p_candidates(
        probs, top_p, output_padding_offset, candidates_len, max_seq_len
    )
