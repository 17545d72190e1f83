"""These records cover the ops that propose, verify and commit draft tokens."""

from typing import Any

import numpy as np
from paddle import Tensor

from fastdeploy_ops._upstream.calls import Outcome, as_numbers
from fastdeploy_ops._upstream.differences import equal_after, first_rows
from fastdeploy_ops._upstream.form import Function
from fastdeploy_ops._upstream.record import Disagreement, KnownDifference, OpRecord, Probe, ProbeInputs, flat


def _hidden_states(x: ProbeInputs) -> Tensor:
    return x.of("float16", [1] * 8, [2] * 8)


def _rows_and_count(returned: Any) -> tuple[Any, ...]:
    """Return the first entry of each selected row, and their count if there is one."""
    if isinstance(returned, Tensor):
        return flat(returned)[::8], None
    rows, count = returned
    return flat(rows)[::8][: flat(count)[0]], flat(count)[0]


def _select_accepted(op: Function, x: ProbeInputs) -> tuple[Any, ...]:
    draft = x.i32(2), x.i32(2), x.i32(0), x.flags(False)
    return _rows_and_count(op(_hidden_states(x), *draft, x.i32(1), x.i32(2), x.i32(2), 1))


def _limit_run(op: Function, x: ProbeInputs) -> tuple[Any, ...]:
    counts, steps = x.i32(3, 3), x.i64(4, 4)
    limits = x.i32(2, 5), x.i32(-1, -1)
    op(
        x.i64([5] * 3, [5] * 3),
        *limits,
        steps,
        x.i32(0, 0),
        counts,
        x.flags(False, False),
        x.i64(2),
        x.i64(7),
        9,
        False,
    )
    return flat(counts, steps)


def _stop_inside_run(op: Function, x: ProbeInputs) -> tuple[Any, ...]:
    run, count, stop = x.i64([8, 9, 5]), x.i32(3), x.flags(False)
    history = x.i64([4, 7, -1, -1, -1, -1]), x.i64(0), x.i64(2)
    op(run, count, *history, stop, x.i32(3), x.i64([7, 8]).reshape([1, 1, 2]), x.i32(2), x.i64(2), x.i64(0))
    return flat(run, count, stop)


def _other_ties_or_no_length(found: Disagreement) -> Outcome:
    tokens, lengths = found.theirs["verify_tokens"], found.ours["actual_candidate_lens"]
    scores = np.take_along_axis(found.given["probs"], tokens, 1)
    is_tie = (scores == found.ours["verify_scores"]) & (np.arange(tokens.shape[1]) < lengths[:, None])
    is_tie &= (tokens[:, :, None] == tokens[:, None, :]).sum(2) == 1
    top_p_unreached = (found.theirs["actual_candidate_lens"] == 0) & (lengths == tokens.shape[1])
    return found.ours | {
        "verify_tokens": np.where(is_tie, tokens, found.ours["verify_tokens"]),
        "actual_candidate_lens": np.where(top_p_unreached, 0, lengths).astype(lengths.dtype),
    }


def _any_values_in_missing_rows(found: Disagreement) -> Outcome:
    is_missing = (as_numbers(found.ours["out"]) == -1).all(1, keepdims=True)
    return found.ours | {"out": np.where(is_missing, found.theirs["out"], found.ours["out"])}


def _draft_without_accepted_token(found: Disagreement) -> Outcome:
    drafts = found.ours["draft_tokens"].copy()
    slots = np.flatnonzero(found.given["accept_num"].ravel()[: len(drafts)] == 0)
    drafts[slots, 0] = found.theirs["draft_tokens"][slots, 0]
    return found.ours | {"draft_tokens": drafts}


def _counted_rows(outcome: Outcome) -> Outcome:
    if "output_token_num" not in outcome:
        return outcome
    return first_rows(outcome, outcome["output_token_num"].item(), "out")


def _nothing_looked_up(found: Disagreement) -> Outcome:
    """The key of 2.6 ends in the -1 after the output, which matches nothing."""
    given, slots = found.given, np.arange(len(found.given["seq_lens_this_time"]))
    history = np.pad(given["token_ids_all"], ((0, 0), (0, 1)), constant_values=-1)
    columns = given["prompt_lens"].ravel()[slots] + given["step_idx"].ravel()[slots]
    budgets = given["draft_token_num"].copy()
    budgets[slots[history[slots, columns.clip(max=history.shape[1] - 1)] < 0]] = 0
    return found.ours_with("draft_token_num", budgets)


def _packed_tokens(outcome: Outcome) -> Outcome:
    """FastDeploy leaves the offsets of a step without tokens uninitialised."""
    if outcome["ids_remove_padding"].size:
        return outcome
    return first_rows(
        outcome, 0, "cu_seqlens_q", "cu_seqlens_k", "cu_seq_lens_q_output", "real_output_token_num"
    )


def _rows_of_slots(outcome: Outcome) -> Outcome:
    rows = outcome["cu_seqlens_q_output"].ravel()[len(outcome["seq_lens_this_time"])]
    return first_rows(outcome, rows, "top_p_padding", "top_k_padding", "topp_seed")


_MISSING_ROWS = KnownDifference("rows that do not exist are -1", _any_values_in_missing_rows)

RECORDS = [
    OpRecord("build_sampling_params", compare=equal_after(_rows_of_slots)),
    OpRecord("build_sampling_params_logprob"),
    OpRecord("draft_model_postprocess"),
    OpRecord("draft_model_preprocess", {"2.3": "", "2.4": "recompute", "2.6": "from_target"}),
    OpRecord("draft_model_set_value_by_flags"),
    # It has no probe, since a flag in the wrong place crashes FastDeploy's op.
    OpRecord("draft_model_update", {"2.3": "", "2.5": "first_rows", "2.6": "never_stops"}),
    OpRecord("eagle_gather_hidden_states"),
    OpRecord(
        "eagle_get_hidden_states",
        {"2.3": "", "2.6": "padded"},
        probe=Probe(_select_accepted, {((1, 2), None): "", ((1, 2), 2): "padded"}),
        compare=equal_after(_counted_rows),
        known_differences=[_MISSING_ROWS],
    ),
    OpRecord(
        "eagle_get_self_hidden_states",
        {"2.3": "", "2.6": "padded"},
        compare=equal_after(_counted_rows),
        known_differences=[_MISSING_ROWS],
    ),
    OpRecord("hybrid_mtp_ngram"),
    OpRecord("mtp_step_paddle"),
    OpRecord("naive_update_model_status"),
    OpRecord(
        "ngram_match",
        {"2.3": "", "2.6": "token_ids_all"},
        known_differences=[
            KnownDifference(
                "the lookup starts from the newest token, and reads the prompt", _nothing_looked_up
            )
        ],
    ),
    OpRecord("speculate_clear_accept_nums"),
    OpRecord("speculate_get_accept_tokens_and_logits"),
    OpRecord("speculate_get_logits"),
    OpRecord("speculate_get_output_padding_offset"),
    OpRecord("speculate_get_padding_offset"),
    OpRecord("speculate_get_seq_lens_output"),
    OpRecord("speculate_get_target_logits"),
    OpRecord("speculate_insert_first_token"),
    OpRecord(
        "speculate_limit_thinking_content_length",
        {"2.4": "", "2.6": "before_update"},
        probe=Probe(_limit_run, {(2, 3, 3, 4): "", (3, 2, 4, 4): "before_update"}),
    ),
    OpRecord("speculate_limit_thinking_content_length_v1"),
    OpRecord("speculate_limit_thinking_content_length_v2"),
    OpRecord("speculate_pre_process", compare=equal_after(_packed_tokens)),
    OpRecord("speculate_schedule_cache", {"2.3": "", "2.5": "no_stop_nums"}),
    OpRecord(
        "speculate_set_stop_value_multi_seqs",
        {"2.3": "", "2.5": "min_tokens", "2.6": "token_ids_all"},
        probe=Probe(_stop_inside_run, {(8, 2, 5, 2, False): "token_ids_all"}),
    ),
    OpRecord("speculate_set_value_by_flags_and_idx", {"2.3": "", "2.6": "token_ids_all"}),
    OpRecord(
        "speculate_update",
        {"2.3": "no_rollback", "2.4": "", "2.5": "no_stop_nums"},
        known_differences=[
            KnownDifference("drafts are left alone if no token is accepted", _draft_without_accepted_token)
        ],
    ),
    OpRecord(
        "speculate_verify", {"2.3": "no_samples", "2.4": "", "2.5": "first_rows"}, not_shadowed="random"
    ),
    OpRecord(
        "top_p_candidates",
        {"2.3": "", "2.5": "slot_ids"},
        known_differences=[
            KnownDifference("ties go to the lowest token, and a length is never 0", _other_ties_or_no_length)
        ],
    ),
    OpRecord("unified_update_model_status"),
    OpRecord("verify_draft_tokens", not_shadowed="random"),
]
