"""What the swap has done in this process."""

import atexit
import dataclasses
import logging
import threading
import time
from typing import Any

log = logging.getLogger("fastdeploy_ops")


@dataclasses.dataclass
class Tally:
    """The counts take no lock, so threads that call one op at once can lose a few."""

    form: str | None = None
    left_alone: str = ""
    served: int = 0
    passed_back: int = 0
    first_refusal: str = ""
    # Calls that were FastDeploy's from the start, by their reason.
    delegated: dict[str, int] = dataclasses.field(default_factory=dict)

    def delegate(self, reason: str) -> None:
        self.delegated[reason] = self.delegated.get(reason, 0) + 1

    def pass_back(self, name: str, error: Exception) -> None:
        self.passed_back += 1
        if not self.first_refusal:
            self.first_refusal = str(error) or repr(error)
            log.warning(
                "fastdeploy-ops: FastDeploy's %s serves the calls that ours refuses. The first: %r",
                name,
                error,
            )

    def leave_alone(self, name: str, reason: str) -> None:
        self.form, self.left_alone = None, reason
        log.warning("fastdeploy-ops: %s is left alone: %s.", name, reason)


tallies: dict[str, Tally] = {}


def swap_report() -> dict[str, dict[str, Any]]:
    """For each of FastDeploy's ops and samplers that the swap has met: its form, and its calls so far."""
    return {name: dataclasses.asdict(tally) for name, tally in list(tallies.items())}


def log_report() -> None:
    parts = [
        f"{name} as {own['form'] or 'their own'}: {own['served']} served, {own['passed_back']} passed back"
        + "".join(f", {count} delegated ({reason})" for reason, count in own["delegated"].items())
        for name, own in sorted(swap_report().items())
        if own["served"] or own["passed_back"] or own["delegated"]
    ]
    if parts:
        log.warning("fastdeploy-ops report: %s", "; ".join(parts))


def schedule_reports(seconds: int) -> None:
    """Workers are often killed, and then log nothing at exit."""

    def repeat() -> None:
        while True:
            time.sleep(seconds)
            log_report()

    atexit.register(log_report)
    if seconds:
        threading.Thread(target=repeat, name="fastdeploy-ops report", daemon=True).start()
