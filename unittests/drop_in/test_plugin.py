"""How the swap finds, replaces and reports ops, against the stand-in for FastDeploy."""

import inspect
import sys
from types import ModuleType

import paddle
from fastdeploy_ops._releases import RELEASES, entry_name
from fastdeploy_ops._releases.signatures import SIGNATURES

import fastdeploy_ops as ops
from fastdeploy_ops._drop_in import plugin, report
from fastdeploy_ops._drop_in.installed import is_ours
from fastdeploy_ops._forms import choose_form, names_of
from fastdeploy_ops._library import declarations
from unittests.drop_in.stand_in_case import STAND_IN, StandInCase, write_metadata
from unittests.support.places import f32, gpu_only, i32, i64, needs_to_static
from unittests.support.processes import ROOT


def _filter_probs(probs, min_p):
    from fastdeploy.model_executor.ops.gpu import min_p_sampling

    return min_p_sampling(probs, min_p)


class TestSwap(StandInCase):
    def swapped(self):
        return {name for name in ops.__all__ if is_ours(getattr(self.gpu, name, None))}

    def filter_probs(self, dtype="float32", **keywords):
        probs = self.tensor(f32([[0.125, 0.5]]).astype(dtype))
        return (
            self.gpu.min_p_sampling(probs, *[] if keywords else [self.tensor(f32([0.5]))], **keywords)
            .numpy()
            .tolist()
        )

    def test_every_way_of_importing_gets_our_op(self):
        self.install("2.5")
        theirs = self.gpu.static_op_min_p_sampling = self.gpu.min_p_sampling
        early = sys.modules["fastdeploy.early"] = ModuleType("fastdeploy.early")
        early.min_p_sampling = early.min_p_gpu = theirs
        self.run_hook()
        plugin.register()  # A second call must not wrap the wrappers.
        for function in (early.min_p_sampling, early.min_p_gpu, self.gpu.min_p_sampling):
            self.assertTrue(is_ours(function) and function.__wrapped__ is theirs)
        self.assertIs(self.gpu.static_op_min_p_sampling, theirs)
        self.assertEqual(self.swapped(), {*RELEASES["2.5"], "swap_cache_all_layers"})
        self.assertRegex(
            self.logged[0],
            r"swapped \d+ ops of FastDeploy 2.5.0: append.*save_output.*step_paddle \(replaced in 2.3 only",
        )

    def test_single_ops(self):
        self.start("2.3", INCLUDE="min_p_sampling, save_output,top_p_candidates", EXCLUDE="save_output")
        self.assertEqual(self.swapped(), {"min_p_sampling", "top_p_candidates"})
        self.assertEqual(ops.swap_report()["save_output"]["left_alone"], "excluded")

    def test_the_version_number_chooses_no_form(self):
        for release in RELEASES:
            for version in ("2.3.0", "2.5.0", "9.0.0"):
                self.start(release, version=version, UPSTREAM_VERSION="later")
                for op, own in ops.swap_report().items():
                    self.assertIn(own["form"], (None, entry_name(op, RELEASES[release].get(op, ""))))
                self.assertEqual("save_output" in self.swapped(), (release, version) == ("2.3", "2.3.0"))
                self.assertEqual(
                    self.swapped() >= set(RELEASES[release]), release != "2.3" or version == "2.3.0"
                )

    def test_names_that_are_not_confirmed_count_by_number_order_and_signs(self):
        op = "rebuild_padding"
        known = names_of(declarations()[f"{op}__slot_ids"])
        for names, form in (
            (["input", *known[1:]], f"{op}__slot_ids"),
            ([*known[:3], known[4], known[3], *known[5:]], None),
            ([*known[:8], "max_input_length"], None),
        ):
            self.install("2.5")
            self.gpu.with_names(self.gpu.rebuild_padding, names)
            self.run_hook()
            self.assertEqual(ops.swap_report()[op]["form"], form)

    def test_a_confirmed_list_must_be_equal(self):
        self.install("2.5")
        self.gpu.with_names(self.gpu.min_p_sampling, ["logits", "min_p"])
        self.gpu.top_k_renorm_probs = lambda *arguments: None
        self.gpu.static_op_top_p_candidates, self.gpu.top_p_candidates = self.gpu.top_p_candidates, max
        self.run_hook()
        self.assertEqual(set(RELEASES["2.5"]) - self.swapped(), {"min_p_sampling", "top_k_renorm_probs"})

    def test_an_op_whose_neighbour_is_unknown_is_left_alone(self):
        self.install("2.5")
        self.gpu.with_names(self.gpu.draft_model_preprocess, ["state"])
        self.run_hook()
        self.assertNotIn("draft_model_update", self.swapped())

    def test_a_refused_call_is_passed_back_with_one_warning(self):
        self.start("2.5")
        for dtype in ("float32", "float64", "float64"):
            self.assertEqual(self.filter_probs(dtype), [[0, 0.5]])
        self.assertEqual(self.filter_probs(min_p=self.tensor(f32([0.5]))), [[0, 0.5]])
        own = ops.swap_report()["min_p_sampling"]
        self.assertEqual((own["form"], own["served"], own["passed_back"]), ("min_p_sampling", 2, 2))
        [warning] = self.lines_with("refuses")
        self.assertRegex(warning, "min_p_sampling.*'probs'.*float64")
        report.log_report()
        self.assertIn("min_p_sampling as min_p_sampling: 2 served, 2 passed back", self.logged[-1])

    def test_strict_mode_raises(self):
        self.start("2.5", STRICT="1")
        self.filter_probs()
        self.assertRaisesRegex(ValueError, "min_p_sampling: argument 'probs'", self.filter_probs, "float64")

    def test_a_probe_waits_for_the_first_call_and_may_raise(self):
        calls = []

        def refuse_surplus(op, *arguments):
            calls.append(arguments[-1])
            return op(*arguments) if arguments[-1] == 1 else 1 / 0

        self.install("2.5")
        self.change("get_padding_offset", refuse_surplus)
        self.run_hook()
        self.assertEqual(calls, [])
        for _ in range(2):
            self.gpu.get_padding_offset(self.tensor(i64([[4]])), self.tensor(i32([1])), None, None, 1)
        self.assertEqual(calls, [2, 1, 1])
        self.assertIn("ZeroDivisionError", ops.swap_report()["get_padding_offset"]["left_alone"])

    @gpu_only
    def test_no_probe_runs_inside_a_graph(self):
        self.install("2.5")
        self.change("get_padding_offset", lambda _, *arguments: ops.get_padding_offset(*arguments))
        self.run_hook()
        arguments = self.tensor(i64([[4]])), self.tensor(i32([1])), None, None, 1
        with self.capture():
            self.gpu.get_padding_offset(*arguments)
        self.gpu.get_padding_offset(*arguments)
        own = ops.swap_report()["get_padding_offset"]
        self.assertEqual((own["delegated"], own["served"]), ({"not probed yet": 1}, 1))

    @needs_to_static
    def test_a_static_graph_gets_the_registered_op(self):
        self.start("2.5", STRICT="1")
        self.filter_probs()
        kept = paddle.jit.to_static(_filter_probs, full_graph=True)(
            self.tensor(f32([[0.125, 0.5]])), self.tensor(f32([0.5]))
        )
        self.assertEqual(
            (kept.numpy().tolist(), ops.swap_report()["min_p_sampling"]["served"]), ([[0, 0.5]], 2)
        )
        self.assertEqual(list(inspect.signature(self.gpu.min_p_sampling).parameters), ["probs", "min_p"])

    def test_mistakes_are_named(self):
        for pattern, settings in (
            ("FASTDEPLOY_OPS: expected swap, shadow or off, got 'yes'", {"mode": "yes"}),
            ("_EXCLUDE: .*Did you mean min_p_sampling", {"EXCLUDE": "min_p_sample"}),
            ("_STRICT: expected 1 or 0, got 'maybe'", {"STRICT": "maybe"}),
            ("_SHADOW_EVERY: expected a whole number, 1 or more, got '0'", {"SHADOW_EVERY": "0"}),
        ):
            self.assertRaisesRegex(ValueError, pattern, self.start, "2.5", **settings)

    def test_a_fresh_worker_reports_at_exit(self):
        write_metadata(self.folder, "2.5.0")
        program = f"""
            import sys
            sys.path += [{str(STAND_IN)!r}, {str(ROOT)!r}]
            import fastdeploy_ops
            from fastdeploy.worker.worker_process import Engine
            Engine("plain", 1).serve()
        """
        variables = {"STAND_IN_RELEASE": "2.5", "FASTDEPLOY_OPS": "1", "FD_PLUGINS": "other,fastdeploy_ops"}
        output = self.python(self.write("worker.py", program), **variables)
        self.assertRegex(output, r"report: Sampler as sample_tokens: \d+ served, 0 passed back; get_padding")


class TestReleases(StandInCase):
    has_gpu_twins = False

    def test_a_release_chooses_its_own_forms_for_direct_callers(self):
        self.addCleanup(ops.set_upstream_version, ops.set_upstream_version("2.3"))
        for release, forms in RELEASES.items():
            ops.set_upstream_version(release)
            for op, label in forms.items():
                form = declarations()[entry_name(op, label)]
                dtypes = (param["dtype"].replace(",", "").split() for param in form["params"])
                arguments = [
                    paddle.empty([1], own[0].replace("any", "int32")) if own else 1 for own in dtypes
                ]
                self.assertEqual(choose_form(op, arguments, {})[0]["entry"], form["entry"])

    def test_signatures_name_forms_that_exist(self):
        self.assertLessEqual(SIGNATURES.keys(), declarations().keys())
