"""The requests from `add_request`, which have ids, and whose deltas `step` returns."""

from fastdeploy_ops.engine._core.core import Core
from fastdeploy_ops.engine._core.outbox import Outbox
from fastdeploy_ops.engine._core.request import Request
from fastdeploy_ops.engine._core.turns import Turns
from fastdeploy_ops.engine._outputs import Delta


class AddedRequests:
    """Threads take turns at its lists. Nothing is tokenised or awaited in such a turn."""

    def __init__(self, core: Core) -> None:
        self._core, self._turns = core, Turns()
        self.outbox = Outbox("LLM.add_request", "request {}")
        self.next_id = 0
        # The samples whose completions have yet to be read, by id and number.
        self._unread: dict[int, dict[int, Request]] = {}

    def __bool__(self) -> bool:
        return bool(self._unread or self.outbox.deltas)

    def add(self, samples: list[Request]) -> int:
        return self._turns.result_of(lambda: self._add(samples))

    def abort(self, request_id: int) -> None:
        self._core.abort(self._turns.result_of(lambda: list(self._unread.get(request_id, {}).values())))

    def step(self, taken: dict[int, list[Delta]]) -> list[Delta]:
        """The deltas also go into `taken`, from where the caller can put them back in the outbox."""
        if self._unread and not self.outbox.has_error(self._core.last_commit):
            self._core.step()
        return self._turns.result_of(lambda: self._read(taken))

    def _add(self, samples: list[Request]) -> int:
        request_id = self.next_id
        self.next_id += 1
        for request in samples:
            request.index = request_id
        self._core.add(samples)
        self._unread[request_id] = dict(enumerate(samples))
        return request_id

    def _read(self, taken: dict[int, list[Delta]]) -> list[Delta]:
        last_commit = self._core.last_commit
        self.outbox.raise_error(last_commit)
        deltas = self.outbox.take(last_commit, taken)
        for delta in deltas:
            if delta.completion and (samples := self._unread.get(delta.index)) is not None:
                samples.pop(delta.sample, None)
                if not samples:
                    del self._unread[delta.index]
        return deltas
