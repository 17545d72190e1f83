"""This class serves, or shadows, the sampler that verifies guesses."""

from collections.abc import Callable
from operator import itemgetter
from types import MappingProxyType
from typing import Any

import paddle
from paddle import Tensor

from fastdeploy_ops._drop_in.report import Mismatch
from fastdeploy_ops._drop_in.samplers import calls, draws, logprobs, rules
from fastdeploy_ops._drop_in.samplers.accepted import AcceptedTokens
from fastdeploy_ops._drop_in.samplers.penalties import SPECULATIVE_PENALTY
from fastdeploy_ops._drop_in.samplers.replacements import SamplerReplacement, reports_entropy
from fastdeploy_ops._drop_in.wrapper import Arguments, DelegatedError, Keywords
from fastdeploy_ops._upstream.form import Function


class SpeculativeReplacement(SamplerReplacement):
    name, entry = "SpeculativeSampler", "verify_tokens"
    _STEP = "self logits sampling_metadata max_model_len share_inputs"
    _FLAGS = "accept_all_drafts reject_all_drafts"
    signatures = MappingProxyType(
        {
            f"{_STEP} {_FLAGS}": (SPECULATIVE_PENALTY, "top_p_candidates", "speculate_verify"),
            f"{_STEP} token_num_output_cpu increment_value {_FLAGS} real_bsz": (
                SPECULATIVE_PENALTY,
                "top_p_candidates",
                "build_sampling_params",
                "verify_draft_tokens",
            ),
        }
    )
    _step_of = itemgetter(*_STEP.split())

    def _prepare(self, release: str) -> None:
        self._call = calls.SpeculativeCall(release)

    def _accepted(self, given: Keywords) -> tuple[calls.Step, rules.Rule]:
        step = calls.Step(*self._step_of(given))
        accepts_all = given.get("accept_all_drafts", False) and not self._refuses_all(given)
        if reason := rules.why_not_speculative(step.sampler, self.release, accepts_all):
            raise DelegatedError(reason)
        return step, rules.rule_of(step.sampler, self.release, self.plan.settings.verifies_exactly)

    def _refuses_all(self, given: Keywords) -> bool:
        return given.get("reject_all_drafts") or rules.refuses_all_guesses(given["self"])

    def _verification(
        self, given: Keywords, step: calls.Step, rule: rules.Rule, status: Any, *rest: Any
    ) -> Arguments:
        """Return our op's arguments. A reasoning status of 1 refuses a slot's guesses."""
        if self._refuses_all(given):
            status = paddle.ones([step.slots], "int32")
        return self._call.arguments_for(step, rule, status, *rest)

    def _reasoning_status(self, step: calls.Step) -> Any:
        return step.state["reasoning_status"] if self.release in ("2.5", "2.6") else None

    def _in_phase(self, step: calls.Step) -> tuple[calls.Step, Tensor]:
        """Apply the phase tags to copies of the logits and the status, so that a refusal loses nothing."""
        state, logits, status = step.state, step.logits.clone(), step.state["reasoning_status"].clone()
        history = [step.metadata.pre_token_ids] if self.release != "2.6" else _from_column_one(step.metadata)
        self.module.reasoning_phase_token_constraint(
            logits,
            *history,
            *(state[name] for name in ("stop_flags", "seq_lens_this_time", "seq_lens_encoder", "step_idx")),
            state["reasoning_allowed_tokens"],
            status,
            *(
                state[name]
                for name in ("batch_id_per_token_output", "cu_seqlens_q_output", "enable_thinking")
            ),
            step.sampler.think_end_id,
            step.sampler.line_break_id,
        )
        return step._replace(logits=logits), status

    def serve(self, arguments: Arguments, keywords: Keywords) -> Any:
        given = self._named(arguments, keywords)
        step, rule = self._accepted(given)
        sampler, state = step.sampler, step.state
        has_phases = vars(sampler).get("enf_gen_phase_tag")
        step, status = self._in_phase(step) if has_phases else (step, self._reasoning_status(step))
        output = self._output(state["accept_tokens"], None, state["accept_num"])
        metadata = step.metadata
        has_logprobs = metadata.max_num_logprobs is not None
        has_our_logprobs = has_logprobs and logprobs.are_ours(sampler, metadata)
        needs_rows = (has_logprobs and not has_our_logprobs) or rules.keeps_sampling_mask(metadata)
        if needs_rows or reports_entropy(sampler):
            # The minimum length depends on `step_idx`, which the verification may advance.
            output.logits = self._step_penalized(self._penalty.run, step)
        options = logprobs.options(metadata, True) if has_our_logprobs else logprobs.NONE
        # What is reported from FastDeploy's penalties must be what was drawn from, and they count no guess.
        values = self._verification(given, step, rule, status, needs_rows, options)
        results = (self._call.op_with_results if has_our_logprobs else self._call.op)(*values)
        try:
            if has_phases:
                state["reasoning_status"].copy_(status, False)
            if self.release == "2.6" and rules.is_naive(sampler):
                # No proposer follows, which would set the next step's lengths.
                lengths = state["seq_lens_this_time"]
                lengths[:] = state["accept_num"][: step.slots].reshape(lengths.shape)
            if has_logprobs or needs_rows:
                accepted = AcceptedTokens(step, self.release, given.get("real_bsz", 0))
                if has_our_logprobs:
                    accepted.add_logprobs(output, results)
                elif has_logprobs:
                    accepted.add_their_logprobs(output)
                if rules.keeps_sampling_mask(metadata):
                    accepted.add_sampling_mask(output, self.module)
        except self.refusals as error:
            raise self._too_late(error) from error
        return output

    def _step_penalized(self, op: Function | None, step: calls.Step) -> Tensor:
        return self._penalized(op, step.logits, step.metadata, step.state, step.max_model_len)

    def shadow(self, arguments: Arguments, keywords: Keywords) -> Callable[[Any], Mismatch | None]:
        given = self._named(arguments, keywords)
        step, rule = self._accepted(given)
        values = self._verification(given, step, rule, self._reasoning_status(step), True, logprobs.NONE)
        ours = dict(zip(self._call.names, values, strict=True))
        mismatch = draws.check_verification(
            self._step_penalized(self._their_penalty, step), step.metadata, ours
        )
        return lambda result: mismatch


def _from_column_one(metadata: Any) -> list[Tensor]:
    """The op counts a slot's output from column 1, and the step of 2.6 records it from column 0."""
    return [metadata.token_ids_all, metadata.prompt_lens - 1]
