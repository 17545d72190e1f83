"""What a declaration can state, shown on a small library of ops that exist only for this test."""

from pathlib import Path

from fastdeploy_ops._build.cache import objects_folder
from fastdeploy_ops._build.library import LIBRARY_NAME, build_library
from fastdeploy_ops._build.parts import CORE, sources_of
from fastdeploy_ops._build.target import find_target
from unittests.support.places import runs_to_static
from unittests.support.processes import ProcessCase


class TestDeclarations(ProcessCase):
    def test_probe_ops(self):
        if not runs_to_static("cpu"):
            self.skipTest("this Paddle cannot run to_static")
        core = sources_of(CORE)
        library = self.folder / LIBRARY_NAME
        build_library(
            find_target(), [*core, Path(__file__).with_name("probe_ops.cu")], objects_folder(), library
        )
        output = self.python("-m", "unittests.runtime.probe_checks", FASTDEPLOY_OPS_LIBRARY=str(library))
        self.assertIn("Ran 7 tests", output)
