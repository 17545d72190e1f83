"""These tests cover the products and fused layers that take the place of a loaded model's."""

import contextlib
import dataclasses
import inspect
import sys
from types import ModuleType, SimpleNamespace
from unittest import mock

import numpy as np
import paddle

from fastdeploy_ops._drop_in import report
from fastdeploy_ops._drop_in.model import machete
from fastdeploy_ops._drop_in.model.takeover import Takeover
from fastdeploy_ops._drop_in.model.trials import numbers_of
from fastdeploy_ops._drop_in.settings import Mode, Settings
from fastdeploy_ops._upstream import methods
from unittests.drop_in.fake import decoder, mixture
from unittests.support.places import PlaceCase, real_gpu_only


def _names_of(*functions):
    return {f"{one.__module__}:{one.__qualname__}": methods.names_in(one.__code__) for one in functions}


class TakeoverCase(PlaceCase):
    cards = ()

    def setUp(self):
        super().setUp()
        self.patches, self.verdicts = contextlib.ExitStack(), {}
        self.addCleanup(self.patches.close)
        self.envs = SimpleNamespace(FD_USE_MACHETE="1")
        self.patches.enter_context(mock.patch.dict(sys.modules, {"fastdeploy.envs": self.envs}))
        self.patches.enter_context(mock.patch.dict(vars(report.report), vars(report.Report())))

    def know(self, *functions):
        known = _names_of(*functions)
        self.patches.enter_context(mock.patch.object(methods, "known_names", return_value=known))

    def takeover(self, mode=Mode.SWAP, level=0, excluded=()):
        settings = dataclasses.replace(Settings.read(), excluded=list(excluded), is_strict=True)
        config = SimpleNamespace(
            graph_opt_config=SimpleNamespace(graph_opt_level=level),
            quant_config="wint4",
            model_config=SimpleNamespace(dtype="bfloat16"),
        )
        return Takeover(SimpleNamespace(mode=mode, settings=settings, chosen=dict), config, self.verdicts)


class TestLayers(TakeoverCase):
    def setUp(self):
        super().setUp()
        classes = [value for value in (vars(decoder) | vars(mixture)).values() if inspect.isclass(value)]
        self.know(*(member for one in classes for member in vars(one).values() if inspect.isfunction(member)))

    def models(self, weight_format="int4"):
        """Return two equal models, of which the second stays as it is."""
        return [decoder.Qwen2Model(np.random.default_rng(1), weight_format) for _ in range(2)]

    def assert_same_results(self, model, plain, rows=5):
        x = decoder.rounded(self.rng.standard_normal((rows, decoder.WIDTH)))
        metas = [SimpleNamespace(writes=0, attn_backend=None) for _ in range(2)]
        got, expected = (numbers_of(one(x, meta)) for one, meta in zip((model, plain), metas, strict=True))
        self.assertLess(np.linalg.norm(got - expected), 0.02 * np.linalg.norm(expected))
        self.assertEqual(metas[0].writes, 2)

    @property
    def tally(self):
        return report.report.tallies["DecoderLayer"]

    def test_fused_layers_give_the_unfused_results(self):
        for count, weight_format in enumerate(("int4", "int8", "columns"), 1):
            model, plain = self.models(weight_format)
            self.takeover().after_loading(model)
            for rows in (1, 9, 64):
                self.assert_same_results(model, plain, rows)
            self.assertEqual(self.tally.served, 6 * count)

    def test_a_fused_layer_routes_and_runs_routed_and_shared_experts(self):
        model, plain = self.models("int8")
        for one in (model, plain):
            one.layers[1].mlp = mixture.Ernie4_5_MoE(np.random.default_rng(2))
        self.takeover().after_loading(model)
        for rows in (1, 9, 70):
            self.assert_same_results(model, plain, rows)
        self.assertEqual(self.tally.served, 6)
        for one in (model, plain):
            one.layers[1].mlp.gate.register_forward_post_hook(
                lambda _, __, out: decoder.rounded(-numbers_of(out))
            )
        self.assert_same_results(model, plain)
        self.assertEqual(self.tally.delegated, {"has a hook": 1})

    def test_many_rows_of_16_bit_weights_are_left_to_cublas(self):
        model, plain = self.models("columns")
        self.takeover().after_loading(model)
        self.assert_same_results(model, plain, 65)
        self.assertEqual(self.tally.served, 0 if self.on_gpu else 2)

    @real_gpu_only
    def test_a_graph_captures_a_layer_after_its_trial(self):
        model, _ = self.models()
        self.takeover().after_loading(model)
        layer = model.layers[0]
        x, attended, other = (decoder.rounded(self.rng.standard_normal((5, decoder.WIDTH))) for _ in range(3))
        vars(layer.self_attn.attn)["forward"] = lambda qkv, forward_meta: attended
        meta = SimpleNamespace(attn_backend=None)
        expected = numbers_of(layer(meta, other)[0])
        with self.capture() as graph:
            out, _ = layer(meta, x)
        x.copy_(other, False)
        graph.replay()
        np.testing.assert_array_equal(numbers_of(out), expected)

    def test_weights_that_are_loaded_again_count(self):
        model, plain = self.models()
        self.takeover().after_loading(model)
        self.assert_same_results(model, plain)
        for one in (model, plain):
            one.layers[1].mlp.down_proj.load(np.random.default_rng(2))
        self.assert_same_results(model, plain)
        self.assertEqual(self.tally.served, 4)

    def test_a_hook_is_called_for_as_long_as_it_is_there(self):
        model, plain = self.models()
        self.takeover().after_loading(model)
        hooks = [
            one.layers[0].mlp.act_fn.register_forward_post_hook(
                lambda _, __, out: decoder.rounded(-numbers_of(out))
            )
            for one in (model, plain)
        ]
        self.assert_same_results(model, plain)
        self.assertEqual((self.tally.served, self.tally.delegated), (1, {"has a hook": 1}))
        for hook in hooks:
            hook.remove()
        self.assert_same_results(model, plain)
        self.assertEqual(self.tally.served, 3)

    def test_a_changed_meaning_fails_the_trial(self):
        model, plain = self.models()
        self.takeover().after_loading(model)
        with mock.patch.object(decoder.RMSNorm, "offset", 1), self.assertLogs(report.log) as logs:
            self.assert_same_results(model, plain)
        self.assertEqual((self.tally.served, self.tally.delegated), (0, {"failed its trial": 2}))
        self.assertIn("gave a QKV that differs", logs.output[0])

    def test_a_layer_with_something_unknown_runs_op_for_op(self):
        def with_bias(layer):
            vars(layer.input_layernorm)["bias"] = decoder.rounded(np.zeros(decoder.WIDTH))

        def with_other_method(layer):
            forward = layer.mlp.forward
            layer.mlp.forward = lambda x: forward(x)

        for served, (change, reason) in enumerate(
            ((with_bias, "RMSNorm.bias is a tensor"), (with_other_method, "a method that we do not know")), 1
        ):
            model, plain = self.models()
            change(model.layers[0])
            self.takeover().after_loading(model)
            self.assert_same_results(model, plain)
            self.assertEqual(self.tally.served, served)
            self.assertIn(reason, self.tally.left_alone)

    def test_a_method_that_uses_a_new_name_is_unknown(self):
        methods.known_names()[f"{decoder.__name__}:Qwen2MLP.forward"].remove("act_fn")
        self.takeover().after_loading(self.models()[0])
        self.assertEqual(self.tally.left_alone, "Qwen2MLP.forward has changed, and uses act_fn")

    def test_settings_that_rule_out_fused_layers(self):
        for settings, reason in (
            ({"excluded": ["fused_rms_norm"]}, "fused_rms_norm is excluded"),
            ({"level": 1}, "static graph"),
        ):
            model, plain = self.models()
            self.takeover(**settings).after_loading(model)
            self.assert_same_results(model, plain)
            self.assertEqual(self.tally.served, 0)
            self.assertIn(reason, self.tally.left_alone)


def machete_quantize_and_pack():
    pass


def machete_wint_mm():
    pass


def _their_pack(codes, a_type, b_type, scales_type):
    return paddle.to_tensor(np.ascontiguousarray(codes.numpy().T))


def _their_product(x, packed, scales, zeros, channel_scales, token_scales, b_type, out_type, group, schedule):
    bits = 4 if b_type == "uint4b8" else 8
    codes = (packed.numpy()[:, None] >> np.arange(0, 32, bits)[:, None]) & (2**bits - 1)
    weight = (codes.reshape(x.shape[1], -1) - 2 ** (bits - 1)) * numbers_of(scales).repeat(group, 0)
    return decoder.rounded(numbers_of(x) @ weight)


class TestMachete(TakeoverCase):
    def setUp(self):
        super().setUp()

        def is_weight_cache_enabled(fd_config, weight_cache_path=".cache"):
            return weight_cache_path

        self.find_cache, self.module = is_weight_cache_enabled, ModuleType(machete.MODULE)
        vars(self.module).update(
            _ENABLE_MACHETE=True,
            machete_prepack_B=_their_pack,
            machete_mm=_their_product,
            machete_quantize_and_pack=machete_quantize_and_pack,
            machete_wint_mm=machete_wint_mm,
        )
        loading = SimpleNamespace(is_weight_cache_enabled=is_weight_cache_enabled)
        sys.modules.update({machete.MODULE: self.module, machete.LOADING_MODULE: loading})
        self.know(machete_quantize_and_pack, machete_wint_mm, is_weight_cache_enabled)

    def assert_left_alone(self):
        self.assertIs(self.module.machete_prepack_B, _their_pack)
        self.assertEqual(self.find_cache(None), ".cache")

    def test_our_pair_multiplies_by_the_same_codes(self):
        for _ in range(2):
            self.takeover().before_loading()
        self.assertIs(self.module.machete_mm, machete.machete_mm)
        self.assertEqual(self.find_cache(None), ".cache-fastdeploy-ops")
        for b_type, words, group in (("uint4b8", 24, 64), ("uint8b128", 96, 128)):
            inputs = 3 * group
            codes = self.tensor(self.rng.integers(-(2**31), 2**31, (256, words), np.int32))
            x, scales = (decoder.rounded(self.rng.standard_normal(size)) for size in ((7, inputs), (3, 256)))
            got, expected = (
                numbers_of(
                    multiply(x, pack(codes, "", b_type, ""), scales, *[None] * 3, b_type, "", group, "")
                )
                for pack, multiply in (
                    (self.module.machete_prepack_B, self.module.machete_mm),
                    (_their_pack, _their_product),
                )
            )
            self.assertLess(np.linalg.norm(got - expected), 0.01 * np.linalg.norm(expected))

    def test_a_pair_with_another_meaning_stays(self):
        self.module.machete_mm = lambda *arguments: decoder.rounded(
            2 * numbers_of(_their_product(*arguments))
        )
        self.takeover().before_loading()
        self.assert_left_alone()
        self.assertIn("failed its trial", report.report.tallies["machete_mm"].left_alone)

    def test_a_second_model_does_not_replace_the_pair_that_packed_the_first(self):
        self.takeover(level=1).before_loading()
        self.takeover().before_loading()
        self.assert_left_alone()

    def test_shadow_mode_keeps_the_layout(self):
        self.takeover(Mode.SHADOW).before_loading()
        self.assert_left_alone()
