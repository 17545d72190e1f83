"""The configurations of `append_attention`, each of which has its trial."""

import itertools
import operator
from collections.abc import Callable, Hashable, Sequence
from typing import Any

from fastdeploy_ops._drop_in.attention_trial import Trial
from fastdeploy_ops._drop_in.first_use import NamedTrials
from fastdeploy_ops._drop_in.installed import Installed
from fastdeploy_ops._drop_in.upstream import PLAN_OP
from fastdeploy_ops._forms import Form, forms_of, names_of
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


class AttentionTrials(NamedTrials):
    def __init__(self, form: Form, installed: Installed) -> None:
        super().__init__(names := names_of(form))
        self._form, self._installed = form, installed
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

    def mismatch(self, values: Sequence[Any]) -> str:
        call, theirs = dict(zip(self._names, values, strict=True)), self._installed.ops[self._form["name"]]
        return Trial(self._form, call, theirs, _their_plan(self._installed)).mismatch()


def _their_plan(installed: Installed) -> Callable[..., Any]:
    """It takes the longer form's arguments."""
    forms = {len(form["params"]): form for form in forms_of(PLAN_OP)}
    if PLAN_OP not in installed.ops:
        return getattr(library(), forms[max(forms)]["entry"])  # type: ignore[no-any-return]
    if (count := len(installed.names(PLAN_OP))) not in forms:
        raise LookupError(f"{PLAN_OP} has an unknown signature")
    return lambda *arguments: installed.ops[PLAN_OP](*arguments[:count])
