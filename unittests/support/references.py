"""Each form's NumPy reference, found through its test class."""

import functools
import importlib

from unittests.support.op_case import OpCase
from unittests.support.processes import ROOT


@functools.cache
def case_of(entry):
    for family in (
        "step",
        "speculative",
        "sampling",
        "attention",
        "model",
        "quantization",
        "routing",
        "experts",
    ):
        for path in sorted((ROOT / "unittests" / family).glob("test_*.py")):
            for name, case in vars(importlib.import_module(f"unittests.{family}.{path.stem}")).items():
                is_case = name.startswith("Test") and issubclass(case, OpCase)
                if is_case and case.entry() == entry:
                    return case
    raise KeyError(entry)


@functools.cache
def reference_of(entry):
    return case_of(entry)().reference
