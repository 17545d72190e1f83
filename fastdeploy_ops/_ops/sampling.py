"""The ops of custom_ops/sampling. scripts/generate_api.py writes this file from their declarations."""

# fmt: off
from typing import Any, NamedTuple, overload

from paddle import Tensor

from fastdeploy_ops._dispatch import entry_points, op
from fastdeploy_ops._forms import call_form, shown_as


@op
def air_top_p_sampling(
    x: Tensor,
    ps: Tensor,
    threshold: Tensor | None,
    topp_seed: Tensor | None,
    seed: int,
    k: int,
    mode: str,
) -> list[Tensor]:
    """Draw as `rejection_top_p_sampling` does, with a seed for each row, and give the token's probability
    too.

    Args:
        x: float32 [B, V].
        ps: float32 [>=B].
        threshold: float32 [>=B], or None. Must be None.
        topp_seed: int64 [>=B], or None. With it, a row's token depends on nothing but the row and its seed.
        seed: int. For all rows, without `topp_seed`. -1 follows `paddle.seed`.
        k: int. Not read. FastDeploy returns nothing that depends on it.
        mode: str. Not read. FastDeploy's two methods draw from the same distribution.

    Returns:
        out: float32 [B, 1].
        ids: int64 [B, 1].
    """
    return entry_points().air_top_p_sampling(
        x, ps, threshold, topp_seed, seed, k, mode,
    )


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

    The form `bad_tokens_len`, of FastDeploy 2.5, takes `(pre_ids, prompt_ids, prompt_len, logits,
    penalty_scores, frequency_scores, presence_scores, temperatures, bad_tokens, bad_tokens_len, cur_len,
    min_len, eos_token_id)`. A slot's list of bad tokens has a length.
        bad_tokens_len: int64 [>=B].

    The form `token_ids_all`, of FastDeploy 2.6, takes `(token_ids_all, logits, penalty_scores,
    frequency_scores, presence_scores, temperatures, bad_tokens, bad_tokens_len, prompt_lens, cur_len,
    min_len, eos_token_id)`. In addition, the history is the rest of the row after the prompt.
        token_ids_all: int64 [>=B, P]. The prompt, then the output.
        bad_tokens_len: int64 [>=B].
        prompt_lens: int64 [>=B].
    """
    return call_form("get_token_penalty_multi_scores", arguments, keywords)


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


class SampleResult(NamedTuple):
    """What `sample_tokens` returns."""

    tokens: Tensor
    logprob: Tensor | None
    top_ids: Tensor | None
    top_logprobs: Tensor | None
    invalid: Tensor
    rank: Tensor | None
    probability: Tensor | None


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
    banned_lens: Tensor | None = None,
    history_starts: Tensor | None = None,
    history_slack: int = 0,
    bias_ids: Tensor | None = None,
    bias_values: Tensor | None = None,
    min_dec_len: Tensor | int | None = None,
    allowed_mask: Tensor | None = None,
    end_tokens: Tensor | None = None,
    num_logprobs: int = 0,
    return_logprob: bool = False,
    filtered_logprobs: bool = False,
    penalized_logprobs: bool = False,
    return_rank: bool = False,
    return_probability: bool = False,
    masked_logprobs: bool = False,
    tempered_logprobs: Tensor | None = None,
    top_p_logprobs: Tensor | None = None,
) -> SampleResult:
    """Draw one token from each row of logits, with the row's own settings, seed and position.

    In order: the bias, penalties and masks, temperature, top-k, top-p, min-p. The filters are exact, and of
    equal logits the lower token id counts as the larger. NaN counts as -inf. A row's token depends on nothing
    but its logits, settings, seed and position. A setting is a tensor with an entry for each row, one number
    for all, or None for off.

    Args:
        logits: float32, float16 or bfloat16 [B, V].
        seeds: int64 [>=B], on the CPU or GPU.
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
        banned_lens: int64 [>=B], or None, by keyword. How many columns count. None is all.
        history_starts: int64 [>=B], or None, by keyword. The first column of `history` that counts, such as
            the prompt's length. None is 0.
        history_slack: int, by keyword. Added to each of `history_lens`, for a history that starts with a
            hole.
        bias_ids: int64 [>=B, A], or None, by keyword. Tokens with a logit bias, at most 4,096. Pad with -1.
            The biases of a repeated id add up.
        bias_values: float32 [>=B, A], or None, by keyword. Added to their logits before the penalties.
        min_dec_len: int64 [>=B], one int, or None, by keyword. Until a request has this many tokens, its end
            tokens lose 1e10. None is 0.
        allowed_mask: int32 [>=B, W], or None, by keyword. A row for each row of logits. Token t is allowed if
            bit `t % 32` of column `t // 32` is set.
        end_tokens: int64 [E], or None, by keyword. They are banned while `positions < min_dec_len`.
        num_logprobs: int N, by keyword. How many of the likeliest tokens to report, up to V.
        return_logprob: bool, by keyword. Reports the drawn token's even if N is 0.
        filtered_logprobs: bool, by keyword. Logprobs are those of the distribution that is drawn from, not of
            the logits as given.
        penalized_logprobs: bool, by keyword. Logprobs are those after the bias, penalties, masks and
            temperature, and before top-k, top-p and min-p.
        return_rank: bool, by keyword.
        return_probability: bool, by keyword.
        masked_logprobs: bool, by keyword. Logprobs are those of the logits after `allowed_mask`.
        tempered_logprobs: bool [>=B], or None, by keyword. Marks the requests whose logprobs are after their
            temperature.
        top_p_logprobs: bool [>=B], or None, by keyword. Marks those whose logprobs are renormalised within
            their top-p.

    Returns:
        tokens: int64 [B].
        logprob: float32 [B], None without `num_logprobs` or `return_logprob`. The drawn token's.
        top_ids: int64 [B, N], None without `num_logprobs`. Likeliest first, and then -1 if too few are
            possible.
        top_logprobs: float32 [B, N], None without `num_logprobs`. -inf where the id is -1.
        invalid: bool [B]. The row had no usable logit, and its token is 0.
        rank: int64 [B], None without `return_rank`. How many tokens are at least as likely as the drawn one,
            by the logits that logprobs use. 0 if its logprob is -inf.
        probability: float32 [B], None without `return_probability`. The drawn token's, as under
            `penalized_logprobs`.
    """
    return SampleResult._make(entry_points().sample_tokens(
        logits, seeds, positions, temperature, top_k, top_p, min_p, repetition_penalty, frequency_penalty,
        presence_penalty, history, history_lens, prompt_ids, prompt_lens, banned_tokens, banned_lens,
        history_starts, history_slack, bias_ids, bias_values, min_dec_len, allowed_mask, end_tokens,
        num_logprobs, return_logprob, filtered_logprobs, penalized_logprobs, return_rank, return_probability,
        masked_logprobs, tempered_logprobs, top_p_logprobs,
    ))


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

    The form `bad_tokens_len`, of FastDeploy 2.5, takes `(pre_ids, logits, penalty_scores, frequency_scores,
    presence_scores, temperatures, bad_tokens, bad_tokens_len, cur_len, min_len, eos_token_id,
    seq_lens_this_time, batch_id_per_token_output, cu_seqlens_q_output, max_seq_len)`. A slot's list of bad
    tokens has a length, and each row names its slot.
        bad_tokens_len: int64 [>=B].
        batch_id_per_token_output: int32 [>=R].
        cu_seqlens_q_output: int32 [>=B]. Each slot's first row.
        max_seq_len: int. Not read.

    The form `token_ids_all`, of FastDeploy 2.6, takes `(token_ids_all, prompt_lens, logits, penalty_scores,
    frequency_scores, presence_scores, temperatures, bad_tokens, bad_tokens_len, cur_len, min_len,
    eos_token_id, seq_lens_this_time, batch_id_per_token_output, cu_seqlens_q_output, max_seq_len)`. In
    addition, the history is the `cur_len` entries after the prompt.
        token_ids_all: int64 [>=B, P]. The prompt, then the output.
        prompt_lens: int64 [>=B].
        bad_tokens_len: int64 [>=B].
        batch_id_per_token_output: int32 [>=R].
        cu_seqlens_q_output: int32 [>=B]. Each slot's first row.
        max_seq_len: int. Not read.
    """
    return call_form("speculate_get_token_penalty_multi_scores", arguments, keywords)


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


class VerifyResult(NamedTuple):
    """What `verify_tokens` returns."""

    accept_tokens: Tensor
    accept_num: Tensor
    invalid: Tensor
    logprob: Tensor | None
    top_ids: Tensor | None
    top_logprobs: Tensor | None
    rank: Tensor | None
    probability: Tensor | None


@op
def verify_tokens(
    logits: Tensor,
    draft_tokens: Tensor,
    cu_seqlens_q_output: Tensor | None,
    seeds: Tensor,
    positions: Tensor,
    step_idx: Tensor | None = None,
    stop_flags: Tensor | None = None,
    max_dec_len: Tensor | None = None,
    end_tokens: Tensor | None = None,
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
    banned_lens: Tensor | None = None,
    history_starts: Tensor | None = None,
    history_slack: int = 0,
    bias_ids: Tensor | None = None,
    bias_values: Tensor | None = None,
    min_dec_len: Tensor | int | None = None,
    allowed_mask: Tensor | None = None,
    is_block_step: Tensor | None = None,
    output_cum_offsets: Tensor | None = None,
    max_seq_len: int = 0,
    reasoning_status: Tensor | None = None,
    max_candidate_len: int = 0,
    unpenalized_guesses: bool = False,
    out_tokens: Tensor | None = None,
    out_lens: Tensor | None = None,
    leave_state: bool = False,
    num_logprobs: int = 0,
    return_logprob: bool = False,
    filtered_logprobs: bool = False,
    penalized_logprobs: bool = False,
    return_rank: bool = False,
    return_probability: bool = False,
    masked_logprobs: bool = False,
    tempered_logprobs: Tensor | None = None,
    top_p_logprobs: Tensor | None = None,
) -> VerifyResult:
    """Accept each request's guesses for as long as `sample_tokens` would have drawn them, and add its next
    token.

    The output is identical to that of decoding without guesses. A slot's row j is drawn at `positions + j`,
    with its own mask, and with the first j guesses added to the history. A guess of -1 ends the guesses. A
    prefilling slot has one row, and so no guesses. A slot without a row gets no tokens, and rows past the
    last slot's end are padding. A slot's tokens end before its first row without a usable logit.

    With `step_idx`, `stop_flags`, `max_dec_len` and `end_tokens`, which come together, it also advances
    FastDeploy's state. As in `speculate_verify`, an end token then stops the slot. So does reaching
    `max_dec_len`, where the token becomes `end_tokens[0]`. If PREFILL_NODE_ONE_STEP_STOP starts with 1, every
    slot stops. A stopped or parked slot gets no tokens, and a row without a usable logit gives token 0.
    `is_block_step`, `out_tokens`, `out_lens` and `leave_state` need the state.

    With `max_candidate_len` it applies FastDeploy's top-p rule instead, which accepts more guesses and does
    not keep the model's distribution. A row's candidates are its likeliest tokens, up to that many, top-k,
    min-p, or the one that takes their probability to top-p. Any candidate is accepted. Otherwise the token is
    the candidate at which that sum passes a seeded, uniform share of top-p, or else the first.

    Args:
        logits: float32, float16 or bfloat16 [R, V]. The target model's, packed.
        draft_tokens: int64 [>=B, D]. The last committed token, which is not read, then the guesses.
        cu_seqlens_q_output: int32 [B+1], or None. Each slot's first row, then the end of the last. None with
            `output_cum_offsets`.
        seeds: int64 [>=B], on the CPU or GPU.
        positions: int64 [>=B]. That of each slot's first row. It may be `step_idx` itself.
        step_idx: int64 [>=B], or None, written in place. Grows by `accept_num`.
        stop_flags: bool [>=B], or None, written in place.
        max_dec_len: int64 [>=B], or None.
        end_tokens: int64 [>=1], or None. They are banned in row j while `step_idx + j < min_dec_len`. Without
            the state they serve only that ban, which then counts from `positions`.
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
        banned_lens: int64 [>=B], or None, by keyword. How many columns count. None is all.
        history_starts: int64 [>=B], or None, by keyword. The first column of `history` that counts, such as
            the prompt's length. None is 0.
        history_slack: int, by keyword. Added to each of `history_lens`, for a history that starts with a
            hole.
        bias_ids: int64 [>=B, A], or None, by keyword. Tokens with a logit bias, at most 4,096. Pad with -1.
            The biases of a repeated id add up.
        bias_values: float32 [>=B, A], or None, by keyword. Added to their logits before the penalties.
        min_dec_len: int64 [>=B], one int, or None, by keyword. Until a request has this many tokens, its end
            tokens lose 1e10. None is 0.
        allowed_mask: int32 [>=R, W], or None, by keyword. A row for each row of logits. Token t is allowed if
            bit `t % 32` of column `t // 32` is set.
        is_block_step: bool [>=B], or None, by keyword. Marks parked slots.
        output_cum_offsets: int32 [B], or None, by keyword. Slot b's first row is `b * max_seq_len -
            offset[b]`.
        max_seq_len: int, by keyword. For `output_cum_offsets`.
        reasoning_status: int32 [>=B], or None, by keyword. 1 refuses all of the slot's guesses.
        max_candidate_len: int, by keyword. Up to 256. 0 is the exact rule.
        unpenalized_guesses: bool, by keyword. The penalties do not count this step's guesses, as in
            FastDeploy.
        out_tokens: int64 [>=B, >=D], or None, by keyword, written in place. Also gets each slot's tokens. Its
            other entries are kept, unless `leave_state` is set.
        out_lens: int32 [>=B], or None, by keyword, written in place. Also gets the count of each slot that is
            neither stopped nor parked.
        leave_state: bool, by keyword. As in `verify_draft_tokens`: `step_idx` and `stop_flags` are only read,
            an end token at the length limit is kept, and the other entries of `out_lens` become 0 and of
            `out_tokens` -1.
        num_logprobs: int N, by keyword. How many of the likeliest tokens to report, up to V.
        return_logprob: bool, by keyword. Reports the drawn token's even if N is 0.
        filtered_logprobs: bool, by keyword. Logprobs are those of the distribution that is drawn from, not of
            the logits as given.
        penalized_logprobs: bool, by keyword. Logprobs are those after the bias, penalties, masks and
            temperature, and before top-k, top-p and min-p.
        return_rank: bool, by keyword.
        return_probability: bool, by keyword.
        masked_logprobs: bool, by keyword. Logprobs are those of the logits after `allowed_mask`.
        tempered_logprobs: bool [>=B], or None, by keyword. Marks the requests whose logprobs are after their
            temperature.
        top_p_logprobs: bool [>=B], or None, by keyword. Marks those whose logprobs are renormalised within
            their top-p.

    Returns:
        accept_tokens: int64 [B, D]. -1 past each slot's count.
        accept_num: int32 [B].
        invalid: bool [B]. The slot's run reached a row without a usable logit.
        logprob: float32 [B, D], None without `num_logprobs` or `return_logprob`. Each token's, and -inf past
            the count.
        top_ids: int64 [B, D, N], None without `num_logprobs`. Likeliest first, and then -1 if too few are
            possible.
        top_logprobs: float32 [B, D, N], None without `num_logprobs`. -inf where the id is -1.
        rank: int64 [B, D], None without `return_rank`. How many tokens are at least as likely as the drawn
            one, by the logits that logprobs use. 0 if its logprob is -inf.
        probability: float32 [B, D], None without `return_probability`. The drawn token's, as under
            `penalized_logprobs`.
    """
    return VerifyResult._make(entry_points().verify_tokens(
        logits, draft_tokens, cu_seqlens_q_output, seeds, positions, step_idx, stop_flags, max_dec_len,
        end_tokens, temperature, top_k, top_p, min_p, repetition_penalty, frequency_penalty, presence_penalty,
        history, history_lens, prompt_ids, prompt_lens, banned_tokens, banned_lens, history_starts,
        history_slack, bias_ids, bias_values, min_dec_len, allowed_mask, is_block_step, output_cum_offsets,
        max_seq_len, reasoning_status, max_candidate_len, unpenalized_guesses, out_tokens, out_lens,
        leave_state, num_logprobs, return_logprob, filtered_logprobs, penalized_logprobs, return_rank,
        return_probability, masked_logprobs, tempered_logprobs, top_p_logprobs,
    ))
