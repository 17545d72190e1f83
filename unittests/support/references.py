"""Each form's NumPy reference, found through its test class."""

import functools
import importlib

import numpy as np

from fastdeploy_ops._library import declarations
from unittests.support.op_case import OpCase, as_list
from unittests.support.places import FLOAT8
from unittests.support.processes import ROOT


@functools.cache
def _cases_of(family):
    paths = sorted((ROOT / "unittests" / family).glob("test_*.py"))
    modules = (importlib.import_module(f"unittests.{family}.{path.stem}") for path in paths)
    cases = {}
    for name, case in (item for module in modules for item in vars(module).items()):
        if name.startswith("Test") and issubclass(case, OpCase):
            cases.setdefault(case.entry(), case)
    return cases


def has_reference(entry):
    return entry in declarations() and entry in _cases_of(declarations()[entry]["family"])


def case_of(entry):
    return _cases_of(declarations()[entry]["family"])[entry]


@functools.cache
def reference_of(entry):
    return case_of(entry)().reference


def example_of(entry, rng, batch):
    case = case_of(entry)()
    case.rng, case.params = rng, {param["name"]: param for param in declarations()[entry]["params"]}
    return case.draw(batch)


def run_reference(entry, call):
    """Takes arrays in FastDeploy's shapes, and writes into them. Returns the list of results."""
    given = dict(call)
    for param in declarations()[entry]["params"]:
        if not isinstance(value := call[param["name"]], np.ndarray):
            continue
        if param["dtype"] == "float8_e4m3fn":
            value = value.view(FLOAT8)
        is_flat = param["kind"] in ("vector", "cell") and "?" not in param["shape"]
        given[param["name"]] = value.reshape(-1) if is_flat else value
    with np.errstate(all="ignore"):
        results = as_list(reference_of(entry)(**given))
    return [None if result is None else np.array(result) for result in results]
