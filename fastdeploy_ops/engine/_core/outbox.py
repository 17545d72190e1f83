"""Where the deltas of a call's requests wait for it."""

from fastdeploy_ops.engine._outputs import Delta


class Outbox:
    """Deltas go by the number of the commit that made them, and are read only once that is complete.

    Attributes:
        caller: The call that the requests came from.
        pattern: With a request's index, it gives the request's name.
    """

    def __init__(self, caller: str, pattern: str) -> None:
        self.caller, self.pattern = caller, pattern
        self.deltas: dict[int, list[Delta]] = {}
        self.errors: dict[int, list[BaseException]] = {}

    def name(self, index: int) -> str:
        return self.pattern.format(index)

    def has_error(self, last_commit: int) -> bool:
        return any(commit <= last_commit for commit in list(self.errors))

    def raise_error(self, last_commit: int) -> None:
        """Raise the oldest error that has not been raised, if there is one."""
        if self.has_error(last_commit):
            commit = min(self.errors)
            errors = self.errors[commit]
            if len(errors) == 1:
                del self.errors[commit]
            raise errors.pop(0)

    def take(self, last_commit: int, taken: dict[int, list[Delta]]) -> list[Delta]:
        """Return the deltas. They go into `taken` first, so an interrupted reader can put them back."""
        deltas = []
        for commit in sorted(self.deltas):
            if commit <= last_commit:
                taken[commit] = self.deltas[commit]
                deltas += self.deltas.pop(commit)
        return deltas

    def discard(self, commit: int) -> None:
        self.deltas.pop(commit, None)
        self.errors.pop(commit, None)
