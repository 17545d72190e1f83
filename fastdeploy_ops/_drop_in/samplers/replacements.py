"""These classes serve, or shadow, the `forward_cuda` of each sampler class."""

import copy
import importlib
from collections.abc import Callable, Mapping
from operator import itemgetter
from types import MappingProxyType, ModuleType
from typing import Any

import paddle
from paddle import Tensor

from fastdeploy_ops._drop_in.installed import parameter_names
from fastdeploy_ops._drop_in.plan import Plan
from fastdeploy_ops._drop_in.report import Mismatch, Tally
from fastdeploy_ops._drop_in.samplers import calls, draws, rules
from fastdeploy_ops._drop_in.samplers.accepted import AcceptedTokens
from fastdeploy_ops._drop_in.samplers.penalties import PLAIN_PENALTY, SPECULATIVE_PENALTY, penalized
from fastdeploy_ops._drop_in.wrapper import Arguments, DelegatedError, Keywords, RefusedMidwayError
from fastdeploy_ops._upstream.form import Function
from fastdeploy_ops._upstream.modules import OUTPUTS_MODULE

# The attribute in which we keep a sampler's `fd_config`.
CONFIG = "_fastdeploy_ops_config"


def _reports_entropy(sampler: Any) -> bool:
    config = vars(sampler).get(CONFIG)
    return config is not None and bool(getattr(config.model_config, "enable_entropy", False))


class SamplerReplacement:
    """A sampler class is replaced only if we know its method, and every op that the method calls.

    Attributes:
        signatures: For each list of parameters, the ops whose work the method does. The first is the
            penalty op, and the form of the last shows the layout of the state.
        release: The first release with that layout.
    """

    name: str
    entry: str
    signatures: Mapping[str, tuple[str, ...]]
    # A missing field or entry shows another layout, like a refused argument.
    refusals: tuple[type[Exception], ...] = (AttributeError, KeyError, TypeError, ValueError)

    def __init__(self, module: ModuleType, plan: Plan) -> None:
        self.module, self.plan = module, plan
        self.owner: Any = getattr(module, self.name, None)
        self.theirs: Any = getattr(self.owner, "forward_cuda", None)
        self.names = parameter_names(self.theirs) or []
        self.ops = self.signatures.get(" ".join(self.names), ())
        self.release = ""
        self.tally = Tally(self.name)

    def why_left(self) -> str:
        if self.plan.settings.excludes(self.name):
            return "excluded"
        if not self.ops:
            return f"unknown signature ({', '.join(self.names)})"
        for op in self.ops:
            if op not in self.plan.meanings or self.plan.meanings[op].left_because:
                return f"it does the work of {op}, whose meaning is not known"
        return ""

    def _named(self, arguments: Arguments, keywords: Keywords) -> Keywords:
        given = dict(zip(self.names, arguments, strict=False), **keywords)
        if not self.release:
            self._settle(given["logits"])
        return given

    def _settle(self, logits: Tensor) -> None:
        if self.tally.left_alone:
            raise DelegatedError("left alone")
        meanings = [self.plan.meanings[op] for op in self.ops]
        for meaning in meanings:
            meaning.settle_for([logits])
        if reason := self.why_left():
            self.tally.leave_alone(reason)
            raise DelegatedError("left alone")
        if any(meaning.probe for meaning in meanings):
            raise DelegatedError("not probed yet")
        penalty, layout = meanings[0], meanings[-1]
        assert penalty.form and layout.form
        self._penalty, self._their_penalty = penalty.form, penalty.theirs
        self._output = importlib.import_module(OUTPUTS_MODULE).SamplerOutput
        release = layout.record.first_release(layout.form.label)
        self._prepare(release)
        self.release = release

    def _prepare(self, release: str) -> None:
        raise NotImplementedError

    def _penalized(self, op: Function | None, logits: Tensor, *context: Any) -> Tensor:
        assert op
        return penalized(op, self._penalty, logits, *context)

    def _too_late(self, error: Exception) -> RuntimeError:
        """FastDeploy's method must not get a call whose work is partly done."""
        return RuntimeError(f"{self.name}: the tokens were drawn, but reporting on them raised {error!r}")


class PlainReplacement(SamplerReplacement):
    name, entry = "Sampler", "sample_tokens"
    signatures = dict.fromkeys(
        ("self logits sampling_metadata skip_idx_list", "self logits sampling_metadata p_done_idxs"),
        (PLAIN_PENALTY,),
    )

    def _prepare(self, release: str) -> None:
        self._call = calls.PlainCall(release)

    def _accepted(self, given: Keywords) -> tuple[Any, Tensor, Any]:
        if reason := rules.why_not_plain(given["sampling_metadata"]):
            raise DelegatedError(reason)
        return given["self"], given["logits"], given["sampling_metadata"]

    def serve(self, arguments: Arguments, keywords: Keywords) -> Any:
        given = self._named(arguments, keywords)
        sampler, logits, metadata = self._accepted(given)
        guided_slots = given.get(self.names[-1], [])
        logits = sampler.guided_decoding.apply_token_mask(logits, guided_slots)
        raw = _scores(sampler, logits, metadata, "raw")
        for processor in metadata.logits_processors or ():
            logits = processor.apply(logits)
        wants_processed = metadata.max_num_logprobs is not None and raw is None
        try:
            output = self._output(sampled_token_ids=self._call.draw(logits, metadata), logprobs_tensors=None)
            if wants_processed or metadata.enable_early_stop or _reports_entropy(sampler):
                logits = output.logits = self._penalized(self._penalty.run, logits, metadata)
        except self.refusals as refusal:
            # A second mask changes nothing, but the processors must not run twice.
            rest = copy.copy(metadata)
            rest.logits_processors = []
            if raw is not None:
                rest.max_num_logprobs = None
            raise RefusedMidwayError(
                refusal,
                lambda: _with_logprobs(
                    self.theirs(sampler, logits, rest, guided_slots), sampler, raw, metadata
                ),
            ) from None
        try:
            if metadata.enable_early_stop:
                probs = paddle.nn.functional.softmax(logits)
                sampler.early_stopper.process(probs, output.sampled_token_ids, metadata.stop_flags)
            scores = _scores(sampler, logits, metadata, "processed") if wants_processed else raw
            return _with_logprobs(output, sampler, scores, metadata)
        except self.refusals as error:
            raise self._too_late(error) from error

    def shadow(self, arguments: Arguments, keywords: Keywords) -> Callable[[Any], Mismatch | None]:
        _, logits, metadata = self._accepted(self._named(arguments, keywords))
        theirs = self._penalized(self._their_penalty, logits, metadata)
        mismatch = draws.check_sampling(theirs, metadata, self._call.draw(logits, metadata))
        return lambda result: mismatch


def _scores(sampler: Any, logits: Tensor, metadata: Any, stage: str) -> Tensor | None:
    """Return what the call reports as logprobs, if it takes them from that stage of the logits."""
    if metadata.max_num_logprobs is None or not sampler.logprobs_mode.startswith(stage):
        return None
    if sampler.logprobs_mode.endswith("logits"):
        return logits.clone()
    return sampler.compute_logprobs(logits, metadata)  # type: ignore[no-any-return]


def _with_logprobs(output: Any, sampler: Any, scores: Tensor | None, metadata: Any) -> Any:
    if scores is not None:
        output.logprobs_tensors = sampler.gather_logprobs(
            scores, metadata.max_num_logprobs, token_ids=output.sampled_token_ids
        )
    return output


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

    def _verification(self, given: Keywords, step: calls.Step, rule: rules.Rule, status: Any) -> Arguments:
        """Return our op's arguments. A reasoning status of 1 refuses a slot's guesses."""
        if self._refuses_all(given):
            status = paddle.ones([step.slots], "int32")
        return self._call.arguments_for(step, rule, status)

    def _reasoning_status(self, step: calls.Step) -> Any:
        return step.state["reasoning_status"] if self.release in ("2.5", "2.6") else None

    def _in_phase(self, step: calls.Step) -> tuple[calls.Step, Tensor]:
        """Apply the phase tags to copies of the logits and the status, so that a refusal loses nothing."""
        state, logits, status = step.state, step.logits.clone(), step.state["reasoning_status"].clone()
        self.module.reasoning_phase_token_constraint(
            logits,
            step.metadata.pre_token_ids,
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
        reports_tokens = step.metadata.max_num_logprobs is not None or rules.keeps_sampling_mask(
            step.metadata
        )
        if reports_tokens or _reports_entropy(sampler):
            # The minimum length depends on `step_idx`, which the verification may advance.
            output.logits = self._step_penalized(self._penalty.run, step)
        self._call.op(*self._verification(given, step, rule, status))
        try:
            if has_phases:
                state["reasoning_status"].copy_(status, False)
            if self.release == "2.6":
                self._finish_unified_step(step, given["increment_value"])
            if reports_tokens:
                self._report(step, output, given.get("real_bsz", 0))
        except self.refusals as error:
            raise self._too_late(error) from error
        return output

    def _step_penalized(self, op: Function | None, step: calls.Step) -> Tensor:
        return self._penalized(op, step.logits, step.metadata, step.state, step.max_model_len)

    def _finish_unified_step(self, step: calls.Step, increment: int) -> None:
        if rules.is_naive(step.sampler):
            # No proposer follows, which would set the next step's lengths.
            lengths = step.state["seq_lens_this_time"]
            lengths[:] = step.state["accept_num"][: step.slots].reshape(lengths.shape)
        elif step.sampler.verify_strategy.value == rules.Rule.EXACT.value:
            calls.advance_seeds(step, increment)

    def _report(self, step: calls.Step, output: Any, running: int) -> None:
        accepted = AcceptedTokens(step, output.logits, self.release, running)
        if step.metadata.max_num_logprobs is not None:
            accepted.add_logprobs(output)
        if rules.keeps_sampling_mask(step.metadata):
            accepted.add_sampling_mask(output, self.module)

    def shadow(self, arguments: Arguments, keywords: Keywords) -> Callable[[Any], Mismatch | None]:
        given = self._named(arguments, keywords)
        step, rule = self._accepted(given)
        values = self._verification(given, step, rule, self._reasoning_status(step))
        ours = dict(zip(self._call.names, values, strict=True))
        mismatch = draws.check_verification(
            self._step_penalized(self._their_penalty, step), step.metadata, ours
        )
        return lambda result: mismatch
