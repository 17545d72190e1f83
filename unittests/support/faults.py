"""Raises an exception at a chosen line of the package, as Ctrl-C or a failed allocation might."""

import contextlib
import os
import sys
from pathlib import Path

import fastdeploy_ops

# It multiplies the number of random cases.
EFFORT = int(os.environ.get("FASTDEPLOY_OPS_TEST_EFFORT", "1"))
PACKAGE = str(Path(fastdeploy_ops.__file__).parent)


@contextlib.contextmanager
def at_each_line(visit):
    """Calls `visit(file, line)` before each line of the package that this thread runs, until it raises."""

    def in_frame(frame, event, _):
        if event == "line":
            visit(frame.f_code.co_filename, frame.f_lineno)
        return in_frame

    before = sys.gettrace()
    sys.settrace(lambda frame, *_: in_frame if frame.f_code.co_filename.startswith(PACKAGE) else None)
    try:
        yield
    finally:
        sys.settrace(before)


class Countdown:
    """A `visit` that raises once, after some lines in files whose paths contain `within`."""

    def __init__(self, lines, error=KeyboardInterrupt, within=""):
        self.lines, self._error, self._within = lines, error, within

    def __call__(self, file, _):
        if self._within in file:
            self.lines -= 1
            if self.lines == -1:
                raise self._error
