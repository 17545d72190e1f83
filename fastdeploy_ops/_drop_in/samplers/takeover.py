"""Finds the samplers that we know, and puts our `forward_cuda` in their classes."""

import copy
import functools
import gc
import importlib
from collections.abc import Callable
from types import MethodType, ModuleType
from typing import Any

from paddle import Tensor

from fastdeploy_ops._drop_in.installed import is_ours, parameter_names
from fastdeploy_ops._drop_in.plan import Plan
from fastdeploy_ops._drop_in.report import Mismatch, Tally, report
from fastdeploy_ops._drop_in.samplers import calls, draws, limits
from fastdeploy_ops._drop_in.wrapper import Arguments, DelegatedError, Keywords, RefusedMidwayError, wrap
from fastdeploy_ops._upstream.modules import OUTPUTS_MODULE

_CONFIG = "_fastdeploy_ops_config"
_SPECULATIVE = "self logits sampling_metadata max_model_len share_inputs"
_FLAGS = "accept_all_drafts reject_all_drafts"
_SPECULATIVE_2_6 = f"{_SPECULATIVE} token_num_output_cpu increment_value {_FLAGS}"
# The ops whose work each signature of `forward_cuda` does.
_OPS_BEFORE_2_6 = calls.SPECULATIVE_PENALTY, "top_p_candidates", "speculate_verify"
_OPS_2_6 = calls.SPECULATIVE_PENALTY, "top_p_candidates", "verify_draft_tokens", "build_sampling_params"
_SIGNATURES: dict[str, dict[str, tuple[str, ...]]] = {
    "Sampler": {"self logits sampling_metadata p_done_idxs": (calls.PLAIN_PENALTY,)},
    "SpeculativeSampler": {
        f"{_SPECULATIVE} {_FLAGS}": _OPS_BEFORE_2_6,
        _SPECULATIVE_2_6: _OPS_2_6,
        f"{_SPECULATIVE_2_6} real_bsz": _OPS_2_6,
    },
}


class Takeover:
    """One sampler class. It is replaced only if we know its method, and every op that the method calls."""

    name: str
    entry: str
    # A missing field or entry shows another layout, like a refused argument.
    refusals: tuple[type[Exception], ...] = (AttributeError, KeyError, TypeError, ValueError)

    def __init__(self, module: ModuleType, plan: Plan) -> None:
        self.plan = plan
        self.owner: Any = getattr(module, self.name, None)
        self.theirs: Any = getattr(self.owner, "forward_cuda", None)
        self.names = parameter_names(self.theirs) or []
        self.ops = _SIGNATURES[self.name].get(" ".join(self.names), ())
        self.call: Any = None  # It is made once the forms of those ops are settled.
        self.tally = Tally(self.name)

    def why_left(self) -> str:
        if self.plan.settings.excludes(self.name):
            return "excluded"
        if not self.ops:
            return f"unknown signature ({', '.join(self.names)})"
        for op in self.ops:
            meaning = self.plan.meanings.get(op)
            # Only target matching calls this one.
            is_needed = meaning is not None or op != "build_sampling_params"
            if is_needed and (meaning is None or meaning.left_because):
                return f"it does the work of {op}, whose meaning is not known"
        return ""

    def settle(self, logits: Tensor) -> None:
        if self.tally.left_alone:
            raise DelegatedError("left alone")
        meanings = {op: self.plan.meanings[op] for op in self.ops if op in self.plan.meanings}
        for meaning in meanings.values():
            meaning.settle_for([logits])
        if reason := self.why_left():
            self.tally.leave_alone(reason)
            raise DelegatedError("left alone")
        if any(meaning.probe for meaning in meanings.values()):
            raise DelegatedError("not probed yet")
        self.output = importlib.import_module(OUTPUTS_MODULE).SamplerOutput
        self.call = self.make_call(
            {op: meaning.form.label for op, meaning in meanings.items() if meaning.form}
        )

    def make_call(self, labels: dict[str, str]) -> Any:
        raise NotImplementedError

    def named(self, arguments: Arguments, keywords: Keywords) -> Keywords:
        return dict(zip(self.names, arguments, strict=False), **keywords)


class PlainTakeover(Takeover):
    name, entry = "Sampler", "sample_tokens"

    def make_call(self, labels: dict[str, str]) -> Any:
        return calls.PlainCall(labels)

    def _accepted(self, given: Keywords) -> tuple[Any, Tensor, Any]:
        sampler, logits, metadata = given["self"], given["logits"], given["sampling_metadata"]
        if not self.call:
            self.settle(logits)
        if reason := limits.why_not_plain(sampler, metadata, vars(sampler).get(_CONFIG)):
            raise DelegatedError(reason)
        return sampler, logits, metadata

    def serve(self, arguments: Arguments, keywords: Keywords) -> Any:
        given = self.named(arguments, keywords)
        sampler, logits, metadata = self._accepted(given)
        logits = sampler.guided_decoding.apply_token_mask(logits, given.get("p_done_idxs", []))
        if (count := metadata.max_num_logprobs) is not None:
            is_raw = sampler.logprobs_mode == "raw_logprobs"
            raw = sampler.compute_logprobs(logits, metadata) if is_raw else logits.clone()
        for processor in metadata.logits_processors or ():
            logits = processor.apply(logits)

        def with_logprobs(output: Any) -> Any:
            if count is not None:
                output.logprobs_tensors = sampler.gather_logprobs(
                    raw, count, token_ids=output.sampled_token_ids
                )
            return output

        try:
            tokens = self.call.draw(logits, metadata)
        except self.refusals as refusal:
            # A second mask changes nothing, but the processors must not run twice.
            rest = copy.copy(metadata)
            rest.logits_processors, rest.max_num_logprobs = [], None
            raise RefusedMidwayError(
                refusal, lambda: with_logprobs(self.theirs(sampler, logits, rest, []))
            ) from None
        return with_logprobs(self.output(sampled_token_ids=tokens, logprobs_tensors=None))

    def shadow(self, arguments: Arguments, keywords: Keywords) -> Callable[[Any], Mismatch | None]:
        _, logits, metadata = self._accepted(self.named(arguments, keywords))
        penalty = self.plan.meanings[calls.PLAIN_PENALTY]
        mismatch = draws.check_sampling(penalty, logits, metadata, self.call.draw(logits, metadata))
        return lambda result: mismatch


class SpeculativeTakeover(Takeover):
    name, entry = "SpeculativeSampler", "verify_tokens"

    def make_call(self, labels: dict[str, str]) -> Any:
        return calls.SpeculativeCall(labels, self.plan.settings.verifies_exactly)

    def _verification(self, given: Keywords) -> tuple[Any, Arguments]:
        """Returns the call's strategy, and our op's arguments."""
        if given.get("accept_all_drafts") or given.get("reject_all_drafts"):
            raise DelegatedError("all drafts accepted or refused")
        if not self.call:
            self.settle(given["logits"])
        sampler, metadata, state = given["self"], given["sampling_metadata"], given["share_inputs"]
        config, strategy = vars(sampler).get(_CONFIG), limits.strategy_of(sampler, "increment_value" in given)
        if reason := limits.why_not_speculative(sampler, metadata, config, state, strategy):
            raise DelegatedError(reason)
        return strategy, self.call.arguments_for(sampler, config, strategy, given)

    def serve(self, arguments: Arguments, keywords: Keywords) -> Any:
        given = self.named(arguments, keywords)
        strategy, ours = self._verification(given)
        self.call.op(*ours)
        state = given["share_inputs"]
        if strategy == limits.TARGET_MATCH and "increment_value" in given:
            calls.advance_seeds(given["sampling_metadata"], state, given["increment_value"])
        return self.output(
            sampled_token_ids=state["accept_tokens"],
            logprobs_tensors=None,
            token_num_per_batch=state["accept_num"],
        )

    def shadow(self, arguments: Arguments, keywords: Keywords) -> Callable[[Any], Mismatch | None]:
        given = self.named(arguments, keywords)
        _, values = self._verification(given)
        ours = dict(zip(self.call.names, values, strict=True))
        penalty = self.plan.meanings[calls.SPECULATIVE_PENALTY]
        mismatch = draws.check_verification(penalty, given["sampling_metadata"], given["share_inputs"], ours)
        return lambda result: mismatch


def _keep_config(owner: Any) -> None:
    """The samplers do not keep their `fd_config`."""
    construct = owner.__init__

    @functools.wraps(construct)
    def __init__(self: Any, *arguments: Any, **keywords: Any) -> None:
        construct(self, *arguments, **keywords)
        given = (*arguments, *keywords.values())
        vars(self)[_CONFIG] = next((value for value in given if hasattr(value, "model_config")), None)

    owner.__init__ = __init__


def _redirect_instances(takeover: Takeover, ours: Callable[..., Any]) -> None:
    """An instance that exists already holds FastDeploy's bound method as its `forward`."""
    for instance in gc.get_referrers(takeover.owner):
        is_bound = type(instance) is takeover.owner and "forward" in vars(instance)
        if is_bound and getattr(instance.forward, "__func__", None) is takeover.theirs:
            instance.forward = MethodType(ours, instance)
            configs = (value for value in gc.get_objects() if type(value).__name__ == "FDConfig")
            vars(instance)[_CONFIG] = next(configs, None)


def takeovers(module: ModuleType, plan: Plan) -> list[PlainTakeover | SpeculativeTakeover]:
    return [PlainTakeover(module, plan), SpeculativeTakeover(module, plan)]


def take_over(module: ModuleType, plan: Plan) -> None:
    for takeover in takeovers(module, plan):
        if takeover.owner is None or is_ours(takeover.theirs):
            continue
        takeover.tally = report.add(takeover.name)
        if reason := takeover.why_left():
            takeover.tally.leave_alone(reason)
            continue
        takeover.owner.forward_cuda = ours = wrap(takeover, "forward_cuda", plan.mode, plan.settings)
        takeover.tally.form = takeover.entry
        _keep_config(takeover.owner)
        _redirect_instances(takeover, ours)
