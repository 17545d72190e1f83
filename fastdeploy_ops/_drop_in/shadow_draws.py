"""Shadow mode for random draws: each of ours must be a token that FastDeploy's filters allow."""

from collections.abc import Iterable
from typing import Any

import numpy as np
from numpy.typing import NDArray
from paddle import Tensor

from fastdeploy_ops import _ops
from fastdeploy_ops._drop_in.comparison import Mismatch, Outcome, as_numbers, copied
from fastdeploy_ops._drop_in.meaning import Meaning
from fastdeploy_ops._drop_in.shadow_report import findings
from fastdeploy_ops._forms import names_of

# Room for float32 sums and for ties in the last bits.
_SLACK = 1e-4
_MIN_P_LAST = "min-p applies after top-p"
# The field of `SamplingMetadata` for each argument of the penalty ops. The others are in the runner's state.
_FIELDS = {
    "pre_ids": "pre_token_ids",
    "token_ids_all": "token_ids_all",
    "prompt_ids": "prompt_ids",
    "prompt_len": "prompt_lens",
    "prompt_lens": "prompt_lens",
    "penalty_scores": "repetition_penalties",
    "frequency_scores": "frequency_penalties",
    "presence_scores": "presence_penalties",
    "temperatures": "temperature",
    "bad_tokens": "bad_words_token_ids",
    "bad_tokens_len": "bad_words_token_len",
    "cur_len": "step_idx",
    "min_len": "min_dec_lens",
    "eos_token_id": "eos_token_ids",
}


def _is_allowed(probs: NDArray[Any], token: int, top_k: int, top_p: float, min_p: float = 0) -> bool:
    """In FastDeploy's order: min-p, then top-k, which renormalises, and then top-p."""
    if not 0 <= token < len(probs):
        return False
    own = probs[token] * (1 + _SLACK)
    larger, floor = probs[probs > own], min_p * probs.max()
    if own == 0 or own < floor or 0 < top_k <= len(larger):
        return False
    total = np.sort(probs[probs >= floor])[-top_k:].sum() if top_k > 0 else 1
    return bool(len(larger) == 0 or larger.sum() < (top_p + _SLACK) * total)


def _outside(draws: Iterable[tuple[int, int]], documented: str = "") -> Mismatch | None:
    if not (listed := list(draws)):
        return None
    row, token = listed[0]
    return Mismatch(
        "draws",
        f"{len(listed)} draws are outside their filters, first token {token} of row {row}",
        documented,
    )


def _column(tensor: Tensor | None, rows: int) -> NDArray[Any]:
    return np.zeros(rows, np.int64) if tensor is None else tensor.numpy().ravel()


def rejection_mismatch(given: Outcome, tokens: NDArray[Any]) -> Mismatch | None:
    probs = given["probs"].astype(np.float64)
    top_k, top_p = given.get("top_k", np.zeros(len(probs), int)).ravel(), given["top_p"].ravel()

    def is_allowed(row: int, token: int) -> bool:
        return _is_allowed(probs[row], token, top_k[row], 1) and _is_allowed(probs[row], token, 0, top_p[row])

    draws = enumerate(tokens.ravel().tolist())
    return _outside(
        (row, token) for row, token in draws if probs[row].max() > 0 and not is_allowed(row, token)
    )


def _their_probs(
    penalty: Meaning, logits: Tensor, metadata: Any, state: Any, max_seq_len: int
) -> NDArray[Any]:
    assert penalty.form
    own = {"logits": copied([logits])[0], "max_seq_len": max_seq_len}
    values = (
        own[name] if name in own else getattr(metadata, _FIELDS[name]) if name in _FIELDS else state[name]
        for name in names_of(penalty.form)
    )
    returned = penalty.theirs(*values)
    penalized = as_numbers((returned if isinstance(returned, Tensor) else own["logits"]).numpy()).astype(
        np.float64
    )
    with np.errstate(invalid="ignore"):
        weights = np.exp(penalized - penalized.max(1, keepdims=True))
        return np.asarray(weights / weights.sum(1, keepdims=True))


def check_sampling(penalty: Meaning, logits: Tensor, metadata: Any, drawn: Tensor) -> None:
    tokens = drawn.numpy().ravel().tolist()
    probs = _their_probs(penalty, logits, metadata, None, 0)
    top_k, top_p, min_p = (
        _column(own, len(probs)) for own in (metadata.top_k, metadata.top_p, metadata.min_p)
    )
    outside = [
        (row, token)
        for row, token in enumerate(tokens)
        if not np.isnan(probs[row]).any()
        and not _is_allowed(probs[row], token, top_k[row], top_p[row], min_p[row])
    ]
    only_by_order = all(
        _is_allowed(probs[row], token, top_k[row], top_p[row])
        and _is_allowed(probs[row], token, 0, 1, min_p[row])
        for row, token in outside
    )
    findings.count("Sampler", _outside(outside, _MIN_P_LAST if only_by_order else ""))


def check_verification(penalty: Meaning, metadata: Any, state: Any, keywords: dict[str, Any]) -> None:
    """`keywords` are those of our call of `verify_tokens`."""
    logits, max_seq_len = keywords["logits"], keywords["max_seq_len"]
    written = "step_idx", "stop_flags", "out_tokens", "out_lens"
    result = _ops.verify_tokens(
        **keywords | dict(zip(written, copied([keywords[name] for name in written]), strict=True))
    )
    probs = _their_probs(penalty, logits, metadata, state, max_seq_len)
    runs, counts = result.accept_tokens.numpy(), result.accept_num.numpy()
    if keywords["cu_seqlens_q_output"] is None:
        first_rows = np.arange(len(runs)) * max_seq_len - _column(keywords["output_cum_offsets"], 0)
    else:
        first_rows = _column(keywords["cu_seqlens_q_output"], 0)
    top_k, top_p = (_column(own, len(runs)) for own in (metadata.top_k, metadata.top_p))
    # The token that reaches the length limit is replaced, not drawn.
    room = _column(keywords["max_dec_len"], 0) - _column(keywords["step_idx"], 0) - 1
    candidates = keywords["max_candidate_len"]
    outside = (
        (row, token)
        for slot, run in enumerate(runs)
        for row, token in enumerate(run[: max(min(counts[slot], room[slot]), 0)].tolist(), first_rows[slot])
        if not (
            _is_allowed(probs[row], token, candidates, 1) and _is_allowed(probs[row], token, 0, top_p[slot])
            if candidates
            else _is_allowed(probs[row], token, top_k[slot], top_p[slot])
        )
    )
    findings.count("SpeculativeSampler", _outside(outside))
