"""A server's processes find these files in memory by name.

They are in no folder, so the system frees them with their last process, however that ends. Another process of
the same user opens one through /proc. FastDeploy gives every server's caches the same names, so `run` sets a
variable that keeps each server's files apart.
"""

import contextlib
import os
import re
import stat
import time
from collections.abc import Iterator

SERVER_VARIABLE = "FASTDEPLOY_OPS_SERVER_ID"
_FINDABLE, _HIDDEN = 0o600, 0


def create(name: str) -> int:
    """Return the descriptor of an empty file, which nobody finds before `publish`."""
    descriptor = os.memfd_create(f"{_prefix(name)}{time.monotonic_ns()}")
    os.fchmod(descriptor, _HIDDEN)
    return descriptor


def publish(descriptor: int) -> None:
    os.fchmod(descriptor, _FINDABLE)


def withdraw(name: str) -> None:
    """Processes that have mapped a file of this name keep it."""
    for _, path in _published(name):
        with contextlib.suppress(FileNotFoundError):
            os.chmod(path, _HIDDEN)


def open_latest(name: str) -> int:
    """Return a new descriptor, or raises FileNotFoundError."""
    _, path = max(_published(name), default=(0, ""))
    return os.open(path, os.O_RDWR)


def _prefix(name: str) -> str:
    return f"fastdeploy-ops:{os.environ.get(SERVER_VARIABLE, '')}:{name}:"


def _published(name: str) -> Iterator[tuple[int, str]]:
    """Yield when each such file was created, and a path to it."""
    pattern = re.compile(rf"/memfd:{re.escape(_prefix(name))}(\d+)( \(deleted\))?")
    for path in _open_files():
        with contextlib.suppress(OSError):  # It has been closed since.
            if match := pattern.fullmatch(os.readlink(path)):
                status = os.stat(path)
                if status.st_uid == os.geteuid() and stat.S_IMODE(status.st_mode) == _FINDABLE:
                    yield int(match[1]), path


def _open_files() -> Iterator[str]:
    for process in filter(str.isdigit, os.listdir("/proc")):
        with contextlib.suppress(OSError):  # It has ended, or belongs to another user.
            yield from (f"/proc/{process}/fd/{number}" for number in os.listdir(f"/proc/{process}/fd"))
