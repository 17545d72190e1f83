"""Our `forward_cuda` for FastDeploy's `Sampler` and `SpeculativeSampler`."""

import copy
import functools
import gc
import importlib
import inspect
from collections.abc import Callable
from types import MethodType, ModuleType
from typing import Any

from paddle import Tensor

from fastdeploy_ops._drop_in import sampler_calls as calls
from fastdeploy_ops._drop_in import sampler_limits as limits
from fastdeploy_ops._drop_in import shadow, shadow_draws
from fastdeploy_ops._drop_in.installed import is_ours, parameter_names, standing_in_for
from fastdeploy_ops._drop_in.plan import Plan
from fastdeploy_ops._drop_in.report import Tally, log, tallies
from fastdeploy_ops._drop_in.upstream import OUTPUTS_MODULE, SAMPLERS

_CONFIG = "_fastdeploy_ops_config"
# A missing field or entry shows another layout, like a refused argument.
_REFUSALS = (AttributeError, KeyError, TypeError, ValueError)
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

    def __init__(self, name: str, module: ModuleType, plan: Plan) -> None:
        self.name = name
        self.plan = plan
        self.owner: Any = getattr(module, name, None)
        self.theirs: Any = getattr(self.owner, "forward_cuda", None)
        self.names = parameter_names(self.theirs) or []
        self.ops = _SIGNATURES[name].get(" ".join(self.names), ())
        self.call: Any = None  # It is made once the forms of those ops are settled.
        self.tally = Tally()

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

    def settle(self, logits: Tensor) -> str:
        """Returns why FastDeploy's method must serve this call, or else nothing."""
        if self.call:
            return ""
        if self.tally.left_alone:
            return "left alone"
        meanings = [self.plan.meanings[op] for op in self.ops if op in self.plan.meanings]
        for meaning in meanings:
            meaning.settle_for([logits])
        if reason := self.why_left():
            self.tally.leave_alone(self.name, reason)
            return "left alone"
        if any(meaning.probe for meaning in meanings):
            return "not probed yet"
        self.output = importlib.import_module(OUTPUTS_MODULE).SamplerOutput
        labels = {meaning.op: meaning.label or "" for meaning in meanings}
        is_exact = self.plan.settings.verifies_exactly
        self.call = (
            calls.PlainCall(labels) if self.name == "Sampler" else calls.SpeculativeCall(labels, is_exact)
        )
        return ""

    def refuse(self, error: Exception) -> None:
        if self.plan.settings.is_strict:
            raise error
        self.tally.pass_back(self.name, error)


def _why_not_plain(takeover: Takeover, sampler: Any, logits: Tensor, metadata: Any) -> str:
    return takeover.settle(logits) or limits.why_not_plain(sampler, metadata, vars(sampler).get(_CONFIG))


def _plain(takeover: Takeover) -> Callable[..., Any]:
    theirs, tally = takeover.theirs, takeover.tally
    no_indices = inspect.signature(theirs).parameters["p_done_idxs"].default

    def forward_cuda(self: Any, logits: Tensor, sampling_metadata: Any, p_done_idxs: Any = no_indices) -> Any:
        metadata = sampling_metadata
        try:
            reason = _why_not_plain(takeover, self, logits, metadata)
            processors = metadata.logits_processors
        except _REFUSALS as error:
            takeover.refuse(error)
            return theirs(self, logits, metadata, p_done_idxs)
        if reason:
            tally.delegate(reason)
            return theirs(self, logits, metadata, p_done_idxs)

        logits = self.guided_decoding.apply_token_mask(logits, p_done_idxs)
        if (count := metadata.max_num_logprobs) is not None:
            raw = (
                self.compute_logprobs(logits, metadata)
                if self.logprobs_mode == "raw_logprobs"
                else logits.clone()
            )
        for processor in processors or ():
            logits = processor.apply(logits)
        try:
            tokens = takeover.call.draw(logits, metadata)
        except _REFUSALS as error:
            takeover.refuse(error)
            # A second mask changes nothing, but the processors must not run twice.
            rest = copy.copy(metadata)
            rest.logits_processors, rest.max_num_logprobs = [], None
            output = theirs(self, logits, rest, [])
        else:
            tally.served += 1
            output = takeover.output(sampled_token_ids=tokens, logprobs_tensors=None)
        if count is not None:
            output.logprobs_tensors = self.gather_logprobs(raw, count, token_ids=output.sampled_token_ids)
        return output

    return forward_cuda


def _verification(
    takeover: Takeover, sampler: Any, given: dict[str, Any]
) -> tuple[str, Any, tuple[Any, ...]]:
    """Returns why FastDeploy's method must serve the call, or else its strategy and our op's arguments."""
    if given.get("accept_all_drafts") or given.get("reject_all_drafts"):
        return "all drafts accepted or refused", None, ()
    if reason := takeover.settle(given["logits"]):
        return reason, None, ()
    config, strategy = vars(sampler).get(_CONFIG), limits.strategy_of(sampler, "increment_value" in given)
    metadata, state = given["sampling_metadata"], given["share_inputs"]
    if reason := limits.why_not_speculative(sampler, metadata, config, state, strategy):
        return reason, None, ()
    return "", strategy, takeover.call.arguments_for(sampler, config, strategy, given)


def _speculative(takeover: Takeover) -> Callable[..., Any]:
    theirs, tally, names = takeover.theirs, takeover.tally, takeover.names[1:]

    def forward_cuda(self: Any, *arguments: Any, **keywords: Any) -> Any:
        given = dict(zip(names, arguments, strict=False), **keywords)
        try:
            reason, strategy, ours = _verification(takeover, self, given)
            if not reason:
                takeover.call.op(*ours)
        except _REFUSALS as error:
            takeover.refuse(error)
            return theirs(self, *arguments, **keywords)
        if reason:
            tally.delegate(reason)
            return theirs(self, *arguments, **keywords)
        tally.served += 1
        state = given["share_inputs"]
        if strategy == limits.TARGET_MATCH and "increment_value" in given:
            calls.advance_seeds(given["sampling_metadata"], state, given["increment_value"])
        return takeover.output(
            sampled_token_ids=state["accept_tokens"],
            logprobs_tensors=None,
            token_num_per_batch=state["accept_num"],
        )

    return forward_cuda


def _check_sampling(takeover: Takeover, sampler: Any, given: dict[str, Any]) -> str:
    logits, metadata = given["logits"], given["sampling_metadata"]
    reason = _why_not_plain(takeover, sampler, logits, metadata)
    if not reason:
        penalty = takeover.plan.meanings[calls.PLAIN_PENALTY]
        shadow_draws.check_sampling(penalty, logits, metadata, takeover.call.draw(logits, metadata))
    return reason


def _check_verification(takeover: Takeover, sampler: Any, given: dict[str, Any]) -> str:
    reason, _, ours = _verification(takeover, sampler, given)
    if not reason:
        penalty = takeover.plan.meanings[calls.SPECULATIVE_PENALTY]
        keywords = dict(zip(takeover.call.names, ours, strict=True))
        shadow_draws.check_verification(penalty, given["sampling_metadata"], given["share_inputs"], keywords)
    return reason


def _shadowed(takeover: Takeover) -> Callable[..., Any]:
    check = _check_sampling if takeover.name == "Sampler" else _check_verification

    def forward_cuda(self: Any, *arguments: Any, **keywords: Any) -> Any:
        given = dict(zip(takeover.names[1:], arguments, strict=False), **keywords)
        shadow.compare(
            takeover.name, takeover.plan.settings, [given.get("logits")], lambda: check(takeover, self, given)
        )
        return takeover.theirs(self, *arguments, **keywords)

    return forward_cuda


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


def take_over(module: ModuleType, plan: Plan) -> None:
    is_shadow = plan.settings.mode == "shadow"
    for name in SAMPLERS:
        takeover = Takeover(name, module, plan)
        if takeover.owner is None or is_ours(takeover.theirs):
            continue
        if not is_shadow:
            tallies[name] = takeover.tally
        if reason := takeover.why_left():
            takeover.tally.leave_alone(name, reason)
            continue
        make = _shadowed if is_shadow else _plain if name == "Sampler" else _speculative
        takeover.owner.forward_cuda = ours = standing_in_for(takeover.theirs, make(takeover), "forward_cuda")
        takeover.tally.form = "sample_tokens" if name == "Sampler" else "verify_tokens"
        _keep_config(takeover.owner)
        _redirect_instances(takeover, ours)
        log.warning("fastdeploy-ops: %s %s.forward_cuda.", "shadowing" if is_shadow else "swapped", name)
