"""This pytest plugin lets FastDeploy's op tests run without a GPU, and saves their outcomes."""

import builtins
import json
from pathlib import Path

import paddle
import pytest

from unittests.real_fastdeploy.wide_kernels import fall_back_on_float32

_outcomes = {}


class _WithCuda:
    """This module claims CUDA. Many of the tests skip without it, but Paddle itself must know better."""

    def __init__(self, module, **changes):
        vars(self).update(changes, _module=module, is_compiled_with_cuda=lambda: True)

    def __getattr__(self, name):
        return getattr(self._module, name)


@pytest.hookimpl(wrapper=True)
def pytest_make_collect_report(collector):
    pythons = builtins.__import__

    def for_tests(name, importer=None, *rest, **keywords):
        module = pythons(name, importer, *rest, **keywords)
        if module is paddle and (importer or {}).get("__file__") == str(collector.path):
            return _WithCuda(paddle, device=_WithCuda(paddle.device))
        return module

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(builtins, "__import__", for_tests)
        return (yield)


def pytest_sessionstart():
    fall_back_on_float32()


def _note(report):
    file, _, test = report.nodeid.partition("::")
    name = "::".join(filter(None, (Path(file).name, test)))
    if not report.passed:
        lines = [line for line in report.longreprtext.splitlines() if line.startswith("E ")]
        _outcomes[name] = f"{report.outcome}: {' '.join(lines[:4]) or report.longreprtext[-300:]}"
    elif getattr(report, "when", "") == "call":
        _outcomes.setdefault(name, "passed")


def pytest_collectreport(report):
    _note(report)


def pytest_runtest_logreport(report):
    _note(report)


def pytest_sessionfinish():
    Path("outcomes.json").write_text(json.dumps(_outcomes, indent=1))
