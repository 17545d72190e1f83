"""This module turns a call of FastDeploy's samplers into one of `sample_tokens` or `verify_tokens`."""

from collections.abc import Mapping
from operator import attrgetter, itemgetter
from typing import Any, NamedTuple

import paddle
from paddle import Tensor

from fastdeploy_ops._drop_in.samplers import logprobs
from fastdeploy_ops._drop_in.samplers.rules import Rule
from fastdeploy_ops._library import declaration_of, library_with


class Step(NamedTuple):
    """A step holds the arguments that a speculative sampler has in every release."""

    sampler: Any
    logits: Tensor
    metadata: Any
    max_model_len: int
    state: Any

    @property
    def slots(self) -> int:
        return int(self.state["seq_lens_this_time"].shape[0])


class _Gatherer:
    """A gatherer puts an op's arguments in order. Passing so many by keyword would cost as much as the op."""

    def __init__(
        self, op: str, given: list[str], fields: Mapping[str, str], constants: Mapping[str, Any]
    ) -> None:
        """`given` names the arguments of each call, and `fields` those in the sampling metadata."""
        params = declaration_of(op)["params"]
        self.names = [param["name"] for param in params]
        defaults = {param["name"]: None if param["dtype"] else 0 for param in params} | dict(constants)
        self._constants = tuple(defaults.values())
        self._fields = attrgetter(*fields.values())
        self._arrange = itemgetter(*map(["banned_lens", *given, *fields, *defaults].index, self.names))

    def arguments(self, metadata: Any, *given: Any) -> tuple[Any, ...]:
        values = (_banned_lens(metadata), *given, *self._fields(metadata), *self._constants)
        return self._arrange(values)  # type: ignore[no-any-return]


def _banned_lens(metadata: Any) -> Any:
    """Before 2.5 only the runner's state has them. Past its length, a row holds an earlier request's."""
    if hasattr(metadata, "bad_words_token_len"):
        return metadata.bad_words_token_len
    return (metadata.share_inputs or {}).get("bad_tokens_len")


def _shared_fields(has_token_ids_all: bool) -> dict[str, str]:
    fields = {
        "seeds": "seed",
        "positions": "step_idx",
        "temperature": "temperature",
        "top_p": "top_p",
        "min_p": "min_p",
        "repetition_penalty": "repetition_penalties",
        "frequency_penalty": "frequency_penalties",
        "presence_penalty": "presence_penalties",
        "history": "pre_token_ids",
        "history_lens": "step_idx",
        "banned_tokens": "bad_words_token_ids",
        "min_dec_len": "min_dec_lens",
        "end_tokens": "eos_token_ids",
    }
    if has_token_ids_all:
        fields |= {"history": "token_ids_all", "history_starts": "prompt_lens"}
    return fields


class PlainCall(_Gatherer):
    def __init__(self, release: str) -> None:
        has_token_ids_all = release == "2.6"
        prompt = "token_ids_all" if has_token_ids_all else "prompt_ids"
        fields = _shared_fields(has_token_ids_all)
        fields |= {"top_k": "top_k", "prompt_ids": prompt, "prompt_lens": "prompt_lens"}
        # A plain step records its output from column 1, in every release.
        super().__init__(
            "sample_tokens", ["logits", "allowed_mask", *logprobs.OPTIONS], fields, {"history_slack": 1}
        )
        self._op = library_with("sample_tokens").sample_tokens

    def draw(self, logits: Tensor, metadata: Any, mask: Tensor | None = None) -> Tensor:
        return _as_column(self._op(*self.arguments(metadata, logits, mask, *logprobs.NONE))[0])

    def draw_with_logprobs(
        self, logits: Tensor, metadata: Any, mask: Tensor | None, options: tuple[Any, ...]
    ) -> tuple[Tensor, list[Tensor]]:
        tokens, logprob, top_ids, top_logprobs, _, ranks, _ = self._op(
            *self.arguments(metadata, logits, mask, *options)
        )
        packed = logprobs.packed((tokens, logprob, top_ids, top_logprobs, ranks), logits.shape[0])
        return _as_column(tokens), packed


def _as_column(tokens: Tensor) -> Tensor:
    # The method `reshape_` takes longer than the whole op.
    paddle._C_ops.reshape_(tokens, [0, 1])  # type: ignore[attr-defined]
    return tokens


class SpeculativeCall(_Gatherer):
    def __init__(self, release: str) -> None:
        entries = {
            name: name for name in ("draft_tokens", "step_idx", "stop_flags", "max_dec_len", "is_block_step")
        }
        entries |= {"out_tokens": "accept_tokens", "out_lens": "accept_num"}
        self._entries = itemgetter(*entries.values())
        self._has_first_rows = release in ("2.5", "2.6")
        self._row_map = "cu_seqlens_q_output" if self._has_first_rows else "output_cum_offsets"
        self.op = library_with("verify_tokens").without_results.verify_tokens
        self.op_with_results = library_with("verify_tokens").verify_tokens
        # 2.6 advances the state in a later op, which records the output from column 0.
        is_unified = release == "2.6"
        constants = {
            "history_slack": int(not is_unified),
            "leave_state": is_unified,
        }
        given = ["logits", self._row_map, "max_seq_len", "top_k", "max_candidate_len", "reasoning_status"]
        given += ["unpenalized_guesses", *logprobs.OPTIONS]
        super().__init__("verify_tokens", [*given, *entries], _shared_fields(is_unified), constants)

    def arguments_for(
        self,
        step: Step,
        rule: Rule,
        reasoning_status: Tensor | None,
        ignores_guesses: bool,
        options: tuple[Any, ...],
    ) -> tuple[Any, ...]:
        row_map, size = step.state[self._row_map], step.slots + self._has_first_rows
        return self.arguments(
            step.metadata,
            step.logits,
            row_map if row_map.shape[0] == size else row_map[:size],
            step.max_model_len,
            1 if rule is Rule.GREEDY else step.metadata.top_k,
            step.sampler.speculative_max_candidate_len if rule is Rule.CANDIDATES else 0,
            reasoning_status,
            ignores_guesses,
            *options,
            *self._entries(step.state),
        )
