"""A work area holds a build's temporary files and processes. No process outlives even a killed build."""

import contextlib
import os
import re
import subprocess
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from fastdeploy_ops._build.environment import tool_environment

WORK_PREFIX = ".building-"
# nvcc puts paths between double quotes for a shell, and in lists that it splits at commas.
_BREAKS_NVCC = re.compile(r'[,$"`\\]')

# This script runs a command, and kills its process group when standard input ends. That is a pipe whose
# other end only the build holds, so the kernel closes it when the build dies.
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
    """The exception's argument is the command and all that it printed."""


@dataclass(frozen=True)
class WorkArea:
    folder: Path
    lifeline: int
    descriptor: int  # It keeps `folder` open.

    @property
    def plain_path(self) -> Path:
        """This names the folder in a way that every compiler can take."""
        if _BREAKS_NVCC.search(str(self.folder)):
            return Path(f"/proc/{os.getpid()}/fd/{self.descriptor}")
        return self.folder

    def run(self, command: Sequence[object], cwd: Path, variables: Mapping[str, str] | None = None) -> None:
        words = [str(word) for word in command]
        # A killed compiler leaves its temporary files behind.
        environment = {**tool_environment(), "TMPDIR": str(self.plain_path), **(variables or {})}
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
        descriptor = os.open(name, os.O_RDONLY)
        try:
            yield WorkArea(Path(name), lifeline, descriptor)
        finally:
            os.close(held_end)
            os.close(lifeline)
            os.close(descriptor)
