"""The ops of custom_ops/speculative. scripts/generate_api.py writes this file from their declarations."""

# fmt: off
from typing import Any, overload

from paddle import Tensor

from fastdeploy_ops._dispatch import entry_points, op
from fastdeploy_ops._forms import call_form, shown_as


@op
def build_sampling_params(
    top_p: Tensor,
    top_k: Tensor,
    infer_seed: Tensor,
    seq_lens_this_time: Tensor,
    cu_seqlens_q_output: Tensor,
    token_num_output_cpu: int,
    increment_value: int,
) -> list[Tensor]:
    """Give each row of logits its slot's top-p and top-k and a seed, and advance the slots' seeds.

    A slot's row j gets its seed plus 4j. Every slot below B then has the increment added. Both sums are
    modulo 2^63 - 2. A row that no slot covers gets 1, 0 and 0.

    Args:
        top_p: float32 [>=B].
        top_k: int64 [>=B].
        infer_seed: int64 [>=B], written in place.
        seq_lens_this_time: int32 [B]. Gives B; not read.
        cu_seqlens_q_output: int32 [>=B+1]. The running sum of rows, from 0.
        token_num_output_cpu: int R.
        increment_value: int.

    Returns:
        top_p_padding: float32 [R, 1].
        top_k_padding: int64 [R, 1].
        topp_seed: int64 [R, 1].
    """
    return entry_points().build_sampling_params(
        top_p, top_k, infer_seed, seq_lens_this_time, cu_seqlens_q_output, token_num_output_cpu,
        increment_value,
    )


@op
def build_sampling_params_logprob(
    input_params: Tensor,
    token_num_per_batch: Tensor,
    token_num_output_cpu: int,
) -> Tensor:
    """Repeat each slot's setting for its accepted tokens. The result is cut at R, or padded with false or 1.

    Args:
        input_params: bool, int32 or float32 [>=B].
        token_num_per_batch: int32 [B].
        token_num_output_cpu: int R.

    Returns:
        output_params: bool, int32 or float32 [R].
    """
    return entry_points().build_sampling_params_logprob(
        input_params, token_num_per_batch, token_num_output_cpu,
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
        base_model_seq_lens_this_time: int32 [N]. Slots past its end count as 0.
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

    The form `recompute`, of FastDeploy 2.4, 2.5, takes `(draft_tokens, input_ids, stop_flags,
    seq_lens_this_time, seq_lens_encoder, seq_lens_decoder, step_idx, not_need_stop, is_block_step,
    batch_drop, pre_ids, mask_rollback, recompute_token_num, accept_tokens, accept_num,
    base_model_seq_lens_this_time, base_model_seq_lens_encoder, base_model_seq_lens_decoder,
    base_model_step_idx, base_model_stop_flags, base_model_is_block_step, base_model_draft_tokens,
    num_model_step, truncate_first_token, splitwise_prefill, kvcache_scheduler_v1)`. A running slot falls back
    by its own count.
        mask_rollback: int32 [>=B], written in place. Grows by that count.
        recompute_token_num: int32 [>=B], written in place. The count. It becomes `num_model_step - 1`.

    The form `from_target`, of FastDeploy 2.6, takes `(draft_tokens, input_ids, stop_flags,
    seq_lens_this_time, seq_lens_encoder, seq_lens_decoder, step_idx, not_need_stop, pre_ids, accept_tokens,
    accept_num, target_model_seq_lens_encoder, target_model_seq_lens_decoder, target_model_step_idx,
    target_model_stop_flags, max_dec_len, target_model_draft_tokens, num_model_step, is_splitwise_prefill)`. A
    decoding slot always restarts from the target's values less `accept_num`. A prefill always truncates, and
    gets the target's step less 1. An emptied slot gets step 0.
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

    The form `never_stops`, of FastDeploy 2.6, takes `(inter_next_tokens, draft_tokens, pre_ids,
    seq_lens_this_time, seq_lens_encoder, seq_lens_decoder, step_idx, cu_seqlens_q_output, stop_flags,
    not_need_stop, max_dec_len, end_ids, base_model_draft_tokens, max_seq_len, substep)`. Each slot that feeds
    tokens has one sample, in slot order, and the others are untouched. No token stops a slot. One step from
    `max_dec_len`, a decoding slot guesses -1 and does not advance, and a prefilling one makes no guess. The
    flag is false only if every slot feeds tokens and is stopped.
        cu_seqlens_q_output: any tensor. Not read.
        end_ids: any tensor. Not read.

    The form `first_rows`, of FastDeploy 2.5, takes `(inter_next_tokens, draft_tokens, pre_ids,
    seq_lens_this_time, seq_lens_encoder, seq_lens_decoder, step_idx, cu_seqlens_q_output, stop_flags,
    not_need_stop, max_dec_len, end_ids, base_model_draft_tokens, max_seq_len, substep)`. Each slot's first
    row is given as it is.
        cu_seqlens_q_output: int32 [>=B]. Each slot's first row.
    """
    return call_form("draft_model_update", arguments, keywords)


@op
def eagle_gather_hidden_states(
    input: Tensor,
    cu_seqlens_q: Tensor,
    seq_lens_this_time: Tensor,
    seq_lens_decoder: Tensor,
    seq_lens_encoder: Tensor,
    batch_id_per_token_output: Tensor,
    cu_seqlens_q_output: Tensor,
    real_output_token_num: Tensor,
) -> list[Tensor]:
    """Pack the last hidden state of each slot that feeds tokens, without waiting for the GPU.

    Slots own consecutive rows of `input`, `seq_lens_this_time` each. The rows past the count are zeros, and
    so is a row that `input` lacks.

    Args:
        input: float32, float16 or bfloat16 [T, H].
        cu_seqlens_q: any tensor. Not read.
        seq_lens_this_time: int32 [B].
        seq_lens_decoder: any tensor. Not read.
        seq_lens_encoder: any tensor. Not read.
        batch_id_per_token_output: any tensor. Not read.
        cu_seqlens_q_output: any tensor. Not read.
        real_output_token_num: any tensor. Not read.

    Returns:
        out: float32, float16 or bfloat16 [B, H].
        output_token_num: int32 [1]. The slots that feed tokens.
    """
    return entry_points().eagle_gather_hidden_states(
        input, cu_seqlens_q, seq_lens_this_time, seq_lens_decoder, seq_lens_encoder,
        batch_id_per_token_output, cu_seqlens_q_output, real_output_token_num,
    )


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
        input: float32, float16 or bfloat16 [T, H].
        seq_lens_this_time: int32 [B]. The draft model's.
        seq_lens_encoder: int32 [>=B]. The draft model's.
        seq_lens_decoder: any tensor. Not read.
        stop_flags: any tensor. Not read.
        accept_nums: int32 [>=B].
        base_model_seq_lens_this_time: int32 [N]. Slots past its end count as 0.
        base_model_seq_lens_encoder: any tensor. Not read.
        actual_draft_token_num: int. Not read.

    Returns:
        out: float32, float16 or bfloat16 [M, H].

    The form `padded`, of FastDeploy 2.6, takes the same arguments. It never waits for the GPU, and also
    returns how many rows it wrote.
        out: float32, float16 or bfloat16 [T, H]. Rows from `output_token_num` on are uninitialised.
        output_token_num: int32 [1].
    """
    return call_form("eagle_get_hidden_states", (
        input, seq_lens_this_time, seq_lens_encoder, seq_lens_decoder, stop_flags, accept_nums,
        base_model_seq_lens_this_time, base_model_seq_lens_encoder, actual_draft_token_num,
    ), {})


@overload
def eagle_get_self_hidden_states(
    input: Tensor,
    last_seq_lens_this_time: Tensor,
    seq_lens_this_time: Tensor,
    step_idx: Tensor,
) -> Tensor:
    ...
@overload
def eagle_get_self_hidden_states(
    input: Tensor,
    last_seq_lens_this_time: Tensor,
    seq_lens_this_time: Tensor,
    seq_lens_encoder: Tensor,
) -> list[Tensor]:
    ...
@op
@shown_as("""
    input last_seq_lens_this_time seq_lens_this_time step_idx
""")
def eagle_get_self_hidden_states(*arguments: Any, **keywords: Any) -> Any:
    """Select each running slot's last hidden state of the draft model, for its next substep.

    Slots own consecutive rows of `input`: `last_seq_lens_this_time` each, but one at `step_idx` 1, which
    stands for a prefill. A row that the slot or `input` lacks is filled with -1. Counting the M rows waits
    for the stream.

    Args:
        input: float32, float16 or bfloat16 [T, H]. From `rebuild_padding`.
        last_seq_lens_this_time: int32 [>=B]. From before `draft_model_update`.
        seq_lens_this_time: int32 [B]. From after it.
        step_idx: int64 [>=B]. From after it.

    Returns:
        out: float32, float16 or bfloat16 [M, H].

    The form `padded`, of FastDeploy 2.6, takes `(input, last_seq_lens_this_time, seq_lens_this_time,
    seq_lens_encoder)`. It never waits for the GPU, and also returns how many rows it wrote.
        seq_lens_encoder: int32 [>=B]. Above 0 for a slot that prefilled.
        out: float32, float16 or bfloat16 [T, H]. Rows from `output_token_num` on are uninitialised.
        output_token_num: int32 [1].
    """
    return call_form("eagle_get_self_hidden_states", arguments, keywords)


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
    """
    return entry_points().hybrid_mtp_ngram(
        input_ids, input_ids_len, pre_ids, step_idx, draft_token_num, draft_tokens, seq_lens_this_time,
        seq_lens_decoder, max_dec_len, max_ngram_size, min_ngram_size, max_draft_tokens,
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


@op
def naive_update_model_status(
    accept_tokens: Tensor,
    accept_num: Tensor,
    seq_lens_this_time: Tensor,
    next_tokens: Tensor,
    cu_seqlens_q_output: Tensor,
) -> None:
    """Accept each slot's sample, in a speculative step that has no guesses.

    A slot that feeds tokens gets the sample of its last row, and both its lengths become 1. Those of any
    other slot below B become 0.

    Args:
        accept_tokens: int64 [>=B, >=1], written in place. Column 0 gets the token.
        accept_num: int32 [>=B], written in place.
        seq_lens_this_time: int32 [B], written in place.
        next_tokens: int64 [R]. One for each row.
        cu_seqlens_q_output: int32 [>=B+1]. The running sum of rows, from 0.
    """
    return entry_points().naive_update_model_status(
        accept_tokens, accept_num, seq_lens_this_time, next_tokens, cu_seqlens_q_output,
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

    The form `token_ids_all`, of FastDeploy 2.6, takes `(input_ids, input_ids_len, token_ids_all, prompt_lens,
    step_idx, draft_token_num, draft_tokens, seq_lens_this_time, seq_lens_encoder, seq_lens_decoder,
    max_dec_len, max_ngram_size, max_draft_tokens)`. The history starts after the prompt. Its newest token is
    in column `step_idx - 1`, where `unified_update_model_status` puts it, unless column `step_idx` holds a
    token too. A slot whose `input_ids_len` is 0 has its prompt read from `token_ids_all`. The guesses end
    before a negative entry.
        token_ids_all: int64 [>=B, P]. The prompt, then the history, then -1.
        prompt_lens: int64 [>=B].
    """
    return call_form("ngram_match", arguments, keywords)


@overload
def reasoning_phase_token_constraint(
    logits: Tensor,
    pre_ids: Tensor,
    stop_flags: Tensor,
    seq_lens_this_time: Tensor,
    seq_lens_encoder: Tensor,
    step_idx: Tensor,
    allowed_tokens: Tensor,
    reasoning_status: Tensor,
    batch_id_per_token_output: Tensor,
    cu_seqlens_q_output: Tensor,
    enable_thinking: Tensor,
    think_end_id: int,
    line_break_id: int,
) -> None:
    ...
@overload
def reasoning_phase_token_constraint(
    logits: Tensor,
    token_ids_all: Tensor,
    prompt_lens: Tensor,
    stop_flags: Tensor,
    seq_lens_this_time: Tensor,
    seq_lens_encoder: Tensor,
    step_idx: Tensor,
    allowed_tokens: Tensor,
    reasoning_status: Tensor,
    batch_id_per_token_output: Tensor,
    cu_seqlens_q_output: Tensor,
    enable_thinking: Tensor,
    think_end_id: int,
    line_break_id: int,
) -> None:
    ...
@op
@shown_as("""
    logits pre_ids stop_flags seq_lens_this_time seq_lens_encoder step_idx allowed_tokens reasoning_status
    batch_id_per_token_output cu_seqlens_q_output enable_thinking think_end_id line_break_id
""")
def reasoning_phase_token_constraint(*arguments: Any, **keywords: Any) -> Any:
    """Follow each slot from its thinking to its reply, and allow only some tokens as the reply's first.

    The status goes from 0 to 1 when the end of thinking is among the last four tokens. It goes on to 2 when
    those are a line break, that end and two line breaks, and to 3 if the end leaves them first. A request
    that does not think starts at 2. After one step, 2 becomes 3. At 2, the logits of the slot's first row
    become -1e10, but for the allowed tokens.

    Args:
        logits: float32, float16 or bfloat16 [R, V], written in place.
        pre_ids: int64 [>=B, L]. Column `step_idx` has the newest token.
        stop_flags: bool [>=B]. A stopped slot keeps its status.
        seq_lens_this_time: int32 [B]. Only its size is read.
        seq_lens_encoder: int32 [>=B].
        step_idx: int64 [>=B].
        allowed_tokens: int64 [A]. Without any, the logits are kept.
        reasoning_status: int32 [>=B], written in place.
        batch_id_per_token_output: int32 [>=R]. Each row's slot.
        cu_seqlens_q_output: int32 [>=B]. Each slot's first row.
        enable_thinking: bool [>=B].
        think_end_id: int.
        line_break_id: int.

    The form `token_ids_all`, of FastDeploy 2.6, takes `(logits, token_ids_all, prompt_lens, stop_flags,
    seq_lens_this_time, seq_lens_encoder, step_idx, allowed_tokens, reasoning_status,
    batch_id_per_token_output, cu_seqlens_q_output, enable_thinking, think_end_id, line_break_id)`. Each
    slot's prompt comes before its output.
        token_ids_all: int64 [>=B, L]. Column `prompt_lens + step_idx` has the newest token.
        prompt_lens: int64 [>=B].
    """
    return call_form("reasoning_phase_token_constraint", arguments, keywords)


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
def speculate_get_accept_tokens_and_logits(
    token_ids: Tensor,
    target_logits: Tensor,
    logits: Tensor,
    cu_batch_token_offset: Tensor,
    cu_seqlens_q_output: Tensor,
    seq_lens_this_time: Tensor,
    seq_lens_encoder: Tensor,
    accept_num: Tensor,
    accept_tokens: Tensor,
) -> None:
    """Pack each slot's accepted tokens and their rows of logits, without waiting for the GPU.

    A count is limited to D. Tokens and rows that fall outside a tensor are skipped.

    Args:
        token_ids: int64 [M], written in place.
        target_logits: float32 [N, V], written in place.
        logits: float32 [R, V].
        cu_batch_token_offset: int32 [>=B+1], written in place. Becomes the running sum of `accept_num`, from
            0.
        cu_seqlens_q_output: int32 [>=B]. Each slot's first row.
        seq_lens_this_time: int32 [B]. Gives B; not read.
        seq_lens_encoder: any tensor. Not read.
        accept_num: int32 [>=B].
        accept_tokens: int64 [>=B, D].
    """
    return entry_points().speculate_get_accept_tokens_and_logits(
        token_ids, target_logits, logits, cu_batch_token_offset, cu_seqlens_q_output, seq_lens_this_time,
        seq_lens_encoder, accept_num, accept_tokens,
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
) -> Tensor:
    """Receive the oldest message of `speculate_save_output`.

    `x` gets the status word, the number of slots, 256 counts and 256 rows of 6 tokens. With no message, it
    starts with -2 and 0. Other Python threads run during a wait, and a signal ends it.

    Args:
        x: int64 [>=1794], on the CPU, written in place, returned.
        rank_id: int.
        wait_flag: bool.
        get_each_rank: bool. Without it, ranks above 0 do nothing.

    The form `wide_key`, of FastDeploy 2.5, 2.6, takes the same arguments. The queue has the wide key.
    """
    return call_form("speculate_get_output", (
        x, rank_id, wait_flag, get_each_rank,
    ), {})


@op
def speculate_get_output_dynamic(
    x: Tensor,
    rank_id: int,
    wait_flag: bool,
    msg_queue_id: int,
    get_each_rank: bool,
) -> Tensor:
    """`speculate_get_output` on a queue of the caller's choice.

    Args:
        x: int64 [>=1794], on the CPU, written in place, returned.
        rank_id: int.
        wait_flag: bool.
        msg_queue_id: int. INFERENCE_MSG_QUEUE_ID overrides it.
        get_each_rank: bool. Without it, ranks above 0 do nothing.

    The form `wide_key`, of FastDeploy 2.5, 2.6, takes the same arguments. The queue has the wide key.
    """
    return call_form("speculate_get_output_dynamic", (
        x, rank_id, wait_flag, msg_queue_id, get_each_rank,
    ), {})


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
        out_token_num: int32 or int64 [1], on the CPU or GPU. R, at most `B * max_seq_len`. Reading it from a
            GPU waits for the stream.
        seq_lens_output: int32 [B].
        max_seq_len: int.

    Returns:
        output_padding_offset: int32 [R]. Row r belongs to slot `(r + offset[r]) // max_seq_len`.
        output_cum_offsets: int32 [B]. Slot b's first row is `b * max_seq_len - offset[b]`.
    """
    return entry_points().speculate_get_output_padding_offset(
        output_cum_offsets_tmp, out_token_num, seq_lens_output, max_seq_len,
    )


@op
def speculate_get_output_topk(
    output_tokens: Tensor,
    output_scores: Tensor,
    output_ranks: Tensor,
    real_k: int,
    rank_id: int,
    wait_flag: bool,
) -> list[Tensor]:
    """Receive the oldest message of `speculate_save_output_topk`.

    `output_tokens` gets the status word, the sender's flag, the number of slots, 512 counts, and for each
    slot 6 rows of 21 ids. Rows past a slot's count are left alone. With no message, it starts with -2, 0 and
    0. Other Python threads run during a wait, and a signal ends it.

    Args:
        output_tokens: int64 [>=65027], on the CPU, written in place, returned.
        output_scores: float32 [>=64512], on the CPU, written in place, returned. 6 rows of 21 for each slot.
        output_ranks: int64 [>=3072], on the CPU, written in place, returned. 6 for each slot.
        real_k: int. Only the first real_k + 1 columns of a row are written.
        rank_id: int. Not read.
        wait_flag: bool.

    The form `wide_key`, of FastDeploy 2.5, takes the same arguments. The queue has the wide key.

    The form `stated_columns`, of FastDeploy 2.6, takes the same arguments. The queue has the wide key, and
    `real_k` is not read. The sender's C columns are written, and the flag's word has 256 C added.
    """
    return call_form("speculate_get_output_topk", (
        output_tokens, output_scores, output_ranks, real_k, rank_id, wait_flag,
    ), {})


@op
def speculate_get_padding_offset(
    input_ids: Tensor,
    draft_tokens: Tensor,
    cum_offsets: Tensor,
    token_num: Tensor,
    seq_len: Tensor,
    seq_lens_encoder: Tensor,
) -> list[Tensor]:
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
    """
    return entry_points().speculate_get_padding_offset(
        input_ids, draft_tokens, cum_offsets, token_num, seq_len, seq_lens_encoder,
    )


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


@op
def speculate_limit_thinking_content_length(
    next_tokens: Tensor,
    max_think_lens: Tensor,
    max_reply_lens: Tensor,
    step_idx: Tensor,
    limit_status: Tensor,
    accept_num: Tensor,
    stop_flags: Tensor,
    eos_token_ids: Tensor,
    inject_token_ids: Tensor,
    think_end_id: int,
    splitwise_role_is_decode: bool,
) -> None:
    """`limit_thinking_content_length` for each slot's run of accepted tokens.

    Token j of n is at step `step_idx - n + j`. The first token that is replaced ends the run, and the number
    dropped is subtracted from `accept_num` and `step_idx`.

    Args:
        next_tokens: int64 [B, D], written in place. `accept_tokens`.
        max_think_lens: int32 [>=B]. Negative for no limit.
        max_reply_lens: int32 [>=B], written in place. Negative for no limit. It grows by 2 if the model ends
            its own thinking.
        step_idx: int64 [>=B], written in place.
        limit_status: int32 [>=B], written in place. 0 thinking, 1 to I injecting, I + 1 done, and I + 2 + c
            after c tokens of the reply.
        accept_num: int32 [>=B], written in place.
        stop_flags: bool [>=B].
        eos_token_ids: int64 [E].
        inject_token_ids: int64 [I].
        think_end_id: int.
        splitwise_role_is_decode: bool. A thinking limit of 0 starts at the second injected token.

    The form `before_update`, of FastDeploy 2.6, takes the same arguments. Token j is at step `step_idx + j`,
    and `step_idx` is only read.
    """
    return call_form("speculate_limit_thinking_content_length", (
        next_tokens, max_think_lens, max_reply_lens, step_idx, limit_status, accept_num, stop_flags,
        eos_token_ids, inject_token_ids, think_end_id, splitwise_role_is_decode,
    ), {})


@op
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
    """
    return entry_points().speculate_limit_thinking_content_length_v1(
        next_tokens, max_think_lens, step_idx, limit_think_status, accept_num, seq_lens_decoder, stop_flags,
        eos_token_ids, think_end_id,
    )


@op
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
    """
    return entry_points().speculate_limit_thinking_content_length_v2(
        next_tokens, max_think_lens, step_idx, limit_think_status, accept_num, seq_lens_decoder, stop_flags,
        think_end_id, line_break_id,
    )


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

    T may exceed the sum of `seq_len`, as in a graph that is padded to B * D tokens. Positions that no slot
    covers hold token 2 and slot -1, and such rows hold slot -1.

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
        accept_tokens: int64 [B, D], on the CPU or GPU.
        accept_num: int32 [>=B], on the CPU or GPU.
        not_need_stop: bool [1], on the CPU or GPU.
        seq_lens_decoder: int32 [>=B], on the CPU or GPU.
        prompt_lens: int64 [>=B], on the CPU or GPU.
        rank_id: int.
        save_each_rank: bool. Without it, ranks above 0 do nothing.
        skip_prefill: bool. A slot with more of its prompt to come reports no tokens.

    The form `preempted`, of FastDeploy 2.5, takes `(accept_tokens, accept_num, not_need_stop,
    seq_lens_decoder, prompt_lens, preempted_idx, rank_id, save_each_rank, skip_prefill)`. The queue has the
    wide key.
        preempted_idx: int32 [>=B], on the CPU or GPU. A slot with 1 here reports -9.

    The form `first_rank`, of FastDeploy 2.6, takes `(accept_tokens, accept_num, not_need_stop,
    seq_lens_decoder, prompt_lens, preempted_idx, rank_id, save_each_rank, skip_prefill)`. The queue has the
    wide key, and ranks above 0 do nothing.
        preempted_idx: int32 [>=B], on the CPU or GPU. A slot with 1 here reports -9.
        save_each_rank: bool. Not read.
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
) -> Tensor:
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
) -> Tensor:
    ...
@op
@shown_as("""
    accept_tokens accept_num not_need_stop seq_lens_decoder prompt_lens rank_id msg_queue_id save_each_rank
    skip_prefill
""")
def speculate_save_output_dynamic(*arguments: Any, **keywords: Any) -> Any:
    """`speculate_save_output` on a queue of the caller's choice.

    Args:
        accept_tokens: int64 [B, D], on the CPU or GPU, returned.
        accept_num: int32 [>=B], on the CPU or GPU.
        not_need_stop: bool [1], on the CPU or GPU.
        seq_lens_decoder: int32 [>=B], on the CPU or GPU.
        prompt_lens: int64 [>=B], on the CPU or GPU.
        rank_id: int.
        msg_queue_id: int. INFERENCE_MSG_QUEUE_ID overrides it.
        save_each_rank: bool. Without it, ranks above 0 do nothing.
        skip_prefill: bool. A slot with more of its prompt to come reports no tokens.

    The form `preempted`, of FastDeploy 2.5, takes `(accept_tokens, accept_num, not_need_stop,
    seq_lens_decoder, prompt_lens, preempted_idx, rank_id, msg_queue_id, save_each_rank, skip_prefill)`. The
    queue has the wide key.
        preempted_idx: int32 [>=B], on the CPU or GPU. A slot with 1 here reports -9.

    The form `first_rank`, of FastDeploy 2.6, takes `(accept_tokens, accept_num, not_need_stop,
    seq_lens_decoder, prompt_lens, preempted_idx, rank_id, msg_queue_id, save_each_rank, skip_prefill)`. The
    queue has the wide key, and ranks above 0 do nothing.
        preempted_idx: int32 [>=B], on the CPU or GPU. A slot with 1 here reports -9.
        save_each_rank: bool. Not read.
    """
    return call_form("speculate_save_output_dynamic", arguments, keywords)


@overload
def speculate_save_output_topk(
    sampled_token_ids: Tensor,
    logprob_token_ids: Tensor,
    logprob_scores: Tensor,
    logprob_ranks: Tensor,
    token_num_per_batch: Tensor,
    cu_batch_token_offset: Tensor,
    not_need_stop: Tensor,
    message_flag: int,
    rank_id: int,
) -> None:
    ...
@overload
def speculate_save_output_topk(
    sampled_token_ids: Tensor,
    logprob_token_ids: Tensor,
    logprob_scores: Tensor,
    logprob_ranks: Tensor,
    token_num_per_batch: Tensor,
    cu_batch_token_offset: Tensor,
    not_need_stop: Tensor,
    seq_lens_decoder: Tensor,
    prompt_lens: Tensor,
    message_flag: int,
    rank_id: int,
    save_each_rank: bool,
) -> None:
    ...
@overload
def speculate_save_output_topk(
    sampled_token_ids: Tensor,
    logprob_token_ids: Tensor,
    logprob_scores: Tensor,
    logprob_ranks: Tensor,
    token_num_per_batch: Tensor,
    cu_batch_token_offset: Tensor,
    not_need_stop: Tensor,
    seq_lens_decoder: Tensor,
    prompt_lens: Tensor,
    preempted_idx: Tensor,
    message_flag: int,
    rank_id: int,
    save_each_rank: bool,
) -> None:
    ...
@op
@shown_as("""
    sampled_token_ids logprob_token_ids logprob_scores logprob_ranks token_num_per_batch cu_batch_token_offset
    not_need_stop message_flag rank_id
""")
def speculate_save_output_topk(*arguments: Any, **keywords: Any) -> Any:
    """Send each slot's tokens and their logprobs, through the queue that `speculate_get_output_topk` reads.

    A message holds at most 512 slots of 6 tokens with 21 columns. Columns past C, and rows that do not exist,
    get the id -1 and the score 0.

    Args:
        sampled_token_ids: int64 [T], on the CPU or GPU. The token of each row of logprobs.
        logprob_token_ids: int64 [R, C], on the CPU or GPU. The token is sent in place of column 0.
        logprob_scores: float32 [R, C], on the CPU or GPU.
        logprob_ranks: int64 [>=R], on the CPU or GPU.
        token_num_per_batch: int32 [B], on the CPU or GPU.
        cu_batch_token_offset: int32 [N], on the CPU or GPU. Each slot's first row.
        not_need_stop: bool [1], on the CPU or GPU.
        message_flag: int. 3 for the model's tokens, and 4 for the draft model's.
        rank_id: int. Ranks above 0 do nothing.

    The form `token_rows`, of FastDeploy 2.4, takes `(sampled_token_ids, logprob_token_ids, logprob_scores,
    logprob_ranks, token_num_per_batch, cu_batch_token_offset, not_need_stop, seq_lens_decoder, prompt_lens,
    message_flag, rank_id, save_each_rank)`. A slot with more of its prompt to come reports no tokens.
        sampled_token_ids: int64 [S?, D], on the CPU or GPU. A row for each slot, or with one axis the token
            of each row of logprobs.
        seq_lens_decoder: int32 [>=B], on the CPU or GPU.
        prompt_lens: int64 [>=B], on the CPU or GPU.
        rank_id: int.
        save_each_rank: bool. Without it, ranks above 0 do nothing.

    The form `preempted`, of FastDeploy 2.5, takes `(sampled_token_ids, logprob_token_ids, logprob_scores,
    logprob_ranks, token_num_per_batch, cu_batch_token_offset, not_need_stop, seq_lens_decoder, prompt_lens,
    preempted_idx, message_flag, rank_id, save_each_rank)`. It is `token_rows` on the queue with the wide key.
        sampled_token_ids: int64 [S?, D], on the CPU or GPU. A row for each slot, or with one axis the token
            of each row of logprobs.
        seq_lens_decoder: int32 [>=B], on the CPU or GPU.
        prompt_lens: int64 [>=B], on the CPU or GPU.
        preempted_idx: int32 [>=B], on the CPU or GPU. A slot with 1 here reports -9.
        rank_id: int.
        save_each_rank: bool. Without it, ranks above 0 do nothing.

    The form `stated_columns`, of FastDeploy 2.6, takes `(sampled_token_ids, logprob_token_ids,
    logprob_scores, logprob_ranks, token_num_per_batch, cu_batch_token_offset, not_need_stop,
    seq_lens_decoder, prompt_lens, preempted_idx, message_flag, rank_id, save_each_rank)`. It is `preempted`,
    but the message states C, and ranks above 0 do nothing.
        sampled_token_ids: int64 [S?, D], on the CPU or GPU. A row for each slot, or with one axis the token
            of each row of logprobs.
        seq_lens_decoder: int32 [>=B], on the CPU or GPU.
        prompt_lens: int64 [>=B], on the CPU or GPU.
        preempted_idx: int32 [>=B], on the CPU or GPU. A slot with 1 here reports -9.
        rank_id: int.
        save_each_rank: bool. Not read.
    """
    return call_form("speculate_save_output_topk", arguments, keywords)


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

    The form `no_stop_nums`, of FastDeploy 2.5, 2.6, takes `(draft_tokens, block_tables, stop_flags,
    prompt_lens, seq_lens_this_time, seq_lens_encoder, seq_lens_decoder, step_seq_lens_decoder,
    step_draft_tokens, step_seq_lens_this_time, accept_num, accept_tokens, is_block_step, not_need_stop,
    block_size, max_draft_tokens)`. The threshold is the length of `stop_flags`.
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
@overload
def speculate_set_stop_value_multi_seqs(
    accept_tokens: Tensor,
    accept_num: Tensor,
    token_ids_all: Tensor,
    prompt_lens: Tensor,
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

    The form `min_tokens`, of FastDeploy 2.5, takes `(accept_tokens, accept_num, pre_ids, step_idx,
    stop_flags, seq_lens, stop_seqs, stop_seqs_len, end_ids, min_tokens)`. A slot with `step_idx < min_tokens`
    is skipped.
        min_tokens: int64 [>=B].

    The form `token_ids_all`, of FastDeploy 2.6, takes `(accept_tokens, accept_num, token_ids_all,
    prompt_lens, step_idx, stop_flags, seq_lens, stop_seqs, stop_seqs_len, end_ids, min_tokens)`. The history
    is the `step_idx` entries after the prompt, and the run is not counted yet. A slot with `step_idx +
    accept_num < min_tokens` is skipped. The stop flag is left to `unified_update_model_status`.
        token_ids_all: int64 [>=B, P]. The prompt, then the output.
        prompt_lens: int64 [>=B].
        step_idx: int64 [>=B]. Without the run.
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

    The form `token_ids_all`, of FastDeploy 2.6, takes `(token_ids_all, prompt_lens, accept_tokens,
    accept_num, stop_flags, seq_lens_this_time, seq_lens_encoder, seq_lens_decoder, step_idx)`. The columns
    move right by the prompt's length.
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
    """Advance every slot that is not parked past its prefill or, unless it has stopped, its accepted tokens.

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

    The form `no_rollback`, of FastDeploy 2.3, takes `(seq_lens_encoder, seq_lens_decoder, not_need_stop,
    draft_tokens, actual_draft_token_nums, accept_tokens, accept_num, stop_flags, seq_lens_this_time,
    is_block_step, stop_nums)`. A stopped slot advances past its accepted tokens too.

    The form `no_stop_nums`, of FastDeploy 2.5, 2.6, takes `(seq_lens_encoder, seq_lens_decoder,
    not_need_stop, draft_tokens, actual_draft_token_nums, accept_tokens, accept_num, stop_flags,
    seq_lens_this_time, is_block_step, mask_rollback)`. The threshold is the length of `stop_flags`.
    """
    return call_form("speculate_update", arguments, keywords)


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

    The form `no_samples`, of FastDeploy 2.3, takes `(accept_tokens, accept_num, step_idx, stop_flags,
    seq_lens_encoder, seq_lens_decoder, draft_tokens, seq_lens_this_time, verify_tokens, verify_scores,
    max_dec_len, end_tokens, is_block_step, output_cum_offsets, actual_candidate_len, actual_draft_token_nums,
    topp, max_seq_len, verify_window, enable_topp, benchmark_mode, accept_all_drafts)`. There is no target
    sampling.

    The form `first_rows`, of FastDeploy 2.5, 2.6, takes `(sampled_token_ids, accept_tokens, accept_num,
    step_idx, stop_flags, seq_lens_encoder, seq_lens_decoder, draft_tokens, seq_lens_this_time, verify_tokens,
    verify_scores, max_dec_len, end_tokens, is_block_step, cu_seqlens_q_output, actual_candidate_len,
    actual_draft_token_nums, topp, reasoning_status, max_seq_len, verify_window, enable_topp, benchmark_mode,
    accept_all_drafts)`. A slot can refuse all its guesses, and each slot's first row is given as it is.
        cu_seqlens_q_output: int32 [>=B]. Each slot's first row.
        reasoning_status: int32 [>=B]. 1 refuses all of the slot's guesses.
    """
    return call_form("speculate_verify", arguments, keywords)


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

    The form `slot_ids`, of FastDeploy 2.5, 2.6, takes `(probs, top_p, batch_id_per_token_output,
    candidates_len, max_seq_len)`. Each row names its slot.
        batch_id_per_token_output: int32 [>=R]. A row with a negative entry gets no candidates. One past the S
            slots counts as the last.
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

    Strategy 0 is that op's default mode with a drawn token and without a window. Strategies 1 and 2 accept
    and add `target_tokens`. An end token at the length limit is kept. Stopped and parked slots, and those
    past B, get length 0.

    Args:
        step_output_ids: int64 [>=B, >=1], written in place. Its width limits a slot's run. The rest of every
            row becomes -1.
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
        verify_window: int. Not read.
        verify_strategy: int. 0 top-p, 1 greedy, 2 target match.
        reject_all: bool.
        accept_all: bool. A guessed end token then becomes token 5.
    """
    return entry_points().verify_draft_tokens(
        step_output_ids, step_output_len, step_input_ids, target_tokens, candidate_ids, candidate_scores,
        candidate_lens, topp, stop_flags, seq_lens_encoder, seq_lens_this_time, end_tokens, is_block_step,
        cu_seqlens_q_output, reasoning_status, max_dec_len, step_idx, max_seq_len, verify_window,
        verify_strategy, reject_all, accept_all,
    )
