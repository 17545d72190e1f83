"""Paddle 2.6.2 has no kernels for Hopper but the matrix product, so nothing may use another unnoticed."""

import contextlib
import io
from unittest import mock

import paddle

from fastdeploy_ops import presses as p
from fastdeploy_ops._commands import shared
from fastdeploy_ops.engine import Sampling
from unittests.engine.test_pressing import CACHES, CONTEXT, all_presses
from unittests.support.engine_case import EngineCase
from unittests.support.places import cpu_only

# These allocate, or make a view.
WITHOUT_A_KERNEL = {"empty", "reshape", "reshape2", "slice", "transpose2"}
MATMUL = {"matmul_v2"}


@contextlib.contextmanager
def paddle_ops_used():
    used = set()
    paddle.base.core.clear_low_precision_op_list()
    paddle.set_flags({"FLAGS_low_precision_op_list": 1})
    try:
        yield used
    finally:
        paddle.set_flags({"FLAGS_low_precision_op_list": 0})
    used |= paddle.base.core.get_low_precision_op_list().keys() - WITHOUT_A_KERNEL


class Norms(p.ScorerPress):
    def score(self, layer):
        return layer.keys.norm(axis=-1)


class TestKernels(EngineCase):
    def test_the_engine_needs_only_the_matrix_product(self):
        with paddle_ops_used() as used:
            llm = self.tiny("qwen3_bias", max_batch=2)
            llm.generate(
                ["abab", "c", "d"], Sampling(temperature=1, stop=[[1, 2]], max_new_tokens=9), guesses=2
            )
            llm.answer(CONTEXT, questions=["a", "b"], cache="quantized", max_new_tokens=3)
            llm.logits("text")
        self.assertLessEqual(used, MATMUL)

    def test_no_press_needs_another(self):
        llm, ran = self.tiny(), set()
        others = [
            p.PrefillDecodingPress(p.FinchPress(0.5), p.CAMPress(p.TOVAPress(), 1, 20)),
            p.DecodingPress(p.AdaKVPress(p.CapPress()), 1, 20),
            p.CompressionRatioDecodingPress(p.KnormPress(), 1),
            p.DMSPress(p.KeyDiffPress(), 0, 2, decoding=True),
            p.DuoAttentionPress(0.5, on_the_fly_scoring=True),
            p.PerLayerCompressionPress(p.KnormPress(), [0.2, 0.6]),
            p.ComposedPress([p.KnormPress(0.2), p.TOVAPress(0.5)]),
        ]
        for press in (*all_presses(0.5), *others):
            with self.subTest(type(press)):
                with paddle_ops_used() as used:
                    for cache in CACHES:
                        llm.answer(CONTEXT, press=press, cache=cache, max_new_tokens=3)
                self.assertLessEqual(used, MATMUL)
                ran |= {type(inner).__name__ for inner in press._walk()}
        self.assertEqual(
            {name for name in p.__all__ if name.endswith("Press")} - ran, {"Press", "ScorerPress"}
        )

    def test_a_users_scorer_has_paddles_kernels_wherever_the_cache_is(self):
        class Smallest(p.ScorerPress):
            def score(self, layer):
                return paddle.zeros([1]) - layer.keys.square().sum(-1)

        custom, built_in = self.tiny().compare(CONTEXT, [Smallest(0.5), p.KnormPress(0.5)], kept_tokens=True)
        self.assertLess((custom["kept_tokens"] != built_in["kept_tokens"]).mean(), 0.01)

    @cpu_only
    def test_a_scorer_with_paddles_kernels_is_noticed(self):
        with paddle_ops_used() as used:
            self.tiny().answer(CONTEXT, press=Norms(0.5), max_new_tokens=1)
        self.assertTrue(used - MATMUL)

    @cpu_only
    def test_commands_leave_a_gpu_that_they_cannot_use(self):
        for architectures, device in (["90"], "gpu:0"), ([], "cpu"):
            with (
                mock.patch.object(paddle, "get_device", return_value="gpu:0"),
                mock.patch.object(shared, "local_architectures", return_value=architectures),
                contextlib.redirect_stderr(io.StringIO()) as printed,
            ):
                self.assertEqual(shared.default_device(), device)
            self.assertEqual("uses the CPU" in printed.getvalue(), device == "cpu")
