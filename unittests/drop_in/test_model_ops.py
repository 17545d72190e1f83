"""These tests run the model's ops, its norm and the block swap, in the swap and in shadow mode."""

import importlib
import inspect

import numpy as np
import paddle

import fastdeploy_ops as ops
from fastdeploy_ops._drop_in import dumps
from fastdeploy_ops._drop_in.replace import replace_ops
from fastdeploy_ops._upstream.manifest import RELEASES, manifest
from fastdeploy_ops._upstream.modules import NORM_MODULE
from unittests.drop_in.fake.behaviours import MODEL_OPS
from unittests.drop_in.fake_case import FakeCase
from unittests.support.op_case import as_list
from unittests.support.places import FLOAT8, assert_same_bits, f32, gpu_only, i32, to_numpy
from unittests.support.references import example_of

BLOCK_SWAP, NORM = "swap_cache_all_layers", "fused_rms_norm"


def _changing(index, change):
    """Return a FastDeploy whose result is another."""

    def wrap(op, *arguments):
        results = as_list(op(*arguments))
        results[index] = change(results[index])
        return results

    return wrap


def _dense(tensor):
    return paddle.to_tensor(tensor.numpy().copy(), place=tensor.place)


def _negated(tensor):
    array = tensor.numpy().copy()
    array.view(np.uint8).reshape(array.size, -1)[:, -1] ^= 0x80
    return paddle.to_tensor(array, place=tensor.place)


def _reversed(tensor):
    return paddle.to_tensor(tensor.numpy()[..., ::-1].copy(), place=tensor.place)


class TestBackendOps(FakeCase):
    def test_shadow_mode_compares_what_each_op_defines(self):
        for op in (
            "prefill_mla_write_cache",
            "decode_mla_write_cache",
            "multi_head_latent_attention",
            "gqa_rope_write_cache",
            "decoder_write_cache_with_rope",
            "decode_unified_attention",
        ):
            for is_faulty in (False, True):
                with self.subTest(op=op, is_faulty=is_faulty):
                    self.install("2.6", "shadow", UPSTREAM_VERSION="2.6")
                    if is_faulty:
                        self.change(op, lambda op, first, *rest: op(_negated(first), *rest))
                    self.run_hook()
                    for _ in range(4):
                        call = example_of(self.form(op).entry, self.rng, 9)
                        if "decoder_batch_ids" in call:
                            call |= {
                                "decoder_batch_ids": i32(range(9)),
                                "decoder_num_blocks_device": i32([9]),
                            }
                        getattr(self.gpu, op)(*self.tensors(call).values())
                    entry = ops.shadow_report()[op]
                    self.assertEqual((entry["calls"], entry["mismatches"] > 0), (4, is_faulty), self.logged)
                    self.assertEqual(self.lines_with("raised"), [])


class TestModelOps(FakeCase):
    def example(self, op, batch=9):
        if op == "ep_moe_expert_dispatch":
            *tensors, counts, rows = example_of("dispatch_received_tokens", self.rng, batch).values()
            return dict(
                zip(self.form(op).parameters, (*tensors, None, counts.tolist(), rows, "none"), strict=True)
            )
        call = example_of(self.form(op).entry, self.rng, batch)
        if "num_experts" in call:
            call["num_experts"] = 8
        return call

    def counts(self, op):
        entry = ops.swap_report()[op]
        return entry["served"], entry["passed_back"], entry["delegated"]

    def test_each_op_passes_its_trial_and_then_serves(self):
        for release in RELEASES:
            self.start(release, STRICT="1")
            for op in sorted(MODEL_OPS & manifest(release).keys()):
                with self.subTest(release=release, op=op):
                    for batch in (9, 0, 4, 7):
                        getattr(self.gpu, op)(*self.tensors(self.example(op, batch)).values())
                    self.assertEqual(self.counts(op), (4, 0, {}), self.lines_with(f"{op} keeps"))
                    self.assertEqual(ops.swap_report()[op]["form"], self.form(op).entry)

    def test_a_configuration_has_one_trial_and_the_call_is_untouched_by_it(self):
        self.install("2.3")
        calls = []
        self.change("moe_redundant_topk_select", lambda op, *given: calls.append(len(given[0])) or op(*given))
        self.run_hook()
        call = self.example("moe_redundant_topk_select")
        tensors = self.tensors(call)
        for tokens in (9, 3):
            self.gpu.moe_redundant_topk_select(
                self.tensor(call["gating_logits"][:tokens]), *[*tensors.values()][1:]
            )
        loads = "tokens_per_expert_stats_list"
        self.assertEqual((calls, (tensors[loads].numpy() - call[loads]).sum()), ([37], 12 * call["moe_topk"]))

    def test_another_meaning_keeps_fastdeploys_op(self):
        for op, index, change, tensor in (
            ("per_token_quant_padding", 1, _dense, "strides of scales"),
            ("per_token_quant", 1, _reversed, "scales"),
            ("moe_topk_select", 1, _negated, "topk_weights"),
            ("noaux_tc", 1, _negated, "topk_weights"),
            ("moe_expert_dispatch", 2, _reversed, "permute_indices_per_token"),
            ("moe_expert_ffn", 0, _negated, "out"),
            ("tritonmoe_preprocess", 0, _reversed, "sorted_ids"),
        ):
            with self.subTest(op):
                self.install("2.3")
                self.change(op, _changing(index, change))
                self.run_hook()
                call = self.example(op)
                call |= {"input": np.ones((9, 512), np.float16), "block_size": 128} if "quant" in op else {}
                for _ in range(2):
                    getattr(self.gpu, op)(*self.tensors(call).values())
                self.assertEqual(self.counts(op), (0, 0, {"failed its trial": 2}))
                (line,) = self.lines_with("keeps the configuration")
                self.assertIn(f"'{tensor}' differs", line)

    def test_w4a8_weights_are_passed_back(self):
        self.install("2.3")
        self.change("moe_expert_ffn", lambda op, *arguments: "theirs")
        self.run_hook()
        call = self.example("moe_expert_ffn") | {"quant_method": "w4a8"}
        call["down_proj_weight"] = call["down_proj_weight"].astype(np.int8)
        self.assertEqual(
            [self.gpu.moe_expert_ffn(*self.tensors(call).values()) for _ in range(2)], ["theirs"] * 2
        )
        self.assertEqual(self.counts("moe_expert_ffn"), (0, 2, {}))
        self.assertIn("'quant_method'", ops.swap_report()["moe_expert_ffn"]["first_refusal"])

    def test_a_product_of_int8_rows_is_passed_back(self):
        self.install("2.6")
        self.change("cutlass_scaled_mm", lambda op, *arguments: "theirs")
        self.run_hook()
        call = self.example("cutlass_scaled_mm")
        call |= {name: call[name].view(np.int8) for name in "ab"}
        self.assertEqual(self.gpu.cutlass_scaled_mm(*self.tensors(call).values()), "theirs")
        self.assertIn("'a'", ops.swap_report()["cutlass_scaled_mm"]["first_refusal"])

    def test_packed_experts_are_served(self):
        self.start("2.6", STRICT="1")
        calls = [self.example("moe_expert_ffn") for _ in range(40)]
        for method in ("weight_only_int4", "weight_only_int8"):
            call = next(call for call in calls if call["quant_method"] == method)
            self.gpu.moe_expert_ffn(*self.tensors(call).values())
        self.assertEqual(self.counts("moe_expert_ffn"), (2, 0, {}))

    @gpu_only
    def test_a_graph_before_the_trial_gets_fastdeploys_op(self):
        self.install("2.6")
        self.change("gelu_tanh", lambda op, x: "theirs")
        self.run_hook()
        x = self.tensor(f32([[1, 2]]))
        with self.capture():
            self.assertEqual(self.gpu.gelu_tanh(x), "theirs")
        self.assertEqual(self.counts("gelu_tanh"), (0, 0, {"not compared yet": 1}))

    def test_shadow_mode_finds_no_difference(self):
        self.start("2.6", "shadow")
        for op in sorted(MODEL_OPS & manifest("2.6").keys()):
            for batch in (9, 5):
                getattr(self.gpu, op)(*self.tensors(self.example(op, batch)).values())
            entry = ops.shadow_report()[op]
            self.assertEqual(
                (entry["calls"], entry["mismatches"], entry["skipped"]), (2, 0, 0), self.logged[-1]
            )

    def test_a_dump_with_fp8_codes_replays(self):
        op = "static_scaled_fp8_quant"
        self.install("2.3", "shadow", SHADOW_DUMP=str(self.folder / "dumps"))
        self.change(op, lambda *_: None)
        self.run_hook()
        call = {"out": np.zeros((1, 4), FLOAT8), "input": np.float16([[1, 2, 3, 4]]), "scale": f32([1])}
        getattr(self.gpu, op)(*self.tensors(call).values())
        (path,) = (self.folder / "dumps").iterdir()
        self.assertEqual([*dumps.replay(path)], ["out"])


class TestNorm(FakeCase):
    def layer(self, shape, **settings):
        module = importlib.import_module(NORM_MODULE)
        x, residual = (self.tensor(np.float16(self.rng.standard_normal(shape))) for _ in range(2))
        return (
            module.RMSNorm(self.tensor(np.float16(self.rng.random(shape[-1]))), len(shape) - 1, **settings),
            x,
            residual,
        )

    def test_layers_built_after_the_hook_get_ours(self):
        for imports_first in (False, True):
            self.install("2.5", STRICT="1")
            if imports_first:
                importlib.import_module(NORM_MODULE)
            self.run_hook()
            for shape in ((5, 64), (5, 3, 16)):
                norm, x, residual = self.layer(shape)
                theirs = inspect.unwrap(norm.norm_func)(x, epsilon=1e-6, residual=residual, **norm.settings)
                np.testing.assert_allclose(norm(x, residual)[0].numpy(), theirs[0].numpy(), 2e-3, 1e-6)
                assert_same_bits(norm(x, residual)[1].numpy(), theirs[1].numpy())
                self.assertEqual(norm(x)[0].shape, list(shape))
            self.assertEqual(ops.swap_report()[NORM]["served"], 6)

    def test_a_bias_is_passed_back(self):
        self.start("2.3")
        norm, x, _ = self.layer((2, 8), norm_bias=self.tensor(np.float16([100] * 8)))
        self.assertGreater(norm(x)[0].numpy().min(), 90)
        self.assertEqual(ops.swap_report()[NORM]["passed_back"], 1)

    def test_another_meaning_stays_and_shadow_mode_reports_it(self):
        for mode, sign in (("swap", "keeps the configuration"), ("shadow", "'out' differs")):
            self.install("2.3", mode)
            module = importlib.import_module(NORM_MODULE)
            module.fused_rms_norm = lambda x, **_: (x, None)
            self.run_hook()
            norm, x, _ = self.layer((2, 8))
            self.assertIs(norm(x)[0], x)
            self.assertEqual(len(self.lines_with(sign)), 1)

    def test_it_can_be_excluded(self):
        self.start("2.3", EXCLUDE=NORM)
        self.assertFalse(hasattr(self.layer((2, 8))[0].norm_func, "__wrapped__"))


class TestBlockSwap(FakeCase):
    def copied_block(self):
        cache, on_host = (
            self.tensor(np.arange(24, dtype=np.float16).reshape(3, 8)),
            np.zeros((2, 8), np.float16),
        )
        self.gpu.swap_cache_all_layers([cache], [on_host.ctypes.data], 2, [2], [1], 0, 0)
        return on_host[1].tolist() == to_numpy(cache)[2].tolist()

    def test_a_plugin_leaves_it_alone_since_its_process_loads_none(self):
        for release in RELEASES:
            self.install(release)
            theirs = self.gpu.swap_cache_all_layers
            self.run_hook()
            self.assertIs(self.gpu.swap_cache_all_layers, theirs)
            self.assertIn("loads no plugin", ops.swap_report()[BLOCK_SWAP]["left_alone"])
            self.assertRegex(self.logged[0], f"Left alone: .*{BLOCK_SWAP}")

    def test_it_serves_after_its_trial(self):
        self.install("2.6")
        replace_ops(reaches_every_process=True)
        self.assertTrue(self.copied_block())
        self.assertEqual(ops.swap_report()[BLOCK_SWAP]["served"], 1)

    def test_another_meaning_stays(self):
        self.install("2.6")
        self.change(BLOCK_SWAP, lambda op, *arguments: op(*arguments[:-1], 1 - arguments[-1]))
        replace_ops(reaches_every_process=True)
        self.copied_block()
        self.assertEqual(ops.swap_report()[BLOCK_SWAP]["delegated"], {"failed its trial": 1})
