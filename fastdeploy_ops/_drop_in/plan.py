"""Which of the installed ops to replace."""

from collections.abc import Mapping

from fastdeploy_ops._drop_in.installed import Installed
from fastdeploy_ops._drop_in.meaning import Meaning, identify
from fastdeploy_ops._drop_in.settings import Settings
from fastdeploy_ops._drop_in.upstream import BLOCK_SWAP, UNCOMPARED


class Plan:
    def __init__(self, settings: Settings) -> None:
        self.settings = settings
        self.installed = Installed()
        # The samplers need the meanings of excluded ops too.
        self.meanings = {op: identify(op, self.installed) for op in self.installed.ops if op != BLOCK_SWAP}

    def why_left(self, op: str) -> str:
        if self.settings.excludes(op):
            return "excluded"
        uncompared = UNCOMPARED.get(op, "") if self.settings.mode == "shadow" else ""
        return self.meanings[op].left_because or uncompared

    def chosen(self) -> dict[str, Meaning]:
        return {op: meaning for op, meaning in self.meanings.items() if not self.why_left(op)}

    def left(self) -> dict[str, str]:
        return {op: reason for op in self.meanings if (reason := self.why_left(op))}


def by_reason(reasons: Mapping[str, str]) -> str:
    groups = (
        f"{', '.join(name for name, own in reasons.items() if own == why)} ({why})"
        for why in dict.fromkeys(reasons.values())
    )
    return "; ".join(groups) or "none"
