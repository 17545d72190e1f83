import importlib
import inspect
import subprocess

import fastdeploy_ops
from fastdeploy_ops import _weight_only
from fastdeploy_ops._library import declarations, library
from fastdeploy_ops._ops import internal
from unittests.support.declared import is_queue_op
from unittests.support.op_case import OpCase
from unittests.support.processes import ROOT, ProcessCase

THREADED_CALL = """
    import os, numpy as np, paddle, fastdeploy_ops
    paddle.set_device("cpu")
    def best():
        tensors = np.eye(64, 100_000, dtype="float32"), np.ones(1, "float32"), np.zeros(64, "int32")
        return fastdeploy_ops.top_p_candidates(*map(paddle.to_tensor, tensors), 1, 1)[1].tolist()[-1]
"""


class TestPackage(ProcessCase):
    def test_generated_files_are_current(self):
        self.python(ROOT / "scripts/generate_api.py", "--check")

    def test_every_op_is_documented_and_only_public_ones_are_exported(self):
        for name, declaration in declarations().items():
            if name != declaration["name"]:
                continue
            is_public = not declaration["internal"]
            is_exported = is_public or hasattr(_weight_only, name)
            self.assertEqual(name in fastdeploy_ops.__all__, is_exported, name)
            self.assertEqual(hasattr(fastdeploy_ops, name), is_exported, name)
            function = getattr(fastdeploy_ops if is_public else internal, name)
            names = [param["name"] for param in declaration["params"]]
            self.assertEqual(list(inspect.signature(function).parameters), names)
            for param in names:
                self.assertIn(f"{param}: ", function.__doc__)

    def test_every_op_has_a_test_case(self):
        for path in (ROOT / "unittests").glob("*/test_*.py"):
            if path.parent.name != "engine":
                importlib.import_module(f"unittests.{path.parent.name}.{path.stem}")
        cases, tested = OpCase.__subclasses__(), set()
        for case in cases:
            cases += case.__subclasses__()
            if case.__name__.startswith("Test"):
                tested.add(case.entry())
                self.assertEqual(case.__module__.split(".")[1], declarations()[case.entry()]["family"], case)
        # The queue's ops have no tensor results to compare. test_output.py covers them.
        self.assertEqual(tested, {name for name, form in declarations().items() if not is_queue_op(form)})

    def test_only_the_module_entry_and_our_namespace_are_exported(self):
        symbols = subprocess.check_output(["nm", "-D", "--defined-only", library().__file__], text=True)
        others = [name for name in symbols.split()[2::3] if "2fd" not in name[:8]]
        self.assertEqual(others, ["PyInit_fastdeploy_ops_native"])

    def test_ops_work_in_a_forked_child(self):
        program = f"""{THREADED_CALL}
    best()
    if os.fork() == 0:
        print("child", best(), flush=True)
        os._exit(0)
    os.wait()
"""
        self.assertIn(
            "child [63]", self.python(self.write("fork.py", program), FASTDEPLOY_OPS_NUM_THREADS="2")
        )

    def test_bad_thread_count_is_named(self):
        program = self.write("threads.py", THREADED_CALL + "    best()")
        self.assertIn(
            "FASTDEPLOY_OPS_NUM_THREADS: expected",
            self.python(program, status=1, FASTDEPLOY_OPS_NUM_THREADS="many"),
        )

    def test_imports_after_paddle_leave_numpy_random_alone(self):
        # Loading it decompresses, which crashes after Paddle 2.6.2.
        program = """
            import sys, paddle
            before = "numpy.random" in sys.modules
            import fastdeploy_ops.cache, fastdeploy_ops.engine, fastdeploy_ops.presses
            print("loaded by us:", "numpy.random" in sys.modules and not before)
        """
        self.assertIn("loaded by us: False", self.python(self.write("imports.py", program)))

    def test_examples_in_the_docs_run(self):
        self.run_examples(with_engine=False)
