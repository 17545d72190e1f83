"""The ops of custom_ops/step. scripts/generate_api.py writes this file from their declarations."""

# fmt: off
from typing import Any, overload

from paddle import Tensor

from fastdeploy_ops._dispatch import entry_points, op
from fastdeploy_ops._forms import call_form, shown_as


@op
def append_step_tokens(
    history: Tensor,
    history_lens: Tensor,
    accept_tokens: Tensor,
    invalid: Tensor | None = None,
) -> None:
    """Write the tokens from `verify_tokens` after each slot's history, as far as its row has room.

    Args:
        history: int64 [>=B, P], written in place.
        history_lens: int64 [>=B].
        accept_tokens: int64 [B, D], written in place. Negative ones are skipped.
        invalid: bool [>=B], or None. Once they are appended, a marked slot's `accept_tokens` become -1.
    """
    return entry_points().append_step_tokens(
        history, history_lens, accept_tokens, invalid,
    )


@op
def gather_step_tokens(
    history: Tensor,
    history_lens: Tensor,
    draft_tokens: Tensor,
    cu_seqlens_q: Tensor,
    first_columns: Tensor,
    position_shifts: Tensor,
    rows: int,
) -> list[Tensor]:
    """Pack a run of each slot's tokens. A run that passes the history's end goes on with the guesses.

    Args:
        history: int64 [>=B, P]. The prompt, then the output.
        history_lens: int64 [>=B].
        draft_tokens: int64 [>=B, D]. The guesses come after column 0.
        cu_seqlens_q: int32 [B+1]. Each slot's first row, then the end of the last.
        first_columns: int64 [>=B]. Where each run starts.
        position_shifts: int64 [>=B]. Added to a token's column.
        rows: int T.

    Returns:
        tokens: int64 [T]. -1 in padding rows, and past a row's width.
        positions: int64 [T]. 0 in padding rows.
    """
    return entry_points().gather_step_tokens(
        history, history_lens, draft_tokens, cu_seqlens_q, first_columns, position_shifts, rows,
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

    The form `wide_key`, of FastDeploy 2.5, 2.6, takes the same arguments. The queue has the wide key.
    """
    return call_form("get_output", (
        x, rank_id, wait_flag,
    ), {})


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

    The form `wide_key`, of FastDeploy 2.5, 2.6, takes the same arguments. The queue has the wide key.
    """
    return call_form("get_output_dynamic", (
        x, rank_id, wait_flag, msg_queue_id,
    ), {})


@op
def get_output_ep(
    x: Tensor,
    rank_id: int,
    wait_flag: bool,
) -> Tensor:
    """`get_output` on every rank.

    Args:
        x: int64 [>=514], on the CPU, written in place, returned.
        rank_id: int. Not read.
        wait_flag: bool.

    The form `wide_key`, of FastDeploy 2.5, 2.6, takes the same arguments. The queue has the wide key.
    """
    return call_form("get_output_ep", (
        x, rank_id, wait_flag,
    ), {})


@op
def get_output_ep_dynamic(
    x: Tensor,
    rank_id: int,
    wait_flag: bool,
    msg_queue_id: int,
) -> Tensor:
    """`get_output_ep` on a queue of the caller's choice.

    Args:
        x: int64 [>=514], on the CPU, written in place, returned.
        rank_id: int. Not read.
        wait_flag: bool.
        msg_queue_id: int. INFERENCE_MSG_QUEUE_ID overrides it.

    The form `wide_key`, of FastDeploy 2.5, 2.6, takes the same arguments. The queue has the wide key.
    """
    return call_form("get_output_ep_dynamic", (
        x, rank_id, wait_flag, msg_queue_id,
    ), {})


@op
def get_output_topk(
    x: Tensor,
    scores: Tensor,
    ranks: Tensor,
    k: int,
    rank_id: int,
    wait_flag: bool,
) -> list[Tensor]:
    """Receive the oldest message of `save_output_topk`, or of `save_output` with empty logprobs.

    `x` gets the status word, the number of slots and a row of 21 ids for each. With no message, it starts
    with -2 and 0. Other Python threads run during a wait, and a signal ends it.

    Args:
        x: int64 [>=10754], on the CPU, written in place, returned.
        scores: float32 [>=10752], on the CPU, written in place, returned. A row of 21 for each slot.
        ranks: int64 [>=512], on the CPU, written in place, returned.
        k: int. Only the first k + 1 columns of a row are written.
        rank_id: int. Not read.
        wait_flag: bool.

    The form `wide_key`, of FastDeploy 2.5, takes the same arguments. The queue has the wide key.

    The form `stated_columns`, of FastDeploy 2.6, takes the same arguments. The queue has the wide key, and
    `k` is not read. Rows have the sender's C columns, and `x[1]` is the number of slots plus 65,536 C.
    """
    return call_form("get_output_topk", (
        x, scores, ranks, k, rank_id, wait_flag,
    ), {})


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

    The form `no_cum_offsets`, of FastDeploy 2.4, takes `(input_ids, token_num, seq_len)`. The results are the
    same.

    The form `sync_free`, of FastDeploy 2.5, 2.6, takes `(input_ids, seq_len, draft_tokens, seq_lens_encoder,
    cpu_token_num)`. It never waits for the GPU. Positions past the sum of the lengths hold token 2 and slot
    -1.
        draft_tokens: int64 [>=B, D], or None. The tokens of slots that are not prefilling.
        seq_lens_encoder: int32 [>=B], or None.
        cpu_token_num: int T.
    """
    return call_form("get_padding_offset", arguments, keywords)


@op
def get_position_ids(
    seq_lens_encoder: Tensor,
    seq_lens_decoder: Tensor,
    seq_lens_this_time: Tensor,
    position_ids: Tensor,
) -> None:
    """Give only the positions of `get_position_ids_and_slot_mapping`.

    Args:
        seq_lens_encoder: any tensor. Not read.
        seq_lens_decoder: int32 [>=B].
        seq_lens_this_time: int32 [B].
        position_ids: int32 [T], written in place.
    """
    return entry_points().get_position_ids(
        seq_lens_encoder, seq_lens_decoder, seq_lens_this_time, position_ids,
    )


@op
def get_position_ids_and_mask_encoder_batch(
    seq_lens_encoder: Tensor,
    seq_lens_decoder: Tensor,
    seq_lens_this_time: Tensor,
    position_ids: Tensor,
    mask_encoder_batch: Tensor,
) -> None:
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
    """
    return entry_points().get_position_ids_and_mask_encoder_batch(
        seq_lens_encoder, seq_lens_decoder, seq_lens_this_time, position_ids, mask_encoder_batch,
    )


@op
def get_position_ids_and_slot_mapping(
    seq_lens_encoder: Tensor,
    seq_lens_decoder: Tensor,
    seq_lens_this_time: Tensor,
    batch_id_per_token: Tensor,
    block_tables: Tensor,
    position_ids: Tensor,
    slot_mapping: Tensor,
    block_size: int,
) -> None:
    """Give each token of a packed batch its position, and its row in the cache: its block times `block_size`,
    plus its offset.

    A token without a block has the block -1. Entries past the last token are kept.

    Args:
        seq_lens_encoder: any tensor. Not read.
        seq_lens_decoder: int32 [>=B]. The position of each slot's first token.
        seq_lens_this_time: int32 [B].
        batch_id_per_token: int32 [U]. Each token's row of `block_tables`.
        block_tables: int32 [>=B, W].
        position_ids: int64 [T], written in place.
        slot_mapping: int64 [>=T], written in place.
        block_size: int.
    """
    return entry_points().get_position_ids_and_slot_mapping(
        seq_lens_encoder, seq_lens_decoder, seq_lens_this_time, batch_id_per_token, block_tables,
        position_ids, slot_mapping, block_size,
    )


@op
def limit_thinking_content_length(
    next_tokens: Tensor,
    max_think_lens: Tensor,
    max_reply_lens: Tensor,
    step_idx: Tensor,
    limit_status: Tensor,
    stop_flags: Tensor,
    eos_token_ids: Tensor,
    inject_token_ids: Tensor,
    think_end_id: int,
    splitwise_role_is_decode: bool,
) -> None:
    """End a slot's thinking with `inject_token_ids`, and its reply with an end token, at their limits.

    The injection replaces one sample in each step. It starts at the step that equals `max_think_lens`, at
    once if that is 0, or at an end token that is sampled while thinking. After `max_reply_lens` more tokens,
    each sample becomes `eos_token_ids[0]`. A slot that is stopped, or has neither limit, is untouched.

    Args:
        next_tokens: int64 [B], written in place. This step's samples.
        max_think_lens: int32 [>=B]. Negative for no limit.
        max_reply_lens: int32 [>=B], written in place. Negative for no limit. It grows by 2 if the model ends
            its own thinking.
        step_idx: int64 [>=B]. Before this step's increment.
        limit_status: int32 [>=B], written in place. 0 thinking, 1 to I injecting, I + 1 done, and I + 2 + c
            after c tokens of the reply.
        stop_flags: bool [>=B].
        eos_token_ids: int64 [E].
        inject_token_ids: int64 [I].
        think_end_id: int.
        splitwise_role_is_decode: bool. A thinking limit of 0 starts at the second injected token.
    """
    return entry_points().limit_thinking_content_length(
        next_tokens, max_think_lens, max_reply_lens, step_idx, limit_status, stop_flags, eos_token_ids,
        inject_token_ids, think_end_id, splitwise_role_is_decode,
    )


@op
def limit_thinking_content_length_v1(
    next_tokens: Tensor,
    max_think_lens: Tensor,
    step_idx: Tensor,
    limit_think_status: Tensor,
    stop_flags: Tensor,
    eos_token_ids: Tensor,
    think_end_id: int,
) -> None:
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
    """
    return entry_points().limit_thinking_content_length_v1(
        next_tokens, max_think_lens, step_idx, limit_think_status, stop_flags, eos_token_ids, think_end_id,
    )


@op
def limit_thinking_content_length_v2(
    next_tokens: Tensor,
    max_think_lens: Tensor,
    step_idx: Tensor,
    limit_think_status: Tensor,
    stop_flags: Tensor,
    think_end_id: int,
    line_break_id: int,
) -> None:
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
    """
    return entry_points().limit_thinking_content_length_v2(
        next_tokens, max_think_lens, step_idx, limit_think_status, stop_flags, think_end_id, line_break_id,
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
    batch_id_per_token_output: Tensor | None,
    cu_seqlens_q_output: Tensor | None,
    first_token_out: Tensor | None,
    enable_logprob: bool,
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

    The form `no_first_token`, of FastDeploy 2.4, takes the same arguments. It does not write
    `first_token_out`.
        first_token_out: any tensor, or None. Not read.
        enable_logprob: bool. Not read.

    The form `slot_ids`, of FastDeploy 2.5, 2.6, takes `(tmp_out, cu_seqlens_q, seq_len_this_time,
    seq_lens_decoder, seq_lens_encoder, batch_id_per_token_output, cu_seqlens_q_output, first_token_out,
    enable_logprob)`. In addition, each row names its slot, so it never waits for the GPU.
        batch_id_per_token_output: int32 [N], or None. Each row's slot. It gives R.
        cu_seqlens_q_output: int32 [>=B], or None. Each slot's first row.
        first_token_out: any tensor, or None. Not read.
        enable_logprob: bool. Not read.
    """
    return call_form("rebuild_padding", arguments, keywords)


@op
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
    """
    return entry_points().recover_decode_task(
        stop_flags, seq_lens_this_time, seq_lens_encoder, seq_lens_decoder, step_seq_lens_decoder,
        block_tables, is_block_step, draft_tokens, step_draft_tokens, step_seq_lens_this_time, block_size,
        max_draft_tokens,
    )


@overload
def save_output(
    x: Tensor,
    not_need_stop: Tensor,
    rank_id: int,
    save_each_rank: bool,
) -> None:
    ...
@overload
def save_output(
    x: Tensor,
    not_need_stop: Tensor,
    preempted_idx: Tensor,
    rank_id: int,
    save_each_rank: bool,
) -> None:
    ...
@op
@shown_as("""
    x not_need_stop rank_id save_each_rank
""")
def save_output(*arguments: Any, **keywords: Any) -> Any:
    """Send this step's tokens to the engine process, through the System V queue that `get_output` reads.

    It waits while the queue is full. A message holds at most 512 slots.

    Args:
        x: int64 [B]. A token for each slot, or -1.
        not_need_stop: bool [1], on the CPU or GPU.
        rank_id: int. Ranks above 0 do nothing.
        save_each_rank: bool. Not read.

    The form `preempted`, of FastDeploy 2.5, 2.6, takes `(x, not_need_stop, preempted_idx, rank_id,
    save_each_rank)`. The queue has the wide key.
        preempted_idx: int32 [>=B], on the CPU or GPU. A slot with 1 here reports -9.
    """
    return call_form("save_output", arguments, keywords)


@overload
def save_output_dynamic(
    x: Tensor,
    not_need_stop: Tensor,
    rank_id: int,
    msg_queue_id: int,
    save_each_rank: bool,
) -> Tensor:
    ...
@overload
def save_output_dynamic(
    x: Tensor,
    not_need_stop: Tensor,
    preempted_idx: Tensor,
    rank_id: int,
    msg_queue_id: int,
    save_each_rank: bool,
) -> Tensor:
    ...
@op
@shown_as("""
    x not_need_stop rank_id msg_queue_id save_each_rank
""")
def save_output_dynamic(*arguments: Any, **keywords: Any) -> Any:
    """`save_output` on a queue of the caller's choice.

    Args:
        x: int64 [B], returned. A token for each slot, or -1.
        not_need_stop: bool [1], on the CPU or GPU.
        rank_id: int. Ranks above 0 do nothing.
        msg_queue_id: int. INFERENCE_MSG_QUEUE_ID overrides it.
        save_each_rank: bool. Not read.

    The form `preempted`, of FastDeploy 2.5, 2.6, takes `(x, not_need_stop, preempted_idx, rank_id,
    msg_queue_id, save_each_rank)`. The queue has the wide key.
        preempted_idx: int32 [>=B], on the CPU or GPU. A slot with 1 here reports -9.
    """
    return call_form("save_output_dynamic", arguments, keywords)


@overload
def save_output_topk(
    x: Tensor,
    topk_ids: Tensor,
    logprob_scores: Tensor,
    ranks: Tensor,
    not_need_stop: Tensor,
    rank_id: int,
) -> Tensor:
    ...
@overload
def save_output_topk(
    x: Tensor,
    topk_ids: Tensor,
    logprob_scores: Tensor,
    ranks: Tensor,
    not_need_stop: Tensor,
    preempted_idx: Tensor,
    rank_id: int,
) -> Tensor:
    ...
@op
@shown_as("""
    x topk_ids logprob_scores ranks not_need_stop rank_id
""")
def save_output_topk(*arguments: Any, **keywords: Any) -> Any:
    """Send this step's tokens and their logprobs, through the queue that `get_output_topk` reads.

    A message holds at most 512 slots of 21 columns. Columns past C, and slots past R, get the id -1 and the
    score 0.

    Args:
        x: int64 [B], on the CPU or GPU, returned. A token for each slot, or -1.
        topk_ids: int64 [R, C], on the CPU or GPU. The slot's token is sent in place of column 0.
        logprob_scores: float32 [R, C], on the CPU or GPU.
        ranks: int64 [>=R], on the CPU or GPU. The rank of each slot's token.
        not_need_stop: bool [1], on the CPU or GPU.
        rank_id: int. Ranks above 0 do nothing.

    The form `preempted`, of FastDeploy 2.5, takes `(x, topk_ids, logprob_scores, ranks, not_need_stop,
    preempted_idx, rank_id)`. The queue has the wide key.
        preempted_idx: int32 [>=B], on the CPU or GPU. A slot with 1 here reports -9.

    The form `stated_columns`, of FastDeploy 2.6, takes `(x, topk_ids, logprob_scores, ranks, not_need_stop,
    preempted_idx, rank_id)`. The queue has the wide key, and the message states C and has rows of that
    length.
        preempted_idx: int32 [>=B], on the CPU or GPU. A slot with 1 here reports -9.
    """
    return call_form("save_output_topk", arguments, keywords)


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
    pre_ids: Tensor,
    step_idx: Tensor,
    stop_seqs: Tensor,
    stop_seqs_len: Tensor,
    min_tokens: Tensor,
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

    Their token becomes `end_ids[0]`, as does that of a slot that was stopped in this step. An idle slot,
    which is stopped and has length 0, reports -1, matches nothing and keeps its `next_tokens`. If
    PREFILL_NODE_ONE_STEP_STOP starts with 1, every slot stops and keeps its token.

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

    The form `min_tokens`, of FastDeploy 2.5, takes `(topk_ids, stop_flags, seq_lens, end_ids, next_tokens,
    pre_ids, step_idx, stop_seqs, stop_seqs_len, min_tokens, beam_search)`. Nothing stops a slot while
    `step_idx < min_tokens`.
        min_tokens: int64 [>=B].

    The form `token_ids_all`, of FastDeploy 2.6, takes `(topk_ids, stop_flags, seq_lens, end_ids, next_tokens,
    token_ids_all, prompt_lens, step_idx, stop_seqs, stop_seqs_len, min_tokens, beam_search)`. The history
    starts after the prompt, and nothing stops a slot before `min_tokens`.
        token_ids_all: int64 [>=B, P]. The prompt, then the output.
        prompt_lens: int64 [>=B].
        min_tokens: int64 [>=B].
    """
    return call_form("set_stop_value_multi_ends", arguments, keywords)


@overload
def set_value_by_flags_and_idx(
    pre_ids_all: Tensor,
    input_ids: Tensor,
    seq_lens_this_time: Tensor,
    seq_lens_encoder: Tensor,
    seq_lens_decoder: Tensor,
    step_idx: Tensor,
    stop_flags: Tensor,
) -> None:
    ...
@overload
def set_value_by_flags_and_idx(
    token_ids_all: Tensor,
    input_ids: Tensor,
    seq_lens_this_time: Tensor,
    seq_lens_encoder: Tensor,
    seq_lens_decoder: Tensor,
    prompt_lens: Tensor,
    step_idx: Tensor,
    stop_flags: Tensor,
) -> None:
    ...
@op
@shown_as("""
    pre_ids_all input_ids seq_lens_this_time seq_lens_encoder seq_lens_decoder step_idx stop_flags
""")
def set_value_by_flags_and_idx(*arguments: Any, **keywords: Any) -> Any:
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

    The form `token_ids_all`, of FastDeploy 2.6, takes `(token_ids_all, input_ids, seq_lens_this_time,
    seq_lens_encoder, seq_lens_decoder, prompt_lens, step_idx, stop_flags)`. The column is `prompt_lens +
    step_idx`, which leaves a hole after the prompt.
        token_ids_all: int64 [>=B, P], written in place. The prompt, then the output.
        prompt_lens: int64 [>=B].
    """
    return call_form("set_value_by_flags_and_idx", arguments, keywords)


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

    The form `no_stop_nums`, of FastDeploy 2.5, 2.6, takes `(stop_flags, not_need_stop, seq_lens_this_time,
    seq_lens_encoder, seq_lens_decoder, input_ids, next_tokens, is_block_step)`. The threshold is the length
    of `stop_flags`.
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

    The form `hides_stopped_chunks`, of FastDeploy 2.4, takes the same arguments. A slot with more of its
    prompt to come reports -1 even if it had stopped.

    The form `no_stop_nums`, of FastDeploy 2.5, 2.6, takes `(stop_flags, not_need_stop, seq_lens_this_time,
    seq_lens_encoder, seq_lens_decoder, step_seq_lens_decoder, prompt_lens, topk_ids, input_ids, block_tables,
    next_tokens, is_block_step, block_size)`. In addition, the threshold is the length of `stop_flags`.
    """
    return call_form("update_inputs_v1", arguments, keywords)
