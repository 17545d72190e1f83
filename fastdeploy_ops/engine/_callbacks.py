"""Calls of users' code, whose errors end one request and not the step."""

import traceback
from collections.abc import Callable


def error_of(act: Callable[[], object]) -> BaseException | None:
    """Call it, and return what it raises. Ctrl-C and an exit are about the whole program, so they pass."""
    try:
        act()
    except (KeyboardInterrupt, SystemExit):
        raise
    except BaseException as error:
        # The completion keeps the error, and must not keep the callback's tensors.
        traceback.clear_frames(error.__traceback__)
        return error
    return None
