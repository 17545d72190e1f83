"""These tests cover the trials of `append_attention` in which the two ops disagree."""

import functools
import json
from unittest import mock

import numpy as np

import fastdeploy_ops as ops
from fastdeploy_ops._drop_in.report import report
from fastdeploy_ops._upstream.form import Form
from unittests.attention.served_inputs import rotary_options
from unittests.drop_in.attention_case import OP, AttentionCase, parameters_of, reading
from unittests.drop_in.fake.faults import with_faults
from unittests.drop_in.fake.tensors import assign
from unittests.support import served
from unittests.support.places import BFLOAT16, to_numpy

DRAFTS = {"speculate_decoder": True, "speculate_max_draft_token_num": 4}
ONLY_OURS, NEITHER = "only ours fits the reference", "neither fits the reference"
CHANGED = "the meaning may have changed"


def _scaled(factor, is_affected=lambda call: True):
    def wrap(op, *arguments):
        result = op(*arguments)
        if is_affected(dict(zip(parameters_of(OP), arguments, strict=True))):
            numbers = to_numpy(result)
            assign(result, (numbers.astype(np.float32) * factor).astype(numbers.dtype))
        return result

    return wrap


def _both(outer, inner):
    return lambda op, *arguments: outer(functools.partial(inner, op), *arguments)


class TestReferee(AttentionCase):
    def neox(self, **options):
        arguments = self.batch(**options)
        return arguments | rotary_options(arguments, "neox")

    def start_with_ours(self, ours, theirs):
        """Both are wraps."""
        self.install("2.5")
        declared = Form.declared

        def changed(op, label):
            form = declared(op, label)
            return Form(**vars(form) | {"run": functools.partial(ours, form.run)}) if op == OP else form

        self.change(OP, theirs)
        self.process.enter_context(mock.patch.object(Form, "declared", changed))
        self.run_hook()

    def assert_ruling(self, arguments, case, detail, op=OP):
        is_ours = case == ONLY_OURS
        self.assertEqual(
            [self.is_served_by_ours(arguments, op) for _ in range(2)], [is_ours] * 2, self.logged
        )
        (entry,) = ops.swap_report()[op]["refereed"]
        self.assertEqual((entry["serves"], entry["case"]), ("ours" if is_ours else "FastDeploy's", case))
        self.assertRegex(entry["detail"], detail)
        self.assertIn(f"cache_quant_type='{arguments['cache_quant_type']}'", entry["configuration"])
        (line,) = self.lines_with("takes the configuration" if is_ours else "keeps the configuration")
        self.assertIn(f"{case}: {entry['detail']}", line)

    def test_ours_serves_where_fastdeploy_is_at_fault(self):
        chunk = "in a chunk beside decoding"
        for arguments, detail in (
            (self.neox(kind="cache_fp8"), f"{chunk}, 'fmha_out' is NaN or infinite in 8 of 368 heads"),
            (self.neox(kind="block_wise_fp8", **DRAFTS), rf"{chunk}, 'key_cache' is off by up to 1\d\d\."),
            (self.neox(kind="cache_int8", **DRAFTS), rf"{chunk}, 'value_cache' is off by up to 5\d\.[^;]*$"),
            (
                self.batch(kind="cache_int8", per_channel=True, **DRAFTS),
                rf"{chunk}, 'fmha_out' is off by up to [45]\.\d% in 32 of 392 heads",
            ),
            (self.batch(kind="cache_int4_zp"), "in a prefill, 'key_cache' is off .*; 'value_cache' is off"),
        ):
            with self.subTest(detail):
                self.start_with(with_faults)
                self.assert_ruling(arguments, ONLY_OURS, f"^FastDeploy's: {detail}")

    def test_the_form_with_an_output_is_refereed_too(self):
        op = f"{OP}_with_output"
        self.install("2.5")
        self.change(op, functools.partial(with_faults, name=op))
        self.run_hook()
        self.assert_ruling(self.neox(kind="cache_fp8"), ONLY_OURS, "NaN", op)

    def test_agreement_needs_no_referee(self):
        self.start_with(with_faults)
        self.assertTrue(self.is_served_by_ours(self.batch(kind="cache_fp8", **DRAFTS)))
        self.assertEqual((ops.swap_report()[OP]["refereed"], self.lines_with("the configuration")), ([], []))

    def test_the_op_that_would_kill_the_process_is_not_called(self):
        arguments, theirs = self.neox(kind="cache_int4_zp", **DRAFTS), mock.Mock(wraps=with_faults)
        self.start_with(theirs)
        self.assert_ruling(arguments, ONLY_OURS, "not called, since it reads a null pointer")
        theirs.assert_not_called()

    def test_ours_alone_must_still_fit_and_may_refuse(self):
        arguments = self.neox(kind="cache_int4_zp", **DRAFTS)
        self.start_with_ours(_scaled(1.05), lambda op, *arguments: op(*arguments))
        self.assert_ruling(arguments, NEITHER, "null pointer.* Ours: in a prefill, 'fmha_out'")
        self.start_with(mock.Mock(return_value="theirs"))
        self.assertEqual(self.call(arguments | {"qkv_bias": np.ones(768, BFLOAT16)})[0], "theirs")
        self.assertIn("'qkv_bias'", ops.swap_report()[OP]["first_refusal"])

    def test_ours_fits_and_replaces_nan_in_every_kind_of_configuration(self):
        for number, arguments in enumerate([self.batch(), *self.configurations()]):
            with self.subTest(number):
                self.start_with(_scaled(np.nan))
                self.assert_ruling(arguments, ONLY_OURS, "in a prefill, 'fmha_out' is NaN")

    def test_ours_serves_what_fastdeploy_has_no_kernel_for(self):
        def wrap(op, *arguments):
            if arguments[parameters_of(OP).index("speculate_decoder")]:
                raise OSError("no such kernel")
            return op(*arguments)

        self.start_with(wrap)
        self.assert_ruling(self.batch(**DRAFTS), ONLY_OURS, "in a prefill, it raised OSError")

    def test_fastdeploy_stays_where_ours_is_wrong(self):
        for kind in ("none", *served.QUANTIZED):
            with self.subTest(kind):
                self.start_with_ours(_scaled(1.044), _scaled(1))
                case = "only FastDeploy's fits the reference"
                self.assert_ruling(
                    self.batch(kind=kind), case, r"^ours: in a prefill, 'fmha_out' .* [45]\.\d%"
                )

    def test_ours_is_judged_on_the_steps_after_their_fault(self):
        def is_decoding(call):
            return not to_numpy(call["seq_lens_encoder"]).any()

        self.start_with_ours(_scaled(2, is_decoding), with_faults)
        self.assert_ruling(self.batch(kind="cache_int4_zp"), NEITHER, "in a prefill.* Ours: in decoding")

    def test_fastdeploy_stays_where_both_fit(self):
        self.start_with_ours(_scaled(0.988), _scaled(1.012))
        self.assert_ruling(self.batch(), "both fit the reference", "'fmha_out' differs")

    def test_a_changed_meaning_does_not_pass_as_a_fault(self):
        def opposite(name):
            return lambda call: None if call[name] is None else self.tensor(-to_numpy(call[name]))

        wider = reading(sliding_window=lambda call: call["sliding_window"] + 1)
        unmasked = reading(attn_mask=lambda _: None)
        for change, arguments, control in (
            (wider, self.batch(sliding_window=99), "an unquantised cache"),
            (wider, self.neox(kind="cache_fp8", sliding_window=99), "an unquantised cache"),
            (
                unmasked,
                self.neox(kind="cache_int8", attn_mask=np.ones((3, 4, 4), bool), **DRAFTS),
                "an unquantised cache",
            ),
            (reading(cache_v_zp=opposite("cache_v_zp")), self.batch(kind="cache_int4_zp"), "interleaved"),
        ):
            with self.subTest(arguments["cache_quant_type"]):
                self.start_with(_both(with_faults, change))
                self.assert_ruling(arguments, CHANGED, f"in the control with {control}")

    def test_the_int4_trial_has_whole_zero_points(self):
        def rounded(name):
            return lambda call: self.tensor(np.rint(to_numpy(call[name])))

        self.start_with(reading(cache_k_zp=rounded("cache_k_zp"), cache_v_zp=rounded("cache_v_zp")))
        self.assertTrue(self.is_served_by_ours(self.batch(kind="cache_int4_zp")))
        self.assertEqual(ops.swap_report()[OP]["refereed"], [])

    def test_the_log_and_the_file_show_the_ruling(self):
        path = self.folder / "report.json"
        self.start_with(with_faults)
        self.call(self.neox(kind="cache_fp8"))
        report.log()
        report.write(path)
        self.assertIn(f"1 served, 0 passed back, 1 refereed ({ONLY_OURS})", self.logged[-1])
        (process,) = json.loads(path.read_text())["processes"].values()
        self.assertEqual([entry["serves"] for entry in process["ops"][OP]["refereed"]], ["ours"])
