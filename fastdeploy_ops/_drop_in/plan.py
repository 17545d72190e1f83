"""A plan says which of FastDeploy's ops to replace, and in which mode."""

from collections.abc import Mapping

from fastdeploy_ops._drop_in.installed import Installed
from fastdeploy_ops._drop_in.meaning import Meaning, identify
from fastdeploy_ops._drop_in.settings import Mode, Settings
from fastdeploy_ops._upstream.records import RECORDS


class Plan:
    def __init__(self, settings: Settings, reaches_every_process: bool) -> None:
        self.settings = settings
        self.installed = installed = Installed()
        self._reaches_every_process = reaches_every_process
        if not installed.ops:
            self.mode = Mode.STANDALONE
        else:
            self.mode = Mode.SHADOW if settings.mode is Mode.SHADOW else Mode.SWAP
        # The samplers need the meanings of excluded ops too.
        self.meanings = {op: identify(RECORDS[op], installed) for op in RECORDS if op in installed.names}

    def why_left(self, op: str) -> str:
        record = RECORDS[op]
        if self.mode is Mode.STANDALONE:
            return self.meanings[op].left_because
        if self.settings.excludes(op):
            return "excluded"
        if self.mode is Mode.SHADOW and record.not_shadowed:
            return record.not_shadowed
        if record.needs_every_process and not self._reaches_every_process:
            return "its process loads no plugin, and only `run` reaches it"
        return record.not_swapped or self.meanings[op].left_because

    def chosen(self) -> dict[str, Meaning]:
        return {op: meaning for op, meaning in self.meanings.items() if not self.why_left(op)}

    def left(self) -> dict[str, str]:
        return {op: reason for op in self.meanings if (reason := self.why_left(op))}


def by_reason(reasons: Mapping[str, str]) -> str:
    groups = (
        f"{', '.join(name for name in reasons if reasons[name] == reason)} ({reason})"
        for reason in dict.fromkeys(reasons.values())
    )
    return "; ".join(groups) or "none"
