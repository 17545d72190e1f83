"""The ops. scripts/generate_api.py writes this file from the declarations in custom_ops/ops."""

# fmt: off
from typing import Any, NamedTuple, overload

from paddle import Tensor

from fastdeploy_ops._dispatch import entry_points, op
from fastdeploy_ops._forms import call_form, shown_as

__all__ = [
    "apply_rope",
    "assign_cache_blocks",
    "compact_cache",
    "compact_packed_cache",
    "copy_cache_blocks",
    "copy_packed_blocks",
    "draft_model_postprocess",
    "draft_model_preprocess",
    "draft_model_set_value_by_flags",
    "draft_model_update",
    "eagle_get_hidden_states",
    "eagle_get_self_hidden_states",
    "gated_silu",
    "get_output",
    "get_output_dynamic",
    "get_padding_offset",
    "get_position_ids_and_mask_encoder_batch",
    "get_token_penalty_multi_scores",
    "hybrid_mtp_ngram",
    "keydiff_scores",
    "knorm_scores",
    "limit_thinking_content_length_v1",
    "limit_thinking_content_length_v2",
    "min_p_sampling",
    "mtp_step_paddle",
    "ngram_match",
    "paged_attention",
    "qfilter_scores",
    "quantize_cache",
    "read_cache",
    "rebuild_padding",
    "recover_decode_task",
    "rejection_top_p_sampling",
    "rope_and_cache",
    "sample_tokens",
    "save_output",
    "save_output_dynamic",
    "select_across_heads",
    "select_per_head",
    "set_stop_value_multi_ends",
    "set_value_by_flags_and_idx",
    "speculate_clear_accept_nums",
    "speculate_get_logits",
    "speculate_get_output",
    "speculate_get_output_dynamic",
    "speculate_get_output_padding_offset",
    "speculate_get_padding_offset",
    "speculate_get_seq_lens_output",
    "speculate_get_target_logits",
    "speculate_get_token_penalty_multi_scores",
    "speculate_insert_first_token",
    "speculate_limit_thinking_content_length_v1",
    "speculate_limit_thinking_content_length_v2",
    "speculate_pre_process",
    "speculate_save_output",
    "speculate_save_output_dynamic",
    "speculate_schedule_cache",
    "speculate_set_stop_value_multi_seqs",
    "speculate_set_value_by_flags_and_idx",
    "speculate_update",
    "speculate_update_v3",
    "speculate_verify",
    "step_paddle",
    "streaming_scores",
    "top_k_renorm_probs",
    "top_p_candidates",
    "unified_update_model_status",
    "update_inputs",
    "update_inputs_v1",
    "verify_draft_tokens",
    "verify_tokens",
    "window_attention_scores",
    "write_cache_keys",
    "write_packed_keys",
]


@op
def apply_rope(
    x: Tensor,
    positions: Tensor,
    cos: Tensor,
    sin: Tensor,
    head_size: int,
    *,
    interleaved: bool = False,
) -> Tensor:
    """Rotate each token's heads as `rope_and_cache` does, without a cache.

    Args:
        x: float32, float16 or bfloat16 [T, C]. The heads side by side.
        positions: int64 [>=T]. Each token's row of `cos` and `sin`, clamped to them.
        cos: float32 [N, R]. One column for each pair. Channels from 2 * R on are not rotated.
        sin: float32 [N, R].
        head_size: int. D, a divisor of C.
        interleaved: bool, by keyword. Pair j is channels 2j and 2j + 1, as in ERNIE, and not j and j + R, as
            in Llama and Qwen.

    Returns:
        rotated: float32, float16 or bfloat16 [T, C].
    """
    return entry_points().apply_rope(
        x, positions, cos, sin, head_size, interleaved,
    )


@op
def assign_cache_blocks(
    block_tables: Tensor,
    entries: Tensor,
    blocks: Tensor,
) -> None:
    """Change some entries of block tables, so that a scheduler need not upload them all.

    Args:
        block_tables: int32 [R, H, M], written in place.
        entries: int64 [B]. Distinct flat indices. Those outside the tables are skipped.
        blocks: int32 [>=B].
    """
    return entry_points().assign_cache_blocks(
        block_tables, entries, blocks,
    )


@op
def compact_cache(
    key_cache: Tensor,
    value_cache: Tensor,
    block_tables: Tensor,
    cache_lens: Tensor,
    keep: Tensor,
    *,
    target_tables: Tensor | None = None,
    packed_lens: Tensor | None = None,
) -> Tensor:
    """Move each head's kept tokens to its front, in order, and return how many they are.

    The blocks after a head's last survivor are then free. The lengths and tables are left as they are, and
    tokens before a head's first evicted one are not written.

    Args:
        key_cache: float32, float16 or bfloat16 [P, S, D], written in place.
        value_cache: float32, float16 or bfloat16 [P, S, D], written in place.
        block_tables: int32 [B, H, M].
        cache_lens: int32 [>=B, H].
        keep: bool [B, H, N]. A mark for each token, packed ones first. Tokens past N are kept.
        target_tables: int32 [B, H, M], or None, by keyword. Where the survivors go: the same tables, with a
            free block in place of each shared one that would change.
        packed_lens: int32 [>=B, H], or None, by keyword. Each head's packed tokens, which precede these.

    Returns:
        kept_lens: int32 [B, H].
    """
    return entry_points().compact_cache(
        key_cache, value_cache, block_tables, cache_lens, keep, target_tables, packed_lens,
    )


@op
def compact_packed_cache(
    packed_codes: Tensor,
    packed_ranges: Tensor,
    packed_tables: Tensor,
    packed_lens: Tensor,
    keep: Tensor,
    *,
    target_tables: Tensor | None = None,
) -> Tensor:
    """Do the same as `compact_cache` for the packed tokens. Their codes move unchanged.

    Args:
        packed_codes: int32 [Q, S, W], written in place.
        packed_ranges: float32, float16 or bfloat16 [Q, S, G], written in place.
        packed_tables: int32 [B, H, M].
        packed_lens: int32 [>=B, H].
        keep: bool [B, H, N]. A mark for each token, packed ones first. Tokens past N are kept.
        target_tables: int32 [B, H, M], or None, by keyword. Where the survivors go: the same tables, with a
            free block in place of each shared one that would change.

    Returns:
        kept_lens: int32 [B, H].
    """
    return entry_points().compact_packed_cache(
        packed_codes, packed_ranges, packed_tables, packed_lens, keep, target_tables,
    )


@op
def copy_cache_blocks(
    key_cache: Tensor,
    value_cache: Tensor,
    sources: Tensor,
    targets: Tensor,
) -> None:
    """Copy whole blocks within a pool, as before a write to a shared one.

    Args:
        key_cache: float32, float16 or bfloat16 [P, S, D], written in place.
        value_cache: float32, float16 or bfloat16 [P, S, D], written in place.
        sources: int32 [B]. A pair with a block outside the pool is skipped.
        targets: int32 [>=B]. They must differ from each other and from the sources.
    """
    return entry_points().copy_cache_blocks(
        key_cache, value_cache, sources, targets,
    )


@op
def copy_packed_blocks(
    packed_codes: Tensor,
    packed_ranges: Tensor,
    sources: Tensor,
    targets: Tensor,
) -> None:
    """Copy whole blocks within a pool of 4-bit blocks.

    Args:
        packed_codes: int32 [Q, S, W], written in place.
        packed_ranges: float32, float16 or bfloat16 [Q, S, G], written in place.
        sources: int32 [B]. A pair with a block outside the pool is skipped.
        targets: int32 [>=B]. They must differ from each other and from the sources.
    """
    return entry_points().copy_packed_blocks(
        packed_codes, packed_ranges, sources, targets,
    )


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
        base_model_stop_flags,
    )


@overload
def draft_model_preprocess(
    draft_tokens: Tensor,
    input_ids: Tensor,
    stop_flags: Tensor,
    seq_lens_this_time: Tensor,
    seq_lens_encoder: Tensor,
    seq_lens_decoder: Tensor,
    step_idx: Tensor,
    not_need_stop: Tensor,
    is_block_step: Tensor,
    batch_drop: Tensor,
    pre_ids: Tensor,
    accept_tokens: Tensor,
    accept_num: Tensor,
    base_model_seq_lens_this_time: Tensor,
    base_model_seq_lens_encoder: Tensor,
    base_model_seq_lens_decoder: Tensor,
    base_model_step_idx: Tensor,
    base_model_stop_flags: Tensor,
    base_model_is_block_step: Tensor,
    base_model_draft_tokens: Tensor,
    num_model_step: int,
    truncate_first_token: bool,
    splitwise_prefill: bool,
    kvcache_scheduler_v1: bool,
) -> None:
    ...
@overload
def draft_model_preprocess(
    draft_tokens: Tensor,
    input_ids: Tensor,
    stop_flags: Tensor,
    seq_lens_this_time: Tensor,
    seq_lens_encoder: Tensor,
    seq_lens_decoder: Tensor,
    step_idx: Tensor,
    not_need_stop: Tensor,
    is_block_step: Tensor,
    batch_drop: Tensor,
    pre_ids: Tensor,
    mask_rollback: Tensor,
    recompute_token_num: Tensor,
    accept_tokens: Tensor,
    accept_num: Tensor,
    base_model_seq_lens_this_time: Tensor,
    base_model_seq_lens_encoder: Tensor,
    base_model_seq_lens_decoder: Tensor,
    base_model_step_idx: Tensor,
    base_model_stop_flags: Tensor,
    base_model_is_block_step: Tensor,
    base_model_draft_tokens: Tensor,
    num_model_step: int,
    truncate_first_token: bool,
    splitwise_prefill: bool,
    kvcache_scheduler_v1: bool,
) -> None:
    ...
@overload
def draft_model_preprocess(
    draft_tokens: Tensor,
    input_ids: Tensor,
    stop_flags: Tensor,
    seq_lens_this_time: Tensor,
    seq_lens_encoder: Tensor,
    seq_lens_decoder: Tensor,
    step_idx: Tensor,
    not_need_stop: Tensor,
    pre_ids: Tensor,
    accept_tokens: Tensor,
    accept_num: Tensor,
    target_model_seq_lens_encoder: Tensor,
    target_model_seq_lens_decoder: Tensor,
    target_model_step_idx: Tensor,
    target_model_stop_flags: Tensor,
    max_dec_len: Tensor,
    target_model_draft_tokens: Tensor,
    num_model_step: int,
    is_splitwise_prefill: bool,
) -> None:
    ...
@op
@shown_as("""
    draft_tokens input_ids stop_flags seq_lens_this_time seq_lens_encoder seq_lens_decoder step_idx
    not_need_stop is_block_step batch_drop pre_ids accept_tokens accept_num base_model_seq_lens_this_time
    base_model_seq_lens_encoder base_model_seq_lens_decoder base_model_step_idx base_model_stop_flags
    base_model_is_block_step base_model_draft_tokens num_model_step truncate_first_token splitwise_prefill
    kvcache_scheduler_v1
""")
def draft_model_preprocess(*arguments: Any, **keywords: Any) -> Any:
    """Bring the draft model's state into line with what the target model accepted.

    The target's guesses become -1. A slot that is dropped, or whose target has stopped, is emptied and
    stopped. A prefilling slot gets the target's first token at the end of its input. Any other feeds the
    accepted tokens next. Its `seq_lens_decoder` and `step_idx` fall by `num_model_step - 1`, or if it was
    stopped, restart from the target's less `base_model_seq_lens_this_time`. Writes outside a row are dropped.

    Args:
        draft_tokens: int64 [>=B, D], written in place.
        input_ids: int64 [>=B, L], written in place.
        stop_flags: bool [>=B], written in place.
        seq_lens_this_time: int32 [B], written in place.
        seq_lens_encoder: int32 [>=B], written in place.
        seq_lens_decoder: int32 [>=B], written in place.
        step_idx: int64 [>=B], written in place.
        not_need_stop: bool [1], on the CPU or GPU, written in place. Becomes whether the batch has work. On
            the CPU it costs a wait for the stream.
        is_block_step: bool [>=B], written in place. Follows the target's, under the host scheduler.
        batch_drop: bool [>=B], written in place. Set where the target is parked, under the device scheduler.
        pre_ids: int64 [>=B, P], written in place. Holds generated tokens from column 0.
        accept_tokens: int64 [>=B, >=1].
        accept_num: int32 [>=B].
        base_model_seq_lens_this_time: int32 [>=B].
        base_model_seq_lens_encoder: any tensor. Not read.
        base_model_seq_lens_decoder: int32 [>=B].
        base_model_step_idx: int64 [>=B].
        base_model_stop_flags: bool [>=B].
        base_model_is_block_step: bool [>=B].
        base_model_draft_tokens: int64 [>=B, C], written in place.
        num_model_step: int.
        truncate_first_token: bool. The target's first token replaces the input's last. Otherwise it follows
            it.
        splitwise_prefill: bool. Only prefilling slots run, whatever the target's state. The history and the
            target's guesses are kept.
        kvcache_scheduler_v1: bool.

    Also takes `(draft_tokens, input_ids, stop_flags, seq_lens_this_time, seq_lens_encoder, seq_lens_decoder,
    step_idx, not_need_stop, is_block_step, batch_drop, pre_ids, mask_rollback, recompute_token_num,
    accept_tokens, accept_num, base_model_seq_lens_this_time, base_model_seq_lens_encoder,
    base_model_seq_lens_decoder, base_model_step_idx, base_model_stop_flags, base_model_is_block_step,
    base_model_draft_tokens, num_model_step, truncate_first_token, splitwise_prefill, kvcache_scheduler_v1)`.
    A running slot falls back by its own count.
        mask_rollback: int32 [>=B], written in place. Grows by that count.
        recompute_token_num: int32 [>=B], written in place. The count. It becomes `num_model_step - 1`.

    Also takes `(draft_tokens, input_ids, stop_flags, seq_lens_this_time, seq_lens_encoder, seq_lens_decoder,
    step_idx, not_need_stop, pre_ids, accept_tokens, accept_num, target_model_seq_lens_encoder,
    target_model_seq_lens_decoder, target_model_step_idx, target_model_stop_flags, max_dec_len,
    target_model_draft_tokens, num_model_step, is_splitwise_prefill)`. A decoding slot always restarts from
    the target's values less `accept_num`. A prefill always truncates, and gets the target's step less 1. An
    emptied slot gets step 0.
        target_model_seq_lens_encoder: any tensor. Not read.
        target_model_seq_lens_decoder: int32 [>=B].
        target_model_step_idx: int64 [>=B].
        target_model_stop_flags: bool [>=B].
        max_dec_len: int64 [>=B]. A slot within `num_model_step` of it is emptied.
        target_model_draft_tokens: int64 [>=B, C], written in place.
        is_splitwise_prefill: bool. `max_dec_len` empties no slot.
    """
    return call_form("draft_model_preprocess", arguments, keywords)


@op
def draft_model_set_value_by_flags(
    draft_tokens: Tensor,
    pre_ids_all: Tensor,
    stop_flags: Tensor,
    seq_lens_this_time: Tensor,
    seq_lens_encoder: Tensor,
    seq_lens_decoder: Tensor,
    step_idx: Tensor,
) -> Tensor:
    """Record the tokens that each running slot of the draft model has fed, ending at column `step_idx`.

    At step 1 only the first is recorded, and before it none. The slot then feeds one token.

    Args:
        draft_tokens: int64 [>=B, D].
        pre_ids_all: int64 [>=B, P], written in place, returned.
        stop_flags: bool [>=B].
        seq_lens_this_time: int32 [B], written in place.
        seq_lens_encoder: any tensor. Not read.
        seq_lens_decoder: any tensor. Not read.
        step_idx: int64 [>=B].
    """
    return entry_points().draft_model_set_value_by_flags(
        draft_tokens, pre_ids_all, stop_flags, seq_lens_this_time, seq_lens_encoder, seq_lens_decoder,
        step_idx,
    )


@overload
def draft_model_update(
    inter_next_tokens: Tensor,
    draft_tokens: Tensor,
    pre_ids: Tensor,
    seq_lens_this_time: Tensor,
    seq_lens_encoder: Tensor,
    seq_lens_decoder: Tensor,
    step_idx: Tensor,
    output_cum_offsets: Tensor,
    stop_flags: Tensor,
    not_need_stop: Tensor,
    max_dec_len: Tensor,
    end_ids: Tensor,
    base_model_draft_tokens: Tensor,
    max_seq_len: int,
    substep: int,
) -> None:
    ...
@overload
def draft_model_update(
    inter_next_tokens: Tensor,
    draft_tokens: Tensor,
    pre_ids: Tensor,
    seq_lens_this_time: Tensor,
    seq_lens_encoder: Tensor,
    seq_lens_decoder: Tensor,
    step_idx: Tensor,
    cu_seqlens_q_output: Tensor,
    stop_flags: Tensor,
    not_need_stop: Tensor,
    max_dec_len: Tensor,
    end_ids: Tensor,
    base_model_draft_tokens: Tensor,
    max_seq_len: int,
    substep: int,
) -> None:
    ...
@op
@shown_as("""
    inter_next_tokens draft_tokens pre_ids seq_lens_this_time seq_lens_encoder seq_lens_decoder step_idx
    output_cum_offsets stop_flags not_need_stop max_dec_len end_ids base_model_draft_tokens max_seq_len
    substep
""")
def draft_model_update(*arguments: Any, **keywords: Any) -> Any:
    """Record the token that the draft model sampled in one substep, as the target's guess `substep + 1`.

    A decoding slot takes the sample of its last row, and a prefilling one that of its only row. A slot that
    is stopped or has no row guesses -1 and stops. An end token stops a slot, as does
    PREFILL_NODE_ONE_STEP_STOP starting with 1. So does reaching `max_dec_len`, where the guess becomes
    `end_ids[0]`. Writes outside a row are dropped.

    Args:
        inter_next_tokens: int64 [I?, J?, N]. One for each row, read flat.
        draft_tokens: int64 [>=B, D], written in place. Column 0 gets the token.
        pre_ids: int64 [>=B, P], written in place. Gets it at the new `step_idx`, or at 1 after a prefill.
        seq_lens_this_time: int32 [B], written in place.
        seq_lens_encoder: int32 [>=B], written in place.
        seq_lens_decoder: int32 [>=B], written in place.
        step_idx: int64 [>=B], written in place.
        output_cum_offsets: int32 [>=B]. Slot b's first row is `b * max_seq_len - offset[b]`.
        stop_flags: bool [>=B], written in place.
        not_need_stop: bool [1], on the CPU or GPU, written in place. Becomes whether the batch has work. On
            the CPU it costs a wait for the stream.
        max_dec_len: int64 [>=B].
        end_ids: int64 [>=1].
        base_model_draft_tokens: int64 [>=B, C], written in place.
        max_seq_len: int.
        substep: int.

    Also takes `(inter_next_tokens, draft_tokens, pre_ids, seq_lens_this_time, seq_lens_encoder,
    seq_lens_decoder, step_idx, cu_seqlens_q_output, stop_flags, not_need_stop, max_dec_len, end_ids,
    base_model_draft_tokens, max_seq_len, substep)` with the upstream version "later". Each slot that feeds
    tokens has one sample, in slot order, and the others are untouched. No token stops a slot. One step from
    `max_dec_len`, a decoding slot guesses -1 and does not advance, and a prefilling one makes no guess. The
    flag is false only if every slot feeds tokens and is stopped.
        cu_seqlens_q_output: any tensor. Not read.
        end_ids: any tensor. Not read.
    """
    return call_form("draft_model_update", arguments, keywords)


@op
def eagle_get_hidden_states(
    input: Tensor,
    seq_lens_this_time: Tensor,
    seq_lens_encoder: Tensor,
    seq_lens_decoder: Tensor,
    stop_flags: Tensor,
    accept_nums: Tensor,
    base_model_seq_lens_this_time: Tensor,
    base_model_seq_lens_encoder: Tensor,
    actual_draft_token_num: int,
) -> Any:
    """Select the target model's hidden states that the draft model reads.

    Slots own consecutive rows of `input`: a prefilling slot `seq_lens_encoder`, and any other
    `base_model_seq_lens_this_time`. A prefilling slot keeps all, an empty one none, and any other its first
    `accept_nums`. A row that the slot or `input` lacks is filled with -1, and no slot keeps more than T.
    Counting the M rows waits for the stream.

    Args:
        input: float16 or bfloat16 [T, H].
        seq_lens_this_time: int32 [B]. The draft model's.
        seq_lens_encoder: int32 [>=B]. The draft model's.
        seq_lens_decoder: any tensor. Not read.
        stop_flags: any tensor. Not read.
        accept_nums: int32 [>=B].
        base_model_seq_lens_this_time: int32 [>=B].
        base_model_seq_lens_encoder: any tensor. Not read.
        actual_draft_token_num: int. Not read.

    Returns:
        out: float16 or bfloat16 [M, H].

    Also takes the same arguments with the upstream version "later". It never waits for the GPU, and also
    returns how many rows it wrote.
        out: float16 or bfloat16 [T, H]. Rows from `output_token_num` on are uninitialised.
        output_token_num: int32 [1].
    """
    return call_form("eagle_get_hidden_states", (
        input, seq_lens_this_time, seq_lens_encoder, seq_lens_decoder, stop_flags, accept_nums,
        base_model_seq_lens_this_time, base_model_seq_lens_encoder, actual_draft_token_num,
    ), {})


@op
def eagle_get_self_hidden_states(
    input: Tensor,
    last_seq_lens_this_time: Tensor,
    seq_lens_this_time: Tensor,
    step_idx: Tensor,
) -> Any:
    """Select each running slot's last hidden state of the draft model, for its next substep.

    Slots own consecutive rows of `input`: `last_seq_lens_this_time` each, but one at `step_idx` 1, which
    stands for a prefill. A row that the slot or `input` lacks is filled with -1. Counting the M rows waits
    for the stream.

    Args:
        input: float16 or bfloat16 [T, H]. From `rebuild_padding`.
        last_seq_lens_this_time: int32 [>=B]. From before `draft_model_update`.
        seq_lens_this_time: int32 [B]. From after it.
        step_idx: int64 [>=B]. From after it.

    Returns:
        out: float16 or bfloat16 [M, H].

    Also takes the same arguments with the upstream version "later". It never waits for the GPU, and also
    returns how many rows it wrote.
        out: float16 or bfloat16 [T, H]. Rows from `output_token_num` on are uninitialised.
        output_token_num: int32 [1].
    """
    return call_form("eagle_get_self_hidden_states", (
        input, last_seq_lens_this_time, seq_lens_this_time, step_idx,
    ), {})


@op
def gated_silu(
    gate_up: Tensor,
) -> Tensor:
    """Multiply the SiLU of each row's first half by its second half, in float32.

    Args:
        gate_up: float32, float16 or bfloat16 [T, C].

    Returns:
        out: float32, float16 or bfloat16 [T, I]. I is C / 2.
    """
    return entry_points().gated_silu(
        gate_up,
    )


@op
def get_output(
    x: Tensor,
    rank_id: int,
    wait_flag: bool,
) -> Tensor:
    """Receive the oldest message of `save_output`.

    `x` gets the status word, the number of slots and their tokens. The status is positive while the batch has
    work. With no message, `x` starts with -2 and 0. Other Python threads run during a wait, and a signal ends
    it.

    Args:
        x: int64 [>=514], on the CPU, written in place, returned.
        rank_id: int. Ranks above 0 do nothing.
        wait_flag: bool.
    """
    return entry_points().get_output(
        x, rank_id, wait_flag,
    )


@op
def get_output_dynamic(
    x: Tensor,
    rank_id: int,
    wait_flag: bool,
    msg_queue_id: int,
) -> Tensor:
    """`get_output` on a queue of the caller's choice.

    Args:
        x: int64 [>=514], on the CPU, written in place, returned.
        rank_id: int. Ranks above 0 do nothing.
        wait_flag: bool.
        msg_queue_id: int. INFERENCE_MSG_QUEUE_ID overrides it.
    """
    return entry_points().get_output_dynamic(
        x, rank_id, wait_flag, msg_queue_id,
    )


@overload
def get_padding_offset(
    input_ids: Tensor,
    cum_offsets: Tensor,
    token_num: Tensor,
    seq_len: Tensor,
) -> list[Tensor]:
    ...
@overload
def get_padding_offset(
    input_ids: Tensor,
    token_num: Tensor,
    seq_len: Tensor,
) -> list[Tensor]:
    ...
@overload
def get_padding_offset(
    input_ids: Tensor,
    seq_len: Tensor,
    draft_tokens: Tensor | None,
    seq_lens_encoder: Tensor | None,
    cpu_token_num: int,
) -> list[Tensor]:
    ...
@op
@shown_as("""
    input_ids cum_offsets token_num seq_len
""")
def get_padding_offset(*arguments: Any, **keywords: Any) -> Any:
    """Pack the first `seq_len[b]` tokens of each slot into one vector.

    Positions past the sum of the lengths hold 0, and tokens past T are dropped. A negative length counts as
    0.

    Args:
        input_ids: int64 [>=B, L].
        cum_offsets: int32 [>=B]. Not read: `seq_len` implies it.
        token_num: int64 [1], on the CPU or GPU. T, the sum of `seq_len`. Reading it from a GPU waits for the
            stream and rules out graph capture.
        seq_len: int32 [B].

    Returns:
        x_remove_padding: int64 [T].
        batch_id_per_token: int32 [T].
        cu_seqlens_q: int32 [B+1]. The running sum of `seq_len`, from 0.
        cu_seqlens_k: int32 [B+1]. The same, in a buffer of its own.

    Also takes `(input_ids, token_num, seq_len)`. The results are the same.

    Also takes `(input_ids, seq_len, draft_tokens, seq_lens_encoder, cpu_token_num)`. It never waits for the
    GPU.
        draft_tokens: int64 [>=B, D], or None. The tokens of slots that are not prefilling.
        seq_lens_encoder: int32 [>=B], or None.
        cpu_token_num: int T.
    """
    return call_form("get_padding_offset", arguments, keywords)


@overload
def get_position_ids_and_mask_encoder_batch(
    seq_lens_encoder: Tensor,
    seq_lens_decoder: Tensor,
    seq_lens_this_time: Tensor,
    position_ids: Tensor,
    mask_encoder_batch: Tensor,
) -> None:
    ...
@overload
def get_position_ids_and_mask_encoder_batch(
    seq_lens_encoder: Tensor,
    seq_lens_decoder: Tensor,
    seq_lens_this_time: Tensor,
    position_ids: Tensor,
) -> None:
    ...
@op
@shown_as("""
    seq_lens_encoder seq_lens_decoder seq_lens_this_time position_ids mask_encoder_batch
""")
def get_position_ids_and_mask_encoder_batch(*arguments: Any, **keywords: Any) -> Any:
    """Number the packed tokens by their positions, and mark those of prefills.

    Each slot contributes the positions from 0 of its prefill, with mask 1. If it has cached tokens, the
    `seq_lens_this_time` positions after those follow, with mask 0, even after a prefill. Later entries keep
    their values, and what does not fit is dropped.

    Args:
        seq_lens_encoder: int32 [>=B].
        seq_lens_decoder: int32 [>=B].
        seq_lens_this_time: int32 [B].
        position_ids: int32 [T], written in place.
        mask_encoder_batch: int32 [N], written in place.

    Also takes `(seq_lens_encoder, seq_lens_decoder, seq_lens_this_time, position_ids)`. The positions are the
    same.

    Also takes `(seq_lens_encoder, seq_lens_decoder, seq_lens_this_time, position_ids)` with the upstream
    version "later". A prefilling slot contributes only the positions after its cached tokens.
    """
    return call_form("get_position_ids_and_mask_encoder_batch", arguments, keywords)


@overload
def get_token_penalty_multi_scores(
    pre_ids: Tensor,
    prompt_ids: Tensor,
    prompt_len: Tensor,
    logits: Tensor,
    penalty_scores: Tensor,
    frequency_scores: Tensor,
    presence_scores: Tensor,
    temperatures: Tensor,
    bad_tokens: Tensor,
    cur_len: Tensor,
    min_len: Tensor,
    eos_token_id: Tensor,
) -> Tensor:
    ...
@overload
def get_token_penalty_multi_scores(
    pre_ids: Tensor,
    prompt_ids: Tensor,
    prompt_len: Tensor,
    logits: Tensor,
    penalty_scores: Tensor,
    frequency_scores: Tensor,
    presence_scores: Tensor,
    temperatures: Tensor,
    bad_tokens: Tensor,
    bad_tokens_len: Tensor,
    cur_len: Tensor,
    min_len: Tensor,
    eos_token_id: Tensor,
) -> Tensor:
    ...
@overload
def get_token_penalty_multi_scores(
    token_ids_all: Tensor,
    logits: Tensor,
    penalty_scores: Tensor,
    frequency_scores: Tensor,
    presence_scores: Tensor,
    temperatures: Tensor,
    bad_tokens: Tensor,
    bad_tokens_len: Tensor,
    prompt_lens: Tensor,
    cur_len: Tensor,
    min_len: Tensor,
    eos_token_id: Tensor,
) -> Tensor:
    ...
@op
@shown_as("""
    pre_ids prompt_ids prompt_len logits penalty_scores frequency_scores presence_scores temperatures
    bad_tokens cur_len min_len eos_token_id
""")
def get_token_penalty_multi_scores(*arguments: Any, **keywords: Any) -> Any:
    """Apply the minimum length, penalties, temperature and banned tokens to the logits.

    In order: while `cur_len < min_len`, end tokens become -1e10 (-1e4 in float16). The logit of a token in
    the prompt or the history is multiplied by the penalty if negative and divided by it otherwise. A token
    that the history holds n times loses `n * frequency + presence`. All are divided by the temperature, and
    rounded once. Bad tokens become -1e10 (-inf in float16). Ids outside the vocabulary are ignored. A row
    with `cur_len < 0` gets only the last two steps.

    Args:
        pre_ids: int64 [>=B, P]. The history. Whole rows are counted.
        prompt_ids: int64 [>=B, L].
        prompt_len: int64 [>=B].
        logits: float32, float16 or bfloat16 [B, V], written in place, returned.
        penalty_scores: float32, float16 or bfloat16 [>=B].
        frequency_scores: float32, float16 or bfloat16 [>=B].
        presence_scores: float32, float16 or bfloat16 [>=B].
        temperatures: float32 [>=B].
        bad_tokens: int64 [N?, K]. A row for each slot, or one for all.
        cur_len: int64 [>=B]. Tokens generated so far.
        min_len: int64 [>=B].
        eos_token_id: int64 [E].

    Also takes `(pre_ids, prompt_ids, prompt_len, logits, penalty_scores, frequency_scores, presence_scores,
    temperatures, bad_tokens, bad_tokens_len, cur_len, min_len, eos_token_id)`. A slot's list of bad tokens
    has a length.
        bad_tokens_len: int64 [>=B].

    Also takes `(token_ids_all, logits, penalty_scores, frequency_scores, presence_scores, temperatures,
    bad_tokens, bad_tokens_len, prompt_lens, cur_len, min_len, eos_token_id)`. The history is the `cur_len`
    entries after the prompt.
        token_ids_all: int64 [>=B, P]. The prompt, then the output.
        bad_tokens_len: int64 [>=B].
        prompt_lens: int64 [>=B].
    """
    return call_form("get_token_penalty_multi_scores", arguments, keywords)


@op
def hybrid_mtp_ngram(
    input_ids: Tensor,
    input_ids_len: Tensor,
    pre_ids: Tensor,
    step_idx: Tensor,
    draft_token_num: Tensor,
    draft_tokens: Tensor,
    seq_lens_this_time: Tensor,
    seq_lens_decoder: Tensor,
    max_dec_len: Tensor,
    max_ngram_size: int,
    min_ngram_size: int,
    max_draft_tokens: int,
) -> list[Tensor]:
    """Append the guesses of `ngram_match`'s lookup to those of the draft model.

    A slot that feeds tokens grows to at most `max_draft_tokens + 1`. The budget is SPEC_TOKENUM_THRESHOLD
    tokens (default 1,024). Slots with cached tokens reserve one each, each slot that may grow frees one in
    its turn, and room for a single guess goes unused.

    Args:
        input_ids: int64 [>=B, L]. The prompts.
        input_ids_len: int64 [>=B].
        pre_ids: int64 [>=B, P]. The draft model's. Column `step_idx` is its newest guess.
        step_idx: int64 [>=B].
        draft_token_num: any tensor. Not read.
        draft_tokens: int64 [>=B, D], written in place, returned. The target's.
        seq_lens_this_time: int32 [B], written in place, returned.
        seq_lens_decoder: int32 [>=B].
        max_dec_len: int64 [>=B].
        max_ngram_size: int.
        min_ngram_size: int.
        max_draft_tokens: int.

    Also takes the same arguments with the upstream version "later". Only later slots that feed tokens reserve
    one, and all the room is used.
    """
    return call_form("hybrid_mtp_ngram", (
        input_ids, input_ids_len, pre_ids, step_idx, draft_token_num, draft_tokens, seq_lens_this_time,
        seq_lens_decoder, max_dec_len, max_ngram_size, min_ngram_size, max_draft_tokens,
    ), {})


@op
def keydiff_scores(
    key_cache: Tensor,
    value_cache: Tensor,
    block_tables: Tensor,
    cache_lens: Tensor,
    length: int,
    *,
    packed_codes: Tensor | None = None,
    packed_ranges: Tensor | None = None,
    packed_tables: Tensor | None = None,
    packed_lens: Tensor | None = None,
) -> Tensor:
    """Score each cached token by the cosine between its key and its head's mean unit key, negated.

    Args:
        key_cache: float32, float16 or bfloat16 [P, S, D]. A pool of P blocks, each for S tokens of one KV
            head.
        value_cache: float32, float16 or bfloat16 [P, S, D].
        block_tables: int32 [B, H, M]. The blocks of each slot's H KV heads, in token order.
        cache_lens: int32 [>=B, H]. Each head's tokens.
        length: int N. The scores' width. Later tokens are ignored.
        packed_codes: int32 [Q, S, W], or None, by keyword. A pool of 4-bit blocks. W is D / 4.
        packed_ranges: float32, float16 or bfloat16 [Q, S, G], or None, by keyword. Their scales and minima. G
            is D / 16.
        packed_tables: int32 [>=B, H, K], or None, by keyword. Each head's blocks in that pool.
        packed_lens: int32 [>=B, H], or None, by keyword. Each head's packed tokens, which precede its others.

    Returns:
        scores: float32 [B, H, N]. Places past a head's length hold -inf.
    """
    return entry_points().keydiff_scores(
        key_cache, value_cache, block_tables, cache_lens, length, packed_codes, packed_ranges, packed_tables,
        packed_lens,
    )


@op
def knorm_scores(
    key_cache: Tensor,
    value_cache: Tensor,
    block_tables: Tensor,
    cache_lens: Tensor,
    length: int,
    *,
    packed_codes: Tensor | None = None,
    packed_ranges: Tensor | None = None,
    packed_tables: Tensor | None = None,
    packed_lens: Tensor | None = None,
) -> Tensor:
    """Score each cached token by its key's norm, negated.

    Args:
        key_cache: float32, float16 or bfloat16 [P, S, D]. A pool of P blocks, each for S tokens of one KV
            head.
        value_cache: float32, float16 or bfloat16 [P, S, D].
        block_tables: int32 [B, H, M]. The blocks of each slot's H KV heads, in token order.
        cache_lens: int32 [>=B, H]. Each head's tokens.
        length: int N. The scores' width. Later tokens are ignored.
        packed_codes: int32 [Q, S, W], or None, by keyword. A pool of 4-bit blocks. W is D / 4.
        packed_ranges: float32, float16 or bfloat16 [Q, S, G], or None, by keyword. Their scales and minima. G
            is D / 16.
        packed_tables: int32 [>=B, H, K], or None, by keyword. Each head's blocks in that pool.
        packed_lens: int32 [>=B, H], or None, by keyword. Each head's packed tokens, which precede its others.

    Returns:
        scores: float32 [B, H, N]. Places past a head's length hold -inf.
    """
    return entry_points().knorm_scores(
        key_cache, value_cache, block_tables, cache_lens, length, packed_codes, packed_ranges, packed_tables,
        packed_lens,
    )


@overload
def limit_thinking_content_length_v1(
    next_tokens: Tensor,
    max_think_lens: Tensor,
    step_idx: Tensor,
    limit_think_status: Tensor,
    stop_flags: Tensor,
    eos_token_ids: Tensor,
    think_end_id: int,
) -> None:
    ...
@overload
def limit_thinking_content_length_v1(
    next_tokens: Tensor,
    max_think_lens: Tensor,
    step_idx: Tensor,
    limit_think_status: Tensor,
    think_end_id: int,
) -> None:
    ...
@op
@shown_as("""
    next_tokens max_think_lens step_idx limit_think_status stop_flags eos_token_ids think_end_id
""")
def limit_thinking_content_length_v1(*arguments: Any, **keywords: Any) -> Any:
    """End a slot's thinking with `think_end_id` once it reaches its limit.

    While thinking, a token at or past the limit becomes `think_end_id`. So does an end token, which also
    clears the stop flag. Stopped slots are not skipped, so an empty slot left in status 0 can be revived that
    way.

    Args:
        next_tokens: int64 [B], written in place. This step's samples.
        max_think_lens: int32 [>=B]. Negative for no limit.
        step_idx: int64 [>=B]. Before this step's increment.
        limit_think_status: int32 [>=B], written in place. 0 thinking, 1 closing, 2 done.
        stop_flags: bool [>=B], written in place.
        eos_token_ids: int64 [E].
        think_end_id: int.

    Also takes `(next_tokens, max_think_lens, step_idx, limit_think_status, think_end_id)`. End tokens pass
    through.
    """
    return call_form("limit_thinking_content_length_v1", arguments, keywords)


@overload
def limit_thinking_content_length_v2(
    next_tokens: Tensor,
    max_think_lens: Tensor,
    step_idx: Tensor,
    limit_think_status: Tensor,
    stop_flags: Tensor,
    think_end_id: int,
    line_break_id: int,
) -> None:
    ...
@overload
def limit_thinking_content_length_v2(
    next_tokens: Tensor,
    max_think_lens: Tensor,
    step_idx: Tensor,
    limit_think_status: Tensor,
    think_end_id: int,
    line_break_id: int,
) -> None:
    ...
@op
@shown_as("""
    next_tokens max_think_lens step_idx limit_think_status stop_flags think_end_id line_break_id
""")
def limit_thinking_content_length_v2(*arguments: Any, **keywords: Any) -> Any:
    """End a slot's thinking with four forced tokens once it reaches its limit.

    The steps from the limit on emit `line_break_id`, `think_end_id` and `line_break_id` twice. A slot first
    seen past those four is never cut.

    Args:
        next_tokens: int64 [B], written in place. This step's samples.
        max_think_lens: int32 [>=B]. Negative for no limit.
        step_idx: int64 [>=B]. Before this step's increment.
        limit_think_status: int32 [>=B], written in place. 0 thinking, 1 injecting, 3 done. 2 becomes 3.
        stop_flags: bool [N]. Not read.
        think_end_id: int.
        line_break_id: int.

    Also takes `(next_tokens, max_think_lens, step_idx, limit_think_status, think_end_id, line_break_id)`. The
    result is the same.
    """
    return call_form("limit_thinking_content_length_v2", arguments, keywords)


@op
def min_p_sampling(
    probs: Tensor,
    min_p: Tensor,
) -> Tensor:
    """Zero the entries below `min_p` times their row's largest.

    It neither samples nor renormalises. NaN counts as below, except that `min_p = 0` copies the row.

    Args:
        probs: float32 [B, V].
        min_p: float32 [>=B].

    Returns:
        filtered_probs: float32 [B, V].
    """
    return entry_points().min_p_sampling(
        probs, min_p,
    )


@op
def mtp_step_paddle(
    base_model_stop_flags: Tensor,
    stop_flags: Tensor,
    batch_drop: Tensor,
    seq_lens_this_time: Tensor,
    seq_lens_encoder: Tensor,
    seq_lens_decoder: Tensor,
    block_tables: Tensor,
    encoder_block_lens: Tensor,
    used_list_len: Tensor,
    free_list: Tensor,
    free_list_len: Tensor,
    block_size: int,
    max_draft_tokens: int,
) -> None:
    """Hand out and take back the draft model's KV-cache blocks, under the device scheduler (V0).

    Slots that are dropped, or whose target has stopped, give their blocks back. Any other requests one if it
    has none for position `seq_lens_decoder + max_draft_tokens + 1`. While the requests made outnumber free
    blocks, the slot that holds the most is dropped, and when none holds any, the last requesters are. Each
    remaining requester gets a block, in slot order.

    Args:
        base_model_stop_flags: bool [>=B].
        stop_flags: bool [>=B], written in place.
        batch_drop: bool [>=B], written in place.
        seq_lens_this_time: int32 [B], written in place.
        seq_lens_encoder: any tensor. Not read.
        seq_lens_decoder: int32 [>=B], written in place.
        block_tables: int32 [>=B, W], written in place.
        encoder_block_lens: int32 [>=B], written in place. Leading columns that the host owns.
        used_list_len: int32 [>=B], written in place. Pool blocks held, after the host's columns.
        free_list: int32 [F], written in place. The stack of free blocks, with room for the whole pool.
        free_list_len: int32 [1], written in place.
        block_size: int.
        max_draft_tokens: int.
    """
    return entry_points().mtp_step_paddle(
        base_model_stop_flags, stop_flags, batch_drop, seq_lens_this_time, seq_lens_encoder, seq_lens_decoder,
        block_tables, encoder_block_lens, used_list_len, free_list, free_list_len, block_size,
        max_draft_tokens,
    )


@overload
def ngram_match(
    input_ids: Tensor,
    input_ids_len: Tensor,
    pre_ids: Tensor,
    step_idx: Tensor,
    draft_token_num: Tensor,
    draft_tokens: Tensor,
    seq_lens_this_time: Tensor,
    seq_lens_encoder: Tensor,
    seq_lens_decoder: Tensor,
    max_dec_len: Tensor,
    max_ngram_size: int,
    max_draft_tokens: int,
) -> None:
    ...
@overload
def ngram_match(
    input_ids: Tensor,
    input_ids_len: Tensor,
    token_ids_all: Tensor,
    prompt_lens: Tensor,
    step_idx: Tensor,
    draft_token_num: Tensor,
    draft_tokens: Tensor,
    seq_lens_this_time: Tensor,
    seq_lens_encoder: Tensor,
    seq_lens_decoder: Tensor,
    max_dec_len: Tensor,
    max_ngram_size: int,
    max_draft_tokens: int,
) -> None:
    ...
@op
@shown_as("""
    input_ids input_ids_len pre_ids step_idx draft_token_num draft_tokens seq_lens_this_time seq_lens_encoder
    seq_lens_decoder max_dec_len max_ngram_size max_draft_tokens
""")
def ngram_match(*arguments: Any, **keywords: Any) -> Any:
    """Propose the tokens that followed an earlier occurrence of each decoding slot's newest tokens.

    The longest n-gram wins, then the prompt over the history, then the leftmost occurrence. A slot gets at
    most `draft_token_num` guesses, and none that could pass `max_dec_len` or its row's end. A slot without
    cached tokens gets length 0, and a prefilling one is untouched.

    Lower slots are served first, from a budget of INFER_WITH_REFERENCE_TOKENUM_THRESHOLD tokens (default
    128). Later decoding slots and all prefilling ones reserve one token each, and room for a single guess
    goes unused.

    Args:
        input_ids: int64 [>=B, L]. The prompts.
        input_ids_len: int64 [>=B].
        pre_ids: int64 [>=B, P]. Column `step_idx` is the newest token.
        step_idx: int64 [>=B].
        draft_token_num: int32 [>=B].
        draft_tokens: int64 [>=B, D], written in place. The guesses go after column 0.
        seq_lens_this_time: int32 [B], written in place.
        seq_lens_encoder: int32 [>=B].
        seq_lens_decoder: int32 [>=B].
        max_dec_len: int64 [>=B].
        max_ngram_size: int.
        max_draft_tokens: int. Not read.

    Also takes `(input_ids, input_ids_len, token_ids_all, prompt_lens, step_idx, draft_token_num,
    draft_tokens, seq_lens_this_time, seq_lens_encoder, seq_lens_decoder, max_dec_len, max_ngram_size,
    max_draft_tokens)`. The history starts after the prompt. Only later slots reserve a token, and all the
    room is used.
        token_ids_all: int64 [>=B, P]. The prompt, then the history.
        prompt_lens: int64 [>=B].
    """
    return call_form("ngram_match", arguments, keywords)


@op
def paged_attention(
    q: Tensor,
    cu_seqlens_q: Tensor,
    key_cache: Tensor,
    value_cache: Tensor,
    block_tables: Tensor,
    cache_lens: Tensor,
    *,
    packed_codes: Tensor | None = None,
    packed_ranges: Tensor | None = None,
    packed_tables: Tensor | None = None,
    packed_lens: Tensor | None = None,
    max_query_len: int = 0,
) -> Tensor:
    """Causal attention for a packed batch of prefill, decode and draft tokens, over a paged cache.

    Call `rope_and_cache` first. In each KV head, a slot's token i then reads all the packed tokens and the
    first `cache_lens + i + 1` others, with scores scaled by 1 / sqrt(D). A block outside the pool reads as
    zeros, and padding tokens get zeros. On a GPU, the dtype must be float16 or bfloat16, and D 64 or 128.

    Args:
        q: float32, float16 or bfloat16 [T, C]. The rotated query heads side by side. Each KV head serves an
            equal run of them.
        cu_seqlens_q: int32 [B+1]. Each slot's first token, then the end of the last. Later tokens are
            padding.
        key_cache: float32, float16 or bfloat16 [P, S, D]. A pool of P blocks, each for S tokens of one KV
            head.
        value_cache: float32, float16 or bfloat16 [P, S, D].
        block_tables: int32 [>=B, H, M]. The blocks of each slot's H KV heads, in token order.
        cache_lens: int32 [>=B, H]. Each head's tokens before this step.
        packed_codes: int32 [Q, S, W], or None, by keyword. A pool of 4-bit blocks. W is D / 4.
        packed_ranges: float32, float16 or bfloat16 [Q, S, G], or None, by keyword. Their scales and minima. G
            is D / 16.
        packed_tables: int32 [>=B, H, K], or None, by keyword. Each head's blocks in that pool.
        packed_lens: int32 [>=B, H], or None, by keyword. Each head's packed tokens, which precede its others.
        max_query_len: int, by keyword. The most tokens of a slot, or 0 if unknown. A small one saves a
            kernel, and a wrong one only costs time.

    Returns:
        out: float32, float16 or bfloat16 [T, C].
    """
    return entry_points().paged_attention(
        q, cu_seqlens_q, key_cache, value_cache, block_tables, cache_lens, packed_codes, packed_ranges,
        packed_tables, packed_lens, max_query_len,
    )


@op
def qfilter_scores(
    key_cache: Tensor,
    value_cache: Tensor,
    block_tables: Tensor,
    cache_lens: Tensor,
    length: int,
    filters: Tensor,
    *,
    packed_codes: Tensor | None = None,
    packed_ranges: Tensor | None = None,
    packed_tables: Tensor | None = None,
    packed_lens: Tensor | None = None,
) -> Tensor:
    """Score each cached token by the product of its key and its head's filter, negated.

    Args:
        key_cache: float32, float16 or bfloat16 [P, S, D]. A pool of P blocks, each for S tokens of one KV
            head.
        value_cache: float32, float16 or bfloat16 [P, S, D].
        block_tables: int32 [B, H, M]. The blocks of each slot's H KV heads, in token order.
        cache_lens: int32 [>=B, H]. Each head's tokens.
        length: int N. The scores' width. Later tokens are ignored.
        filters: float32 [F?, H, D]. A set for each slot, or one for all.
        packed_codes: int32 [Q, S, W], or None, by keyword. A pool of 4-bit blocks. W is D / 4.
        packed_ranges: float32, float16 or bfloat16 [Q, S, G], or None, by keyword. Their scales and minima. G
            is D / 16.
        packed_tables: int32 [>=B, H, K], or None, by keyword. Each head's blocks in that pool.
        packed_lens: int32 [>=B, H], or None, by keyword. Each head's packed tokens, which precede its others.

    Returns:
        scores: float32 [B, H, N]. Places past a head's length hold -inf.
    """
    return entry_points().qfilter_scores(
        key_cache, value_cache, block_tables, cache_lens, length, filters, packed_codes, packed_ranges,
        packed_tables, packed_lens,
    )


@op
def quantize_cache(
    key_cache: Tensor,
    value_cache: Tensor,
    block_tables: Tensor,
    cache_lens: Tensor,
    packed_codes: Tensor,
    packed_ranges: Tensor,
    packed_tables: Tensor,
    packed_lens: Tensor,
) -> None:
    """Append each head's first `cache_lens` tokens to its packed ones, at 4 bits a number.

    Each run of 64 channels gets `scale = (max - min) / 15` and the codes `round((x - min) / scale)`. Tokens
    that are already packed, and both lengths, are left as they are. D must be a multiple of 64.

    Args:
        key_cache: float32, float16 or bfloat16 [P, S, D]. A pool of P blocks, each for S tokens of one KV
            head.
        value_cache: float32, float16 or bfloat16 [P, S, D].
        block_tables: int32 [B, H, M]. The blocks of each slot's H KV heads, in token order.
        cache_lens: int32 [>=B, H]. Each head's tokens.
        packed_codes: int32 [Q, S, W], written in place. A pool of 4-bit blocks. W is D / 4.
        packed_ranges: float32, float16 or bfloat16 [Q, S, G], written in place. Their scales and minima. G is
            D / 16.
        packed_tables: int32 [>=B, H, K]. Each head's blocks in that pool.
        packed_lens: int32 [>=B, H]. Each head's packed tokens, which precede its others.
    """
    return entry_points().quantize_cache(
        key_cache, value_cache, block_tables, cache_lens, packed_codes, packed_ranges, packed_tables,
        packed_lens,
    )


@op
def read_cache(
    key_cache: Tensor,
    value_cache: Tensor,
    block_tables: Tensor,
    cache_lens: Tensor,
    length: int,
    *,
    packed_codes: Tensor | None = None,
    packed_ranges: Tensor | None = None,
    packed_tables: Tensor | None = None,
    packed_lens: Tensor | None = None,
) -> list[Tensor]:
    """Copy each head's first tokens out of a paged cache, as attention sees them.

    Packed tokens come first, restored as `scale * code + min`. Places past a head's length hold zeros.

    Args:
        key_cache: float32, float16 or bfloat16 [P, S, D]. A pool of P blocks, each for S tokens of one KV
            head.
        value_cache: float32, float16 or bfloat16 [P, S, D].
        block_tables: int32 [B, H, M]. The blocks of each slot's H KV heads, in token order.
        cache_lens: int32 [>=B, H]. Each head's tokens.
        length: int N. How many tokens to read.
        packed_codes: int32 [Q, S, W], or None, by keyword. A pool of 4-bit blocks. W is D / 4.
        packed_ranges: float32, float16 or bfloat16 [Q, S, G], or None, by keyword. Their scales and minima. G
            is D / 16.
        packed_tables: int32 [>=B, H, K], or None, by keyword. Each head's blocks in that pool.
        packed_lens: int32 [>=B, H], or None, by keyword. Each head's packed tokens, which precede its others.

    Returns:
        keys: float32, float16 or bfloat16 [R, N, D]. R is B * H.
        values: float32, float16 or bfloat16 [R, N, D].
    """
    return entry_points().read_cache(
        key_cache, value_cache, block_tables, cache_lens, length, packed_codes, packed_ranges, packed_tables,
        packed_lens,
    )


@overload
def rebuild_padding(
    tmp_out: Tensor,
    cu_seqlens_q: Tensor,
    seq_len_this_time: Tensor,
    seq_lens_decoder: Tensor,
    seq_lens_encoder: Tensor,
    output_padding_offset: Tensor | None,
    first_token_out: Tensor | None,
    max_input_length: int,
    enable_logprob: bool,
) -> Tensor:
    ...
@overload
def rebuild_padding(
    tmp_out: Tensor,
    cu_seqlens_q: Tensor,
    seq_len_this_time: Tensor,
    seq_lens_decoder: Tensor,
    seq_lens_encoder: Tensor,
    output_padding_offset: Tensor | None,
    max_input_length: int,
) -> Tensor:
    ...
@op
@shown_as("""
    tmp_out cu_seqlens_q seq_len_this_time seq_lens_decoder seq_lens_encoder output_padding_offset
    first_token_out max_input_length enable_logprob
""")
def rebuild_padding(*arguments: Any, **keywords: Any) -> Any:
    """Pick the hidden states that logits are computed from.

    Without offsets R = B, and each slot gives the last token of its prefill or its first decode token. With
    offsets a decoding slot gives all its tokens, and R is T less the other prefill tokens; counting those
    waits for the stream. Rows of idle slots, and rows that point outside `tmp_out`, are zeros.

    Args:
        tmp_out: float32, float16 or bfloat16 [T, H].
        cu_seqlens_q: int32 [B+1].
        seq_len_this_time: int32 [>=B].
        seq_lens_decoder: int32 [>=B].
        seq_lens_encoder: int32 [>=B].
        output_padding_offset: int32 [N], or None. `divmod(r + offset[r], max_input_length)` gives row r's
            slot and token.
        first_token_out: float32, float16 or bfloat16 [>=B, H], or None, written in place. With offsets and
            `enable_logprob`, a prefilling slot's row gets the state before its last.
        max_input_length: int.
        enable_logprob: bool.

    Returns:
        out: float32, float16 or bfloat16 [R, H].

    Also takes `(tmp_out, cu_seqlens_q, seq_len_this_time, seq_lens_decoder, seq_lens_encoder,
    output_padding_offset, max_input_length)`. The result is the same.
    """
    return call_form("rebuild_padding", arguments, keywords)


@overload
def recover_decode_task(
    stop_flags: Tensor,
    seq_lens_this_time: Tensor,
    seq_lens_encoder: Tensor,
    seq_lens_decoder: Tensor,
    step_seq_lens_decoder: Tensor,
    block_tables: Tensor,
    is_block_step: Tensor,
    draft_tokens: Tensor | None,
    step_draft_tokens: Tensor | None,
    step_seq_lens_this_time: Tensor | None,
    block_size: int,
    max_draft_tokens: int,
) -> None:
    ...
@overload
def recover_decode_task(
    stop_flags: Tensor,
    seq_lens_this_time: Tensor,
    seq_lens_encoder: Tensor,
    seq_lens_decoder: Tensor,
    step_seq_lens_decoder: Tensor,
    block_tables: Tensor,
    is_block_step: Tensor,
    block_size: int,
) -> None:
    ...
@op
@shown_as("""
    stop_flags seq_lens_this_time seq_lens_encoder seq_lens_decoder step_seq_lens_decoder block_tables
    is_block_step draft_tokens step_draft_tokens step_seq_lens_this_time block_size max_draft_tokens
""")
def recover_decode_task(*arguments: Any, **keywords: Any) -> Any:
    """Wake the parked slots that now have a block for their next position.

    With `draft_tokens`, a slot needs a block `2 * max_draft_tokens + 1` positions further on, or the table's
    last, and it gets its saved drafts back.

    Args:
        stop_flags: bool [>=B], written in place.
        seq_lens_this_time: int32 [B], written in place.
        seq_lens_encoder: int32 [>=B], written in place.
        seq_lens_decoder: int32 [>=B], written in place.
        step_seq_lens_decoder: int32 [>=B].
        block_tables: int32 [>=B, W].
        is_block_step: bool [>=B], written in place.
        draft_tokens: int64 [>=B, D], or None, written in place.
        step_draft_tokens: int64 [>=B, A], or None.
        step_seq_lens_this_time: int32 [>=B], or None.
        block_size: int.
        max_draft_tokens: int.

    Also takes `(stop_flags, seq_lens_this_time, seq_lens_encoder, seq_lens_decoder, step_seq_lens_decoder,
    block_tables, is_block_step, block_size)`. There are no drafts.
    """
    return call_form("recover_decode_task", arguments, keywords)


@op
def rejection_top_p_sampling(
    probs: Tensor,
    top_p: Tensor,
    top_k: Tensor | None,
    seed: int,
) -> Tensor:
    """Draw one token from each row, under top-p and optionally top-k.

    A token is eligible if its probability is positive, the strictly larger entries sum to less than `top_p`,
    and fewer than `top_k` of them exist. Rows need not sum to 1. The draw is in proportion to probability. If
    `top_p` is not positive or the row's sum is infinite, the result is the first of the largest entries. A
    row with no positive entry gives 0.

    Args:
        probs: float32 [B, V].
        top_p: float32 [>=B].
        top_k: int64 [>=B], or None. 0 or less is off.
        seed: int. -1 follows `paddle.seed`, and differs between calls and graph replays. Any other seed gives
            the same tokens for the same call on the same device.

    Returns:
        ids: int64 [B, 1].
    """
    return entry_points().rejection_top_p_sampling(
        probs, top_p, top_k, seed,
    )


@op
def rope_and_cache(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    positions: Tensor,
    cos: Tensor,
    sin: Tensor,
    cu_seqlens_q: Tensor,
    key_cache: Tensor,
    value_cache: Tensor,
    block_tables: Tensor,
    cache_lens: Tensor,
    *,
    interleaved: bool = False,
) -> Tensor:
    """Rotate a packed batch's queries and keys, and append the keys and values to a paged cache.

    A slot's token i goes to place `cache_lens + i` of each head, whatever its position. The lengths are left
    as they are, for `paged_attention`. A token whose place has no block in the pool is not stored.

    Args:
        q: float32, float16 or bfloat16 [T, C]. The query heads side by side. C is a multiple of E.
        k: float32, float16 or bfloat16 [T, E]. E is H * D.
        v: float32, float16 or bfloat16 [T, E].
        positions: int64 [>=T]. Each token's row of `cos` and `sin`, clamped to them.
        cos: float32 [N, R]. One column for each pair. Channels from 2 * R on are not rotated.
        sin: float32 [N, R].
        cu_seqlens_q: int32 [B+1]. Each slot's first token, then the end of the last. Later tokens are
            padding.
        key_cache: float32, float16 or bfloat16 [P, S, D], written in place. A pool of P blocks, each for S
            tokens of one KV head.
        value_cache: float32, float16 or bfloat16 [P, S, D], written in place.
        block_tables: int32 [>=B, H, M]. The blocks of each slot's H KV heads, in token order.
        cache_lens: int32 [>=B, H]. Each head's tokens before this step.
        interleaved: bool, by keyword. Pair j is channels 2j and 2j + 1, as in ERNIE, and not j and j + R, as
            in Llama and Qwen.

    Returns:
        rotated_q: float32, float16 or bfloat16 [T, C].
    """
    return entry_points().rope_and_cache(
        q, k, v, positions, cos, sin, cu_seqlens_q, key_cache, value_cache, block_tables, cache_lens,
        interleaved,
    )


class SampleResult(NamedTuple):
    """What `sample_tokens` returns."""

    tokens: Tensor
    logprob: Tensor | None
    top_ids: Tensor | None
    top_logprobs: Tensor | None
    invalid: Tensor


@op
def sample_tokens(
    logits: Tensor,
    seeds: Tensor,
    positions: Tensor,
    *,
    temperature: Tensor | float | None = None,
    top_k: Tensor | int | None = None,
    top_p: Tensor | float | None = None,
    min_p: Tensor | float | None = None,
    repetition_penalty: Tensor | float | None = None,
    frequency_penalty: Tensor | float | None = None,
    presence_penalty: Tensor | float | None = None,
    history: Tensor | None = None,
    history_lens: Tensor | None = None,
    prompt_ids: Tensor | None = None,
    prompt_lens: Tensor | None = None,
    banned_tokens: Tensor | None = None,
    allowed_mask: Tensor | None = None,
    num_logprobs: int = 0,
    return_logprob: bool = False,
    filtered_logprobs: bool = False,
) -> SampleResult:
    """Draw one token from each row of logits, with the row's own settings, seed and position.

    In order: penalties and masks, temperature, top-k, top-p, min-p. The filters are exact, and of equal
    logits the lower token id counts as the larger. NaN counts as -inf. A row's token depends on nothing but
    its logits, settings, seed and position. A setting is a tensor with an entry for each row, one number for
    all, or None for off.

    Args:
        logits: float32, float16 or bfloat16 [B, V].
        seeds: int64 [>=B].
        positions: int64 [>=B]. Which of its request's tokens each row draws.
        temperature: float32 [>=B], one float, or None, by keyword. 0 is greedy. None is 1.
        top_k: int64 [>=B], one int, or None, by keyword. Keeps the k largest. 0 or less is off.
        top_p: float32 [>=B], one float, or None, by keyword. Keeps the fewest largest that reach this share
            of what top-k left. 0 is greedy.
        min_p: float32 [>=B], one float, or None, by keyword. Keeps those at least this likely, relative to
            the likeliest.
        repetition_penalty: float32 [>=B], one float, or None, by keyword. Divides the positive logits of
            tokens in the history or the prompt, and multiplies the negative ones.
        frequency_penalty: float32 [>=B], one float, or None, by keyword. Subtracted for each occurrence in
            the history.
        presence_penalty: float32 [>=B], one float, or None, by keyword. Subtracted once from each token in
            the history.
        history: int64 [>=B, H], or None, by keyword. The tokens generated so far. Ids outside the vocabulary,
            such as -1, are ignored.
        history_lens: int64 [>=B], or None, by keyword. How many columns count. None is all.
        prompt_ids: int64 [>=B, L], or None, by keyword. They count for the repetition penalty alone.
        prompt_lens: int64 [>=B], or None, by keyword. How many columns count. None is all.
        banned_tokens: int64 [S?, K], or None, by keyword. A row for each request, or one for all. Pad with
            -1.
        allowed_mask: int32 [>=B, W], or None, by keyword. A row for each row of logits. Token t is allowed if
            bit `t % 32` of column `t // 32` is set.
        num_logprobs: int N, by keyword. How many of the likeliest tokens to report, up to V.
        return_logprob: bool, by keyword. Reports the drawn token's even if N is 0.
        filtered_logprobs: bool, by keyword. Logprobs are those of the distribution that is drawn from, not of
            the logits as given.

    Returns:
        tokens: int64 [B].
        logprob: float32 [B], None without `num_logprobs` or `return_logprob`. The drawn token's.
        top_ids: int64 [B, N], None without `num_logprobs`. Likeliest first, and then -1 if too few are
            possible.
        top_logprobs: float32 [B, N], None without `num_logprobs`. -inf where the id is -1.
        invalid: bool [B]. The row had no usable logit, and its token is 0.
    """
    return SampleResult._make(entry_points().sample_tokens(
        logits, seeds, positions, temperature, top_k, top_p, min_p, repetition_penalty, frequency_penalty,
        presence_penalty, history, history_lens, prompt_ids, prompt_lens, banned_tokens, allowed_mask,
        num_logprobs, return_logprob, filtered_logprobs,
    ))


@op
def save_output(
    x: Tensor,
    not_need_stop: Tensor,
    rank_id: int,
    save_each_rank: bool,
) -> None:
    """Send this step's tokens to the engine process, through the System V queue that `get_output` reads.

    It waits while the queue is full. A message holds at most 512 slots.

    Args:
        x: int64 [B]. A token for each slot, or -1.
        not_need_stop: bool [1], on the CPU or GPU.
        rank_id: int. Ranks above 0 do nothing.
        save_each_rank: bool. Not read.
    """
    return entry_points().save_output(
        x, not_need_stop, rank_id, save_each_rank,
    )


@op
def save_output_dynamic(
    x: Tensor,
    not_need_stop: Tensor,
    rank_id: int,
    msg_queue_id: int,
    save_each_rank: bool,
) -> None:
    """`save_output` on a queue of the caller's choice.

    Args:
        x: int64 [B]. A token for each slot, or -1.
        not_need_stop: bool [1], on the CPU or GPU.
        rank_id: int. Ranks above 0 do nothing.
        msg_queue_id: int. INFERENCE_MSG_QUEUE_ID overrides it.
        save_each_rank: bool. Not read.
    """
    return entry_points().save_output_dynamic(
        x, not_need_stop, rank_id, msg_queue_id, save_each_rank,
    )


@op
def select_across_heads(
    scores: Tensor,
    lens: Tensor,
    budgets: Tensor,
    *,
    forced: Tensor | None = None,
) -> Tensor:
    """Mark each slot's `budgets` best tokens, wherever they are among its heads.

    Scores are ordered as in `select_per_head`, and of equal ones the lower head wins. To share a budget among
    layers, pass the heads of all of them.

    Args:
        scores: float32 [B, H, N].
        lens: int32 [>=B, H]. Each head's tokens, packed ones included.
        budgets: int64 [>=B].
        forced: bool [B, H, N], or None, by keyword. Tokens that use up the budget first, and are kept even
            past it.

    Returns:
        keep: bool [B, H, N].
    """
    return entry_points().select_across_heads(
        scores, lens, budgets, forced,
    )


@op
def select_per_head(
    scores: Tensor,
    lens: Tensor,
    counts: Tensor,
) -> Tensor:
    """Mark each head's `counts` best tokens, or all if it has fewer.

    Of equal scores, the lower index wins. NaN counts as -inf, and inf as the largest finite number.

    Args:
        scores: float32 [B, H, N].
        lens: int32 [>=B, H]. Each head's tokens, packed ones included.
        counts: int32 [>=B, H].

    Returns:
        keep: bool [B, H, N].
    """
    return entry_points().select_per_head(
        scores, lens, counts,
    )


@overload
def set_stop_value_multi_ends(
    topk_ids: Tensor,
    stop_flags: Tensor,
    seq_lens: Tensor,
    end_ids: Tensor,
    next_tokens: Tensor,
    pre_ids: Tensor,
    step_idx: Tensor,
    stop_seqs: Tensor,
    stop_seqs_len: Tensor,
    beam_search: bool,
) -> None:
    ...
@overload
def set_stop_value_multi_ends(
    topk_ids: Tensor,
    stop_flags: Tensor,
    seq_lens: Tensor,
    end_ids: Tensor,
    next_tokens: Tensor,
    token_ids_all: Tensor,
    prompt_lens: Tensor,
    step_idx: Tensor,
    stop_seqs: Tensor,
    stop_seqs_len: Tensor,
    min_tokens: Tensor,
    beam_search: bool,
) -> None:
    ...
@op
@shown_as("""
    topk_ids stop_flags seq_lens end_ids next_tokens pre_ids step_idx stop_seqs stop_seqs_len beam_search
""")
def set_stop_value_multi_ends(*arguments: Any, **keywords: Any) -> Any:
    """Stop the slots that sampled an end token or whose history ends with a stop sequence.

    Their token becomes `end_ids[0]`, as does that of a slot that was stopped in this step. An empty slot
    reports -1 and keeps its `next_tokens`. If PREFILL_NODE_ONE_STEP_STOP starts with 1, every slot stops and
    keeps its token.

    Args:
        topk_ids: int64 [B], written in place. This step's samples.
        stop_flags: bool [>=B], written in place.
        seq_lens: int32 [>=B]. `seq_lens_this_time`.
        end_ids: int64 [>=1].
        next_tokens: int64 [>=B], written in place.
        pre_ids: int64 [>=B, P]. A sequence must end at column `step_idx - 1`.
        step_idx: int64 [>=B].
        stop_seqs: int64 [>=B, N, K].
        stop_seqs_len: int32 [>=B, N]. A length outside 1 to K never matches.
        beam_search: bool. End tokens stop nothing.

    Also takes `(topk_ids, stop_flags, seq_lens, end_ids, next_tokens, token_ids_all, prompt_lens, step_idx,
    stop_seqs, stop_seqs_len, min_tokens, beam_search)`. The history starts after the prompt, and nothing
    stops a slot before `min_tokens`.
        token_ids_all: int64 [>=B, P]. The prompt, then the output.
        prompt_lens: int64 [>=B].
        min_tokens: int64 [>=B].
    """
    return call_form("set_stop_value_multi_ends", arguments, keywords)


@op
def set_value_by_flags_and_idx(
    pre_ids_all: Tensor,
    input_ids: Tensor,
    seq_lens_this_time: Tensor,
    seq_lens_encoder: Tensor,
    seq_lens_decoder: Tensor,
    step_idx: Tensor,
    stop_flags: Tensor,
) -> None:
    """Record the token that each running slot has just fed, in column `step_idx` of its history.

    That is the last token of a prefill, and otherwise column 0 of `input_ids`. Nothing is written at step 0
    or past the end of the row.

    Args:
        pre_ids_all: int64 [>=B, P], written in place.
        input_ids: int64 [>=B, L].
        seq_lens_this_time: int32 [B]. Gives B; not read.
        seq_lens_encoder: int32 [>=B].
        seq_lens_decoder: int32 [>=B].
        step_idx: int64 [>=B].
        stop_flags: bool [>=B].

    Also takes the same arguments with the upstream version "earlier". Step 0 writes too.
    """
    return call_form("set_value_by_flags_and_idx", (
        pre_ids_all, input_ids, seq_lens_this_time, seq_lens_encoder, seq_lens_decoder, step_idx, stop_flags,
    ), {})


@op
def speculate_clear_accept_nums(
    accept_num: Tensor,
    seq_lens_decoder: Tensor,
) -> None:
    """Zero `accept_num` for the slots without cached tokens.

    Args:
        accept_num: int32 [>=B], written in place.
        seq_lens_decoder: int32 [B].
    """
    return entry_points().speculate_clear_accept_nums(
        accept_num, seq_lens_decoder,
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
        first_token_logits, seq_lens_this_time, seq_lens_encoder,
    )


@op
def speculate_get_output(
    x: Tensor,
    rank_id: int,
    wait_flag: bool,
    get_each_rank: bool,
) -> None:
    """Receive the oldest message of `speculate_save_output`.

    `x` gets the status word, the number of slots, 256 counts and 256 rows of 6 tokens. With no message, it
    starts with -2 and 0. Other Python threads run during a wait, and a signal ends it.

    Args:
        x: int64 [>=1794], on the CPU, written in place.
        rank_id: int.
        wait_flag: bool.
        get_each_rank: bool. Without it, ranks above 0 do nothing.
    """
    return entry_points().speculate_get_output(
        x, rank_id, wait_flag, get_each_rank,
    )


@op
def speculate_get_output_dynamic(
    x: Tensor,
    rank_id: int,
    wait_flag: bool,
    msg_queue_id: int,
    get_each_rank: bool,
) -> None:
    """`speculate_get_output` on a queue of the caller's choice.

    Args:
        x: int64 [>=1794], on the CPU, written in place.
        rank_id: int.
        wait_flag: bool.
        msg_queue_id: int. INFERENCE_MSG_QUEUE_ID overrides it.
        get_each_rank: bool. Without it, ranks above 0 do nothing.
    """
    return entry_points().speculate_get_output_dynamic(
        x, rank_id, wait_flag, msg_queue_id, get_each_rank,
    )


@op
def speculate_get_output_padding_offset(
    output_cum_offsets_tmp: Tensor,
    out_token_num: Tensor,
    seq_lens_output: Tensor,
    max_seq_len: int,
) -> list[Tensor]:
    """Compute the offsets that map rows of logits to slots and back. Rows that no slot covers get 0.

    Args:
        output_cum_offsets_tmp: int32 [>=B]. The running sum of `max_seq_len - seq_lens_output`.
        out_token_num: int64 [1], on the CPU or GPU. R. Reading it from a GPU waits for the stream.
        seq_lens_output: int32 [B].
        max_seq_len: int.

    Returns:
        output_padding_offset: int32 [R]. Row r belongs to slot `(r + offset[r]) // max_seq_len`.
        output_cum_offsets: int32 [B]. Slot b's first row is `b * max_seq_len - offset[b]`.

    Also takes the same arguments. The count may be int32.
        out_token_num: int32 [1], on the CPU or GPU. R. Reading it from a GPU waits for the stream.
    """
    return call_form("speculate_get_output_padding_offset", (
        output_cum_offsets_tmp, out_token_num, seq_lens_output, max_seq_len,
    ), {})


@overload
def speculate_get_padding_offset(
    input_ids: Tensor,
    draft_tokens: Tensor,
    cum_offsets: Tensor,
    token_num: Tensor,
    seq_len: Tensor,
    seq_lens_encoder: Tensor,
) -> list[Tensor]:
    ...
@overload
def speculate_get_padding_offset(
    input_ids: Tensor,
    draft_tokens: Tensor,
    cum_offsets: Tensor,
    seq_len: Tensor,
    seq_lens_encoder: Tensor,
    token_num: int,
) -> list[Tensor]:
    ...
@op
@shown_as("""
    input_ids draft_tokens cum_offsets token_num seq_len seq_lens_encoder
""")
def speculate_get_padding_offset(*arguments: Any, **keywords: Any) -> Any:
    """Pack each slot's first `seq_len[b]` tokens into one vector: its prompt's if it prefills, else its
    drafts.

    Slot b + 1 starts at `(b + 1) * L - cum_offsets[b]`. Positions that no slot covers hold 0, as do tokens
    from past a row's end. Where slots overlap, the last one wins.

    Args:
        input_ids: int64 [>=B, L].
        draft_tokens: int64 [>=B, D].
        cum_offsets: int32 [>=B]. The running sum of `L - seq_len`.
        token_num: int64 [1], on the CPU or GPU. T. Reading it from a GPU waits for the stream.
        seq_len: int32 [B].
        seq_lens_encoder: int32 [>=B].

    Returns:
        x_remove_padding: int64 [T].
        batch_id_per_token: int32 [T].
        cu_seqlens_q: int32 [B+1]. Where each slot starts.
        cu_seqlens_k: int32 [B+1]. The same, in a buffer of its own.

    Also takes `(input_ids, draft_tokens, cum_offsets, seq_len, seq_lens_encoder, token_num)`. It never waits
    for the GPU.
        token_num: int T.
    """
    return call_form("speculate_get_padding_offset", arguments, keywords)


@op
def speculate_get_seq_lens_output(
    seq_lens_this_time: Tensor,
    seq_lens_encoder: Tensor,
    seq_lens_decoder: Tensor,
) -> Tensor:
    """Count each slot's rows of logits: none if it is empty, one if it prefills, and else one for each token.

    Args:
        seq_lens_this_time: int32 [B].
        seq_lens_encoder: int32 [>=B].
        seq_lens_decoder: int32 [>=0]. Not read.

    Returns:
        seq_lens_output: int32 [B].
    """
    return entry_points().speculate_get_seq_lens_output(
        seq_lens_this_time, seq_lens_encoder, seq_lens_decoder,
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
        seq_lens_encoder, accept_num,
    )


@overload
def speculate_get_token_penalty_multi_scores(
    pre_ids: Tensor,
    logits: Tensor,
    penalty_scores: Tensor,
    frequency_scores: Tensor,
    presence_scores: Tensor,
    temperatures: Tensor,
    bad_tokens: Tensor,
    cur_len: Tensor,
    min_len: Tensor,
    eos_token_id: Tensor,
    seq_lens_this_time: Tensor,
    output_padding_offset: Tensor,
    output_cum_offsets: Tensor,
    max_seq_len: int,
) -> None:
    ...
@overload
def speculate_get_token_penalty_multi_scores(
    pre_ids: Tensor,
    logits: Tensor,
    penalty_scores: Tensor,
    frequency_scores: Tensor,
    presence_scores: Tensor,
    temperatures: Tensor,
    bad_tokens: Tensor,
    bad_tokens_len: Tensor,
    cur_len: Tensor,
    min_len: Tensor,
    eos_token_id: Tensor,
    seq_lens_this_time: Tensor,
    batch_id_per_token_output: Tensor,
    cu_seqlens_q_output: Tensor,
    max_seq_len: int,
) -> None:
    ...
@overload
def speculate_get_token_penalty_multi_scores(
    token_ids_all: Tensor,
    prompt_lens: Tensor,
    logits: Tensor,
    penalty_scores: Tensor,
    frequency_scores: Tensor,
    presence_scores: Tensor,
    temperatures: Tensor,
    bad_tokens: Tensor,
    bad_tokens_len: Tensor,
    cur_len: Tensor,
    min_len: Tensor,
    eos_token_id: Tensor,
    seq_lens_this_time: Tensor,
    batch_id_per_token_output: Tensor,
    cu_seqlens_q_output: Tensor,
    max_seq_len: int,
) -> None:
    ...
@op
@shown_as("""
    pre_ids logits penalty_scores frequency_scores presence_scores temperatures bad_tokens cur_len min_len
    eos_token_id seq_lens_this_time output_padding_offset output_cum_offsets max_seq_len
""")
def speculate_get_token_penalty_multi_scores(*arguments: Any, **keywords: Any) -> Any:
    """`get_token_penalty_multi_scores` for a step with several rows of logits for each slot.

    All rows of a slot count the same history, which holds neither the prompt nor this step's guesses. Its
    j-th row masks end tokens while `cur_len + j < min_len`. A row that belongs to no slot below B is left
    alone.

    Args:
        pre_ids: int64 [>=B, P]. The history. Whole rows are counted.
        logits: float32, float16 or bfloat16 [R, V], written in place.
        penalty_scores: float32, float16 or bfloat16 [>=B].
        frequency_scores: float32, float16 or bfloat16 [>=B].
        presence_scores: float32, float16 or bfloat16 [>=B].
        temperatures: float32 [>=B].
        bad_tokens: int64 [N?, K]. A row for each slot, or one for all.
        cur_len: int64 [>=B]. Tokens generated so far.
        min_len: int64 [>=B].
        eos_token_id: int64 [E].
        seq_lens_this_time: int32 [B]. Gives B; not read.
        output_padding_offset: int32 [>=R]. Row r belongs to slot `(r + offset[r]) // max_seq_len`.
        output_cum_offsets: int32 [>=B]. Slot b's first row is `b * max_seq_len - offset[b]`.
        max_seq_len: int.

    Also takes `(pre_ids, logits, penalty_scores, frequency_scores, presence_scores, temperatures, bad_tokens,
    bad_tokens_len, cur_len, min_len, eos_token_id, seq_lens_this_time, batch_id_per_token_output,
    cu_seqlens_q_output, max_seq_len)`. A slot's list of bad tokens has a length, and each row names its slot.
        bad_tokens_len: int64 [>=B].
        batch_id_per_token_output: int32 [>=R].
        cu_seqlens_q_output: int32 [>=B]. Each slot's first row.
        max_seq_len: int. Not read.

    Also takes `(token_ids_all, prompt_lens, logits, penalty_scores, frequency_scores, presence_scores,
    temperatures, bad_tokens, bad_tokens_len, cur_len, min_len, eos_token_id, seq_lens_this_time,
    batch_id_per_token_output, cu_seqlens_q_output, max_seq_len)`. In addition, the history is the `cur_len`
    entries after the prompt.
        token_ids_all: int64 [>=B, P]. The prompt, then the output.
        prompt_lens: int64 [>=B].
        bad_tokens_len: int64 [>=B].
        batch_id_per_token_output: int32 [>=R].
        cu_seqlens_q_output: int32 [>=B]. Each slot's first row.
        max_seq_len: int. Not read.
    """
    return call_form("speculate_get_token_penalty_multi_scores", arguments, keywords)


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
        seq_lens_this_time, seq_lens_encoder,
    )


@overload
def speculate_limit_thinking_content_length_v1(
    next_tokens: Tensor,
    max_think_lens: Tensor,
    step_idx: Tensor,
    limit_think_status: Tensor,
    accept_num: Tensor,
    seq_lens_decoder: Tensor,
    stop_flags: Tensor,
    eos_token_ids: Tensor,
    think_end_id: int,
) -> None:
    ...
@overload
def speculate_limit_thinking_content_length_v1(
    next_tokens: Tensor,
    max_think_lens: Tensor,
    step_idx: Tensor,
    limit_think_status: Tensor,
    accept_num: Tensor,
    seq_lens_decoder: Tensor,
    think_end_id: int,
) -> None:
    ...
@overload
def speculate_limit_thinking_content_length_v1(
    next_tokens: Tensor,
    max_think_lens: Tensor,
    step_idx: Tensor,
    limit_think_status: Tensor,
    accept_num: Tensor,
    stop_flags: Tensor,
    eos_token_ids: Tensor,
    think_end_id: int,
) -> None:
    ...
@op
@shown_as("""
    next_tokens max_think_lens step_idx limit_think_status accept_num seq_lens_decoder stop_flags
    eos_token_ids think_end_id
""")
def speculate_limit_thinking_content_length_v1(*arguments: Any, **keywords: Any) -> Any:
    """`limit_thinking_content_length_v1` for each slot's run of accepted tokens.

    The last accepted token has position `step_idx`. The first token that is forced ends the run, and the
    number dropped is subtracted from `accept_num`, `step_idx` and `seq_lens_decoder`. Stopped slots are not
    skipped.

    Args:
        next_tokens: int64 [B, D], written in place. `accept_tokens`.
        max_think_lens: int32 [>=B]. Negative for no limit.
        step_idx: int64 [>=B], written in place. With the run counted.
        limit_think_status: int32 [>=B], written in place. 0 thinking, 1 closing, 2 done.
        accept_num: int32 [>=B], written in place.
        seq_lens_decoder: int32 [>=B], written in place.
        stop_flags: bool [>=B], written in place.
        eos_token_ids: int64 [E].
        think_end_id: int.

    Also takes `(next_tokens, max_think_lens, step_idx, limit_think_status, accept_num, seq_lens_decoder,
    think_end_id)`. End tokens pass through.

    Also takes `(next_tokens, max_think_lens, step_idx, limit_think_status, accept_num, stop_flags,
    eos_token_ids, think_end_id)`. The other results are the same.
    """
    return call_form("speculate_limit_thinking_content_length_v1", arguments, keywords)


@overload
def speculate_limit_thinking_content_length_v2(
    next_tokens: Tensor,
    max_think_lens: Tensor,
    step_idx: Tensor,
    limit_think_status: Tensor,
    accept_num: Tensor,
    seq_lens_decoder: Tensor,
    stop_flags: Tensor,
    think_end_id: int,
    line_break_id: int,
) -> None:
    ...
@overload
def speculate_limit_thinking_content_length_v2(
    next_tokens: Tensor,
    max_think_lens: Tensor,
    step_idx: Tensor,
    limit_think_status: Tensor,
    accept_num: Tensor,
    seq_lens_decoder: Tensor,
    think_end_id: int,
    line_break_id: int,
) -> None:
    ...
@overload
def speculate_limit_thinking_content_length_v2(
    next_tokens: Tensor,
    max_think_lens: Tensor,
    step_idx: Tensor,
    limit_think_status: Tensor,
    accept_num: Tensor,
    stop_flags: Tensor,
    think_end_id: int,
    line_break_id: int,
) -> None:
    ...
@op
@shown_as("""
    next_tokens max_think_lens step_idx limit_think_status accept_num seq_lens_decoder stop_flags think_end_id
    line_break_id
""")
def speculate_limit_thinking_content_length_v2(*arguments: Any, **keywords: Any) -> Any:
    """`limit_thinking_content_length_v2` for each slot's run of accepted tokens.

    The run is cut as in `speculate_limit_thinking_content_length_v1`, so each step forces one token at most.

    Args:
        next_tokens: int64 [B, D], written in place. `accept_tokens`.
        max_think_lens: int32 [>=B]. Negative for no limit.
        step_idx: int64 [>=B], written in place. With the run counted.
        limit_think_status: int32 [>=B], written in place. 0 thinking, 1 injecting, 3 done. 2 becomes 3.
        accept_num: int32 [>=B], written in place.
        seq_lens_decoder: int32 [>=B], written in place.
        stop_flags: bool [N]. Not read.
        think_end_id: int.
        line_break_id: int.

    Also takes `(next_tokens, max_think_lens, step_idx, limit_think_status, accept_num, seq_lens_decoder,
    think_end_id, line_break_id)`. The results are the same.

    Also takes `(next_tokens, max_think_lens, step_idx, limit_think_status, accept_num, stop_flags,
    think_end_id, line_break_id)`. The other results are the same.
    """
    return call_form("speculate_limit_thinking_content_length_v2", arguments, keywords)


@op
def speculate_pre_process(
    cpu_token_num: int,
    input_ids: Tensor,
    seq_len: Tensor,
    draft_tokens: Tensor,
    seq_lens_encoder: Tensor,
    seq_lens_decoder: Tensor,
) -> list[Tensor]:
    """Pack a speculative step's tokens and lay out its rows of logits, without waiting for the GPU.

    T may exceed the sum of `seq_len`, as in a graph that is padded to B * D tokens. Positions and rows that
    no slot covers hold 0.

    Args:
        cpu_token_num: int T.
        input_ids: int64 [>=B, L]. The tokens of slots that prefill.
        seq_len: int32 [B].
        draft_tokens: int64 [>=B, D]. The tokens of the others.
        seq_lens_encoder: int32 [>=B].
        seq_lens_decoder: int32 [>=0]. Not read.

    Returns:
        ids_remove_padding: int64 [T].
        batch_id_per_token: int32 [T].
        cu_seqlens_q: int32 [B+1]. The running sum of `seq_len`, from 0.
        cu_seqlens_k: int32 [B+1]. The same, in a buffer of its own.
        cu_seq_lens_q_output: int32 [B+1]. The running sum of rows, from 0.
        batch_id_per_token_output: int32 [R]. Each row's slot. R is B * D.
        real_output_token_num: int32 [1]. The rows in use.
    """
    return entry_points().speculate_pre_process(
        cpu_token_num, input_ids, seq_len, draft_tokens, seq_lens_encoder, seq_lens_decoder,
    )


@overload
def speculate_save_output(
    accept_tokens: Tensor,
    accept_num: Tensor,
    not_need_stop: Tensor,
    seq_lens_decoder: Tensor,
    prompt_lens: Tensor,
    rank_id: int,
    save_each_rank: bool,
    skip_prefill: bool,
) -> None:
    ...
@overload
def speculate_save_output(
    accept_tokens: Tensor,
    accept_num: Tensor,
    not_need_stop: Tensor,
    rank_id: int,
    save_each_rank: bool,
) -> None:
    ...
@overload
def speculate_save_output(
    accept_tokens: Tensor,
    accept_num: Tensor,
    not_need_stop: Tensor,
    seq_lens_decoder: Tensor,
    prompt_lens: Tensor,
    preempted_idx: Tensor,
    rank_id: int,
    save_each_rank: bool,
    skip_prefill: bool,
) -> None:
    ...
@op
@shown_as("""
    accept_tokens accept_num not_need_stop seq_lens_decoder prompt_lens rank_id save_each_rank skip_prefill
""")
def speculate_save_output(*arguments: Any, **keywords: Any) -> Any:
    """Send each slot's accepted tokens to the engine process, through the queue that `speculate_get_output`
    reads.

    It waits while the queue is full. A message holds at most 256 slots of 6 columns.

    Args:
        accept_tokens: int64 [B, D].
        accept_num: int32 [>=B].
        not_need_stop: bool [1], on the CPU or GPU.
        seq_lens_decoder: int32 [>=B].
        prompt_lens: int64 [>=B].
        rank_id: int.
        save_each_rank: bool. Without it, ranks above 0 do nothing.
        skip_prefill: bool. A slot with more of its prompt to come reports no tokens.

    Also takes `(accept_tokens, accept_num, not_need_stop, rank_id, save_each_rank)`. Every slot reports its
    tokens.

    Also takes `(accept_tokens, accept_num, not_need_stop, seq_lens_decoder, prompt_lens, preempted_idx,
    rank_id, save_each_rank, skip_prefill)`. A slot whose `preempted_idx` is 1 reports the count -9.
        preempted_idx: int32 [>=B], on the CPU or GPU.
    """
    return call_form("speculate_save_output", arguments, keywords)


@overload
def speculate_save_output_dynamic(
    accept_tokens: Tensor,
    accept_num: Tensor,
    not_need_stop: Tensor,
    seq_lens_decoder: Tensor,
    prompt_lens: Tensor,
    rank_id: int,
    msg_queue_id: int,
    save_each_rank: bool,
    skip_prefill: bool,
) -> None:
    ...
@overload
def speculate_save_output_dynamic(
    accept_tokens: Tensor,
    accept_num: Tensor,
    not_need_stop: Tensor,
    rank_id: int,
    msg_queue_id: int,
    save_each_rank: bool,
) -> None:
    ...
@overload
def speculate_save_output_dynamic(
    accept_tokens: Tensor,
    accept_num: Tensor,
    not_need_stop: Tensor,
    seq_lens_decoder: Tensor,
    prompt_lens: Tensor,
    preempted_idx: Tensor,
    rank_id: int,
    msg_queue_id: int,
    save_each_rank: bool,
    skip_prefill: bool,
) -> None:
    ...
@op
@shown_as("""
    accept_tokens accept_num not_need_stop seq_lens_decoder prompt_lens rank_id msg_queue_id save_each_rank
    skip_prefill
""")
def speculate_save_output_dynamic(*arguments: Any, **keywords: Any) -> Any:
    """`speculate_save_output` on a queue of the caller's choice.

    Args:
        accept_tokens: int64 [B, D].
        accept_num: int32 [>=B].
        not_need_stop: bool [1], on the CPU or GPU.
        seq_lens_decoder: int32 [>=B].
        prompt_lens: int64 [>=B].
        rank_id: int.
        msg_queue_id: int. INFERENCE_MSG_QUEUE_ID overrides it.
        save_each_rank: bool. Without it, ranks above 0 do nothing.
        skip_prefill: bool. A slot with more of its prompt to come reports no tokens.

    Also takes `(accept_tokens, accept_num, not_need_stop, rank_id, msg_queue_id, save_each_rank)`. Every slot
    reports its tokens.

    Also takes `(accept_tokens, accept_num, not_need_stop, seq_lens_decoder, prompt_lens, preempted_idx,
    rank_id, msg_queue_id, save_each_rank, skip_prefill)`. A slot whose `preempted_idx` is 1 reports the count
    -9.
        preempted_idx: int32 [>=B], on the CPU or GPU.
    """
    return call_form("speculate_save_output_dynamic", arguments, keywords)


@overload
def speculate_schedule_cache(
    draft_tokens: Tensor,
    block_tables: Tensor,
    stop_flags: Tensor,
    prompt_lens: Tensor,
    seq_lens_this_time: Tensor,
    seq_lens_encoder: Tensor,
    seq_lens_decoder: Tensor,
    step_seq_lens_decoder: Tensor,
    step_draft_tokens: Tensor,
    step_seq_lens_this_time: Tensor,
    accept_num: Tensor,
    accept_tokens: Tensor,
    is_block_step: Tensor,
    not_need_stop: Tensor,
    stop_nums: Tensor,
    block_size: int,
    max_draft_tokens: int,
) -> None:
    ...
@overload
def speculate_schedule_cache(
    draft_tokens: Tensor,
    block_tables: Tensor,
    stop_flags: Tensor,
    seq_lens_this_time: Tensor,
    seq_lens_decoder: Tensor,
    step_seq_lens_decoder: Tensor,
    step_draft_tokens: Tensor,
    step_seq_lens_this_time: Tensor,
    accept_num: Tensor,
    accept_tokens: Tensor,
    is_block_step: Tensor,
    not_need_stop: Tensor,
    stop_nums: Tensor,
    block_size: int,
    max_draft_tokens: int,
) -> None:
    ...
@overload
def speculate_schedule_cache(
    draft_tokens: Tensor,
    block_tables: Tensor,
    stop_flags: Tensor,
    prompt_lens: Tensor,
    seq_lens_this_time: Tensor,
    seq_lens_encoder: Tensor,
    seq_lens_decoder: Tensor,
    step_seq_lens_decoder: Tensor,
    step_draft_tokens: Tensor,
    step_seq_lens_this_time: Tensor,
    accept_num: Tensor,
    accept_tokens: Tensor,
    is_block_step: Tensor,
    not_need_stop: Tensor,
    block_size: int,
    max_draft_tokens: int,
) -> None:
    ...
@op
@shown_as("""
    draft_tokens block_tables stop_flags prompt_lens seq_lens_this_time seq_lens_encoder seq_lens_decoder
    step_seq_lens_decoder step_draft_tokens step_seq_lens_this_time accept_num accept_tokens is_block_step
    not_need_stop stop_nums block_size max_draft_tokens
""")
def speculate_schedule_cache(*arguments: Any, **keywords: Any) -> Any:
    """Stop or park the slots that cannot run another speculative step, under the host scheduler (V1).

    A slot with more of its prompt to come stops, as does every slot if PREFILL_NODE_ONE_STEP_STOP_V1 starts
    with 1. One whose table has an empty column for position `seq_lens_decoder + 2 * max_draft_tokens + 2` is
    parked, for `recover_decode_task`. The batch has work while fewer than `stop_nums` slots are past B or
    stopped, parked ones included.

    Args:
        draft_tokens: int64 [>=B, D].
        block_tables: int32 [>=B, W].
        stop_flags: bool [>=B], written in place. One for each allocated slot.
        prompt_lens: int64 [>=B].
        seq_lens_this_time: int32 [B], written in place.
        seq_lens_encoder: int32 [>=B], written in place.
        seq_lens_decoder: int32 [>=B], written in place.
        step_seq_lens_decoder: int32 [>=B], written in place. Keeps a parked slot's length.
        step_draft_tokens: int64 [>=B, C], written in place. Keeps its drafts.
        step_seq_lens_this_time: int32 [>=B], written in place. Keeps their number.
        accept_num: int32 [>=B], written in place.
        accept_tokens: int64 [>=B, A], written in place. A parked slot's row becomes -1.
        is_block_step: bool [>=B], written in place.
        not_need_stop: bool [1], on the CPU or GPU, written in place. Becomes whether the batch has work. On
            the CPU it costs a wait for the stream.
        stop_nums: int64 [1].
        block_size: int.
        max_draft_tokens: int.

    Also takes `(draft_tokens, block_tables, stop_flags, seq_lens_this_time, seq_lens_decoder,
    step_seq_lens_decoder, step_draft_tokens, step_seq_lens_this_time, accept_num, accept_tokens,
    is_block_step, not_need_stop, stop_nums, block_size, max_draft_tokens)`. It only parks.

    Also takes `(draft_tokens, block_tables, stop_flags, prompt_lens, seq_lens_this_time, seq_lens_encoder,
    seq_lens_decoder, step_seq_lens_decoder, step_draft_tokens, step_seq_lens_this_time, accept_num,
    accept_tokens, is_block_step, not_need_stop, block_size, max_draft_tokens)`. The threshold is the length
    of `stop_flags`.
    """
    return call_form("speculate_schedule_cache", arguments, keywords)


@overload
def speculate_set_stop_value_multi_seqs(
    accept_tokens: Tensor,
    accept_num: Tensor,
    pre_ids: Tensor,
    step_idx: Tensor,
    stop_flags: Tensor,
    seq_lens: Tensor,
    stop_seqs: Tensor,
    stop_seqs_len: Tensor,
    end_ids: Tensor,
) -> None:
    ...
@overload
def speculate_set_stop_value_multi_seqs(
    accept_tokens: Tensor,
    accept_num: Tensor,
    pre_ids: Tensor,
    step_idx: Tensor,
    stop_flags: Tensor,
    seq_lens: Tensor,
    stop_seqs: Tensor,
    stop_seqs_len: Tensor,
    end_ids: Tensor,
    min_tokens: Tensor,
) -> None:
    ...
@op
@shown_as("""
    accept_tokens accept_num pre_ids step_idx stop_flags seq_lens stop_seqs stop_seqs_len end_ids
""")
def speculate_set_stop_value_multi_seqs(*arguments: Any, **keywords: Any) -> Any:
    """Stop each running slot at the first accepted token that follows one of its stop sequences.

    That token becomes `end_ids[0]` and ends the run; `step_idx` is kept. A sequence can span the history and
    the run. One that ends with the run is noticed in the next step.

    Args:
        accept_tokens: int64 [B, D], written in place.
        accept_num: int32 [>=B], written in place.
        pre_ids: int64 [>=B, P]. The tokens before the run, from column 1.
        step_idx: int64 [>=B]. With the run counted.
        stop_flags: bool [>=B], written in place.
        seq_lens: int32 [>=0]. Not read.
        stop_seqs: int64 [N?, Q, K]. Sequences for each slot, or one set for all.
        stop_seqs_len: int32 [M?, Q]. A length outside 1 to K never matches.
        end_ids: int64 [>=1].

    Also takes `(accept_tokens, accept_num, pre_ids, step_idx, stop_flags, seq_lens, stop_seqs, stop_seqs_len,
    end_ids, min_tokens)`. A slot with `step_idx < min_tokens` is skipped.
        min_tokens: int64 [>=B].
    """
    return call_form("speculate_set_stop_value_multi_seqs", arguments, keywords)


@overload
def speculate_set_value_by_flags_and_idx(
    pre_ids_all: Tensor,
    accept_tokens: Tensor,
    accept_num: Tensor,
    stop_flags: Tensor,
    seq_lens_this_time: Tensor,
    seq_lens_encoder: Tensor,
    seq_lens_decoder: Tensor,
    step_idx: Tensor,
) -> None:
    ...
@overload
def speculate_set_value_by_flags_and_idx(
    token_ids_all: Tensor,
    prompt_lens: Tensor,
    accept_tokens: Tensor,
    accept_num: Tensor,
    stop_flags: Tensor,
    seq_lens_this_time: Tensor,
    seq_lens_encoder: Tensor,
    seq_lens_decoder: Tensor,
    step_idx: Tensor,
) -> None:
    ...
@op
@shown_as("""
    pre_ids_all accept_tokens accept_num stop_flags seq_lens_this_time seq_lens_encoder seq_lens_decoder
    step_idx
""")
def speculate_set_value_by_flags_and_idx(*arguments: Any, **keywords: Any) -> Any:
    """Record each running slot's accepted tokens in its history, ending at column `step_idx`.

    Columns outside the row are dropped. A stopped slot's `accept_num` and `seq_lens_decoder` become 0.

    Args:
        pre_ids_all: int64 [>=B, P], written in place.
        accept_tokens: int64 [>=B, D].
        accept_num: int32 [>=B], written in place.
        stop_flags: bool [>=B].
        seq_lens_this_time: int32 [B]. Gives B; not read.
        seq_lens_encoder: int32 [>=B].
        seq_lens_decoder: int32 [>=B], written in place.
        step_idx: int64 [>=B].

    Also takes `(token_ids_all, prompt_lens, accept_tokens, accept_num, stop_flags, seq_lens_this_time,
    seq_lens_encoder, seq_lens_decoder, step_idx)`. The columns move right by the prompt's length.
        token_ids_all: int64 [>=B, P], written in place. The prompt, then the output.
        prompt_lens: int64 [>=B].
    """
    return call_form("speculate_set_value_by_flags_and_idx", arguments, keywords)


@overload
def speculate_update(
    seq_lens_encoder: Tensor,
    seq_lens_decoder: Tensor,
    not_need_stop: Tensor,
    draft_tokens: Tensor,
    actual_draft_token_nums: Tensor,
    accept_tokens: Tensor,
    accept_num: Tensor,
    stop_flags: Tensor,
    seq_lens_this_time: Tensor,
    is_block_step: Tensor,
    stop_nums: Tensor,
    mask_rollback: Tensor,
) -> None:
    ...
@overload
def speculate_update(
    seq_lens_encoder: Tensor,
    seq_lens_decoder: Tensor,
    not_need_stop: Tensor,
    draft_tokens: Tensor,
    actual_draft_token_nums: Tensor,
    accept_tokens: Tensor,
    accept_num: Tensor,
    stop_flags: Tensor,
    seq_lens_this_time: Tensor,
    is_block_step: Tensor,
    stop_nums: Tensor,
) -> None:
    ...
@overload
def speculate_update(
    seq_lens_encoder: Tensor,
    seq_lens_decoder: Tensor,
    not_need_stop: Tensor,
    draft_tokens: Tensor,
    actual_draft_token_nums: Tensor,
    accept_tokens: Tensor,
    accept_num: Tensor,
    stop_flags: Tensor,
    seq_lens_this_time: Tensor,
    is_block_step: Tensor,
    mask_rollback: Tensor,
) -> None:
    ...
@op
@shown_as("""
    seq_lens_encoder seq_lens_decoder not_need_stop draft_tokens actual_draft_token_nums accept_tokens
    accept_num stop_flags seq_lens_this_time is_block_step stop_nums mask_rollback
""")
def speculate_update(*arguments: Any, **keywords: Any) -> Any:
    """Advance every slot that is not parked past its prefill or its accepted tokens.

    The last accepted token, if any, goes to column 0 of the drafts. The batch has work while fewer than
    `stop_nums` slots are past B, or stopped without being parked.

    Args:
        seq_lens_encoder: int32 [>=B], written in place.
        seq_lens_decoder: int32 [>=B], written in place.
        not_need_stop: bool [1], on the CPU or GPU, written in place. Becomes whether the batch has work. On
            the CPU it costs a wait for the stream.
        draft_tokens: int64 [>=B, D], written in place.
        actual_draft_token_nums: int32 [>=B], written in place. After a step with guesses it grows by 2, up to
            D - 1, if that many passed. Otherwise it falls by 1, down to 1.
        accept_tokens: int64 [>=B, A].
        accept_num: int32 [>=B].
        stop_flags: bool [>=B]. One for each allocated slot.
        seq_lens_this_time: int32 [B].
        is_block_step: bool [>=B].
        stop_nums: int64 [1].
        mask_rollback: int32 [>=B], written in place. Becomes a running slot's refused guesses.

    Also takes `(seq_lens_encoder, seq_lens_decoder, not_need_stop, draft_tokens, actual_draft_token_nums,
    accept_tokens, accept_num, stop_flags, seq_lens_this_time, is_block_step, stop_nums)`. The other results
    are the same.

    Also takes `(seq_lens_encoder, seq_lens_decoder, not_need_stop, draft_tokens, actual_draft_token_nums,
    accept_tokens, accept_num, stop_flags, seq_lens_this_time, is_block_step, stop_nums)` with the upstream
    version "earlier". A stopped slot's `seq_lens_decoder` becomes 0, for `speculate_clear_accept_nums`.

    Also takes `(seq_lens_encoder, seq_lens_decoder, not_need_stop, draft_tokens, actual_draft_token_nums,
    accept_tokens, accept_num, stop_flags, seq_lens_this_time, is_block_step, mask_rollback)`. The threshold
    is the length of `stop_flags`.
    """
    return call_form("speculate_update", arguments, keywords)


@op
def speculate_update_v3(
    seq_lens_encoder: Tensor,
    seq_lens_decoder: Tensor,
    not_need_stop: Tensor,
    draft_tokens: Tensor,
    actual_draft_token_nums: Tensor,
    accept_tokens: Tensor,
    accept_num: Tensor,
    stop_flags: Tensor,
    seq_lens_this_time: Tensor,
    is_block_step: Tensor,
    stop_nums: Tensor,
) -> None:
    """The earlier name of `speculate_update`, without `mask_rollback`.

    Args:
        seq_lens_encoder: int32 [>=B], written in place.
        seq_lens_decoder: int32 [>=B], written in place.
        not_need_stop: bool [1], on the CPU or GPU, written in place. Becomes whether the batch has work. On
            the CPU it costs a wait for the stream.
        draft_tokens: int64 [>=B, D], written in place.
        actual_draft_token_nums: int32 [>=B], written in place. After a step with guesses it grows by 2, up to
            D - 1, if that many passed. Otherwise it falls by 1, down to 1.
        accept_tokens: int64 [>=B, A].
        accept_num: int32 [>=B].
        stop_flags: bool [>=B]. One for each allocated slot.
        seq_lens_this_time: int32 [B].
        is_block_step: bool [>=B].
        stop_nums: int64 [1].

    Also takes the same arguments with the upstream version "earlier". A stopped slot's `seq_lens_decoder`
    becomes 0, for `speculate_clear_accept_nums`.
    """
    return call_form("speculate_update_v3", (
        seq_lens_encoder, seq_lens_decoder, not_need_stop, draft_tokens, actual_draft_token_nums,
        accept_tokens, accept_num, stop_flags, seq_lens_this_time, is_block_step, stop_nums,
    ), {})


@overload
def speculate_verify(
    sampled_token_ids: Tensor,
    accept_tokens: Tensor,
    accept_num: Tensor,
    step_idx: Tensor,
    stop_flags: Tensor,
    seq_lens_encoder: Tensor,
    seq_lens_decoder: Tensor,
    draft_tokens: Tensor,
    seq_lens_this_time: Tensor,
    verify_tokens: Tensor,
    verify_scores: Tensor,
    max_dec_len: Tensor,
    end_tokens: Tensor,
    is_block_step: Tensor,
    output_cum_offsets: Tensor,
    actual_candidate_len: Tensor,
    actual_draft_token_nums: Tensor,
    topp: Tensor,
    max_seq_len: int,
    verify_window: int,
    enable_topp: bool,
    benchmark_mode: bool,
    accept_all_drafts: bool,
) -> None:
    ...
@overload
def speculate_verify(
    accept_tokens: Tensor,
    accept_num: Tensor,
    step_idx: Tensor,
    stop_flags: Tensor,
    seq_lens_encoder: Tensor,
    seq_lens_decoder: Tensor,
    draft_tokens: Tensor,
    seq_lens_this_time: Tensor,
    verify_tokens: Tensor,
    verify_scores: Tensor,
    max_dec_len: Tensor,
    end_tokens: Tensor,
    is_block_step: Tensor,
    output_cum_offsets: Tensor,
    actual_candidate_len: Tensor,
    actual_draft_token_nums: Tensor,
    topp: Tensor,
    max_seq_len: int,
    verify_window: int,
    enable_topp: bool,
    benchmark_mode: bool,
    accept_all_drafts: bool,
) -> None:
    ...
@overload
def speculate_verify(
    accept_tokens: Tensor,
    accept_num: Tensor,
    step_idx: Tensor,
    stop_flags: Tensor,
    seq_lens_encoder: Tensor,
    seq_lens_decoder: Tensor,
    draft_tokens: Tensor,
    seq_lens_this_time: Tensor,
    verify_tokens: Tensor,
    verify_scores: Tensor,
    max_dec_len: Tensor,
    end_tokens: Tensor,
    is_block_step: Tensor,
    output_cum_offsets: Tensor,
    actual_candidate_len: Tensor,
    actual_draft_token_nums: Tensor,
    topp: Tensor,
    max_seq_len: int,
    verify_window: int,
    enable_topp: bool,
    benchmark_mode: bool,
) -> None:
    ...
@overload
def speculate_verify(
    sampled_token_ids: Tensor,
    accept_tokens: Tensor,
    accept_num: Tensor,
    step_idx: Tensor,
    stop_flags: Tensor,
    seq_lens_encoder: Tensor,
    seq_lens_decoder: Tensor,
    draft_tokens: Tensor,
    seq_lens_this_time: Tensor,
    verify_tokens: Tensor,
    verify_scores: Tensor,
    max_dec_len: Tensor,
    end_tokens: Tensor,
    is_block_step: Tensor,
    output_cum_offsets: Tensor,
    actual_candidate_len: Tensor,
    actual_draft_token_nums: Tensor,
    topp: Tensor,
    reasoning_status: Tensor,
    max_seq_len: int,
    verify_window: int,
    enable_topp: bool,
    benchmark_mode: bool,
    accept_all_drafts: bool,
) -> None:
    ...
@overload
def speculate_verify(
    sampled_token_ids: Tensor,
    accept_tokens: Tensor,
    accept_num: Tensor,
    step_idx: Tensor,
    stop_flags: Tensor,
    seq_lens_encoder: Tensor,
    seq_lens_decoder: Tensor,
    draft_tokens: Tensor,
    seq_lens_this_time: Tensor,
    verify_tokens: Tensor,
    verify_scores: Tensor,
    max_dec_len: Tensor,
    end_tokens: Tensor,
    is_block_step: Tensor,
    cu_seqlens_q_output: Tensor,
    actual_candidate_len: Tensor,
    actual_draft_token_nums: Tensor,
    topp: Tensor,
    reasoning_status: Tensor,
    max_seq_len: int,
    verify_window: int,
    enable_topp: bool,
    benchmark_mode: bool,
    accept_all_drafts: bool,
) -> None:
    ...
@op
@shown_as("""
    sampled_token_ids accept_tokens accept_num step_idx stop_flags seq_lens_encoder seq_lens_decoder
    draft_tokens seq_lens_this_time verify_tokens verify_scores max_dec_len end_tokens is_block_step
    output_cum_offsets actual_candidate_len actual_draft_token_nums topp max_seq_len verify_window enable_topp
    benchmark_mode accept_all_drafts
""")
def speculate_verify(*arguments: Any, **keywords: Any) -> Any:
    """Accept each running slot's guesses up to the first refusal, and add one token from the next row.

    By default a row accepts any of its candidates. A refused guess that is its row's second candidate passes
    too if the next `verify_window` guesses are their rows' first, and no more are judged after those. This
    does not preserve the model's distribution. With SPECULATE_VERIFY_USE_TOPK=1 a row accepts only its first
    candidate. With SPECULATE_VERIFY_USE_TARGET_SAMPLING=1 it accepts only its sampled token, which is also
    the one added; that preserves the distribution. A prefilling slot has no guesses.

    An end token stops the slot. So does reaching `max_dec_len`, where the token becomes `end_tokens[0]`. If
    PREFILL_NODE_ONE_STEP_STOP starts with 1, every slot stops. Stopped and parked slots are untouched.

    Args:
        sampled_token_ids: int64 [N]. One for each row, under target sampling.
        accept_tokens: int64 [>=B, >=1], written in place. Its width limits a slot's run.
        accept_num: int32 [>=B], written in place.
        step_idx: int64 [>=B], written in place. Grows by `accept_num`.
        stop_flags: bool [>=B], written in place.
        seq_lens_encoder: int32 [>=B].
        seq_lens_decoder: int32 [>=0]. Not read.
        draft_tokens: int64 [>=B, D]. The last committed token, then the guesses.
        seq_lens_this_time: int32 [B].
        verify_tokens: int64 [R, K]. From `top_p_candidates`.
        verify_scores: float32 [>=R, K].
        max_dec_len: int64 [>=B].
        end_tokens: int64 [>=1].
        is_block_step: bool [>=B].
        output_cum_offsets: int32 [>=B]. Slot b's first row is `b * max_seq_len - offset[b]`.
        actual_candidate_len: int32 [>=R].
        actual_draft_token_nums: int32 [>=0]. Not read.
        topp: float32 [>=B].
        max_seq_len: int.
        verify_window: int.
        enable_topp: bool. The added token is drawn from the row's candidates against `topp`. Otherwise it is
            the first.
        benchmark_mode: bool. Refuses every guess.
        accept_all_drafts: bool.

    Also takes `(accept_tokens, accept_num, step_idx, stop_flags, seq_lens_encoder, seq_lens_decoder,
    draft_tokens, seq_lens_this_time, verify_tokens, verify_scores, max_dec_len, end_tokens, is_block_step,
    output_cum_offsets, actual_candidate_len, actual_draft_token_nums, topp, max_seq_len, verify_window,
    enable_topp, benchmark_mode, accept_all_drafts)`. There is no target sampling.

    Also takes `(accept_tokens, accept_num, step_idx, stop_flags, seq_lens_encoder, seq_lens_decoder,
    draft_tokens, seq_lens_this_time, verify_tokens, verify_scores, max_dec_len, end_tokens, is_block_step,
    output_cum_offsets, actual_candidate_len, actual_draft_token_nums, topp, max_seq_len, verify_window,
    enable_topp, benchmark_mode)`. There is no target sampling.

    Also takes `(sampled_token_ids, accept_tokens, accept_num, step_idx, stop_flags, seq_lens_encoder,
    seq_lens_decoder, draft_tokens, seq_lens_this_time, verify_tokens, verify_scores, max_dec_len, end_tokens,
    is_block_step, output_cum_offsets, actual_candidate_len, actual_draft_token_nums, topp, reasoning_status,
    max_seq_len, verify_window, enable_topp, benchmark_mode, accept_all_drafts)`. A slot can refuse all its
    guesses.
        reasoning_status: int32 [>=B]. 1 refuses all of the slot's guesses.

    Also takes `(sampled_token_ids, accept_tokens, accept_num, step_idx, stop_flags, seq_lens_encoder,
    seq_lens_decoder, draft_tokens, seq_lens_this_time, verify_tokens, verify_scores, max_dec_len, end_tokens,
    is_block_step, cu_seqlens_q_output, actual_candidate_len, actual_draft_token_nums, topp, reasoning_status,
    max_seq_len, verify_window, enable_topp, benchmark_mode, accept_all_drafts)` with the upstream version
    "later". In addition, each slot's first row is given as it is.
        cu_seqlens_q_output: int32 [>=B]. Each slot's first row.
        reasoning_status: int32 [>=B]. 1 refuses all of the slot's guesses.
    """
    return call_form("speculate_verify", arguments, keywords)


@op
def step_paddle(
    stop_flags: Tensor,
    seq_lens_this_time: Tensor,
    ori_seq_lens_encoder: Tensor,
    seq_lens_encoder: Tensor,
    seq_lens_decoder: Tensor,
    block_tables: Tensor,
    encoder_block_lens: Tensor,
    is_block_step: Tensor,
    step_block_list: Tensor,
    step_lens: Tensor,
    recover_block_list: Tensor,
    recover_lens: Tensor,
    need_block_list: Tensor,
    need_block_len: Tensor,
    used_list_len: Tensor,
    free_list: Tensor,
    free_list_len: Tensor,
    input_ids: Tensor,
    pre_ids: Tensor,
    step_idx: Tensor,
    next_tokens: Tensor,
    first_token_ids: Tensor,
    block_size: int,
    encoder_decoder_block_num: int,
) -> list[Tensor]:
    """Hand out and take back KV-cache blocks, under the device scheduler (V0).

    Finished slots give their blocks back. While requests outnumber free blocks, the slot that holds the most
    is parked, and when none holds any, the last requesters are. Each remaining requester gets a block, in
    slot order. Parked slots then resume from the top of their stack while they fit, as a prefill of all their
    tokens.

    Args:
        stop_flags: bool [>=B], written in place, returned.
        seq_lens_this_time: int32 [B], written in place, returned.
        ori_seq_lens_encoder: int32 [>=B]. Prompt lengths.
        seq_lens_encoder: int32 [>=B], written in place, returned.
        seq_lens_decoder: int32 [>=B], written in place, returned.
        block_tables: int32 [>=B, W], written in place, returned.
        encoder_block_lens: int32 [>=B], written in place, returned. Leading columns that the host owns.
        is_block_step: bool [>=B], written in place, returned.
        step_block_list: int32 [>=B], written in place, returned. The stack of parked slots, then -1.
        step_lens: int32 [1], written in place, returned.
        recover_block_list: int32 [>=B], written in place, returned. Starts with the slots that resumed.
        recover_lens: int32 [1], written in place, returned. Becomes 0.
        need_block_list: int32 [>=B], written in place, returned. Becomes all -1.
        need_block_len: int32 [1], written in place, returned. Becomes 0.
        used_list_len: int32 [>=B], written in place, returned. Pool blocks held, after the host's columns.
        free_list: int32 [F], written in place, returned. The stack of free blocks, with room for the whole
            pool.
        free_list_len: int32 [1], written in place, returned.
        input_ids: int64 [>=B, L], written in place, returned.
        pre_ids: int64 [>=B, P].
        step_idx: int64 [>=B].
        next_tokens: int64 [>=B].
        first_token_ids: int64 [>=B], written in place, returned.
        block_size: int.
        encoder_decoder_block_num: int. Not read.
    """
    return entry_points().step_paddle(
        stop_flags, seq_lens_this_time, ori_seq_lens_encoder, seq_lens_encoder, seq_lens_decoder,
        block_tables, encoder_block_lens, is_block_step, step_block_list, step_lens, recover_block_list,
        recover_lens, need_block_list, need_block_len, used_list_len, free_list, free_list_len, input_ids,
        pre_ids, step_idx, next_tokens, first_token_ids, block_size, encoder_decoder_block_num,
    )


@op
def streaming_scores(
    lens: Tensor,
    counts: Tensor,
    length: int,
    n_sink: int,
) -> Tensor:
    """Score each head's first `n_sink` tokens and its newest ones 1, `counts` in all, and the others 0.

    Args:
        lens: int32 [B, H]. Each head's tokens, packed ones included.
        counts: int32 [>=B, H].
        length: int N. The scores' width. Later tokens are ignored.
        n_sink: int.

    Returns:
        scores: float32 [B, H, N]. Places past a head's length hold -inf.
    """
    return entry_points().streaming_scores(
        lens, counts, length, n_sink,
    )


@op
def top_k_renorm_probs(
    probs: Tensor,
    top_k: Tensor,
) -> Tensor:
    """Keep each row's `top_k` largest entries, with all ties, and scale them to sum to 1.

    The divisor is at least 1e-8. Entries that are not positive become 0. A row whose `top_k` is 0 or less, or
    V or more, is copied as it is.

    Args:
        probs: float32 [B, V].
        top_k: int64 [>=B].

    Returns:
        renorm_probs: float32 [B, V].
    """
    return entry_points().top_k_renorm_probs(
        probs, top_k,
    )


@overload
def top_p_candidates(
    probs: Tensor,
    top_p: Tensor,
    output_padding_offset: Tensor,
    candidates_len: int,
    max_seq_len: int,
) -> list[Tensor]:
    ...
@overload
def top_p_candidates(
    probs: Tensor,
    top_p: Tensor,
    batch_id_per_token_output: Tensor,
    candidates_len: int,
    max_seq_len: int,
) -> list[Tensor]:
    ...
@op
@shown_as("""
    probs top_p output_padding_offset candidates_len max_seq_len
""")
def top_p_candidates(*arguments: Any, **keywords: Any) -> Any:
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

    Also takes `(probs, top_p, batch_id_per_token_output, candidates_len, max_seq_len)` with the upstream
    version "later". Each row names its slot.
        batch_id_per_token_output: int32 [>=R]. Clamped to the S slots.
        max_seq_len: int. Not read.
    """
    return call_form("top_p_candidates", arguments, keywords)


@op
def unified_update_model_status(
    seq_lens_encoder: Tensor,
    seq_lens_decoder: Tensor,
    has_running_seqs: Tensor,
    step_input_ids: Tensor,
    step_output_ids: Tensor,
    step_output_len: Tensor,
    stop_flags: Tensor,
    seq_lens_this_time: Tensor,
    is_paused: Tensor,
    token_ids_all: Tensor,
    prompt_lens: Tensor,
    step_idx: Tensor,
    end_tokens: Tensor,
    max_dec_len: Tensor,
) -> None:
    """Stop, advance and record every running slot, after `verify_draft_tokens`.

    A slot's output is cut after the first end token, or where it reaches `max_dec_len`; there any other token
    becomes `end_tokens[0]`. Either stops the slot. A slot below B that was already stopped or paused is
    emptied and stopped.

    Args:
        seq_lens_encoder: int32 [>=S], written in place.
        seq_lens_decoder: int32 [>=S], written in place.
        has_running_seqs: bool [1], on the CPU or GPU, written in place. Becomes whether the batch has work.
            On the CPU it costs a wait for the stream.
        step_input_ids: int64 [>=S, D], written in place. Column 0 gets the last token kept.
        step_output_ids: int64 [>=S, A], written in place.
        step_output_len: int32 [>=S], written in place.
        stop_flags: bool [S], written in place.
        seq_lens_this_time: int32 [B], written in place. B is at most S.
        is_paused: bool [>=S].
        token_ids_all: int64 [>=S, P], written in place. Gets the tokens kept, from column `prompt_lens +
            step_idx`, unless they would reach its last column.
        prompt_lens: int64 [>=S].
        step_idx: int64 [>=S], written in place.
        end_tokens: int64 [>=1].
        max_dec_len: int64 [>=S].
    """
    return entry_points().unified_update_model_status(
        seq_lens_encoder, seq_lens_decoder, has_running_seqs, step_input_ids, step_output_ids,
        step_output_len, stop_flags, seq_lens_this_time, is_paused, token_ids_all, prompt_lens, step_idx,
        end_tokens, max_dec_len,
    )


@overload
def update_inputs(
    stop_flags: Tensor,
    not_need_stop: Tensor,
    seq_lens_this_time: Tensor,
    seq_lens_encoder: Tensor,
    seq_lens_decoder: Tensor,
    input_ids: Tensor,
    stop_nums: Tensor,
    next_tokens: Tensor,
    is_block_step: Tensor,
) -> None:
    ...
@overload
def update_inputs(
    stop_flags: Tensor,
    not_need_stop: Tensor,
    seq_lens_this_time: Tensor,
    seq_lens_encoder: Tensor,
    seq_lens_decoder: Tensor,
    input_ids: Tensor,
    next_tokens: Tensor,
    is_block_step: Tensor,
) -> None:
    ...
@op
@shown_as("""
    stop_flags not_need_stop seq_lens_this_time seq_lens_encoder seq_lens_decoder input_ids stop_nums
    next_tokens is_block_step
""")
def update_inputs(*arguments: Any, **keywords: Any) -> Any:
    """Advance every slot to its next decode step, under the device scheduler (V0).

    A running slot feeds one token next, and a stopped one none. The batch has work while fewer than
    `stop_nums` slots are past B, or stopped without being parked.

    Args:
        stop_flags: bool [>=B]. One for each allocated slot.
        not_need_stop: bool [1], on the CPU or GPU, written in place. Becomes whether the batch has work. On
            the CPU it costs a wait for the stream.
        seq_lens_this_time: int32 [B], written in place.
        seq_lens_encoder: int32 [>=B], written in place.
        seq_lens_decoder: int32 [>=B], written in place.
        input_ids: int64 [>=B, L], written in place. Column 0 gets the next token.
        stop_nums: int64 [1].
        next_tokens: int64 [>=B].
        is_block_step: bool [>=B].

    Also takes `(stop_flags, not_need_stop, seq_lens_this_time, seq_lens_encoder, seq_lens_decoder, input_ids,
    next_tokens, is_block_step)`. The threshold is the length of `stop_flags`.
    """
    return call_form("update_inputs", arguments, keywords)


@overload
def update_inputs_v1(
    stop_flags: Tensor,
    not_need_stop: Tensor,
    seq_lens_this_time: Tensor,
    seq_lens_encoder: Tensor,
    seq_lens_decoder: Tensor,
    step_seq_lens_decoder: Tensor,
    prompt_lens: Tensor,
    topk_ids: Tensor,
    input_ids: Tensor,
    block_tables: Tensor,
    stop_nums: Tensor,
    next_tokens: Tensor,
    is_block_step: Tensor,
    block_size: int,
) -> None:
    ...
@overload
def update_inputs_v1(
    stop_flags: Tensor,
    not_need_stop: Tensor,
    seq_lens_this_time: Tensor,
    seq_lens_encoder: Tensor,
    seq_lens_decoder: Tensor,
    step_seq_lens_decoder: Tensor,
    prompt_lens: Tensor,
    topk_ids: Tensor,
    input_ids: Tensor,
    block_tables: Tensor,
    next_tokens: Tensor,
    is_block_step: Tensor,
    block_size: int,
) -> None:
    ...
@op
@shown_as("""
    stop_flags not_need_stop seq_lens_this_time seq_lens_encoder seq_lens_decoder step_seq_lens_decoder
    prompt_lens topk_ids input_ids block_tables stop_nums next_tokens is_block_step block_size
""")
def update_inputs_v1(*arguments: Any, **keywords: Any) -> Any:
    """Advance every slot to its next decode step, under the host scheduler (V1).

    A slot with more of its prompt to come stops and reports -1. One without a block for its next position is
    parked. If PREFILL_NODE_ONE_STEP_STOP_V1 starts with 1, every slot stops. The batch has work while fewer
    than `stop_nums` slots are past B or stopped, parked ones included.

    Args:
        stop_flags: bool [>=B], written in place. One for each allocated slot.
        not_need_stop: bool [1], on the CPU or GPU, written in place. Becomes whether the batch has work. On
            the CPU it costs a wait for the stream.
        seq_lens_this_time: int32 [B], written in place.
        seq_lens_encoder: int32 [>=B], written in place.
        seq_lens_decoder: int32 [>=B], written in place.
        step_seq_lens_decoder: int32 [>=B], written in place. Keeps a parked slot's length.
        prompt_lens: int64 [>=B].
        topk_ids: int64 [>=B], written in place.
        input_ids: int64 [>=B, L], written in place. Column 0 gets the next token.
        block_tables: int32 [>=B, W].
        stop_nums: int64 [1].
        next_tokens: int64 [>=B].
        is_block_step: bool [>=B], written in place.
        block_size: int.

    Also takes `(stop_flags, not_need_stop, seq_lens_this_time, seq_lens_encoder, seq_lens_decoder,
    step_seq_lens_decoder, prompt_lens, topk_ids, input_ids, block_tables, next_tokens, is_block_step,
    block_size)`. The threshold is the length of `stop_flags`.
    """
    return call_form("update_inputs_v1", arguments, keywords)


@op
def verify_draft_tokens(
    step_output_ids: Tensor,
    step_output_len: Tensor,
    step_input_ids: Tensor,
    target_tokens: Tensor | None,
    candidate_ids: Tensor | None,
    candidate_scores: Tensor | None,
    candidate_lens: Tensor | None,
    topp: Tensor,
    stop_flags: Tensor,
    seq_lens_encoder: Tensor,
    seq_lens_this_time: Tensor,
    end_tokens: Tensor,
    is_block_step: Tensor,
    cu_seqlens_q_output: Tensor,
    reasoning_status: Tensor,
    max_dec_len: Tensor,
    step_idx: Tensor,
    max_seq_len: int,
    verify_window: int,
    verify_strategy: int,
    reject_all: bool,
    accept_all: bool,
) -> None:
    """`speculate_verify` with its mode as an argument, leaving the state to `unified_update_model_status`.

    Strategy 0 is that op's default mode with a drawn token, except that judging goes on after a window.
    Strategies 1 and 2 accept and add `target_tokens`. An end token at the length limit is kept. Stopped and
    parked slots, and those past B, get length 0.

    Args:
        step_output_ids: int64 [>=B, >=1], written in place. Its width limits a slot's run.
        step_output_len: int32 [>=B], written in place.
        step_input_ids: int64 [>=B, D]. The last committed token, then the guesses.
        target_tokens: int64 [N], or None. One for each row. Strategies 1 and 2 need it.
        candidate_ids: int64 [R, K], or None. Strategy 0 needs it and the next two.
        candidate_scores: float32 [>=R, K], or None.
        candidate_lens: int32 [>=R], or None.
        topp: float32 [>=B].
        stop_flags: bool [>=B].
        seq_lens_encoder: int32 [>=B].
        seq_lens_this_time: int32 [B].
        end_tokens: int64 [>=1].
        is_block_step: bool [>=B].
        cu_seqlens_q_output: int32 [>=B]. Each slot's first row.
        reasoning_status: int32 [>=B]. 1 refuses all of the slot's guesses.
        max_dec_len: int64 [>=B].
        step_idx: int64 [>=B].
        max_seq_len: int. Not read.
        verify_window: int.
        verify_strategy: int. 0 top-p, 1 greedy, 2 target match.
        reject_all: bool.
        accept_all: bool.
    """
    return entry_points().verify_draft_tokens(
        step_output_ids, step_output_len, step_input_ids, target_tokens, candidate_ids, candidate_scores,
        candidate_lens, topp, stop_flags, seq_lens_encoder, seq_lens_this_time, end_tokens, is_block_step,
        cu_seqlens_q_output, reasoning_status, max_dec_len, step_idx, max_seq_len, verify_window,
        verify_strategy, reject_all, accept_all,
    )


class VerifyResult(NamedTuple):
    """What `verify_tokens` returns."""

    accept_tokens: Tensor
    accept_num: Tensor
    invalid: Tensor


@op
def verify_tokens(
    logits: Tensor,
    draft_tokens: Tensor,
    cu_seqlens_q_output: Tensor,
    seeds: Tensor,
    positions: Tensor,
    step_idx: Tensor,
    stop_flags: Tensor,
    max_dec_len: Tensor,
    end_tokens: Tensor,
    *,
    temperature: Tensor | float | None = None,
    top_k: Tensor | int | None = None,
    top_p: Tensor | float | None = None,
    min_p: Tensor | float | None = None,
    repetition_penalty: Tensor | float | None = None,
    frequency_penalty: Tensor | float | None = None,
    presence_penalty: Tensor | float | None = None,
    history: Tensor | None = None,
    history_lens: Tensor | None = None,
    prompt_ids: Tensor | None = None,
    prompt_lens: Tensor | None = None,
    banned_tokens: Tensor | None = None,
    allowed_mask: Tensor | None = None,
    is_block_step: Tensor | None = None,
) -> VerifyResult:
    """Accept each request's guesses for as long as `sample_tokens` would have drawn them, and add its next
    token.

    The output is identical to that of decoding without guesses. A slot's row j is drawn at `positions + j`,
    with its own mask, and with the first j guesses added to the history. A guess of -1 ends the guesses. A
    prefilling slot has one row, and so no guesses.

    As in `speculate_verify`, an end token stops the slot. So does reaching `max_dec_len`, where the token
    becomes `end_tokens[0]`. If PREFILL_NODE_ONE_STEP_STOP starts with 1, every slot stops. A slot that is
    stopped, parked or without a row gets no tokens.

    Args:
        logits: float32, float16 or bfloat16 [R, V]. The target model's, packed.
        draft_tokens: int64 [>=B, D]. The last committed token, which is not read, then the guesses.
        cu_seqlens_q_output: int32 [B+1]. Each slot's first row, then the end of the last.
        seeds: int64 [>=B].
        positions: int64 [>=B]. That of each slot's first row. It may be `step_idx` itself.
        step_idx: int64 [>=B], written in place. Grows by `accept_num`.
        stop_flags: bool [>=B], written in place.
        max_dec_len: int64 [>=B].
        end_tokens: int64 [>=1].
        temperature: float32 [>=B], one float, or None, by keyword. 0 is greedy. None is 1.
        top_k: int64 [>=B], one int, or None, by keyword. Keeps the k largest. 0 or less is off.
        top_p: float32 [>=B], one float, or None, by keyword. Keeps the fewest largest that reach this share
            of what top-k left. 0 is greedy.
        min_p: float32 [>=B], one float, or None, by keyword. Keeps those at least this likely, relative to
            the likeliest.
        repetition_penalty: float32 [>=B], one float, or None, by keyword. Divides the positive logits of
            tokens in the history or the prompt, and multiplies the negative ones.
        frequency_penalty: float32 [>=B], one float, or None, by keyword. Subtracted for each occurrence in
            the history.
        presence_penalty: float32 [>=B], one float, or None, by keyword. Subtracted once from each token in
            the history.
        history: int64 [>=B, H], or None, by keyword. The tokens generated so far. Ids outside the vocabulary,
            such as -1, are ignored.
        history_lens: int64 [>=B], or None, by keyword. How many columns count. None is all.
        prompt_ids: int64 [>=B, L], or None, by keyword. They count for the repetition penalty alone.
        prompt_lens: int64 [>=B], or None, by keyword. How many columns count. None is all.
        banned_tokens: int64 [S?, K], or None, by keyword. A row for each request, or one for all. Pad with
            -1.
        allowed_mask: int32 [>=R, W], or None, by keyword. A row for each row of logits. Token t is allowed if
            bit `t % 32` of column `t // 32` is set.
        is_block_step: bool [>=B], or None, by keyword. Marks parked slots.

    Returns:
        accept_tokens: int64 [B, D]. -1 past each slot's count.
        accept_num: int32 [B].
        invalid: bool [B]. One of the tokens is from a row without a usable logit.
    """
    return VerifyResult._make(entry_points().verify_tokens(
        logits, draft_tokens, cu_seqlens_q_output, seeds, positions, step_idx, stop_flags, max_dec_len,
        end_tokens, temperature, top_k, top_p, min_p, repetition_penalty, frequency_penalty, presence_penalty,
        history, history_lens, prompt_ids, prompt_lens, banned_tokens, allowed_mask, is_block_step,
    ))


@op
def window_attention_scores(
    q: Tensor,
    key_cache: Tensor,
    value_cache: Tensor,
    block_tables: Tensor,
    cache_lens: Tensor,
    length: int,
    kernel_size: int,
    *,
    packed_codes: Tensor | None = None,
    packed_ranges: Tensor | None = None,
    packed_tables: Tensor | None = None,
    packed_lens: Tensor | None = None,
    across_heads: bool = False,
) -> Tensor:
    """Score each cached token by the attention that it gets from its head's last U tokens, as SnapKV does.

    A token before that window gets its mean weight under the window's causal softmaxes, over the query heads
    that read it. Those means are then averaged over `kernel_size` neighbours, with zeros past both ends. The
    window's own tokens get 1 more than the slot's largest score. On a GPU, the dtype must be float16 or
    bfloat16, and D 64 or 128.

    Args:
        q: float32, float16 or bfloat16 [B, U, C]. The window's rotated query heads, side by side.
        key_cache: float32, float16 or bfloat16 [P, S, D]. A pool of P blocks, each for S tokens of one KV
            head.
        value_cache: float32, float16 or bfloat16 [P, S, D].
        block_tables: int32 [B, H, M]. The blocks of each slot's H KV heads, in token order.
        cache_lens: int32 [>=B, H]. Each head's tokens.
        length: int N. The scores' width. Later tokens are ignored.
        kernel_size: int. An odd number. 1 leaves the means as they are.
        packed_codes: int32 [Q, S, W], or None, by keyword. A pool of 4-bit blocks. W is D / 4.
        packed_ranges: float32, float16 or bfloat16 [Q, S, G], or None, by keyword. Their scales and minima. G
            is D / 16.
        packed_tables: int32 [>=B, H, K], or None, by keyword. Each head's blocks in that pool.
        packed_lens: int32 [>=B, H], or None, by keyword. Each head's packed tokens, which precede its others.
        across_heads: bool, by keyword. Average over the slot's KV heads too, as TOVA does.

    Returns:
        scores: float32 [B, H, N]. Places past a head's length hold -inf.
    """
    return entry_points().window_attention_scores(
        q, key_cache, value_cache, block_tables, cache_lens, length, kernel_size, packed_codes, packed_ranges,
        packed_tables, packed_lens, across_heads,
    )


@op
def write_cache_keys(
    keys: Tensor,
    key_cache: Tensor,
    block_tables: Tensor,
    cache_lens: Tensor,
    *,
    packed_lens: Tensor | None = None,
) -> None:
    """Replace the keys of each head's first N tokens, as far as they are at full precision.

    Args:
        keys: float32, float16 or bfloat16 [R, N, D]. As `read_cache` returns them. R is B * H.
        key_cache: float32, float16 or bfloat16 [P, S, D], written in place.
        block_tables: int32 [B, H, M].
        cache_lens: int32 [>=B, H].
        packed_lens: int32 [>=B, H], or None, by keyword. Each head's packed tokens, which precede these.
    """
    return entry_points().write_cache_keys(
        keys, key_cache, block_tables, cache_lens, packed_lens,
    )


@op
def write_packed_keys(
    keys: Tensor,
    packed_codes: Tensor,
    packed_ranges: Tensor,
    packed_tables: Tensor,
    packed_lens: Tensor,
) -> None:
    """Quantize new keys for each head's first N tokens, as far as they are packed. Their values stay as they
    are.

    Args:
        keys: float32, float16 or bfloat16 [R, N, D]. As `read_cache` returns them. R is B * H.
        packed_codes: int32 [Q, S, W], written in place.
        packed_ranges: float32, float16 or bfloat16 [Q, S, G], written in place.
        packed_tables: int32 [B, H, M].
        packed_lens: int32 [>=B, H].
    """
    return entry_points().write_packed_keys(
        keys, packed_codes, packed_ranges, packed_tables, packed_lens,
    )
