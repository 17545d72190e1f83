"""Recognises the documented differences from FastDeploy's ops.

Each check rebuilds FastDeploy's whole outcome from ours, by that one difference. Any other mismatch
leaves it not documented.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import paddle
from numpy.typing import NDArray

from fastdeploy_ops._drop_in.comparison import (
    Outcome,
    arrays_of,
    as_numbers,
    differences,
    differs,
    run_on_copies,
)
from fastdeploy_ops._forms import Form, names_of


@dataclass(frozen=True)
class Call:
    form: Form
    values: Sequence[Any]  # As they were before either op ran.
    theirs: Outcome
    ours: Outcome

    @property
    def given(self) -> Outcome:
        return arrays_of(self.form, self.values)

    def ours_with(self, name: str, contents: NDArray[Any]) -> Outcome:
        """Our outcome if one read-only argument had other contents."""
        values, position = list(self.values), names_of(self.form).index(name)
        values[position] = paddle.to_tensor(np.ascontiguousarray(contents), place=values[position].place)
        return run_on_copies(self.form, values) | {name: self.ours[name]}

    def rows_that_differ(self, name: str) -> NDArray[np.bool_]:
        return np.asarray(
            differs(self.theirs[name], self.ours[name]).reshape(len(self.ours[name]), -1).any(1)
        )


def _uncut_rows_unchanged(call: Call) -> Outcome:
    probs, name = call.given["probs"], call.form["results"][0]["name"]
    top_k = call.given["top_k"].ravel()[: len(probs), None]
    is_uncut = top_k >= np.count_nonzero(probs, axis=1)[:, None]
    return call.ours | {
        name: np.where(is_uncut & call.rows_that_differ(name)[:, None], probs, call.ours[name])
    }


def _first_row_of_bad_tokens(call: Call) -> Outcome:
    rows = np.atleast_2d(call.given["bad_tokens"])
    return call.ours_with("bad_tokens", rows[:1])


def _stop_sequences_missed(call: Call) -> Outcome:
    lengths = call.given["stop_seqs_len"]
    missed = np.flatnonzero(call.rows_that_differ("stop_flags"))
    lengths[missed[missed > 0]] = 0
    return call.ours_with("stop_seqs_len", lengths)


def _other_ties_or_no_length(call: Call) -> Outcome:
    tokens, lengths = call.theirs["verify_tokens"], call.ours["actual_candidate_lens"]
    scores = np.take_along_axis(call.given["probs"], tokens, 1)
    is_tie = (scores == call.ours["verify_scores"]) & (np.arange(tokens.shape[1]) < lengths[:, None])
    is_tie &= (tokens[:, :, None] == tokens[:, None, :]).sum(2) == 1
    top_p_unreached = (call.theirs["actual_candidate_lens"] == 0) & (lengths == tokens.shape[1])
    return call.ours | {
        "verify_tokens": np.where(is_tie, tokens, call.ours["verify_tokens"]),
        "actual_candidate_lens": np.where(top_p_unreached, 0, lengths).astype(lengths.dtype),
    }


def _any_values_in_missing_rows(call: Call) -> Outcome:
    is_missing = (as_numbers(call.ours["out"]) == -1).all(1, keepdims=True)
    return call.ours | {"out": np.where(is_missing, call.theirs["out"], call.ours["out"])}


def _draft_without_accepted_token(call: Call) -> Outcome:
    drafts = call.ours["draft_tokens"].copy()
    slots = np.flatnonzero(call.given["accept_num"].ravel()[: len(drafts)] == 0)
    drafts[slots, 0] = call.theirs["draft_tokens"][slots, 0]
    return call.ours | {"draft_tokens": drafts}


def _blocks_in_another_order(call: Call) -> Outcome:
    theirs, ours, given = call.theirs["block_tables"], call.ours["block_tables"], call.given["block_tables"]
    is_new = (ours != given) & (ours >= 0)
    if sorted(theirs[is_new]) != sorted(ours[is_new]):
        return call.ours
    return call.ours | {"block_tables": np.where(is_new, theirs, ours)}


_BAD_TOKENS = "each slot has its own row of bad_tokens", _first_row_of_bad_tokens
_MISSING_ROWS = "rows that do not exist are -1", _any_values_in_missing_rows
_DRAFTS = "drafts are left alone if no token is accepted", _draft_without_accepted_token
DOCUMENTED: dict[str, tuple[str, Callable[[Call], Outcome]]] = {
    "eagle_get_hidden_states": _MISSING_ROWS,
    "eagle_get_self_hidden_states": _MISSING_ROWS,
    "get_token_penalty_multi_scores": _BAD_TOKENS,
    "set_stop_value_multi_ends": ("stop sequences work in every slot", _stop_sequences_missed),
    "speculate_get_token_penalty_multi_scores": _BAD_TOKENS,
    "speculate_update": _DRAFTS,
    "speculate_update_v3": _DRAFTS,
    "step_paddle": ("block ids are handed out in slot order", _blocks_in_another_order),
    "top_k_renorm_probs": ("a row is divided by its sum even if nothing is cut", _uncut_rows_unchanged),
    "top_p_candidates": ("ties go to the lowest token, and a length is never 0", _other_ties_or_no_length),
}


def documented_difference(call: Call) -> str:
    if call.form["name"] not in DOCUMENTED:
        return ""
    text, rebuild = DOCUMENTED[call.form["name"]]
    try:
        return "" if differences(call.theirs, rebuild(call)) else text
    except (IndexError, KeyError, ValueError):  # Their outcome has other shapes, or ids out of range.
        return ""
