"""The ops around the model and the sampler. Most are bound when this module is imported."""

import numpy as np

from fastdeploy import RELEASE, assign, flat, tensor
from fastdeploy.model_executor.ops.gpu import (
    get_padding_offset,
    save_output,
    set_stop_value_multi_ends,
    speculate_save_output,
    speculate_set_stop_value_multi_seqs,
    update_inputs_v1,
)
from fastdeploy.worker.input_batch import THINK_END

if RELEASE == "2.3":
    from fastdeploy.model_executor.ops.gpu import (
        speculate_get_output_padding_offset,
        speculate_get_padding_offset,
    )
else:
    from fastdeploy.model_executor.ops.gpu import (
        limit_thinking_content_length,
        speculate_limit_thinking_content_length,
    )
if RELEASE == "2.6":
    from fastdeploy.model_executor.ops.gpu import speculate_pre_process, unified_update_model_status
else:
    from fastdeploy.model_executor.ops.gpu import (
        speculate_get_seq_lens_output,
        speculate_set_value_by_flags_and_idx,
        speculate_update,
    )

_PACKED = "ids_remove_padding", "batch_id_per_token", "cu_seqlens_q", "cu_seqlens_k"


def pick(state, names):
    short = {"this": "seq_lens_this_time", "enc": "seq_lens_encoder", "dec": "seq_lens_decoder"}
    short |= {"stop": "stop_flags", "step": "step_idx", "parked": "is_block_step", "eos": "eos_token_id"}
    return [state[short.get(name, name)] for name in names.split()]


def stop_nums(state):
    return [state["stop_nums"]] if RELEASE == "2.3" else []


def _keep(state, names, results):
    for name, result in zip(names, results, strict=True):
        state[name] = result


def _total(lengths, surplus=0):
    count = int(flat(lengths).sum())
    return tensor(count, "int64") if RELEASE == "2.3" else count + surplus


def pack(state, surplus):
    """`surplus` positions come from overlapped scheduling."""
    ids, this = pick(state, "input_ids this")
    rest = (_total(this), this) if RELEASE == "2.3" else (this, None, None, _total(this, surplus))
    _keep(state, _PACKED, get_padding_offset(ids, *rest))


def pack_with_drafts(state, length):
    ids, drafts, this, enc, dec = pick(state, "input_ids draft_tokens this enc dec")
    if RELEASE == "2.6":
        names = *_PACKED, "cu_seqlens_q_output", "batch_id_per_token_output", "real_output_token_num"
        _keep(state, names, speculate_pre_process(_total(this), ids, this, drafts, enc, dec))
    elif RELEASE == "2.5":
        _keep(state, _PACKED, get_padding_offset(ids, this, drafts, enc, _total(this)))
        rows = speculate_get_seq_lens_output(this, enc, dec)
        results = get_padding_offset(ids, rows, None, None, _total(rows))
        _keep(state, ("batch_id_per_token_output", "cu_seqlens_q_output"), results[1:3])
    else:
        padding = tensor(np.cumsum(length - flat(this)), "int32")
        _keep(state, _PACKED, speculate_get_padding_offset(ids, drafts, padding, _total(this), this, enc))
        rows = speculate_get_seq_lens_output(this, enc, dec)
        padding = tensor(np.cumsum(length - flat(rows)), "int32")
        results = speculate_get_output_padding_offset(padding, _total(rows), rows, length)
        _keep(state, ("output_padding_offset", "output_cum_offsets"), results)


def rebuild_padding(hidden, state, length, is_speculative, first_token_out=None):
    from fastdeploy.model_executor.ops.gpu import rebuild_padding

    lengths = pick(state, "cu_seqlens_q this dec enc")
    if RELEASE == "2.3":
        offsets = state["output_padding_offset"] if is_speculative else None
        return rebuild_padding(hidden, *lengths, offsets, first_token_out, length, False)
    slots, starts = (
        pick(state, "batch_id_per_token_output cu_seqlens_q_output") if is_speculative else (None, None)
    )
    if is_speculative and RELEASE == "2.6":
        slots = tensor(flat(slots)[: flat(state["real_output_token_num"])[0]])
    return rebuild_padding(hidden, *lengths, slots, starts, first_token_out, False)


def _preempted(state):
    return [] if RELEASE == "2.3" else [state["preempted_idx"]]


def post_process(tokens, state, sends):
    if RELEASE != "2.3":
        limits = pick(
            state, "max_think_lens max_reply_lens step limit_think_status stop eos inject_token_ids"
        )
        limit_thinking_content_length(tokens, *limits, THINK_END, False)
    stop, step = pick(state, "stop step")
    assign(step, step.numpy() + ~stop.numpy())
    assign(stop, stop.numpy() | (step.numpy() >= state["max_dec_len"].numpy()))
    history = "token_ids_all prompt_lens" if RELEASE == "2.6" else "pre_ids"
    minimum = "" if RELEASE == "2.3" else "min_dec_len"
    names = f"stop this eos next_tokens {history} step stop_seqs stop_seqs_len {minimum}"
    set_stop_value_multi_ends(tokens, *pick(state, names), False)
    flag = state["not_need_stop" if RELEASE == "2.3" else "not_need_stop_device"]
    update_inputs_v1(
        stop, flag, *pick(state, "this enc dec step_seq_lens_decoder prompt_lens"), tokens,
        *pick(state, "input_ids block_tables"), *stop_nums(state),
        *pick(state, "next_tokens parked block_size"),
    )  # fmt: skip
    assign(state["not_need_stop"], flag.numpy())
    if sends:
        save_output(
            tokens if RELEASE == "2.3" else tokens.cpu(), state["not_need_stop"], *_preempted(state), 0, False
        )


def post_process_runs(state, sends):
    if RELEASE != "2.3":
        limits = "max_think_lens max_reply_lens step limit_think_status accept_num stop eos inject_token_ids"
        speculate_limit_thinking_content_length(*pick(state, f"accept_tokens {limits}"), THINK_END, False)
    history = "token_ids_all prompt_lens" if RELEASE == "2.6" else "pre_ids"
    minimum = "" if RELEASE == "2.3" else "min_dec_len"
    names = f"accept_tokens accept_num {history} step stop this stop_seqs stop_seqs_len eos {minimum}"
    speculate_set_stop_value_multi_seqs(*pick(state, names))
    if RELEASE == "2.6":
        names = "enc dec not_need_stop_device draft_tokens accept_tokens accept_num stop this parked"
        unified_update_model_status(*pick(state, f"{names} token_ids_all prompt_lens step eos max_dec_len"))
    else:
        names = "enc dec not_need_stop draft_tokens actual_draft_token_num accept_tokens accept_num"
        speculate_update(*pick(state, f"{names} stop this parked"), *stop_nums(state), state["mask_rollback"])
    if sends:
        run = pick(state, "accept_tokens accept_num not_need_stop dec prompt_lens")
        speculate_save_output(*run, *_preempted(state), 0, False, True)
    if RELEASE != "2.6":
        speculate_set_value_by_flags_and_idx(
            *pick(state, "pre_ids accept_tokens accept_num stop this enc dec step")
        )
