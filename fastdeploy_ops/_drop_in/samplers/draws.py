"""Shadow mode for random draws: each of ours must be a token that FastDeploy's filters allow."""

from collections.abc import Iterable
from typing import Any

import numpy as np
from numpy.typing import NDArray
from paddle import Tensor

from fastdeploy_ops import _ops
from fastdeploy_ops._drop_in.meaning import Meaning
from fastdeploy_ops._drop_in.report import Mismatch
from fastdeploy_ops._upstream.calls import as_numbers, copied
from fastdeploy_ops._upstream.differences import as_text
from fastdeploy_ops._upstream.filters import draws_outside, is_allowed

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


def _column(tensor: Tensor | None, rows: int) -> NDArray[Any]:
    return np.zeros(rows, np.int64) if tensor is None else tensor.numpy().ravel()


def _mismatch(draws: Iterable[tuple[int, int]], documented: str = "") -> Mismatch | None:
    found = draws_outside(draws)
    return Mismatch("draws", as_text(found), documented) if found else None


def _their_probs(
    penalty: Meaning, logits: Tensor, metadata: Any, state: Any, max_seq_len: int
) -> NDArray[Any]:
    assert penalty.form
    own = copied({"logits": logits, "max_seq_len": max_seq_len})
    values = (
        own[name] if name in own else getattr(metadata, _FIELDS[name]) if name in _FIELDS else state[name]
        for name in penalty.form.parameters
    )
    assert penalty.theirs
    returned = penalty.theirs(*values)
    penalized = as_numbers((returned if isinstance(returned, Tensor) else own["logits"]).numpy()).astype(
        np.float64
    )
    with np.errstate(invalid="ignore"):
        weights = np.exp(penalized - penalized.max(1, keepdims=True))
        return np.asarray(weights / weights.sum(1, keepdims=True))


def check_sampling(penalty: Meaning, logits: Tensor, metadata: Any, drawn: Tensor) -> Mismatch | None:
    tokens = drawn.numpy().ravel().tolist()
    probs = _their_probs(penalty, logits, metadata, None, 0)
    top_k, top_p, min_p = (
        _column(own, len(probs)) for own in (metadata.top_k, metadata.top_p, metadata.min_p)
    )
    outside = [
        (row, token)
        for row, token in enumerate(tokens)
        if not np.isnan(probs[row]).any()
        and not is_allowed(probs[row], token, top_k[row], top_p[row], min_p[row])
    ]
    only_by_order = all(
        is_allowed(probs[row], token, top_k[row], top_p[row])
        and is_allowed(probs[row], token, 0, 1, min_p[row])
        for row, token in outside
    )
    return _mismatch(outside, _MIN_P_LAST if only_by_order else "")


def check_verification(
    penalty: Meaning, metadata: Any, state: Any, keywords: dict[str, Any]
) -> Mismatch | None:
    """`keywords` are those of our call of `verify_tokens`."""
    logits, max_seq_len = keywords["logits"], keywords["max_seq_len"]
    written = "step_idx", "stop_flags", "out_tokens", "out_lens"
    result = _ops.verify_tokens(**keywords | copied({name: keywords[name] for name in written}))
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
            is_allowed(probs[row], token, candidates, 1) and is_allowed(probs[row], token, 0, top_p[slot])
            if candidates
            else is_allowed(probs[row], token, top_k[slot], top_p[slot])
        )
    )
    return _mismatch(outside)
