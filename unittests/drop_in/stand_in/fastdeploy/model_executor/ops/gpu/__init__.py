"""The release's ops, under the parameter names with which FastDeploy registers them."""

import inspect

import numpy as np
import paddle
from fastdeploy_ops._drop_in.upstream import MODEL_OPS
from fastdeploy_ops._releases import RELEASES, entry_name

from fastdeploy import RELEASE, assign, flat, tensor
from fastdeploy.model_executor.ops.gpu.attention import attention_op
from fastdeploy.model_executor.ops.gpu.model import model_op
from fastdeploy.model_executor.ops.gpu.model import swap_cache_all_layers as swap_cache_all_layers
from fastdeploy_ops._library import declarations
from unittests.support.op_case import as_list
from unittests.support.references import reference_of

_VERIFY = """sampled_token_ids accept_tokens accept_num step_idx seq_lens_encoder seq_lens_decoder stop_flags
    draft_tokens seq_lens_this_time verify_tokens verify_scores max_dec_len end_tokens is_block_step
    output_cum_offsets actual_candidate_len actual_draft_token_nums topp {} max_seq_len verify_window
    enable_topp benchmark_mode accept_all_drafts"""
# Where they differ from our own.
_NAMES = {
    "speculate_verify": _VERIFY.format(""),
    "speculate_verify__first_rows": _VERIFY.format("reasoning_status"),
    "speculate_pre_process": "input_ids seq_len draft_tokens seq_lens_encoder seq_lens_decoder cpu_token_num",
    "get_token_penalty_multi_scores__bad_tokens_len": """pre_ids prompt_ids prompt_len logits penalty_scores
        frequency_scores presence_scores temperatures bad_tokens bad_tokens_lens cur_len min_len
        eos_token_id""",
    "get_token_penalty_multi_scores__token_ids_all": """token_ids_all logits penalty_scores frequency_scores
        presence_scores temperatures bad_tokens bad_tokens_lens prompt_lens cur_dec_lens min_dec_lens
        eos_token_id""",
    "build_sampling_params": """top_p top_k infer_seed seq_lens_this_time cur_seq_lens_q_output
        token_num_output_cpu increment_value""",
}
_messages = []


def with_names(function, names):
    kind = inspect.Parameter.POSITIONAL_OR_KEYWORD
    function.__signature__ = inspect.Signature([inspect.Parameter(name, kind) for name in names])
    return function


def from_reference(entry):
    form = declarations()[entry]

    def op(*arguments):
        pairs = list(zip(form["params"], arguments, strict=True))
        given = {}
        for param, value in pairs:
            is_flat = param["kind"] in ("vector", "cell") and value is not None
            given[param["name"]] = (
                flat(value) if is_flat else value.numpy() if paddle.is_tensor(value) else value
            )
        with np.errstate(all="ignore"):
            results = [tensor(result) for result in as_list(reference_of(entry)(**given))]
        for param, value in pairs:
            if param["written"] and value is not None:
                assign(value, given[param["name"]].reshape(value.shape))
        results += [value for param, value in pairs if param["returned"]]
        return results[0] if len(results) == 1 else results or None

    ours = [param["name"] for param in form["params"]]
    own = attention_op(entry) if entry.startswith("append_attention") else op
    own = model_op(entry) if form["name"] in MODEL_OPS else own
    return with_names(own, _NAMES[entry].split() if entry in _NAMES else ours)


globals().update({op: from_reference(entry_name(op, label)) for op, label in RELEASES[RELEASE].items()})
_eligible_tokens = from_reference("rejection_top_p_sampling")


def rejection_top_p_sampling(probs, top_p, top_k, seed):
    weights = probs.numpy() * _eligible_tokens(probs, top_p, top_k, seed).numpy()
    return tensor((weights / np.random.default_rng(0).exponential(size=weights.shape)).argmax(1)[:, None])


def _send(tokens, counts):
    _messages.append((tokens.numpy(), counts))


def _receive_plain(x, rank_id, wait_flag):
    tokens, _ = _messages.pop()
    assign(x, np.resize([1, len(tokens), *tokens.ravel()], x.shape))


def _receive_runs(x, rank_id, wait_flag, get_each_rank):
    tokens, counts = _messages.pop()
    runs = np.zeros((256, 6), np.int64)
    runs[: len(tokens), : tokens.shape[1]] = tokens
    assign(x, np.reshape([1, len(tokens), *np.resize(counts, 256), *runs.ravel()], x.shape))


get_output, speculate_get_output = _receive_plain, _receive_runs

if RELEASE == "2.3":

    def save_output(x, not_need_stop, rank_id, save_each_rank):
        _send(x, None)

    def speculate_save_output(
        accept_tokens,
        accept_num,
        not_need_stop,
        seq_lens_decoder,
        prompt_lens,
        rank_id,
        save_each_rank,
        skip_prefill,
    ):
        _send(accept_tokens, flat(accept_num) * (flat(seq_lens_decoder) >= flat(prompt_lens)))

else:

    def save_output(x, not_need_stop, preempted_idx, rank_id, save_each_rank):
        _send(x, None)

    def speculate_save_output(
        accept_tokens,
        accept_num,
        not_need_stop,
        seq_lens_decoder,
        prompt_lens,
        preempted_idx,
        rank_id,
        save_each_rank,
        skip_prefill,
    ):
        _send(accept_tokens, flat(accept_num) * (flat(seq_lens_decoder) >= flat(prompt_lens)))


if RELEASE == "2.5":
    step_paddle = from_reference("step_paddle")


def step_system_cache(*arguments):
    """The old scheduler's op, which ends each warm-up step."""
