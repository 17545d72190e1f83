"""Starts the stand-in for FastDeploy in this process, anew for each run."""

import contextlib
import importlib
import inspect
import logging
import os
import re
import sys
from pathlib import Path
from unittest import mock

from fastdeploy_ops._drop_in.upstream import OPS_MODULE

from fastdeploy_ops import _forms
from fastdeploy_ops._drop_in import report, shadow_report
from unittests.support.places import PlaceCase
from unittests.support.processes import ROOT, ProcessCase
from unittests.support.queues import Queue

STAND_IN = Path(__file__).with_name("stand_in")


def write_metadata(folder, version):
    """Also registers the entry point that pyproject.toml declares, in case this checkout is not installed."""
    pattern = r'entry-points\."(.+)"\]\n(\w+) = "(.+)"'
    group, name, target = re.search(pattern, (ROOT / "pyproject.toml").read_text()).groups()
    for path, text in {
        "fastdeploy_ops-0.dist-info/METADATA": "Name: fastdeploy-ops\nVersion: 0\n",
        "fastdeploy_ops-0.dist-info/entry_points.txt": f"[{group}]\n{name} = {target}\n",
        "fastdeploy_gpu-0.dist-info/METADATA": f"Name: fastdeploy-gpu\nVersion: {version}\n",
    }.items():
        (folder / path).parent.mkdir(parents=True, exist_ok=True)
        (folder / path).write_text(text)


class StandInCase(PlaceCase, ProcessCase):
    cards = ()

    def setUp(self):
        super().setUp()
        self.logged = []
        self.process = contextlib.ExitStack()
        self.addCleanup(self.process.close)

    def forget(self):
        for name in [name for name in sys.modules if name.split(".")[0] == "fastdeploy"]:
            del sys.modules[name]
        importlib.invalidate_caches()

    def install(self, release, mode="swap", version=None, plugins="fastdeploy_ops", **variables):
        """Imports only FastDeploy's ops. A variable's name gets our prefix."""
        self.process.close()
        write_metadata(self.folder, version or f"{release}.0")
        variables = {f"FASTDEPLOY_OPS_{name}": value for name, value in variables.items()}
        variables |= {"STAND_IN_RELEASE": release, "FASTDEPLOY_OPS": mode}
        variables |= {} if plugins is None else {"FD_PLUGINS": plugins}
        handler = logging.Handler()
        handler.emit = lambda record: self.logged.append(record.getMessage())
        self.logged.clear()
        for patch in (
            mock.patch.dict(os.environ, variables),
            mock.patch.object(sys, "path", [str(self.folder), str(STAND_IN), *sys.path]),
            mock.patch.object(sys, "meta_path", list(sys.meta_path)),
            mock.patch.object(_forms, "_chosen", None),
            mock.patch.object(report.log, "handlers", [handler]),
            mock.patch.dict(report.tallies, clear=True),
            mock.patch.dict(shadow_report.findings.tallies, clear=True),
            mock.patch("atexit.register"),
        ):
            self.process.enter_context(patch)
        self.process.callback(self.forget)
        self.gpu = importlib.import_module(OPS_MODULE)

    def run_hook(self):
        importlib.import_module("fastdeploy.model_executor.models")

    def start(self, *release, **settings):
        self.install(*release, **settings)
        self.run_hook()

    def worker(self):
        return importlib.import_module("fastdeploy.worker.worker_process")

    def serve(self, method, requests=9, **runner_options):
        """In 2.3 our queue ops carry the tokens, on a queue of this test's own."""
        queue, number = Queue.create_unused("/dev/shm" if method == "plain" else ".")
        try:
            with mock.patch.dict(os.environ, INFERENCE_MSG_QUEUE_ID=str(number)):
                return self.worker().Engine(method, requests, **runner_options).serve()
        finally:
            queue.remove()

    def change(self, op, wrap):
        """Gives an op of FastDeploy's another behaviour, `wrap(op, *arguments)`, under the same names."""
        theirs = getattr(self.gpu, op)
        names = inspect.signature(theirs).parameters
        setattr(self.gpu, op, self.gpu.with_names(lambda *arguments: wrap(theirs, *arguments), names))

    def lines_with(self, text):
        return [line for line in self.logged if text in line]
