"""A record holds what is known of one of FastDeploy's ops."""

import functools
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import paddle
from numpy.typing import NDArray
from paddle import Tensor

from fastdeploy_ops._upstream.calls import Call, Outcome, arrays_of, run_on_copies
from fastdeploy_ops._upstream.differences import Comparison, all_equal, differs
from fastdeploy_ops._upstream.form import Form, Function
from fastdeploy_ops._upstream.manifest import RELEASES, manifest
from fastdeploy_ops._upstream.modules import OPS_MODULE

# The random tokens of a trial. They fill no tile evenly.
TRIAL_TOKENS = 37


class ProbeInputs:
    """This class makes fresh tensors in one place, with the shapes that FastDeploy gives them."""

    def __init__(self, place: Any) -> None:
        self._place = place

    def of(self, dtype: str, *rows: Any) -> Tensor:
        """A number stands for a row of one column."""
        return paddle.to_tensor(np.array(rows, dtype).reshape(len(rows), -1), place=self._place)

    def i32(self, *rows: Any) -> Tensor:
        return self.of("int32", *rows)

    def i64(self, *rows: Any) -> Tensor:
        return self.of("int64", *rows)

    def f32(self, *rows: Any) -> Tensor:
        return self.of("float32", *rows)

    def zeros(self, size: int, on_host: bool = False) -> Tensor:
        return paddle.to_tensor(np.zeros(size, np.int32), place=paddle.CPUPlace() if on_host else self._place)

    def flags(self, *rows: bool) -> Tensor:
        return self.of("bool", *rows)


def flat(*tensors: Tensor) -> tuple[Any, ...]:
    return tuple(value for tensor in tensors for value in tensor.numpy().ravel().tolist())


@dataclass(frozen=True)
class Probe:
    """A probe is a tiny call of FastDeploy's op, for a meaning that changed under the same parameter names.

    Attributes:
        labels: The form that each known result shows. The probe runs only on an op that may be one of them.
    """

    run: Callable[[Function, ProbeInputs], tuple[Any, ...]]
    labels: Mapping[tuple[Any, ...], str]


@dataclass(frozen=True)
class Misfit:
    """A misfit says which outputs depart from a reference, and how far."""

    text: str
    has_nan: bool = False


@dataclass(frozen=True)
class Referee:
    """A referee decides a trial in which the ops disagree, by a reference that uses neither.

    Attributes:
        misfit: It takes a sample as it was before an op ran, with arrays for tensors, and that op's outcome.
        controls: Given a real call, it returns simpler ones by their titles, which between them keep all its
            options. The reference has our meaning, so by itself it would call any new meaning a fault. But
            a meaning shows in a control too, whereas a fault belongs to the kernel of one combination.
        fatal_fault: Given a real call, it says how FastDeploy's op would kill the process, if it would.
    """

    misfit: Callable[[Call, Outcome], Misfit | None]
    controls: Callable[[Call], Mapping[str, Call]]
    fatal_fault: Callable[[Call], str] = lambda call: ""


@dataclass(frozen=True)
class Trial:
    """Ours serves a configuration only after a comparison with FastDeploy's op on sample inputs.

    Attributes:
        configuration: Given the parameters' names, it returns a function that tells calls apart by all that
            chooses FastDeploy's kernels. That function runs on every call.
        samples: Given a real call and a way to find FastDeploy's other ops, it yields calls with their
            titles. FastDeploy's op writes to them, so they must not share such a tensor with the real call.
        compare: It replaces the record's comparison.
        referee: It lets ours serve where FastDeploy's op is at fault. `samples` then runs several times.
    """

    configuration: Callable[[list[str]], Callable[[Sequence[Any]], Hashable]]
    samples: Callable[[Call, Callable[[str], Function]], Iterator[tuple[str, Call]]]
    compare: Comparison | None = None
    referee: Referee | None = None


@dataclass(frozen=True)
class Disagreement:
    """A disagreement keeps a call on which FastDeploy's outcome and ours differ, as before either op ran."""

    form: Form
    call: Call
    theirs: Outcome
    ours: Outcome

    @property
    def given(self) -> Outcome:
        return arrays_of(self.call)

    def ours_with(self, name: str, contents: NDArray[Any]) -> Outcome:
        """Return our outcome if one read-only argument had other contents."""
        changed = paddle.to_tensor(np.ascontiguousarray(contents), place=self.call[name].place)
        return run_on_copies(self.form, self.call | {name: changed}) | {name: self.ours[name]}

    def rows_that_differ(self, name: str) -> NDArray[np.bool_]:
        places = differs(self.theirs[name], self.ours[name])
        return np.asarray(places.reshape(len(places), -1).any(1))


@dataclass(frozen=True)
class KnownDifference:
    """`rebuild` makes FastDeploy's whole outcome from ours, by this one difference."""

    text: str
    rebuild: Callable[[Disagreement], Outcome]


@dataclass(frozen=True, eq=False)
class OpRecord:
    """A record describes one of FastDeploy's ops.

    Attributes:
        forms: The label of our form, by the release from which it holds.
        function: Our op, if it is written in Python and not declared. `results` then names what it returns.
        result_counts: How many results a form of `function` has, if it lacks the last ones.
        defaults: The values of the arguments that a call may leave out.
        module: Where FastDeploy's layers find the op. Only the ops of its extension are in the manifests.
        narrow: It cuts a call down to what shadow mode must copy.
        weights: Arguments that no op writes, and that are too large to copy or compare.
        needs_release: Neither a signature nor a probe shows the meaning, so the release must be known.
        needs_every_process: FastDeploy calls it in a process that loads no plugin.
        not_swapped: Why an extension keeps this op, which then serves only standalone.
        not_shadowed: Why shadow mode cannot compare it.
        not_in_static_graphs: Why a static graph keeps the extension's op.
    """

    name: str
    forms: Mapping[str, str] = field(default_factory=lambda: {RELEASES[0]: ""})
    function: Function | None = None
    results: Sequence[str] = ()
    result_counts: Mapping[str, int] = field(default_factory=dict)
    defaults: Mapping[str, Any] = field(default_factory=dict)
    module: str = OPS_MODULE
    probe: Probe | None = None
    trial: Trial | None = None
    compare: Comparison = all_equal
    narrow: Callable[[Call], Call] = dict
    weights: Sequence[str] = ()
    known_differences: Sequence[KnownDifference] = ()
    needs_release: bool = False
    needs_every_process: bool = False
    not_swapped: str = ""
    not_shadowed: str = ""
    not_in_static_graphs: str = ""

    @functools.cached_property
    def labels(self) -> dict[str, str]:
        """This gives the label of our form in each release that has the op."""
        labels = {}
        label = None
        for release in RELEASES:
            label = self.forms.get(release, label)
            if label is not None and (self.module != OPS_MODULE or self.name in manifest(release)):
                labels[release] = label
        return labels

    def first_release(self, label: str) -> str:
        """Return a value for `set_upstream_version` under which a direct call can mean that form."""
        return next((release for release in self.labels if self.labels[release] == label), RELEASES[0])

    def form(self, label: str) -> Form:
        if not self.function:
            return Form.declared(self.name, label)
        form = Form.in_python(self.name, self.function, list(self.results))
        if count := self.result_counts.get(label):
            return replace(
                form, label=label, results=form.results[:count], run=lambda *values: form.run(*values)[:count]
            )
        return form

    def known_difference(self, disagreement: Disagreement) -> str:
        """Return the known difference that explains the whole disagreement, if there is one."""
        for known in self.known_differences:
            try:
                if not self.compare(disagreement.call, disagreement.theirs, known.rebuild(disagreement)):
                    return known.text
            except (IndexError, KeyError, ValueError):  # Their outcome has other shapes, or ids out of range.
                continue
        return ""
