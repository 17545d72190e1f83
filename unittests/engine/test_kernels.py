"""Paddle 2.6.2 has no kernels for Hopper but the matrix product, so nothing may use another unnoticed."""

import contextlib
import io
import json
from unittest import mock

import paddle

from fastdeploy_ops import presses as p
from fastdeploy_ops._commands import shared
from fastdeploy_ops.engine import Sampling
from fastdeploy_ops.presses import _context
from unittests.engine.test_pressing import CACHES, CONTEXT, all_presses
from unittests.support.engine_case import EngineCase
from unittests.support.places import cpu_only, gpu_only

# These allocate, or make a view.
WITHOUT_A_KERNEL = {"empty", "reshape", "reshape2", "slice"}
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
    def without_kernels(self):
        return mock.patch.object(_context, "has_paddle_kernels", return_value=False)

    def test_the_engine_needs_only_the_matrix_product(self):
        with paddle_ops_used() as used:
            llm = self.tiny("qwen3_bias", max_batch=2)
            llm.generate(
                ["abab", "c", "d"], Sampling(temperature=1, stop=[[1, 2]], max_new_tokens=9), guesses=2
            )
            llm.answer(CONTEXT, questions=["a", "b"], cache="quantized", max_new_tokens=3)
            llm.logits("text")
        self.assertLessEqual(used, MATMUL)

    def test_each_press_needs_no_other_or_is_refused(self):
        llm, ran = self.tiny(), set()
        others = [
            Norms(0.5),
            p.DecodingPress(p.KnormPress(), 1, 20),
            p.DuoAttentionPress(0.5, on_the_fly_scoring=True),
            p.PerLayerCompressionPress(p.KnormPress(), [0.2, 0.6]),
            p.ComposedPress([p.KnormPress(0.2), p.TOVAPress(0.5)]),
        ]
        for press in (*all_presses(0.5), *others):
            with self.subTest(type(press)), self.without_kernels():
                with paddle_ops_used() as used:
                    try:
                        for cache in CACHES:
                            llm.answer(CONTEXT, press=press, cache=cache, max_new_tokens=3)
                        ran.add(type(press).__name__.removesuffix("Press"))
                    except ValueError as error:
                        self.assertRegex(
                            str(error), "expected a device that Paddle .* has its own kernels for"
                        )
                self.assertLessEqual(used, MATMUL)
        expected = "AdaKV Composed DuoAttention KeyDiff Knorm PerLayerCompression PyramidKV QFilter Random"
        self.assertEqual(sorted(ran), f"{expected} SimLayerKV SnapKV StreamingLLM TOVA".split())

    @cpu_only
    def test_a_scorer_with_paddles_kernels_is_noticed(self):
        with paddle_ops_used() as used:
            self.tiny().answer(CONTEXT, press=Norms(0.5), max_new_tokens=1)
        self.assertTrue(used - MATMUL)

    @cpu_only
    def test_commands_leave_a_gpu_that_they_cannot_use(self):
        for architectures, press, device in (
            (["90"], p.KnormPress(), "gpu:0"),
            (["90"], p.AdaKVPress(p.CapPress()), "cpu"),
            ([], p.KnormPress(), "cpu"),
        ):
            with (
                mock.patch.object(paddle, "get_device", return_value="gpu:0"),
                mock.patch.object(shared, "local_architectures", return_value=architectures),
                mock.patch.object(shared, "has_paddle_kernels", return_value=False),
                contextlib.redirect_stderr(io.StringIO()) as printed,
            ):
                self.assertEqual(shared.default_device([press]), device)
            self.assertEqual("uses the CPU" in printed.getvalue(), device == "cpu")

    @gpu_only
    def test_needle_runs_on_the_gpu(self):
        self.tiny()
        ruler = self.write("ruler.jsonl", json.dumps({"context": CONTEXT, "question": "?", "answer": "a"}))
        options = "--model", self.folder / "qwen3", "--ruler", ruler, "--presses", "Knorm", "--ratios", 0.5
        output = self.python("-m", "fastdeploy_ops", "needle", *options, "--max-new-tokens", 2)
        self.assertRegex(output, r"Knorm +\| 0.5 +\| \d/1 ")
        self.assertNotIn("uses the CPU", output)
