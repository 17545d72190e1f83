"""FastDeploy's warm-up makes up its block tables."""

import contextlib
from collections.abc import Iterator
from types import ModuleType

from fastdeploy_ops._library import library


@contextlib.contextmanager
def unchecked_tables() -> Iterator[None]:
    """In this context `append_attention` reports no missing block. One reads as zeros, and is not written."""
    library().pause_faults()
    try:
        yield
    finally:
        library().resume_faults()


def excuse_dummy_runs(module: ModuleType) -> None:
    """A run that profiles or captures numbers its blocks from 0, however small the cache."""
    runner = getattr(module, "GPUModelRunner", None)
    if runner and hasattr(runner, "_dummy_run"):
        runner._dummy_run = unchecked_tables()(runner._dummy_run)
