"""Which of our forms an installed op is. Its signature and behaviour decide, not a version number."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import paddle
from paddle import Tensor

from fastdeploy_ops._drop_in.installed import Installed, is_2_3
from fastdeploy_ops._drop_in.probes import PROBES, Inputs, Probe
from fastdeploy_ops._drop_in.upstream import OLD_SCHEDULER_OPS, QUEUE_OPS
from fastdeploy_ops._forms import Form, explicit_version, forms_of, label_of, names_of
from fastdeploy_ops._library import declarations, library
from fastdeploy_ops._releases import entry_name
from fastdeploy_ops._releases.signatures import SIGNATURES, SIGNS, UNCONFIRMED

_FLAG_OF_DRAFT_UPDATE = 9


@dataclass
class Meaning:
    """Once it is settled, an op has either a form or a reason to be left alone."""

    op: str
    theirs: Callable[..., Any]
    form: Form | None = None
    left_because: str = ""
    probe: Probe | None = None  # It waits for a call, since the worker chooses its GPU after the hook.

    @property
    def label(self) -> str | None:
        return label_of(self.form) if self.form else None

    def settle_on(self, place: Any) -> None:
        if (probe := self.probe) is None:
            return
        try:
            result = probe.run(self.theirs, Inputs(place))
        except Exception as error:
            self.left_because = f"its probe raised {error!r}"
        else:
            if result in probe.labels:
                self.form = declarations()[entry_name(self.op, probe.labels[result])]
            else:
                self.left_because = f"its probe gave the unknown result {result}"
        self.probe = None

    def settle_for(self, arguments: Sequence[Any]) -> None:
        """A probe waits for the GPU, so a call inside either kind of graph settles nothing."""
        tensors = list(filter(_has_data, arguments))
        gpu = next((x.place for x in tensors if x.place.is_gpu_place()), None)
        if self.probe and tensors and not is_in_graph(tensors):
            self.settle_on(paddle.CPUPlace() if gpu is None else gpu)
        if self.op == "draft_model_update" and self.label and gpu is not None:
            # It is never probed, since a flag in the wrong place crashes FastDeploy's op.
            flags = filter(_has_data, arguments[_FLAG_OF_DRAFT_UPDATE:][:1])
            if any(flag.place.is_gpu_place() != (self.label == "never_stops") for flag in flags):
                self.form, self.left_because = None, "its flag's place does not fit draft_model_preprocess"


def _has_data(value: Any) -> bool:
    """An empty tensor may have no place."""
    return isinstance(value, Tensor) and 0 not in value.shape


def is_in_graph(values: Sequence[Any]) -> bool:
    return not paddle.in_dynamic_mode() or any(map(library().is_capturing, filter(_has_data, values)))


def identify(op: str, installed: Installed) -> Meaning:
    theirs, names = installed.ops[op], installed.names(op)
    if reason := _why_theirs_stays(op, installed):
        return Meaning(op, theirs, left_because=reason)
    forms = [form for form in forms_of(op) if _fits(form, names)]
    if not forms:
        return Meaning(
            op, theirs, left_because=f"unknown signature ({', '.join(names)})" if names else "no signature"
        )
    labels = {label_of(form): form for form in forms}
    if (probe := PROBES.get((op, len(names)))) and labels.keys() & probe.labels.values():
        return Meaning(op, theirs, probe=probe)
    chosen = _by_neighbours(op, names, installed, labels)
    if len(chosen) != 1:
        return Meaning(op, theirs, left_because="the other ops do not show its meaning")
    return Meaning(op, theirs, chosen[0])


def _why_theirs_stays(op: str, installed: Installed) -> str:
    if op not in QUEUE_OPS | OLD_SCHEDULER_OPS:
        return ""
    is_old = is_2_3(installed.version) or explicit_version() in ("earlier", "2.3")
    if is_old and len(installed.names("get_padding_offset")) != 5:
        return ""
    return "replaced in 2.3 only"


def _fits(form: Form, names: list[str]) -> bool:
    ours = names_of(form)
    if len(names) != len(ours):
        return False
    for signature in SIGNATURES.get(form["entry"], UNCONFIRMED):
        known = signature.names(ours)
        if names in (ours, known):
            return True
        has_signs = all(
            (sign in names) == (sign in known) for sign in ("token_ids_all", *SIGNS.get(form["name"], ()))
        )
        is_in_order = all(name == own or name not in known for name, own in zip(names, known, strict=True))
        if not signature.is_confirmed and has_signs and is_in_order:
            return True
    return False


def _by_neighbours(op: str, names: list[str], installed: Installed, forms: dict[str, Form]) -> list[Form]:
    """Narrows the forms that fit the names, where ops changed together."""
    preprocess = len(installed.names("draft_model_preprocess"))
    label: str | None
    if op == "draft_model_update" and "" not in forms:
        label = {26: "first_rows", 19: "never_stops"}.get(preprocess)
    elif op == "speculate_verify" and "reasoning" in forms:
        row_map = "".join(installed.names("top_p_candidates")[2:3])
        label = {"batch_id_per_token_output": "first_rows", "output_padding_offset": "reasoning"}.get(row_map)
    elif op == "hybrid_mtp_ngram" and "" in forms:
        label = "later_budget" if preprocess == 19 else ""
    else:
        exact = [form for form in forms.values() if names_of(form) == names] or list(forms.values())
        earlier = [form for form in exact if form["version"] == "earlier"]
        if earlier and explicit_version() == "earlier":
            return earlier
        # Of forms that differ only in a dtype, the first is that of the releases.
        return list({tuple(names_of(form)): form for form in reversed(exact) if form not in earlier}.values())
    return [form for own, form in forms.items() if own == label]
