"""The swap, shadow mode and `doctor`, against a stand-in for FastDeploy."""

import contextlib
import importlib
import io
import os
import re
import sys
from functools import partial
from pathlib import Path
from unittest import mock

import numpy as np
import paddle
from paddle.utils.cpp_extension import load_op_meta_info_and_register_op

import fastdeploy_ops as ops
from fastdeploy_ops import _forms
from fastdeploy_ops._build import stamp
from fastdeploy_ops._build.target import runs_on
from fastdeploy_ops._commands import doctor
from fastdeploy_ops._drop_in import plan, plugin, shadow
from fastdeploy_ops._drop_in.upstream import OPS, OPS_MODULE
from fastdeploy_ops._library import declarations, library_path
from unittests.support.places import BFLOAT16, PlaceCase, f32, gpu_only, i32, i64, offsets
from unittests.support.processes import ROOT, ProcessCase
from unittests.support.stand_in import write_stand_in


class StandInCase(PlaceCase, ProcessCase):
    cards = ()

    def setUp(self):
        super().setUp()
        for patch in (
            mock.patch.object(sys, "path", [str(self.folder), *sys.path]),
            mock.patch.object(_forms, "_chosen", None),
            mock.patch.object(shadow, "_report", shadow._Report()),
            mock.patch.object(shadow, "atexit"),
        ):
            patch.start()
            self.addCleanup(patch.stop)
        self.addCleanup(self.forget)

    def forget(self):
        for name in [name for name in sys.modules if name.split(".")[0] == "fastdeploy"]:
            del sys.modules[name]
        importlib.invalidate_caches()

    def start(self, mode="swap", version="2.3.0", **variables):
        """Start a worker. Returns the line that was logged."""
        write_stand_in(self.folder, version)
        self.forget()
        self.gpu = importlib.import_module(OPS_MODULE)
        variables = {f"FASTDEPLOY_OPS_{name}": value for name, value in variables.items()}
        with (
            mock.patch.dict(os.environ, variables, FASTDEPLOY_OPS=mode),
            self.assertLogs("fastdeploy_ops") as logs,
        ):
            importlib.import_module("fastdeploy.model_executor.models")
        [line] = logs.output
        return line

    def swapped(self):
        return {name for name in ops.__all__ if getattr(self.gpu, name, None) is getattr(ops, name)}


class TestSwap(StandInCase):
    def test_every_way_of_importing_gets_our_op(self):
        line = self.start()
        from fastdeploy import after_the_hook, by_alias, by_name, per_call

        for function in (by_name.min_p_sampling, by_alias.min_p_gpu, after_the_hook.min_p_sampling):
            self.assertIs(function, ops.min_p_sampling)
        self.assertIs(per_call.candidates(), ops.top_p_candidates)
        self.assertEqual((by_name.append_attention(), self.gpu.paged_attention()), ("theirs", "theirs"))
        self.assertIs(self.gpu.static_op_min_p_sampling, self.gpu.fastdeploy_ops.min_p_sampling)
        self.assertEqual(len(self.swapped()), 6)
        self.assertRegex(line, "swapped 6 ops of FastDeploy 2.3.0: min_p_sampling, .*Left alone: none.$")

    def test_single_ops(self):
        line = self.start(INCLUDE="min_p_sampling, save_output,top_p_candidates", EXCLUDE="save_output")
        self.assertEqual(self.swapped(), {"min_p_sampling", "top_p_candidates"})
        self.assertRegex(line, r"save_output.*\(excluded\)")

    def test_the_version_decides(self):
        for version, variables, count in (
            ("2.3.2.post1+cu126", {}, 6),
            ("2.5.0", {}, 4),
            ("2.5.0", {"UPSTREAM_VERSION": "later"}, 5),
            ("2.2.1", {}, 0),
            ("2.3.0rc0", {}, 0),
            ("2.30.0", {}, 0),
            ("2.45.0", {}, 0),
            ("3.0.0", {"UPSTREAM_VERSION": "2.3"}, 6),
        ):
            with self.subTest(version):
                line = self.start(version=version, **variables)
                self.assertEqual((len(self.swapped()), "not confirmed" in line), (count, count < 6))

    def test_a_version_that_only_the_package_has(self):
        self.assertIn("0 ops of FastDeploy (unknown version). Left alone: all", self.start(version=None))
        sys.modules["fastdeploy"].__version__ = "2.3.1"
        self.assertEqual(plan.fastdeploy_version(), "2.3.1")

    def test_no_op_whose_meaning_needs_the_switch_is_swapped_on_a_guess(self):
        self.assertLessEqual(OPS.keys(), {*ops.__all__})
        for form in declarations().values():
            self.assertFalse(
                form["version"] == "later" and plan.is_confirmed(form["name"], "2.4.0"), form["name"]
            )

    def test_mistakes_are_named(self):
        self.assertRaisesRegex(
            ValueError, "FASTDEPLOY_OPS: expected swap, shadow or off, got 'yes'", self.start, "yes"
        )
        self.assertRaisesRegex(
            ValueError, "_EXCLUDE: .*Did you mean min_p_sampling", self.start, EXCLUDE="min_p_sample"
        )

    def test_a_fresh_worker_follows_the_switch(self):
        write_stand_in(self.folder)
        program = (
            "import fastdeploy.model_executor.models; print('from', fastdeploy.by_alias.min_p_gpu.__module__)"
        )
        self.assertNotIn("fastdeploy-ops", off := self.python("-c", program, FASTDEPLOY_OPS=""))
        self.assertIn("from fastdeploy.model_executor", off)
        on = self.python("-c", program, FASTDEPLOY_OPS="1")
        self.assertEqual((on.count("fastdeploy-ops: swapped"), "from fastdeploy_ops._ops" in on), (1, True))


class TestShadow(StandInCase):
    def counts(self, name):
        return [ops.shadow_report()[name][count] for count in ("calls", "mismatches", "skipped")]

    def test_theirs_is_served_and_ours_is_compared(self):
        line = self.start("shadow")
        self.assertRegex(line, r"shadowing 4 ops.*rejection_top_p_sampling \(random\); save_output \(queue\)")
        self.assertIs(self.gpu.save_output, self.gpu.fastdeploy_ops.save_output)
        with mock.patch.dict(os.environ, FASTDEPLOY_OPS="shadow"), self.assertLogs("fastdeploy_ops"):
            plugin.register()  # A second call must not shadow the shadow.
        probs, accepted = self.tensor(f32([[0.1, 0.4, 0]])), self.tensor(i32([2, 3]))
        with self.assertLogs("fastdeploy_ops") as logs:
            for _ in range(2):
                self.assertEqual(
                    self.gpu.min_p_sampling(probs, min_p=self.tensor(f32([0.5]))).numpy()[0, 0], 0
                )
                self.assertIs(self.gpu.top_k_renorm_probs(probs, self.tensor(i64([2]))), probs)
                self.gpu.speculate_clear_accept_nums(accepted, self.tensor(i32([0, 1])))
            self.assertEqual(self.gpu.top_p_candidates(1), "theirs")
            shadow._report.log()
        self.assertEqual(accepted.numpy().tolist(), [4, 5])
        self.assertEqual(
            [self.counts(name) for name in ops.shadow_report()], [[2, 0, 0], [2, 2, 0], [2, 2, 0], [1, 1, 0]]
        )
        for line, pattern in zip(
            logs.output,
            (
                r"top_k_renorm_probs differs \(documented difference: a row is divided.* at 2 of 3 places",
                r"nums differs \(not documented\): 'accept_num' at 2 of 2 places, first \[0\]: 3, and ours 0",
                "top_p_candidates differs.*ours raised TypeError",
                "min_p_sampling 2 calls, 0 mismatches; speculate_clear_accept_nums 2 calls, 2 mismatches",
            ),
            strict=True,
        ):
            self.assertRegex(line, pattern)

    def test_last_bits_are_no_mismatch(self):
        for dtype in (np.dtype("float32"), np.dtype("float16"), BFLOAT16):
            numbers = np.array([1.5, np.nan, np.inf], dtype)
            bits = numbers.view(f"u{dtype.itemsize}")
            near, far = ((bits + np.array([step, 0, 0], bits.dtype)).view(dtype) for step in (1, 1000))
            compare = partial(shadow._difference, self.tensor(numbers).numpy())
            self.assertEqual(
                [bool(compare(self.tensor(other).numpy())) for other in (near, far)], [False, True]
            )

    @gpu_only
    def test_a_graph_gets_their_op_alone(self):
        arguments = self.tensor(i32([2, 3])), self.tensor(i32([0, 1]))
        function = shadow.shadowed("speculate_clear_accept_nums", ops.speculate_clear_accept_nums)
        with self.capture() as graph:
            function(*arguments)
        graph.replay()
        self.assertEqual(
            (self.counts("speculate_clear_accept_nums"), arguments[0].numpy().tolist()), ([0, 0, 1], [0, 3])
        )

    def test_the_report_comes_at_exit(self):
        write_stand_in(self.folder)
        program = """
            import paddle, fastdeploy.model_executor.models
            from fastdeploy.by_alias import min_p_gpu
            min_p_gpu(paddle.to_tensor([[0.2, 0.8]]), paddle.to_tensor([0.5]))
        """
        self.assertIn(
            "min_p_sampling 1 calls, 0 mismatches",
            self.python(self.write("w.py", program), FASTDEPLOY_OPS="shadow"),
        )

    @gpu_only
    def test_beside_fastdeploys_own_kernels(self):
        if not (path := os.environ.get("FASTDEPLOY_OPS_TEST_UPSTREAM")):
            self.skipTest("FASTDEPLOY_OPS_TEST_UPSTREAM names no library with FastDeploy's logits ops")
        registered = load_op_meta_info_and_register_op(str(Path(path).resolve()))
        self.start("shadow")
        for name in ("speculate_get_logits", "speculate_insert_first_token", "speculate_get_target_logits"):
            [theirs] = (own for own in registered if own.endswith(name))
            setattr(self.gpu, name, partial(paddle.base.core.eager._run_custom_op, theirs))
        with mock.patch.dict(os.environ, FASTDEPLOY_OPS="shadow"), self.assertLogs("fastdeploy_ops"):
            plugin.register()

        def rows(count):
            return self.tensor(self.rng.standard_normal((count, 4096), np.float32))

        for batch in (1, 7, 64, 300):
            is_prefill, drafts = self.rng.random(batch) < 0.3, self.rng.integers(1, 4, batch)
            this_time, encoder = (
                self.tensor(i32(np.where(is_prefill, 9, drafts))),
                self.tensor(i32(9 * is_prefill)),
            )
            given, wanted = np.where(is_prefill, 1, drafts), np.where(is_prefill, 2, drafts)
            counts = [self.tensor(i32([0] * size)) for size in (batch, batch, batch + 1, batch + 1)]
            self.gpu.speculate_get_logits(
                rows(wanted.sum()), *counts, rows(given.sum()), rows(batch), this_time, encoder
            )
            tokens = (
                self.tensor(self.rng.integers(99, size=size))
                for size in (wanted.sum(), (batch, 4), given.sum())
            )
            self.gpu.speculate_insert_first_token(*tokens, *counts[2:], this_time, encoder)
            accepted = self.rng.integers(1, given + 1)
            starts = map(self.tensor, (offsets(accepted), offsets(given)))
            self.gpu.speculate_get_target_logits(
                rows(accepted.sum()),
                rows(given.sum()),
                *starts,
                this_time,
                encoder,
                self.tensor(i32(accepted)),
            )
        self.assertEqual(
            [self.counts(name) for name in ops.shadow_report()], [[4, 0, 0]] * 3, ops.shadow_report()
        )


class TestDoctor(StandInCase):
    def doctor(self, **variables):
        with mock.patch.dict(os.environ, variables), contextlib.redirect_stdout(io.StringIO()) as printed:
            is_well = doctor.run_doctor()
        self.assertEqual(is_well, "Problem" not in printed.getvalue())
        return " ".join(printed.getvalue().split())

    def test_all_is_well(self):
        output = self.python("-m", "fastdeploy_ops", "doctor")
        for pattern in (
            f"Paddle +{paddle.__version__}",
            r"Compilers .*\d",
            "Built for +CPU",
            "FastDeploy +not installed",
            "passed on",
            "never calls",
            "All is well",
        ):
            self.assertRegex(output, pattern)
        write_stand_in(self.folder, "2.5.0")
        self.assertRegex(
            self.doctor(FASTDEPLOY_OPS="swap"),
            r"FastDeploy 2.5.0 .*Would swap \d+ ops: draft.*top_p_candidates.*not confirmed.*All is well",
        )

    def test_each_problem_names_its_fix(self):
        self.assertIn("Install it, or unset", self.doctor(FASTDEPLOY_OPS="swap"))
        write_stand_in(self.folder, "2.1.0")
        self.forget()
        self.assertIn("Add fastdeploy_ops to it", self.doctor(FASTDEPLOY_OPS="swap", FD_PLUGINS="other"))
        self.assertIn("Use FastDeploy 2.3", self.doctor(FASTDEPLOY_OPS="shadow"))
        with mock.patch.object(doctor.ops, "paged_attention", lambda q, *_: q):
            self.assertIn("paged_attention gave a wrong result", self.doctor())

    def test_a_library_for_another_gpu(self):
        with mock.patch.object(stamp, "local_architectures", lambda: ["75"]):
            self.assertRegex(self.doctor(), r"built for .*, but this machine has an sm_75 GPU.*ARCS='\[75\]'")
            self.assertRaisesRegex(ops.BuildError, "sm_75", self.start)
        self.assertFalse(self.swapped())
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
