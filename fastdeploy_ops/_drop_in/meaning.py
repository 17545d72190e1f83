"""An installed op's signature decides which of our forms it is, then a probe, and only then the release."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any

import paddle

from fastdeploy_ops._drop_in.installed import Installed
from fastdeploy_ops._library import library
from fastdeploy_ops._upstream.calls import has_data
from fastdeploy_ops._upstream.form import Form, Function
from fastdeploy_ops._upstream.manifest import manifest, releases_with
from fastdeploy_ops._upstream.record import OpRecord, Probe, ProbeInputs


@dataclass
class Meaning:
    """Once it is settled, an op has either a form or a reason to be left alone.

    Attributes:
        theirs: FastDeploy's op. Standalone there is none.
        keywords: FastDeploy's names for the arguments, in the order of a call.
        probe: It waits for a call, since the worker chooses its GPU after the plugin has loaded.
    """

    record: OpRecord
    theirs: Function | None
    keywords: list[str] = field(default_factory=list)
    form: Form | None = None
    left_because: str = ""
    probe: Probe | None = None

    def settle_on(self, place: Any) -> None:
        if self.probe is None or self.theirs is None:
            return
        probe, self.probe = self.probe, None
        try:
            result = probe.run(self.theirs, ProbeInputs(place))
        except Exception as error:
            self.left_because = f"its probe raised {error!r}"
            return
        if result in probe.labels:
            self.form = self.record.form(probe.labels[result])
        else:
            self.left_because = f"its probe gave the unknown result {result}"

    def settle_for(self, arguments: Iterable[Any]) -> None:
        """A probe waits for the GPU, so a call inside either kind of graph settles nothing."""
        tensors = list(filter(has_data, arguments))
        if self.probe and tensors and not is_in_graph(tensors):
            on_gpu = (tensor.place for tensor in tensors if tensor.place.is_gpu_place())
            self.settle_on(next(on_gpu, paddle.CPUPlace()))


def is_in_graph(values: Iterable[Any]) -> bool:
    return not paddle.in_dynamic_mode() or any(map(library().is_capturing, filter(has_data, values)))


def identify(record: OpRecord, installed: Installed) -> Meaning:
    op = record.name
    theirs, names = installed.ops.get(op), installed.names[op]
    releases = [release for release in releases_with(op, names) if release in record.labels]
    if not releases:
        reason = f"unknown signature ({', '.join(names)})" if names else "no signature"
        return Meaning(record, theirs, left_because=reason)
    release = installed.release if installed.release in releases else releases[-1]
    meaning = Meaning(record, theirs, manifest(release)[op].parameters)
    labels = {record.labels[candidate] for candidate in releases}
    if theirs and record.probe and labels & set(record.probe.labels.values()):
        meaning.probe = record.probe
    elif (len(labels) > 1 or record.needs_release) and theirs and not installed.is_release_known:
        meaning.left_because = "its meaning depends on the release, which is not known"
    else:
        meaning.form = record.form(record.labels[release])
    return meaning
