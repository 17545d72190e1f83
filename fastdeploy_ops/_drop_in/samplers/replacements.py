"""What the replacements of all samplers share, and that of the plain one."""

import copy
import functools
import importlib
from collections.abc import Callable, Mapping
from types import ModuleType
from typing import Any

import paddle
from paddle import Tensor

from fastdeploy_ops._drop_in.installed import parameter_names
from fastdeploy_ops._drop_in.plan import Plan
from fastdeploy_ops._drop_in.report import Mismatch, Tally
from fastdeploy_ops._drop_in.samplers import calls, draws, logprobs, masks, requests, rules
from fastdeploy_ops._drop_in.samplers.penalties import PLAIN_PENALTY, penalized
from fastdeploy_ops._drop_in.wrapper import Arguments, DelegatedError, Keywords, RefusedMidwayError
from fastdeploy_ops._upstream.form import Function
from fastdeploy_ops._upstream.modules import OUTPUTS_MODULE

# The attribute in which we keep a sampler's `fd_config`.
CONFIG = "_fastdeploy_ops_config"


def reports_entropy(sampler: Any) -> bool:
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
        self.method: Any = getattr(self.owner, "forward_cuda", None)
        self.names = parameter_names(self.method) or []

        def theirs(*arguments: Any, **keywords: Any) -> Any:
            given = dict(zip(self.names, arguments, strict=False), **keywords)
            given["sampling_metadata"] = requests.for_their_sampler(given["self"], given["sampling_metadata"])
            return self.method(**given)

        self.theirs: Any = self.method and functools.wraps(self.method)(theirs)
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
        if self._needs_logits(sampler, metadata):
            return self._serve_in_steps(sampler, logits, metadata, guided_slots)
        mask = None
        if self.names[-1] == "skip_idx_list":
            # In 2.3 each request's grammar applies the mask.
            logits = sampler.guided_decoding.apply_token_mask(logits, guided_slots)
        else:
            mask = masks.allowed_mask(sampler.guided_decoding, guided_slots, logits)
        if metadata.max_num_logprobs is None:
            return self._output(self._call.draw(logits, metadata, mask), None)
        options = logprobs.options(metadata, sampler.logprobs_mode.startswith("processed"))
        tokens, packed = self._call.draw_with_logprobs(logits, metadata, mask, options)
        return self._output(tokens, logprobs.as_theirs(packed, self.release != "2.3"))

    @staticmethod
    def _needs_logits(sampler: Any, metadata: Any) -> bool:
        """Return whether FastDeploy's code reads the logits between the mask and the draw."""
        if metadata.logits_processors or metadata.enable_early_stop or reports_entropy(sampler):
            return True
        return metadata.max_num_logprobs is not None and not logprobs.are_ours(sampler, metadata)

    def _serve_in_steps(self, sampler: Any, logits: Tensor, metadata: Any, guided_slots: list[int]) -> Any:
        logits = sampler.guided_decoding.apply_token_mask(logits, guided_slots)
        raw = _scores(sampler, logits, metadata, "raw")
        for processor in metadata.logits_processors or ():
            logits = processor.apply(logits)
        wants_processed = metadata.max_num_logprobs is not None and raw is None
        try:
            output = self._output(sampled_token_ids=self._call.draw(logits, metadata), logprobs_tensors=None)
            if wants_processed or metadata.enable_early_stop or reports_entropy(sampler):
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
