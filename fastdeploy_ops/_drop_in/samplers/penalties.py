"""This module calls a penalty op as FastDeploy's samplers do. Only reports of logits need it."""

from typing import Any

from paddle import Tensor

from fastdeploy_ops._upstream.form import Form, Function

PLAIN_PENALTY = "get_token_penalty_multi_scores"
SPECULATIVE_PENALTY = "speculate_get_token_penalty_multi_scores"
# The field of `SamplingMetadata` for each argument. The others are in the runner's state.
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


def penalized(
    op: Function, form: Form, logits: Tensor, metadata: Any, state: Any = None, max_seq_len: int = 0
) -> Tensor:
    """Return a copy of the logits, after the penalties and the temperature. `op` has that form."""
    result: Tensor = logits._copy_to(logits.place, False)
    given = {"logits": result, "max_seq_len": max_seq_len}

    def argument(name: str) -> Any:
        if name in given:
            return given[name]
        return getattr(metadata, _FIELDS[name]) if name in _FIELDS else state[name]

    op(*map(argument, form.parameters))
    return result
