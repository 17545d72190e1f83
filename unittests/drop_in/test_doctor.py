"""`doctor`, alone and beside the stand-in for FastDeploy."""

import contextlib
import io
import re
from unittest import mock

import paddle
from fastdeploy_ops._drop_in.upstream import OPS

import fastdeploy_ops as ops
from fastdeploy_ops._build import stamp
from fastdeploy_ops._build.target import runs_on
from fastdeploy_ops._commands import doctor
from fastdeploy_ops._drop_in.installed import is_ours
from fastdeploy_ops._library import library_path
from unittests.drop_in.stand_in_case import StandInCase
from unittests.support.processes import ROOT


class TestDoctor(StandInCase):
    def doctor(self):
        with contextlib.redirect_stdout(io.StringIO()) as printed:
            is_well = doctor.run_doctor()
        self.assertEqual(is_well, "Problem" not in printed.getvalue())
        return " ".join(printed.getvalue().split())

    def test_without_fastdeploy(self):
        output = self.python("-m", "fastdeploy_ops", "doctor")
        for pattern in (
            f"fastdeploy-ops {ops.__version__}",
            f"Paddle +{paddle.__version__}",
            r"Compilers .*\d",
            "Built for +CPU",
            "FastDeploy +not installed",
            "passed on",
            "All is well",
        ):
            self.assertRegex(output, pattern)
        self.assertIn(f"fastdeploy-ops {ops.__version__}", self.python("-m", "fastdeploy_ops", "--version"))
        self.set_environment(FASTDEPLOY_OPS="swap")
        self.assertIn("Install it, or unset", self.doctor())

    def test_it_inspects_and_probes_the_installed_ops(self):
        self.install("2.6")
        self.change("update_inputs_v1", lambda *_: 1 / 0)
        self.assertRegex(
            self.doctor(),
            r"FastDeploy 2.6.0 .*Would swap \d+ ops: .*eagle_get_hidden_states__padded.*Samplers Sampler, "
            r"SpeculativeSampler.*update_inputs_v1 \(its probe raised.*All is well",
        )
        self.assertFalse(is_ours(self.gpu.min_p_sampling))

    def test_a_swap_that_would_not_load(self):
        for release, mode, plugins, line, is_well in (
            ("2.5", "swap", None, "fastdeploy_ops", False),
            ("2.6", "shadow", None, "fastdeploy_ops", False),
            ("2.3", "swap", "other, fastdeploy_ops", "other,fastdeploy_ops", False),
            ("2.3", "swap", None, "fastdeploy_ops", True),
            ("2.5", "off", None, "fastdeploy_ops", True),
        ):
            self.install(release, mode, plugins=plugins)
            output = self.doctor()
            self.assertIn(f"export FD_PLUGINS={line}", output)
            self.assertEqual("All is well" in output, is_well)

    def test_a_swap_that_would_replace_nothing(self):
        self.install("2.5", "off")
        for op in OPS:
            setattr(self.gpu, op, lambda: None)
        self.assertIn("Nothing would be replaced", self.doctor())

    def test_a_wrong_result(self):
        with mock.patch.object(doctor.ops, "paged_attention", lambda q, *_: q):
            self.assertIn("paged_attention gave a wrong result", self.doctor())

    def test_a_library_for_another_gpu(self):
        with mock.patch.object(stamp, "local_architectures", lambda: ["75"]):
            self.assertRegex(self.doctor(), r"built for .*, but this machine has an sm_75 GPU.*ARCS='\[75\]'")
            self.assertRaisesRegex(ops.BuildError, "sm_75", self.start, "2.5")
        self.assertEqual(ops.swap_report(), {})
        for built, served in (
            (["80"], ["80", "86", "90", "103", "120"]),
            (["86", "90a"], ["86", "90", "103", "120"]),
            (["100f"], ["103", "120"]),
            (["86", "120"], ["86", "120"]),
            ([], []),
        ):
            self.assertEqual([gpu for gpu in ("80", "86", "90", "103", "120") if runs_on(built, gpu)], served)

    def test_a_library_for_another_paddle(self):
        image = re.sub(rb'(stamp v1 \{"Paddle": ")\d', rb"\g<1>9", library_path().read_bytes())
        (self.folder / "other.so").write_bytes(image)
        output = self.python(
            "-m", "fastdeploy_ops", "doctor", status=1, FASTDEPLOY_OPS_LIBRARY=str(self.folder / "other.so")
        )
        self.assertEqual((output.count("was built for Paddle 9"), "Traceback" in output), (1, False))

    def test_the_serving_example_runs(self):
        self.assertIn("same tokens alone", self.python(ROOT / "examples/serving_loop.py"))
