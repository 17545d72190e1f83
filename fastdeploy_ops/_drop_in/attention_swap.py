"""Our `append_attention` in the place of FastDeploy's, for each configuration that passes a trial."""

import itertools
import operator
from collections.abc import Callable, Hashable, Sequence
from typing import Any

from fastdeploy_ops._dispatch import op
from fastdeploy_ops._drop_in.attention_trial import RefusedError, Trial
from fastdeploy_ops._drop_in.installed import Installed, standing_in_for
from fastdeploy_ops._drop_in.meaning import Meaning, is_in_graph
from fastdeploy_ops._drop_in.report import Tally, log
from fastdeploy_ops._drop_in.swap import swapped
from fastdeploy_ops._drop_in.upstream import PLAN_OP
from fastdeploy_ops._forms import Form, forms_of, in_order, names_of
from fastdeploy_ops._library import library

_ATTRIBUTES = (
    "cache_quant_type",
    "use_neox_rotary_style",
    "rope_3d",
    "out_linear_in_scale",
    "causal",
    "speculate_decoder",
    "sliding_window",
    "sink_size",
)
_AGREED = "agreed"


class Configurations:
    """Tells calls apart by all that chooses FastDeploy's kernels. It runs on every call."""

    def __init__(self, form: Form) -> None:
        self._names = names = names_of(form)
        self._optional = slice(names.index("rotary_embs"), names.index("sinks") + 1)
        self._attributes = operator.itemgetter(*(names.index(name) for name in _ATTRIBUTES if name in names))
        self._scales = names.index("cache_k_quant_scales")

    def key_of(self, values: Sequence[Any]) -> Hashable:
        qkv, rotary, scales = values[0], values[self._optional.start], values[self._scales]
        return (
            self._attributes(values),
            bytes(map(operator.is_, values[self._optional], itertools.repeat(None))),
            qkv.dtype,
            qkv.shape[1],
            *values[1].shape[1:],
            rotary is None or rotary.shape[-1],
            scales is None or scales.shape[-1],
        )

    def describe(self, values: Sequence[Any]) -> str:
        call = dict(zip(self._names, values, strict=True))
        given = [name for name in self._names[self._optional] if call[name] is not None]
        attributes = [f"{name}={call[name]!r}" for name in _ATTRIBUTES if name in call]
        sizes = (
            f"{call['qkv'].shape[1]} columns of {call['qkv'].dtype}, blocks of {call['key_cache'].shape[1:]}"
        )
        return ", ".join([sizes, *attributes, *given])


def _their_plan(installed: Installed) -> Callable[..., Any]:
    """It takes the longer form's arguments."""
    forms = {len(form["params"]): form for form in forms_of(PLAN_OP)}
    if PLAN_OP not in installed.ops:
        return getattr(library(), forms[max(forms)]["entry"])  # type: ignore[no-any-return]
    if (count := len(installed.names(PLAN_OP))) not in forms:
        raise LookupError(f"{PLAN_OP} has an unknown signature")
    return lambda *arguments: installed.ops[PLAN_OP](*arguments[:count])


def swapped_attention(
    meaning: Meaning, tally: Tally, is_strict: bool, installed: Installed
) -> Callable[..., Any]:
    form = meaning.form
    assert form is not None
    serve, configurations = swapped(meaning, tally, is_strict), Configurations(form)
    # For each configuration: _AGREED, why FastDeploy keeps it, or the error with which ours refuses it.
    verdicts: dict[Hashable, str | BaseException | None] = {}

    def swap(*arguments: Any, **keywords: Any) -> Any:
        try:
            values = in_order(form, arguments, keywords) if keywords else arguments
            key = configurations.key_of(values)
            verdict = verdicts.get(key)
        except (AttributeError, IndexError, TypeError):
            return serve(*arguments, **keywords)  # Ours refuses it too, and says why.
        if verdict is None and len(values) == len(form["params"]) and not is_in_graph(values):
            verdict = verdicts[key] = judge(values)
        if verdict is _AGREED:
            return serve(*arguments, **keywords)
        if not isinstance(verdict, Exception):
            tally.delegate(str(verdict or "not compared yet"))
        elif is_strict:
            raise type(verdict)(*verdict.args)
        else:
            tally.pass_back(meaning.op, verdict)
        return meaning.theirs(*arguments, **keywords)

    def judge(values: Sequence[Any]) -> str | BaseException | None:
        call = dict(zip(names_of(form), values, strict=True))
        try:
            if not (why := Trial(form, call, meaning.theirs, _their_plan(installed)).mismatch()):
                return _AGREED
        except RefusedError as refusal:
            return refusal.__cause__ and refusal.__cause__.with_traceback(None)
        except Exception as error:
            why = f"the trial raised {error!r}"
        log.warning(
            "fastdeploy-ops: FastDeploy's %s keeps the configuration (%s): %s.",
            meaning.op,
            configurations.describe(values),
            why,
        )
        return "failed its trial"

    return op(standing_in_for(meaning.theirs, swap, meaning.op))
