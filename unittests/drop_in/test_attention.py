"""These tests run `append_attention` in the swap and in shadow mode, against the fake FastDeploy."""

import os
from unittest import mock

import numpy as np

import fastdeploy_ops as ops
from fastdeploy_ops._drop_in import dumps
from fastdeploy_ops._upstream.manifest import RELEASES
from fastdeploy_ops._upstream.records.attention.plan import PLAN_OP
from unittests.attention.served_inputs import (
    norm_weights,
    rotary_options,
    tile_lists,
)
from unittests.drop_in.attention_case import OP, AttentionCase, parameters_of, reading
from unittests.drop_in.fake.tensors import assign
from unittests.support import paged, served
from unittests.support.places import BFLOAT16, assert_same_bits, gpu_only, i32, to_numpy


def _then(name, change, changed_op=OP):
    """Return a FastDeploy that leaves other bytes in an argument."""

    def wrap(op, *arguments):
        returned = op(*arguments)
        written = arguments[parameters_of(changed_op).index(name)]
        assign(written, change(written.numpy()))
        return returned

    return wrap


def _raises(*_):
    raise OSError("no such kernel")


class TestSwap(AttentionCase):
    def test_every_kind_of_configuration_passes_its_trial(self):
        self.start("2.5", STRICT="1")
        for number, arguments in enumerate(self.configurations()):
            self.assertTrue(self.is_served_by_ours(arguments), (number, self.logged[-1]))

    def test_each_release_and_form(self):
        for release in RELEASES:
            self.start(release, STRICT="1")
            for op in (OP, f"{OP}_with_output"):
                self.assertTrue(self.is_served_by_ours(self.batch(), op), self.logged)

    def test_a_trial_runs_once_on_tensors_of_its_own(self):
        calls = self.start_counting()
        arguments = self.batch(kind="block_wise_fp8")
        names = self.form(OP).parameters
        direct = self.tensors({name: arguments[name] for name in names})
        expected = ops.append_attention(**direct)
        result, tensors = self.call(arguments)
        assert_same_bits(result.numpy(), expected.numpy())
        for name in ("key_cache", "cache_v_quant_scales"):
            assert_same_bits(tensors[name].numpy(), direct[name].numpy())
        self.gpu.append_attention(**direct)
        self.assertEqual((len(calls), ops.swap_report()[OP]["served"]), (3, 2))
        self.call(arguments | {"sliding_window": 9})
        self.assertEqual(len(calls), 6)

    def test_another_meaning_stays_with_fastdeploy(self):
        plain, sinks = self.batch(), {"sinks": np.ones(4, BFLOAT16)}
        for wrap, arguments, why in (
            (
                reading(sliding_window=lambda call: call["sliding_window"] + 1),
                plain | {"sliding_window": 4096},
                "'fmha_out'",
            ),
            (reading(sinks=lambda _: None), plain | sinks, "'fmha_out'"),
            (reading(causal=lambda _: False), plain, "in a prefill, 'fmha_out'"),
            (
                reading(k_norm_weight=lambda call: call["q_norm_weight"]),
                plain | norm_weights(self.rng, 128),
                "'key_cache'",
            ),
            (reading(rope_3d=lambda _: False), plain | rotary_options(plain, "neox per slot"), "'key_cache'"),
            (
                reading(use_neox_rotary_style=lambda call: call["seq_lens_encoder"].numpy().any()),
                self.batch(kind="block_wise_fp8") | rotary_options(plain, "partial"),
                "in decoding, 'key_cache'",
            ),
            (
                _then("value_cache", lambda codes: codes[:, :, ::-1]),
                self.batch(kind="cache_int8"),
                "'value_cache'",
            ),
            (_then("key_cache", lambda codes: codes | 1), self.batch(kind="cache_int8"), "'key_cache'"),
            (
                _then("key_cache", lambda codes: codes << 4 | codes >> 4),
                self.batch(kind="cache_int4_zp"),
                "'key_cache'",
            ),
            (
                _then("cache_v_quant_scales", lambda bits: bits + 128),
                self.batch(kind="block_wise_fp8"),
                "'value_cache' is off by up to 1",
            ),
        ):
            with self.subTest(why):
                self.start_with(wrap)
                self.assertFalse(self.is_served_by_ours(arguments) or self.is_served_by_ours(arguments))
                (line,) = self.lines_with("keeps the configuration")
                self.assertIn(why, line)
                self.assertIn(f"cache_quant_type='{arguments['cache_quant_type']}'", line)
                self.assertEqual(ops.swap_report()[OP]["delegated"], {"failed its trial": 2})

    def test_one_failed_configuration_leaves_the_others_ours(self):
        self.start_with(reading(sinks=lambda _: None))
        self.assertFalse(self.is_served_by_ours(self.batch(sinks=np.ones(4, BFLOAT16))))
        self.assertTrue(self.is_served_by_ours(self.batch()))

    def test_an_error_of_fastdeploy_reaches_the_caller(self):
        self.start_with(_raises)
        with self.assertRaisesRegex(OSError, "no such kernel"):
            self.call(self.batch())
        self.assertEqual(
            len(self.lines_with("raised OSError('no such kernel'). It fits the reference in no control")), 1
        )

    def test_refused_calls_are_passed_back_without_a_trial(self):
        plain = self.batch()
        for changes, variables, name in (
            ({"qkv": i32(plain["qkv"])}, {}, "qkv"),
            ({"out_linear_in_scale": 0.5}, {}, "out_linear_in_scale"),
            ({"qkv": None}, {}, "qkv"),
            ({}, {"FLAGS_fmt_write_cache_completed_signal": "1"}, "kv_signal_data"),
        ):
            theirs = mock.Mock(return_value="theirs")
            self.start_with(theirs)
            os.environ.update(variables)  # The next start restores it.
            self.assertEqual([self.call(plain | changes)[0] for _ in range(2)], ["theirs"] * 2)
            self.assertEqual((theirs.call_count, ops.swap_report()[OP]["passed_back"]), (2, 2))
            self.assertIn(f"'{name}'", ops.swap_report()[OP]["first_refusal"])
            self.start_with(theirs, STRICT="1")
            os.environ.update(variables)
            with self.assertRaisesRegex((TypeError, ValueError), f"'{name}'"):
                self.call(plain | changes)

    def test_an_unknown_plan_op_keeps_attention_with_fastdeploy(self):
        self.install("2.5")
        self.show(PLAN_OP, "abc")
        self.run_hook()
        self.assertFalse(self.is_served_by_ours(self.batch()))
        self.assertEqual(len(self.lines_with("has an unknown signature")), 1)

    def test_a_plan_with_another_meaning_is_left_alone(self):
        arguments = tile_lists(self.rng, [20, 0], [60, 9], [20, 1])
        for change, is_ours in (
            (lambda maxima: maxima, True),
            (lambda maxima: np.r_[maxima[:5], 0, 0, 0, maxima[3]], False),
        ):
            self.install("2.5")
            self.change(PLAN_OP, _then("max_len_tensor_cpu", change, PLAN_OP))
            self.run_hook()
            self.call(arguments, PLAN_OP)
            self.assertEqual(ops.swap_report()[PLAN_OP]["served"], is_ours)

    @gpu_only
    def test_a_capture_starts_no_trial(self):
        is_capturing, calls = False, []
        self.start_with(lambda op, *arguments: calls.append(is_capturing) or is_capturing or op(*arguments))
        arguments = self.batch()
        tensors = [self.tensors(arguments)[name] for name in self.form(OP).parameters]
        with self.capture():
            is_capturing = True
            self.gpu.append_attention(*tensors)
        is_capturing = False
        self.assertEqual((calls, ops.swap_report()[OP]["delegated"]), ([True], {"not compared yet": 1}))
        expected = self.gpu.append_attention(*tensors)
        with self.capture() as graph:
            result = self.gpu.append_attention(*tensors)
        graph.replay()
        paged.assert_attention_close(to_numpy(result), to_numpy(expected))
        self.assertEqual((len(calls), ops.swap_report()[OP]["served"]), (4, 2))


class TestShadow(AttentionCase):
    def counts(self, op=OP):
        return [ops.shadow_report()[op][count] for count in ("calls", "mismatches")]

    def test_no_cache_type_gives_a_false_alarm(self):
        self.start("2.5", "shadow")
        for op in (OP, f"{OP}_with_output"):
            for kind in ("none", *served.QUANTIZED):
                arguments = self.batch(kind=kind, padding=2)
                self.assertFalse(
                    self.is_served_by_ours(arguments | rotary_options(arguments, "neox per slot"), op)
                )
            self.assertEqual(self.counts(op), [5, 0], self.logged)

    def test_a_mismatch_is_saved_with_only_the_blocks_in_use(self):
        self.start_with(reading(causal=lambda _: False), "shadow", SHADOW_DUMP=str(self.folder / "dumps"))
        arguments = self.batch(kind="block_wise_fp8")
        for name in ("key_cache", "value_cache", "cache_k_quant_scales", "cache_v_quant_scales"):
            arguments[name] = np.concatenate([arguments[name]] * 20)
        self.call(arguments)
        self.assertEqual(self.counts(), [1, 1])
        (path,) = (self.folder / "dumps").iterdir()
        with np.load(path) as saved:
            self.assertEqual((len(saved["given/key_cache"]), saved["given/rotary_embs"].shape[2]), (6, 131))
        self.assertEqual(list(dumps.replay(path)), ["fmha_out"])

    def test_a_changed_older_token_is_found(self):
        self.start_with(_then("value_cache", lambda bits: np.roll(bits, 1, axis=3)), "shadow")
        self.call(self.batch())
        self.assertIn("'value_cache'", self.lines_with("differs")[0])
