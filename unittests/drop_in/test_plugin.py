"""These tests show how the swap finds, replaces and reports ops, against the fake FastDeploy."""

import inspect
import json
import sys
from types import ModuleType

import numpy as np
import paddle

import fastdeploy_ops as ops
from fastdeploy_ops._drop_in import plugin
from fastdeploy_ops._drop_in.installed import is_ours
from fastdeploy_ops._drop_in.replace import current_plan
from fastdeploy_ops._drop_in.report import report
from fastdeploy_ops._upstream.manifest import RELEASES, manifest
from fastdeploy_ops._upstream.records import RECORDS
from unittests.drop_in.fake.extension import ops_of
from unittests.drop_in.fake.tensors import assign, tensor
from unittests.drop_in.fake_case import FakeCase
from unittests.support.op_case import as_list
from unittests.support.places import cpu_only, f32, gpu_only, i32, i64, needs_to_static
from unittests.support.references import example_of

_FILTERING_WORKER = """
    import sys
    import paddle
    import fastdeploy.model_executor.models
    from fastdeploy.model_executor.ops.gpu import min_p_sampling

    for _ in range(int(sys.argv[1])):
        min_p_sampling(paddle.to_tensor([[0.125, 0.5]]), paddle.to_tensor([0.5]))
"""


def _filter_probs(probs, min_p):
    from fastdeploy.model_executor.ops.gpu import min_p_sampling

    return min_p_sampling(probs, min_p)


def _swappable(release):
    """Return the ops of a release that a plugin can replace."""
    kept = {op for op, record in RECORDS.items() if record.not_swapped or record.needs_every_process}
    return {op for op in RECORDS.keys() & manifest(release).keys() - kept if release in RECORDS[op].labels}


class SwapCase(FakeCase):
    def swapped(self):
        return {name for name in RECORDS if is_ours(getattr(self.gpu, name, None))}

    def settled_forms(self):
        """Run the probes that wait for a call."""
        meanings = current_plan().meanings
        for meaning in meanings.values():
            meaning.settle_on(self.tensor(i32([0])).place)
        return {
            op: meaning.form.entry if meaning.form else meaning.left_because
            for op, meaning in meanings.items()
        }

    def filter_probs(self, dtype="float32", **keywords):
        probs = self.tensor(f32([[0.125, 0.5]]).astype(dtype))
        min_p = [] if keywords else [self.tensor(f32([0.5]))]
        return self.gpu.min_p_sampling(probs, *min_p, **keywords).numpy().tolist()


class TestSwap(SwapCase):
    def test_every_way_of_importing_gets_our_op(self):
        self.install("2.5")
        theirs, registered = self.gpu.min_p_sampling, self.gpu.static_op_min_p_sampling
        early = sys.modules["fastdeploy.early"] = ModuleType("fastdeploy.early")
        early.min_p_sampling = early.min_p_gpu = theirs
        self.run_hook()
        plugin.register()  # A second call must not wrap the wrappers.
        for function in (early.min_p_sampling, early.min_p_gpu, self.gpu.min_p_sampling):
            self.assertTrue(is_ours(function) and function.__wrapped__ is theirs)
        self.assertIs(self.gpu.static_op_min_p_sampling, registered)

    def test_single_ops(self):
        self.start("2.3", INCLUDE="min_p_sampling, step_paddle,top_p_candidates", EXCLUDE="step_paddle")
        self.assertEqual(self.swapped(), {"min_p_sampling", "top_p_candidates"})
        self.assertEqual(ops.swap_report()["step_paddle"]["left_alone"], "excluded")

    def test_a_keyword_is_fastdeploys_name_or_ours(self):
        op, ids = "tritonmoe_preprocess", self.tensor(i64([[1, 0]]))
        for release in RELEASES:
            self.start(release, STRICT="1")
            function = getattr(self.gpu, op)
            for name in ("gemm_block_size_m", "GEMM_BLOCK_SIZE_M"):
                self.assertEqual(function(ids, **{name: 4}, num_experts=8)[2].numpy().tolist(), [8])
            with self.assertRaisesRegex(TypeError, rf"{op}: expected .*gemm_block_size_m.*\['other'\]"):
                function(ids, 8, other=4)
            self.assertEqual(ops.swap_report()[op]["served"], 2)

    def test_a_refused_call_is_passed_back_with_one_warning(self):
        self.start("2.5")
        for dtype in ("float32", "float64", "float64"):
            self.assertEqual(self.filter_probs(dtype), [[0, 0.5]])
        self.assertEqual(self.filter_probs(min_p=self.tensor(f32([0.5]))), [[0, 0.5]])
        entry = ops.swap_report()["min_p_sampling"]
        self.assertEqual((entry["form"], entry["served"], entry["passed_back"]), ("min_p_sampling", 2, 2))
        [warning] = self.lines_with("refuses")
        self.assertRegex(warning, "min_p_sampling.*'probs'.*float64")
        report.log()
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
        self.assertEqual(len(self.lines_with("get_padding_offset is left alone")), 1)

    @gpu_only
    def test_no_probe_runs_inside_a_graph(self):
        self.install("2.5")
        self.change("get_padding_offset", lambda _, *given: self.form("get_padding_offset").run(*given))
        self.run_hook()
        arguments = self.tensor(i64([[4]])), self.tensor(i32([1])), None, None, 1
        with self.capture():
            self.gpu.get_padding_offset(*arguments)
        self.gpu.get_padding_offset(*arguments)
        entry = ops.swap_report()["get_padding_offset"]
        self.assertEqual((entry["delegated"], entry["served"]), ({"not probed yet": 1}, 1))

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


def _then_write(position, change):
    def wrap(op, *arguments):
        returned = op(*arguments)
        assign(arguments[position], change(arguments[position].numpy()))
        return returned

    return wrap


def _surplus_token_three(op, *arguments):
    tokens, slots, *rest = op(*arguments)
    assign(tokens, np.where(slots.numpy() < 0, 3, tokens.numpy()))
    return [tokens, slots, *rest]


def _negated_rows(op, *arguments):
    rows, *count = as_list(op(*arguments))
    return [tensor(-rows.numpy()), *count] if count else tensor(-rows.numpy())


class TestReleases(SwapCase):
    def test_the_ops_show_the_release_whatever_the_version_says(self):
        for release in RELEASES:
            for version in ("2.3.0", "9.0.0"):
                self.start(release, version=version)
                self.assertRegex(self.logged[0], rf"swapped \d+ ops of FastDeploy {release}\. Left alone")
                self.assertEqual(self.swapped(), _swappable(release))

    def test_each_probe_finds_the_form_of_its_release(self):
        for release in RELEASES:
            self.start(release)
            forms = self.settled_forms()
            self.assertEqual(forms.keys(), RECORDS.keys() & manifest(release).keys())
            for op, form in forms.items():
                # We lack the first forms of the flash backends' ops.
                expected = (
                    f"^{self.form(op).entry}$" if release in RECORDS[op].labels else "^unknown signature"
                )
                self.assertRegex(form, expected, release)

    def test_an_op_with_unknown_names_is_left_alone(self):
        for release in RELEASES:
            self.install(release, UPSTREAM_VERSION=release)
            self.show("min_p_sampling", ["logits", "min_p"])
            self.show("recover_decode_task", manifest(release)["recover_decode_task"].visible[::-1])
            self.gpu.top_k_renorm_probs = self.gpu.static_op_top_k_renorm_probs = lambda *arguments: None
            self.gpu.top_p_candidates = max  # Its registered op still shows the names.
            self.run_hook()
            left = {op: ops.swap_report()[op]["left_alone"] for op in _swappable(release) - self.swapped()}
            self.assertEqual(left.keys(), {"min_p_sampling", "recover_decode_task", "top_k_renorm_probs"})
            self.assertEqual(left["min_p_sampling"], "unknown signature (logits, min_p)")
            self.assertEqual(left["top_k_renorm_probs"], "no signature")

    def test_an_op_that_only_the_binding_has_is_known_by_its_docstring(self):
        self.start("2.3", STRICT="1")
        op = "count_tokens_per_expert_func"
        self.assertRaises(ValueError, inspect.signature, getattr(self.gpu, op).__wrapped__)
        getattr(self.gpu, op)(self.tensor(i64([[0, 1]])), 8)
        self.assertEqual(ops.swap_report()[op]["served"], 1)

    def mix(self, **settings):
        """Start a build of 2.5 in which one op is still 2.3's."""
        self.install("2.5", **settings)
        older = ops_of("2.3")
        vars(self.gpu).update(
            {name: older[name] for name in ("rebuild_padding", "static_op_rebuild_padding")}
        )
        self.run_hook()

    def test_a_mixed_build_gets_each_op_that_its_names_or_a_probe_settle(self):
        self.mix()
        self.assertIn("of no known release, closest to 2.5", self.logged[0])
        forms = self.settled_forms()
        self.assertEqual(forms["rebuild_padding"], "rebuild_padding")
        self.assertEqual(forms["get_padding_offset"], "get_padding_offset__sync_free")
        self.assertIn("depends on the release", forms["get_output"])
        self.assertEqual({"get_output", "save_output"} & self.swapped(), set())

    def test_a_user_can_name_the_release_of_a_mixed_build(self):
        self.mix(UPSTREAM_VERSION="2.5")
        self.assertEqual(self.swapped(), _swappable("2.5"))
        self.assertEqual(self.settled_forms()["rebuild_padding"], "rebuild_padding")

    def test_a_named_release_does_not_overrule_the_ops(self):
        self.start("2.6", UPSTREAM_VERSION="2.3")
        self.assertIn("of FastDeploy 2.6.", self.logged[0])

    def test_an_op_with_another_meaning_is_left_alone(self):
        for release, op, wrap in (
            ("2.5", "get_padding_offset", _surplus_token_three),
            ("2.4", "update_inputs_v1", _then_write(7, lambda ids: np.where(ids < 0, -2, ids))),
            ("2.6", "set_value_by_flags_and_idx", _then_write(0, lambda ids: np.where(ids == 7, 8, ids))),
            ("2.6", "get_token_penalty_multi_scores", _then_write(1, lambda logits: logits + 1)),
            ("2.3", "eagle_get_hidden_states", _negated_rows),
            ("2.6", "eagle_get_hidden_states", _negated_rows),
            ("2.5", "speculate_limit_thinking_content_length", _then_write(3, lambda steps: steps + 1)),
            ("2.6", "speculate_set_stop_value_multi_seqs", _then_write(0, lambda ids: ids + 1)),
        ):
            with self.subTest(release=release, op=op):
                self.install(release)
                self.change(op, wrap)
                self.run_hook()
                for _ in range(2):
                    getattr(self.gpu, op)(
                        *self.tensors(example_of(self.form(op).entry, self.rng, 3)).values()
                    )
                entry = ops.swap_report()[op]
                self.assertIn("unknown result", entry["left_alone"])
                self.assertEqual((entry["served"], entry["delegated"]), (0, {"left alone": 2}))
                self.assertEqual(len(self.lines_with(f"{op} is left alone")), 1)


class TestReportFile(SwapCase):
    def work(self, calls, status=0):
        return self.python(self.write("worker.py", _FILTERING_WORKER), calls, status=status)

    @cpu_only
    def test_each_process_has_its_entry_and_logs_at_exit(self):
        path = self.folder / "reports/ops.json"
        self.install("2.5", "1", plugins="other,fastdeploy_ops", REPORT_FILE=str(path))
        self.assertIn("report: min_p_sampling as min_p_sampling: 3 served, 0 passed back", self.work(3))
        self.run_hook()
        self.filter_probs()
        report.write(path)
        first, second = json.loads(path.read_text())["processes"].values()
        self.assertEqual((first["mode"], first["release"]), ("swap", "2.5"))
        self.assertTrue(first["program"].endswith("worker.py"))
        self.assertEqual([entry["ops"]["min_p_sampling"]["served"] for entry in (first, second)], [3, 1])

    def test_a_file_that_holds_something_else_is_kept(self):
        path = self.write("notes.json", '{"mine": 1}')
        with self.assertRaisesRegex(ValueError, "FASTDEPLOY_OPS_REPORT_FILE: .*holds something else"):
            self.start("2.5", REPORT_FILE=str(path))
        self.assertEqual(path.read_text(), '{"mine": 1}')
