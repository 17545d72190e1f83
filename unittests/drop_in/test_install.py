from unittests.support.processes import ProcessCase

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


class TestInstall(ProcessCase):
    def write_fastdeploy(self):
        self.write("fastdeploy/__init__.py", "from fastdeploy import caller")
        self.write("fastdeploy/caller.py", "from fastdeploy.model_executor.ops.gpu import top_p_candidates")
        self.write("fastdeploy/model_executor/__init__.py", "")
        self.write("fastdeploy/model_executor/layers.py", "REAL = True")
        self.write("fastdeploy/model_executor/ops/__init__.py", "")
        self.write(
            "fastdeploy/model_executor/ops/gpu/__init__.py", "top_p_candidates = append_attention = 'real'"
        )

    def test_beside_a_real_fastdeploy(self):
        self.write_fastdeploy()
        program = """
            import sys, fastdeploy_ops
            fastdeploy_ops.install()
            fastdeploy_ops.install()
            assert "fastdeploy" not in sys.modules
            from fastdeploy.model_executor.ops.gpu import append_attention, top_p_candidates
            from fastdeploy.model_executor.layers import REAL
            from fastdeploy import caller
            ours = top_p_candidates is caller.top_p_candidates is fastdeploy_ops.top_p_candidates
            print(append_attention, REAL, ours)
        """
        self.assertIn("real True True", self.python(self.write("program.py", program)))

    def test_after_fastdeploy_was_imported(self):
        self.write_fastdeploy()
        program = """
            import fastdeploy, fastdeploy_ops
            fastdeploy_ops.install()
            from fastdeploy.model_executor.ops import gpu
            print(gpu.append_attention, gpu.top_p_candidates is fastdeploy_ops.top_p_candidates)
        """
        self.assertIn("real True", self.python(self.write("program.py", program)))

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
