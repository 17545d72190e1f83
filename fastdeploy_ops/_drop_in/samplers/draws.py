"""In shadow mode, each of our random draws must be a token that FastDeploy's filters allow."""

from collections.abc import Iterable
from typing import Any

import numpy as np
from numpy.typing import NDArray
from paddle import Tensor

from fastdeploy_ops import _ops
from fastdeploy_ops._drop_in.report import Mismatch
from fastdeploy_ops._upstream.calls import as_numbers, copied
from fastdeploy_ops._upstream.differences import as_text
from fastdeploy_ops._upstream.filters import draws_outside, is_allowed

_MIN_P_LAST = "min-p applies after top-p"


def _column(tensor: Tensor | None, rows: int) -> NDArray[Any]:
    return np.zeros(rows, np.int64) if tensor is None else tensor.numpy().ravel()


def _mismatch(draws: Iterable[tuple[int, int]], documented: str = "") -> Mismatch | None:
    found = draws_outside(draws)
    return Mismatch("draws", as_text(found), documented) if found else None


def _probabilities(logits: Tensor) -> NDArray[Any]:
    values = as_numbers(logits.numpy()).astype(np.float64)
    with np.errstate(invalid="ignore"):
        weights = np.exp(values - values.max(1, keepdims=True))
        return np.asarray(weights / weights.sum(1, keepdims=True))


def _filters(metadata: Any, slots: int) -> Iterable[NDArray[Any]]:
    return (_column(setting, slots) for setting in (metadata.top_k, metadata.top_p, metadata.min_p))


def check_sampling(penalized: Tensor, metadata: Any, drawn: Tensor) -> Mismatch | None:
    """`penalized` has the logits after FastDeploy's penalty op."""
    tokens, probs = drawn.numpy().ravel().tolist(), _probabilities(penalized)
    top_k, top_p, min_p = _filters(metadata, len(probs))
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


def check_verification(penalized: Tensor, metadata: Any, keywords: dict[str, Any]) -> Mismatch | None:
    """`keywords` are those of our call of `verify_tokens`."""
    written = "step_idx", "stop_flags", "out_tokens", "out_lens"
    result = _ops.verify_tokens(**keywords | copied({name: keywords[name] for name in written}))
    probs = _probabilities(penalized)
    runs, counts = result.accept_tokens.numpy(), result.accept_num.numpy()
    if keywords["cu_seqlens_q_output"] is None:
        first_rows = np.arange(len(runs)) * keywords["max_seq_len"] - _column(
            keywords["output_cum_offsets"], 0
        )
    else:
        first_rows = _column(keywords["cu_seqlens_q_output"], 0)
    top_k, top_p, min_p = _filters(metadata, len(runs))
    # The token that reaches the length limit is replaced, not drawn.
    room = _column(keywords["max_dec_len"], 0) - _column(keywords["step_idx"], 0) - 1
    candidates = keywords["max_candidate_len"]

    def passes(slot: int, row: int, token: int) -> bool:
        # The rule of candidates sums top-p over the whole row, not over what top-k left.
        in_nucleus = is_allowed(probs[row], token, 0 if candidates else top_k[slot], top_p[slot])
        return in_nucleus and is_allowed(probs[row], token, candidates, 1, min_p[slot])

    outside = (
        (row, token)
        for slot, run in enumerate(runs)
        for row, token in enumerate(run[: max(min(counts[slot], room[slot]), 0)].tolist(), first_rows[slot])
        if not passes(slot, row, token)
    )
    return _mismatch(outside)
