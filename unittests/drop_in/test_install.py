"""These tests run `install()` and `run` in separate processes."""

import json
import os

from unittests.drop_in.fake.package import write_metadata, write_package
from unittests.support.processes import ROOT, ProcessCase

UPSTREAM_STYLE_TEST = """
    import sys
    import unittest

    import paddle
    from fastdeploy.model_executor.ops.gpu import top_p_candidates

    class Test(unittest.TestCase):
        def test_best_token(self):
            probs, top_p = paddle.to_tensor([[0.1, 0.9]]), paddle.to_tensor([0.5])
            tokens = top_p_candidates(probs, top_p, paddle.to_tensor([0], "int32"), 1, 8)[1]
            self.assertEqual(tokens.tolist(), [[1]])

    if __name__ == "__main__":
        print("arguments", sys.argv[1:])
        unittest.main()
"""


# Like FastDeploy's worker, it is a script that knows nothing of this package.
WORKER = """
    import sys, paddle
    from fastdeploy.model_executor.ops import gpu
    kept = gpu.min_p_sampling(paddle.to_tensor([[0.125, 0.5]]), paddle.to_tensor([0.5]))
    print("worker", kept.tolist(), sys.modules["fastdeploy_ops"].swap_report()["min_p_sampling"]["served"])
"""
PARENT = "import subprocess, sys; subprocess.run([sys.executable, 'elsewhere/worker.py'], check=True)"


class TestInstall(ProcessCase):
    def write_fastdeploy(self, release, extension):
        site = self.folder / "site"
        write_package(site, release, extension)
        write_metadata(site, f"{release}.0")
        self.variables = {
            "PYTHONPATH": os.pathsep.join([str(site), str(ROOT), os.environ.get("PYTHONPATH", "")])
        }

    def run_program(self, program, status=0, **variables):
        path = self.write("program.py", program)
        return self.python("-m", "fastdeploy_ops", "run", path, status=status, **self.variables | variables)

    def test_it_reaches_the_processes_that_a_program_starts(self):
        self.write("elsewhere/worker.py", WORKER)
        for release, extension, mode in (("2.6", True, "swap"), ("2.4", False, "standalone")):
            self.write_fastdeploy(release, extension)
            path = self.folder / f"{mode}.json"
            self.assertIn(
                "worker [[0.0, 0.5]] 1", self.run_program(PARENT, FASTDEPLOY_OPS_REPORT_FILE=str(path))
            )
            (worker,) = json.loads(path.read_text())["processes"].values()
            self.assertEqual((worker["mode"], worker["release"]), (mode, release))
            # Only `run` reaches the process that moves cache blocks.
            self.assertEqual(worker["ops"]["swap_cache_all_layers"]["left_alone"], "")

    def test_a_refusal_comes_again_after_an_import_that_ignores_it(self):
        program = """
            try:
                import fastdeploy.model_executor.ops.gpu
            except Exception:
                print("ignored")
            from fastdeploy.model_executor.ops.gpu import min_p_sampling
        """
        for extension in (True, False):
            self.write_fastdeploy("2.5", extension)
            output = self.run_program(program, status=1, FASTDEPLOY_OPS_PRESS="PyramidKV(0.5)")
            self.assertIn("ignored", output)
            self.assertIn("got PyramidKVPress", output)

    def test_standalone_has_the_releases_forms_and_every_name(self):
        self.write_fastdeploy("2.6", extension=False)
        program = """
            import sys, fastdeploy_ops
            fastdeploy_ops.install()
            fastdeploy_ops.install()
            assert "fastdeploy" not in sys.modules
            from fastdeploy.model_executor.ops.gpu import machete_mm, sample_tokens
            assert sample_tokens is fastdeploy_ops.sample_tokens
            print(fastdeploy_ops.swap_report()["get_padding_offset"]["form"])
            machete_mm(1, 2)
        """
        output = self.python(self.write("program.py", program), status=1, **self.variables)
        self.assertIn("get_padding_offset__sync_free", output)
        self.assertIn("NotImplementedError: machete_mm: FastDeploy runs standalone", output)

    def test_a_checkout_is_known_by_its_sources(self):
        """The checkout has no version, is only in the working directory, and changes an op's parameters."""
        write_package(self.folder, "2.6", extension=False)
        self.write(
            "custom_ops/setup_ops.py", 'if paddle.is_compiled_with_cuda():\n    sources = ["gpu_ops/ops.cu"]'
        )
        self.write("custom_ops/gpu_ops/cpp_extensions.cc", "")
        registrations = """
            PD_BUILD_STATIC_OP(min_p_sampling).Inputs({"probs", "min_p"}).Outputs({"out"});
            // PD_BUILD_STATIC_OP(gelu_tanh).Inputs({"input"}).Outputs({"out"});
            PD_BUILD_STATIC_OP(top_k_renorm_probs).Inputs({"logits", "top_k"}).Outputs({"out"});
        """
        self.write("custom_ops/gpu_ops/ops.cu", registrations)
        self.write("elsewhere/worker.py", f"{WORKER}\n    gpu.top_k_renorm_probs(None, None)")
        self.write("parent.py", PARENT)
        output = self.python("-m", "fastdeploy_ops", "run", "-m", "parent", status=1)
        self.assertIn("worker [[0.0, 0.5]] 1", output)
        self.assertIn("1 ops of FastDeploy of no known release", output)
        self.assertRegex(
            output, r"top_k_renorm_probs: .* does not fit it: unknown signature \(logits, top_k\)"
        )

    def test_after_fastdeploy_was_imported(self):
        self.write_fastdeploy("2.5", extension=True)
        program = """
            from fastdeploy.model_executor.ops import gpu
            theirs = gpu.top_p_candidates
            import fastdeploy_ops
            fastdeploy_ops.install()
            print("replaced", gpu.top_p_candidates.__wrapped__ is theirs)
        """
        self.assertIn("replaced True", self.python(self.write("program.py", program), **self.variables))

    def test_another_sitecustomize_still_runs_and_other_processes_stay_light(self):
        self.write("theirs/sitecustomize.py", "print('their hook')")
        child = "import sys; print('heavy' if 'paddle' in sys.modules else 'light')"
        self.variables = {
            "PYTHONPATH": os.pathsep.join([str(self.folder / "theirs"), self.environment()["PYTHONPATH"]])
        }
        output = self.run_program(
            f"import subprocess, sys; subprocess.run([sys.executable, '-c', {child!r}])"
        )
        self.assertEqual((output.count("their hook"), "light" in output), (2, True))

    def test_a_wrong_dtype_is_named(self):
        self.write_fastdeploy("2.6", extension=False)
        output = self.run_program("", status=1, FASTDEPLOY_OPS_DTYPE="fp32")
        self.assertRegex(output, "FASTDEPLOY_OPS_DTYPE: expected one of bfloat16, .* got 'fp32'")
        self.assertNotIn("Traceback", output)

    def test_a_broken_fastdeploy_is_not_hidden(self):
        self.write("fastdeploy/__init__.py", "import a_missing_dependency")
        program = "import fastdeploy_ops; fastdeploy_ops.install(); import fastdeploy.model_executor.ops.gpu"
        self.assertIn("a_missing_dependency", self.python("-c", program, status=1))


class TestCommandLine(ProcessCase):
    def test_run_a_file_with_its_arguments(self):
        output = self.python(
            "-m", "fastdeploy_ops", "run", self.write("deep/case.txt", UPSTREAM_STYLE_TEST), "-v"
        )
        self.assertIn("arguments ['-v']", output)
        self.assertIn("Ran 1 test", output)

    def test_run_a_module_and_keep_its_status(self):
        self.write("test_case.py", UPSTREAM_STYLE_TEST.replace("[[1]]", "[[0]]"))
        output = self.python("-m", "fastdeploy_ops", "run", "-m", "unittest", "test_case", status=1)
        self.assertIn("[[1]] != [[0]]", output)

    def test_run_a_missing_file(self):
        self.assertIn(
            "no such file: gone.py", self.python("-m", "fastdeploy_ops", "run", "gone.py", status=2)
        )

    def test_demo(self):
        output = self.python("-m", "fastdeploy_ops", "demo", "--batch", "9", "--vocab", "1001")
        self.assertIn("Every result equals NumPy's.", output)
