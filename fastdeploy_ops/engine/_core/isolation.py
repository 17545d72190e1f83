"""After a failed step, finds out whether one request is to blame, or only their number."""

from collections import deque
from collections.abc import Iterable

from fastdeploy_ops.engine._core.request import Request
from fastdeploy_ops.engine._scheduler.scheduler import StepLimits

# A suspect is cleared once it has had a prefill and a decode step.
_TRIAL_TOKENS = 2
_LEAST_STEP_TOKENS = 128
# Lowered limits double after this many steps. The wait doubles with each failure, up to the second number.
_FIRST_WAIT, _LONGEST_WAIT = 32, 4096


class Trial:
    """The requests of a failed step run one at a time. The first that fails again, alone, is to blame.

    Attributes:
        crowd: How many requests were running, if the step lacked memory.
    """

    def __init__(self, suspects: Iterable[Request], crowd: int | None) -> None:
        self._suspects = deque((request, len(request.tokens) + _TRIAL_TOKENS) for request in suspects)
        self.crowd = crowd

    def suspect(self) -> Request | None:
        """Return the one whose turn it is, or None if all are cleared."""
        while self._suspects:
            request, cleared_at = self._suspects[0]
            if not request.has_ended and len(request.tokens) < cleared_at:
                return request
            self._suspects.popleft()
        return None


class Throttle:
    """It lowers a step's limits when requests have run out of memory together, and then lifts them slowly."""

    def __init__(self, limits: StepLimits) -> None:
        self._highest = self.limits = limits
        self._wait, self._steps = _FIRST_WAIT, 0

    def lower(self, crowd: int) -> None:
        tokens = self.limits.tokens
        self.limits = StepLimits(max(crowd // 2, 1), max(tokens // 2, min(tokens, _LEAST_STEP_TOKENS)))
        self._wait, self._steps = min(2 * self._wait, _LONGEST_WAIT), 0

    def count_step(self) -> None:
        if self.limits == self._highest:
            return
        self._steps += 1
        if self._steps >= self._wait:
            pairs = zip(self.limits, self._highest, strict=True)
            self.limits, self._steps = StepLimits(*(min(2 * now, most) for now, most in pairs)), 0

    def lift(self) -> None:
        self.limits, self._wait = self._highest, _FIRST_WAIT
