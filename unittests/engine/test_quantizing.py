"""`quantization=`, on weights that each format holds exactly. The results must be the plain model's."""

import itertools

import numpy as np

from fastdeploy_ops import presses
from fastdeploy_ops._arrays import Array
from unittests.support import tiny_models as tiny
from unittests.support.float8 import codes_of
from unittests.support.places import BFLOAT16, cpu_only, gpu_only
from unittests.support.quantized_models import TOKENS, QuantizedCase

FORMATS = {"wint8": "int8", "wint4": "int4", "fp8": "fp8"}


def exact_weight(rng, shape, quantization):
    """Each group has the format's most negative value, and a power of two of either sign as its scale."""
    outputs, inputs = shape
    group = 128 if quantization == "wint4" else inputs
    extreme = {"wint8": 128, "wint4": 8, "fp8": 448}[quantization]
    values = rng.standard_normal(shape) * extreme / 4
    values = (
        codes_of(values).astype(float)
        if quantization == "fp8"
        else values.round().clip(-extreme, extreme - 1)
    )
    if quantization != "fp8":
        values = values.clip(min=1 - extreme)
    for first in range(0, inputs, group):
        values[range(outputs), rng.integers(first, min(first + group, inputs), outputs)] = -extreme
    typical = np.log2(4 / extreme / inputs**0.5).round()
    scales = rng.choice([-1, -0.5, 1, 2], (outputs, -(-inputs // group))) * 2**typical
    return (values * scales.repeat(group, 1)[:, :inputs]).astype(BFLOAT16)


class TestQuantizing(QuantizedCase):
    def pair(self, family, quantization, **options):
        folder, tensors = self.plain(family)
        for name, weight in self.projections_of(tensors).items():
            tensors[f"{name}.weight"] = exact_weight(self.rng, weight.shape, quantization)
        self.save(folder, tensors)
        return self.load(folder, quantization=quantization, **options), self.load(folder, **options)

    def test_logits_are_those_of_the_same_numbers_unquantised(self):
        for family, quantization in itertools.product(("qwen2", "qwen3_moe", "ernie4_5_moe"), FORMATS):
            with self.subTest(family=family, quantization=quantization):
                llm, plain = self.pair(family, quantization)
                self.assertEqual(self.formats_of(llm), {FORMATS[quantization]})
                self.assert_same_logits(llm, plain)

    @gpu_only
    def test_bfloat16(self):
        for quantization in FORMATS:
            self.assert_same_logits(*self.pair("ernie4_5_moe", quantization, dtype="bfloat16"))

    def test_it_decodes_as_it_prefills(self):
        """On a GPU, the decode steps are replayed from graphs."""
        for quantization in FORMATS:
            llm, prompts = (
                self.pair("ernie4_5_moe", quantization)[0],
                [TOKENS[:count] for count in (9, 40, 70)],
            )
            replies = llm.generate(prompts, max_new_tokens=12, end_tokens=[])
            leads = []
            for prompt, reply in zip(prompts, replies, strict=True):
                logits = llm.logits(prompt + reply.tokens[:-1])[len(prompt) - 1 :]
                leads += [*logits.max(1) - logits[range(12), reply.tokens]]
            # In fp8, a last bit can become another code.
            share = 0.7 if self.on_gpu and quantization == "fp8" else 0.9 if self.on_gpu else 1
            self.assertLessEqual(np.quantile(leads, share), self.near_tie or 1e-4)

    def test_presses_get_the_output_weights_as_numbers(self):
        for quantization in FORMATS:
            llm, plain = self.pair("qwen3", quantization)
            for got, expected in zip(llm.info.output_weights, plain.info.output_weights, strict=True):
                self.assertEqual(got.dtype, expected.dtype)
                np.testing.assert_allclose(Array.of(got).numpy(), Array.of(expected).numpy(), 1e-6, 1e-7)

    def test_an_adapter_adds_to_quantised_weights(self):
        data = {"embeddings": self.rng.standard_normal((8, 192), np.float32)}
        for name, outputs in (("self_attn.v", 64), ("mlp.up", 320)):
            for half, shape in (("A", (2, 192)), ("B", (outputs, 2))):
                data[f"model.layers.0.{name}_proj.lora_{half}.weight"] = self.rng.normal(0, 0.3, shape)
        press = presses.RestoreKVPress(0.0001, data=data)
        got, expected = (
            llm.logits(TOKENS[:30], press, continuation=TOKENS[:9]) for llm in self.pair("qwen3", "wint4")
        )
        np.testing.assert_allclose(got, expected, atol=0.1 if self.on_gpu else 1e-3)

    def test_each_setting_has_its_own_digest(self):
        folder, _ = self.plain("qwen3_moe")
        digests = [self.load(folder, quantization=name)._digest() for name in (None, *FORMATS, "fp8")]
        self.assertEqual(len({*digests}), 4)
        self.assertEqual(digests[-2], digests[-1])

    @cpu_only
    def test_an_unquantised_models_digest_never_changes(self):
        """Rows that `needle` stored in earlier releases are found by it."""
        for name, stored in (("qwen3", "1fe7d080"), ("ernie4_5_moe", "b86b0a01")):
            self.assertEqual(self.tiny(name)._digest()[:8], stored)

    def test_matrices_of_other_sizes_stay_as_they_are(self):
        with self.assertWarnsRegex(UserWarning, r"q_proj .* int4 needs .* 64 inputs, and it has 512 and 48"):
            llm = self.tiny("qwen3_moe", quantization="wint4")
        self.assertEqual(self.formats_of(llm), {"", "int4"})
        got, plain = llm.logits(tiny.TOKENS), self.tiny("qwen3_moe").logits(tiny.TOKENS)
        self.assertLess(np.median(abs(got - plain)), 0.2 * plain.std())

    def test_another_name_is_refused(self):
        for name in ("int4", "", 4, ["wint4"]):
            with self.assertRaisesRegex(ValueError, "'quantization'.*'wint8' or 'wint4' or 'fp8', got"):
                self.tiny(quantization=name)
