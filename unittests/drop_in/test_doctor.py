"""These tests run `doctor`, alone and beside a fake FastDeploy."""

import contextlib
import io
import re
from unittest import mock

import paddle

import fastdeploy_ops as ops
from fastdeploy_ops._build import stamp
from fastdeploy_ops._build.target import runs_on
from fastdeploy_ops._commands import doctor
from fastdeploy_ops._drop_in import standalone
from unittests.drop_in.fake_case import FakeCase
from unittests.support.processes import ROOT, whole_library


class TestDoctor(FakeCase):
    def doctor(self):
        # Standalone's hooks on Paddle would outlive the test.
        with contextlib.redirect_stdout(io.StringIO()) as printed, mock.patch.object(standalone, "prepare"):
            is_well = doctor.run_doctor(["wint4"])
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
        self.change("set_value_by_flags_and_idx", lambda *_: 1 / 0)
        self.assertRegex(
            self.doctor(),
            r"FastDeploy 2.6.0 .*Release 2.6 Extension loaded .*"
            r"Would swap \d+ ops: .*eagle_get_hidden_states__padded.*Samplers Sampler, "
            r"SpeculativeSampler.*set_value_by_flags_and_idx \(its probe raised.*All is well",
        )

    def test_a_swap_that_would_not_load(self):
        for release, mode, plugins, line, is_well in (
            ("2.5", "swap", None, "fastdeploy_ops", False),
            ("2.6", "shadow", None, "fastdeploy_ops", False),
            ("2.4", "swap", None, "fastdeploy_ops", False),
            ("2.3", "swap", "other, fastdeploy_ops", "other,fastdeploy_ops", False),
            ("2.5", "off", None, "fastdeploy_ops", True),
        ):
            self.install(release, mode, plugins=plugins)
            output = self.doctor()
            self.assertIn(f"export FD_PLUGINS={line}", output)
            self.assertEqual("All is well" in output, is_well)

        self.install("2.3", plugins=None)
        self.assertRegex(self.doctor(), "Plugin will load.*All is well")

    def test_a_missing_extension(self):
        self.install("2.6", "off", extension=False)
        self.assertRegex(self.doctor(), "Extension missing.* run` Would serve .*Left alone none All is well")
        self.install("2.6", "swap", extension=False)
        self.assertRegex(
            self.doctor(), "Problem: .*compiled extension, fastdeploy.*gpu.fastdeploy_ops, is missing"
        )

    def test_attention_the_experts_or_a_sampler_would_be_left_alone(self):
        for op, lost in (
            ("append_attention", "append_attention"),
            ("moe_expert_ffn", "moe_expert_ffn"),
            ("get_token_penalty_multi_scores", "Sampler"),
        ):
            self.install("2.5")
            self.show(op, ["other"])
            self.assertRegex(self.doctor(), rf"Problem: These would be left alone: {lost} \(")
            self.install("2.5", EXCLUDE=lost)
            self.show(op, ["other"])
            self.assertIn("All is well", self.doctor())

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
        image = re.sub(rb'(stamp v1 \{"Paddle": ")\d', rb"\g<1>9", whole_library().read_bytes())
        (self.folder / "other.so").write_bytes(image)
        output = self.python(
            "-m", "fastdeploy_ops", "doctor", status=1, FASTDEPLOY_OPS_LIBRARY=str(self.folder / "other.so")
        )
        self.assertEqual((output.count("was built for Paddle 9"), "Traceback" in output), (1, False))

    def test_the_serving_example_runs(self):
        self.assertIn("same tokens alone", self.python(ROOT / "examples/serving_loop.py"))
