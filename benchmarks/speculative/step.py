"""These cases time a speculative step's verification and state ops, alone and together. All slots decode."""

import os
from collections.abc import Iterator
from functools import partial
from typing import Any

import numpy as np

import fastdeploy_ops as ops
from benchmarks.step import WIDTH, busy_pool, by_name, declaration_of, decoding_state, per_slot, restorable
from benchmarks.support.case import Case, tensor
from benchmarks.support.inputs import VOCAB, probabilities

GUESSES = 3
CANDIDATES = 5
GENERATED = 512
RUN = GUESSES + 1
NO_LIMIT = 2**30


def verifying_state(batch: int) -> dict[str, Any]:
    """Each row's last candidate is its guess, so verification does all the work that it can."""
    rows = batch * RUN
    starts = np.arange(batch + 1) * RUN
    offsets = np.arange(batch) * (WIDTH - RUN)
    candidates = np.tile(11 - np.arange(CANDIDATES), (rows, 1))
    state = {
        **decoding_state(batch),
        **per_slot(
            batch, "seq_len seq_lens_this_time seq_lens_output step_seq_lens_this_time accept_num", RUN
        ),
        **per_slot(batch, "step_output_len actual_draft_token_nums draft_token_num mask_rollback", GUESSES),
        **per_slot(batch, "base_model_seq_lens_this_time", RUN),
        **per_slot(batch, "base_model_seq_lens_decoder", 100),
        **per_slot(batch, "reasoning_status base_model_seq_lens_encoder", 0),
        **per_slot(
            batch, "is_paused batch_drop base_model_stop_flags base_model_is_block_step", False, "bool"
        ),
        **per_slot(
            batch, "draft_tokens step_draft_tokens accept_tokens base_model_draft_tokens", 7, "int64", RUN
        ),
        **per_slot(batch, "step_input_ids step_output_ids", 7, "int64", RUN),
        **per_slot(batch, "token_ids_all", 7, "int64", WIDTH),
        **per_slot(batch, "base_model_step_idx", 50, "int64"),
        **per_slot(batch, "max_dec_len", NO_LIMIT, "int64"),
        **per_slot(batch, "max_think_lens", NO_LIMIT),
        **per_slot(batch, "topp top_p", 0.9, "float32"),
        **per_slot(rows, "sampled_token_ids target_tokens inter_next_tokens", 7, "int64"),
        **per_slot(rows, "verify_scores candidate_scores", 0.2, "float32", CANDIDATES),
        **per_slot(rows, "actual_candidate_len candidate_lens", CANDIDATES),
        **dict.fromkeys(("verify_tokens", "candidate_ids"), tensor(candidates, "int64")),
        **dict.fromkeys(("benchmark_mode", "accept_all_drafts", "reject_all", "accept_all"), False),
        **dict.fromkeys(("enable_topp", "truncate_first_token", "kvcache_scheduler_v1"), True),
        "cpu_token_num": rows,
        "output_cum_offsets": tensor(offsets),
        "cu_seqlens_q_output": tensor(starts),
        "has_running_seqs": tensor([True], "bool"),
        "max_seq_len": WIDTH,
        "max_draft_tokens": GUESSES,
        "verify_window": 2,
        "verify_strategy": 0,
        "num_model_step": 1,
        "substep": 0,
        "splitwise_prefill": False,
    }
    return state | dict.fromkeys(("end_tokens", "eos_token_id"), state["end_ids"])


def speculative_state_ops(batch: int) -> Iterator[Case]:
    for op in (
        ops.speculate_pre_process,
        ops.speculate_get_seq_lens_output,
        ops.speculate_verify,
        ops.verify_draft_tokens,
        ops.speculate_set_stop_value_multi_seqs,
        ops.speculate_update,
        ops.speculate_set_value_by_flags_and_idx,
        ops.speculate_clear_accept_nums,
        ops.speculate_schedule_cache,
        ops.draft_model_preprocess,
        ops.draft_model_update,
        ops.draft_model_set_value_by_flags,
    ):
        yield by_name(op, "decoding", verifying_state(batch))
    for limit in (
        ops.speculate_limit_thinking_content_length_v1,
        ops.speculate_limit_thinking_content_length_v2,
    ):
        state = verifying_state(batch)
        yield by_name(limit, "decoding", state, next_tokens=state["accept_tokens"])
    # Without the reset, the history would be full after a few calls.
    steps, reset = restorable({"step_idx": np.full(batch, 50)}, "int64")
    unified = by_name(ops.unified_update_model_status, "decoding", verifying_state(batch), **steps)
    unified.reset = reset
    yield unified
    yield busy_pool(batch, ops.mtp_step_paddle, verifying_state(batch), "base_model_stop_flags")


STEP = (
    (ops.recover_decode_task, ""),
    (ops.speculate_pre_process, ""),
    (ops.speculate_get_token_penalty_multi_scores, "bad_tokens_len"),
    (ops.top_p_candidates, "slot_ids"),
    (ops.speculate_verify, "first_rows"),
    (ops.speculate_limit_thinking_content_length_v1, ""),
    (ops.speculate_set_stop_value_multi_seqs, ""),
    (ops.speculate_update, ""),
    (ops.speculate_set_value_by_flags_and_idx, ""),
    (ops.ngram_match, ""),
    (ops.speculate_schedule_cache, ""),
)
RESULT_NAMES = {
    "cu_seq_lens_q_output": "cu_seqlens_q_output",
    "actual_candidate_lens": "actual_candidate_len",
}


def ngram_step(state: dict[str, Any], count: int = len(STEP)) -> None:
    """Run the step's first `count` ops, each on the results of those before it."""
    state = dict(state)
    for op, form in STEP[:count]:
        results = op(*by_name(op, "", state, form).arguments)
        names = declaration_of(op, form)["results"]
        for result, name in zip(results or (), names, strict=True):
            state[RESULT_NAMES.get(name["name"], name["name"])] = result


def whole_step(batch: int) -> Iterator[Case]:
    """Every guess passes, and the lookup finds the same ones again, so each step repeats the one before."""
    os.environ["INFER_WITH_REFERENCE_TOKENUM_THRESHOLD"] = str(NO_LIMIT)
    rng = np.random.default_rng(0)
    probs = probabilities("peaked", batch * RUN)
    drafts = np.roll(probs.argmax(1).reshape(batch, RUN), 1, axis=1)
    prompts, history = rng.integers(20, VOCAB, (2, batch, WIDTH))
    prompts[:, :RUN] = drafts
    history[:, GENERATED + 1 :] = -1
    for temperature in (1.001, 1):
        steps, reset = restorable({"step_idx": np.full(batch, GENERATED)}, "int64")
        state: dict[str, Any] = verifying_state(batch) | {
            **per_slot(batch, "penalty_scores", 1, "float32"),
            **per_slot(batch, "frequency_scores topp", 0, "float32"),
            # Without any penalty, the op would skip the history.
            **per_slot(batch, "presence_scores", 1e-6, "float32"),
            **per_slot(batch, "temperatures", temperature, "float32"),
            **per_slot(batch, "min_len bad_tokens_len", 0, "int64"),
            **per_slot(batch, "bad_tokens", -1, "int64", 1),
            **per_slot(batch, "input_ids_len", GENERATED, "int64"),
            **dict.fromkeys(("pre_ids", "pre_ids_all"), tensor(history, "int64")),
            **dict.fromkeys(("step_idx", "cur_len"), steps["step_idx"]),
            **dict.fromkeys(("accept_tokens", "next_tokens"), tensor(drafts, "int64")),
            "input_ids": tensor(prompts, "int64"),
            "draft_tokens": tensor(drafts, "int64"),
            "logits": tensor(np.log(probs), "float32"),
            "probs": tensor(probs, "float32"),
            "candidates_len": CANDIDATES,
            "max_ngram_size": 5,
        }
        variant = f"{GUESSES} guesses, temperature {'1' if temperature == 1 else 'not 1'}"
        stages = {op.__name__: partial(ngram_step, state, count) for count, (op, _) in enumerate(STEP, 1)}
        yield Case(ngram_step, variant, (state,), reset=reset, version="2.6", stages=stages)
        for name in ("accept_num", "seq_lens_this_time"):
            assert (state[name].numpy() == RUN).all(), "the step did not repeat"


def reasoning_phase(batch: int) -> Iterator[Case]:
    """All slots think, so no row of logits changes."""
    state = per_slot(batch, "step_idx prompt_lens", 9, "int64") | per_slot(batch, "stop_flags", False, "bool")
    state |= per_slot(batch, "seq_lens_this_time seq_lens_encoder reasoning_status", 0)
    state |= per_slot(batch, "enable_thinking", True, "bool") | per_slot(
        batch, "token_ids_all", 7, "int64", 64
    )
    state |= dict.fromkeys(("batch_id_per_token_output", "cu_seqlens_q_output"), tensor(range(batch)))
    state |= {
        "logits": tensor(np.zeros((batch, VOCAB)), "float32"),
        "allowed_tokens": tensor([5, 6], "int64"),
    }
    op = ops.reasoning_phase_token_constraint
    yield by_name(op, "thinking", state, "token_ids_all", think_end_id=3, line_break_id=4)


GROUPS = (speculative_state_ops, whole_step, reasoning_phase)
