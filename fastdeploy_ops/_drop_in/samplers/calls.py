"""FastDeploy's samplers as one call of `sample_tokens` or `verify_tokens`."""

from collections.abc import Mapping
from operator import attrgetter, itemgetter
from typing import Any

import paddle
from paddle import Tensor

from fastdeploy_ops._drop_in.samplers.limits import GREEDY, TOP_P
from fastdeploy_ops._library import declarations, library

PLAIN_PENALTY = "get_token_penalty_multi_scores"
SPECULATIVE_PENALTY = "speculate_get_token_penalty_multi_scores"


class _Gatherer:
    """Puts an op's arguments in order. Passing this many by keyword would cost as much as the op."""

    def __init__(
        self, op: str, given: list[str], fields: Mapping[str, str], constants: Mapping[str, Any]
    ) -> None:
        """`given` names the arguments of each call, and `fields` those in the sampling metadata."""
        form = declarations()[op]
        self.names = [param["name"] for param in form["params"]]
        defaults = {param["name"]: None if param["dtype"] else 0 for param in form["params"]} | dict(
            constants
        )
        self._constants = tuple(defaults.values())
        self._fields = attrgetter(*fields.values())
        self._arrange = itemgetter(*map([*given, *fields, *defaults].index, self.names))

    def arguments(self, metadata: Any, *given: Any) -> tuple[Any, ...]:
        return self._arrange(given + self._fields(metadata) + self._constants)  # type: ignore[no-any-return]


def _shared_fields(penalty_label: str) -> dict[str, str]:
    fields = {
        "seeds": "seed",
        "positions": "step_idx",
        "temperature": "temperature",
        "top_p": "top_p",
        "repetition_penalty": "repetition_penalties",
        "frequency_penalty": "frequency_penalties",
        "presence_penalty": "presence_penalties",
        "history": "pre_token_ids",
        "history_lens": "step_idx",
        "banned_tokens": "bad_words_token_ids",
        "min_dec_len": "min_dec_lens",
        "end_tokens": "eos_token_ids",
    }
    if penalty_label:
        fields["banned_lens"] = "bad_words_token_len"
    if penalty_label in ("token_ids_all", "up_to_cur_len"):
        fields |= {"history": "token_ids_all", "history_starts": "prompt_lens"}
    return fields


class PlainCall(_Gatherer):
    def __init__(self, labels: Mapping[str, str]) -> None:
        """`labels` has the forms of the ops that FastDeploy's method calls."""
        fields = _shared_fields(labels[PLAIN_PENALTY])
        prompt = "token_ids_all" if "history_starts" in fields else "prompt_ids"
        fields |= {"top_k": "top_k", "min_p": "min_p", "prompt_ids": prompt, "prompt_lens": "prompt_lens"}
        super().__init__(
            "sample_tokens",
            ["logits"],
            fields,
            {"history_slack": int(labels[PLAIN_PENALTY] != "up_to_cur_len")},
        )

        self._op = library().sample_tokens

    def draw(self, logits: Tensor, metadata: Any) -> Tensor:
        """Returns the tokens as [B, 1]."""
        tokens: Tensor = self._op(*self.arguments(metadata, logits))[0]
        # The method `reshape_` takes longer than the whole op.
        paddle._C_ops.reshape_(tokens, [0, 1])  # type: ignore[attr-defined]
        return tokens


class SpeculativeCall(_Gatherer):
    def __init__(self, labels: Mapping[str, str], is_exact: bool) -> None:
        leaves_state, verify_label = "verify_draft_tokens" in labels, labels.get("speculate_verify")
        entries = {
            name: name for name in ("draft_tokens", "step_idx", "stop_flags", "max_dec_len", "is_block_step")
        }
        entries |= {"out_tokens": "accept_tokens", "out_lens": "accept_num"}
        if leaves_state or verify_label in ("first_rows", "reasoning"):
            entries["reasoning_status"] = "reasoning_status"
        self._entries = itemgetter(*entries.values())
        self._has_first_rows = leaves_state or verify_label == "first_rows"
        self._row_map = "cu_seqlens_q_output" if self._has_first_rows else "output_cum_offsets"
        self._is_exact = is_exact
        self.op = library().without_results.verify_tokens
        constants = {
            "history_slack": int(labels[SPECULATIVE_PENALTY] != "token_ids_all"),
            "unpenalized_guesses": True,
            "leave_state": leaves_state,
        }
        given = ["logits", self._row_map, "max_seq_len", "top_k", "max_candidate_len", *entries]
        super().__init__("verify_tokens", given, _shared_fields(labels[SPECULATIVE_PENALTY]), constants)

    def arguments_for(
        self, sampler: Any, config: Any, strategy: int, given: Mapping[str, Any]
    ) -> tuple[Any, ...]:
        """`given` has the arguments of `forward_cuda`."""
        metadata, state = given["sampling_metadata"], given["share_inputs"]
        row_map, size = state[self._row_map], state["seq_lens_this_time"].shape[0] + self._has_first_rows
        if row_map.shape[0] != size:
            row_map = row_map[:size]
        candidates = 0
        if strategy == TOP_P and not self._is_exact:
            candidates = (
                vars(sampler).get("speculative_max_candidate_len")
                or config.speculative_config.max_candidate_len
            )
        top_k = 1 if strategy == GREEDY else metadata.top_k
        return self.arguments(
            metadata,
            given["logits"],
            row_map,
            given["max_model_len"],
            top_k,
            candidates,
            *self._entries(state),
        )


def advance_seeds(metadata: Any, state: Any, increment: int) -> None:
    """From 2.6 the sampler advances the seeds, and only when it draws from them."""
    slots = state["seq_lens_this_time"], state["cu_seqlens_q_output"]
    library().without_results.build_sampling_params(
        metadata.top_p, metadata.top_k, metadata.seed, *slots, 0, increment
    )
