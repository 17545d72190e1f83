"""A build's temporary folder and its child processes. None of those outlives the build, even if it is killed."""

import contextlib
import os
import subprocess
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

WORK_PREFIX = ".building-"

# Runs a command, and kills its process group when standard input ends. That is a pipe whose other end only the
# build holds, so the kernel closes it when the build dies.
_SUPERVISOR = """
exec 3<&0
{ read -r _ <&3; kill -s KILL 0; } &
watcher=$!
"$@" </dev/null 3<&-
status=$?
kill $watcher
exit $status
"""


class CommandFailed(Exception):
    """Its argument is the command and all that it printed."""


@dataclass(frozen=True)
class WorkArea:
    folder: Path
    lifeline: int

    def run(self, command: Sequence[object], cwd: Path, variables: Mapping[str, str] | None = None) -> None:
        words = [str(word) for word in command]
        # A killed compiler leaves its temporary files behind.
        environment = {**os.environ, "TMPDIR": str(self.folder), **(variables or {})}
        result = subprocess.run(
            ["/bin/sh", "-c", _SUPERVISOR, "sh", *words],
            cwd=cwd,
            env=environment,
            stdin=self.lifeline,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
            errors="replace",
            start_new_session=True,
        )
        if result.returncode != 0:
            raise CommandFailed(f"{' '.join(words)}\n{result.stdout}")


@contextlib.contextmanager
def open_work_area(parent: Path) -> Iterator[WorkArea]:
    """Commands that still run when the block ends are killed."""
    with tempfile.TemporaryDirectory(prefix=WORK_PREFIX, dir=parent, ignore_cleanup_errors=True) as name:
        lifeline, held_end = os.pipe()
        try:
            yield WorkArea(Path(name), lifeline)
        finally:
            os.close(held_end)
            os.close(lifeline)
