"""These records cover penalties, filters and the rejection sampler."""

from typing import Any

import numpy as np

from fastdeploy_ops._upstream.calls import Call, Outcome
from fastdeploy_ops._upstream.filters import draws_outside, is_allowed
from fastdeploy_ops._upstream.form import Function
from fastdeploy_ops._upstream.record import Disagreement, KnownDifference, OpRecord, Probe, ProbeInputs, flat


def _penalize(op: Function, x: ProbeInputs) -> tuple[Any, ...]:
    scores = x.f32(1), x.f32(1), x.f32(0), x.f32(1)
    lengths = x.i64(1), x.i64(1), x.i64(1), x.i64(0)
    return flat(op(x.i64([0, -1, 1, -1]), x.f32([0, 0, 0]), *scores, x.i64(-1), *lengths, x.i64(2)))


def _draws_are_allowed(call: Call, theirs: Outcome, ours: Outcome) -> dict[str, str]:
    probs, top_p = ours["probs"].astype(np.float64), ours["top_p"].ravel()
    top_k = ours.get("top_k", np.zeros(len(probs), int)).ravel()

    def passes_both(row: int, token: int) -> bool:
        return is_allowed(probs[row], token, top_k[row], 1) and is_allowed(probs[row], token, 0, top_p[row])

    draws = enumerate(ours["ids"].ravel().tolist())
    return draws_outside(
        (row, token) for row, token in draws if probs[row].max() > 0 and not passes_both(row, token)
    )


def _uncut_rows_unchanged(found: Disagreement) -> Outcome:
    probs, name = found.given["probs"], found.form.results[0]
    top_k = found.given["top_k"].ravel()[: len(probs), None]
    is_uncut = top_k >= np.count_nonzero(probs, axis=1)[:, None]
    is_unchanged = is_uncut & found.rows_that_differ(name)[:, None]
    return found.ours | {name: np.where(is_unchanged, probs, found.ours[name])}


def _first_row_of_bad_tokens(found: Disagreement) -> Outcome:
    if "bad_tokens_len" in found.call:
        return found.ours
    return found.ours_with("bad_tokens", np.atleast_2d(found.given["bad_tokens"])[:1])


_PENALTY_FORMS = {"2.3": "", "2.5": "bad_tokens_len", "2.6": "token_ids_all"}
_BAD_TOKENS = KnownDifference("each slot has its own row of bad_tokens", _first_row_of_bad_tokens)


def _air_draws_are_allowed(call: Call, theirs: Outcome, ours: Outcome) -> dict[str, str]:
    return _draws_are_allowed(call, theirs, ours | {"probs": ours["x"], "top_p": ours["ps"]})


RECORDS = [
    OpRecord("air_top_p_sampling", compare=_air_draws_are_allowed),
    OpRecord("reasoning_phase_token_constraint", {"2.5": "", "2.6": "token_ids_all"}),
    OpRecord(
        "get_token_penalty_multi_scores",
        _PENALTY_FORMS,
        probe=Probe(_penalize, {(0, -1, 0): "token_ids_all"}),
        known_differences=[_BAD_TOKENS],
    ),
    OpRecord("min_p_sampling"),
    OpRecord("rejection_top_p_sampling", compare=_draws_are_allowed),
    OpRecord("speculate_get_token_penalty_multi_scores", _PENALTY_FORMS, known_differences=[_BAD_TOKENS]),
    OpRecord(
        "top_k_renorm_probs",
        known_differences=[
            KnownDifference("a row is divided by its sum even if nothing is cut", _uncut_rows_unchanged)
        ],
    ),
]
