"""This module imports the fake FastDeploy in this process, anew for each start."""

import contextlib
import functools
import importlib
import logging
import os
import sys
import tempfile
from pathlib import Path
from unittest import mock

import numpy as np

from fastdeploy_ops import _forms
from fastdeploy_ops._drop_in import report
from fastdeploy_ops._drop_in.installed import parameter_names
from fastdeploy_ops._upstream.modules import OPS_MODULE, SAMPLERS_MODULE
from fastdeploy_ops._upstream.records import RECORDS
from unittests.drop_in.fake import batch
from unittests.drop_in.fake.extension import STATIC, Bound, with_names
from unittests.drop_in.fake.package import MODELS_MODULE, forget_fastdeploy, write_metadata, write_package
from unittests.support.places import PlaceCase
from unittests.support.processes import ROOT, ProcessCase

SLOTS, VOCAB, LENGTH = 6, 40, 64


class FakeCase(PlaceCase, ProcessCase):
    cards = ()

    def setUp(self):
        super().setUp()
        self.set_environment()  # This is undone last, in whatever order a test installs and sets variables.
        self.logged = []
        self.process = contextlib.ExitStack()
        self.addCleanup(self.process.close)

    def install(self, release, mode="swap", version=None, plugins="fastdeploy_ops", extension=True, **more):
        """Import only FastDeploy's ops. Each further keyword is a variable, whose name gets our prefix.

        Other processes find the same package, with the same variables.
        """
        self.process.close()
        self.release, self.site = release, Path(tempfile.mkdtemp(dir=self.folder))
        write_package(self.site, release, extension)
        write_metadata(self.site, version or f"{release}.0")
        paths = str(self.site), str(ROOT), os.environ.get("PYTHONPATH")
        variables = {f"FASTDEPLOY_OPS_{name}": value for name, value in more.items()}
        variables |= {"FASTDEPLOY_OPS": mode, "PYTHONPATH": os.pathsep.join(filter(None, paths))}
        variables |= {} if plugins is None else {"FD_PLUGINS": plugins}
        handler = logging.Handler()
        handler.emit = lambda record: self.logged.append(record.getMessage())
        self.logged.clear()
        for patch in (
            mock.patch.dict(os.environ, variables),
            mock.patch.object(sys, "path", [str(self.site), *sys.path]),
            mock.patch.object(sys, "meta_path", list(sys.meta_path)),
            mock.patch.object(_forms, "_chosen", None),
            mock.patch.object(report.log, "handlers", [handler]),
            mock.patch.dict(vars(report.report), vars(report.Report())),
            # Its threads and exit handlers would outlive the test.
            mock.patch.object(report, "_repeat"),
        ):
            self.process.enter_context(patch)
        self.process.callback(forget_fastdeploy)
        forget_fastdeploy()
        self.gpu = importlib.import_module(OPS_MODULE)

    def run_hook(self):
        importlib.import_module(MODELS_MODULE)

    def start(self, *release, **settings):
        self.install(*release, **settings)
        self.run_hook()

    def form(self, op):
        """Return our form of the op in the release that is installed."""
        return RECORDS[op].form(RECORDS[op].labels[self.release])

    def change(self, op, wrap):
        """Give an op of FastDeploy's another behaviour, `wrap(op, *arguments)`, under the same names."""
        theirs = getattr(self.gpu, op)
        if isinstance(theirs, Bound):
            theirs.function = functools.partial(wrap, theirs.function)
        else:
            setattr(self.gpu, op, with_names(functools.partial(wrap, theirs), parameter_names(theirs)))

    def show(self, op, names):
        """Make an op of FastDeploy's show other parameter names."""
        theirs = getattr(self.gpu, op)
        setattr(self.gpu, op, with_names(lambda *arguments: theirs(*arguments), names))
        vars(self.gpu).pop(STATIC + op, None)

    def lines_with(self, text):
        return [line for line in self.logged if text in line]


class SamplerCase(FakeCase):
    def make(self, method="plain", **contents):
        """Make a sampler whose slots all decode. Under speculation each has two rows, and room for three."""
        self.run_hook()
        module, self.config = importlib.import_module(SAMPLERS_MODULE), batch.FDConfig()
        guesses, rows = (0, 1) if method == "plain" else (2, 2)
        self.sampler = (module.SpeculativeSampler if guesses else module.Sampler)(self.config)
        self.state = batch.new_state(self.release, SLOTS, LENGTH, VOCAB, guesses, rows)
        self.set(**contents)
        self.metadata = batch.sampling_metadata(self.release, self.state)

    def set(self, **contents):
        batch.fill(self.state, **contents)

    def sample(self, logits):
        return self.sampler(self.tensor(logits), self.metadata)

    def verify(self, logits, **keywords):
        counts = (len(logits), 12) if self.release == "2.6" else ()
        output = self.sampler(self.tensor(logits), self.metadata, LENGTH, self.state, *counts, **keywords)
        self.assertIs(output.sampled_token_ids, self.state["accept_tokens"])
        return output.token_num_per_batch.numpy()

    def logits(self, rows=SLOTS):
        return self.rng.standard_normal((rows, VOCAB), np.float32)
