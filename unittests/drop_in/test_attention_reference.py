"""These tests hold the referee's reference against the tests' own model of `append_attention`."""

import unittest

import numpy as np

from fastdeploy_ops._upstream.records.attention.layout import cached_numbers
from fastdeploy_ops._upstream.records.attention.referee import attention_misfit
from fastdeploy_ops._upstream.records.attention.reference import Slot
from unittests.attention.served_inputs import norm_weights, random_ranges, rotary_options, served_batch
from unittests.support import served
from unittests.support.places import BFLOAT16

FLOAT32 = np.dtype("float32")


def _as_paddle_gives(arguments):
    return {
        name: value.view(np.uint16) if isinstance(value, np.ndarray) and value.dtype == BFLOAT16 else value
        for name, value in arguments.items()
    }


def _modelled(arguments):
    """Return the arguments after the model's call."""
    after = {
        name: value.copy() if isinstance(value, np.ndarray) else value for name, value in arguments.items()
    }
    with np.errstate(all="ignore"):
        served.append_attention(after["fmha_out"], **after)
    return after


def _misfit(before, after):
    arrays = {name: value for name, value in after.items() if isinstance(value, np.ndarray)}
    return attention_misfit(_as_paddle_gives(before), _as_paddle_gives(arrays))


class TestReference(unittest.TestCase):
    def setUp(self):
        self.rng = np.random.default_rng(0)

    def batch(self, **options):
        return served_batch(self.rng, [70, 20, 4, 1], [0, 130, 6, 64], **options)

    def variants(self, plain):
        yield "plain", plain
        yield "no table", plain | {"rotary_embs": None}
        yield "half a neox table", plain | {"use_neox_rotary_style": True}
        for style in ("neox", "partial", "neox per slot", "interleaved per slot"):
            yield style, plain | rotary_options(plain, style)
        yield "norms", plain | norm_weights(self.rng, 128) | {"rms_norm_eps": 0.1}
        yield "sinks", plain | {"sinks": self.rng.uniform(2, 8, 8).astype(plain["qkv"].dtype)}
        yield "window", plain | {"sliding_window": 9}
        yield "not causal", plain | {"causal": False, "sliding_window": 9}
        yield "drafts", plain | {"attn_mask": self.rng.random((4, 4, 4)) < 0.5}
        ranges = plain | {"mask_offset": random_ranges(self.rng, plain)}
        yield "ranges", ranges
        ranges = ranges | {"sliding_window": 40, "sink_size": 3}
        yield "ranges in a window", ranges
        yield "the same before 2.5", {name: value for name, value in ranges.items() if name != "sink_size"}

    def test_it_equals_the_model_in_float32(self):
        for name, arguments in self.variants(self.batch(dtype=FLOAT32)):
            after = _modelled(arguments)
            for index in range(4):
                with self.subTest(name, slot=index):
                    slot = Slot(arguments, index)
                    keys, values = (cached_numbers(after, side, index, slot.length) for side in "kv")
                    found = slot.attention(keys, values).reshape(len(slot.keys), -1)
                    np.testing.assert_allclose(slot.keys, keys[slot.cached :], atol=1e-5)
                    np.testing.assert_array_equal(slot.values, values[slot.cached :])
                    np.testing.assert_allclose(found, after["fmha_out"][slot.rows], atol=1e-4)

    def test_it_reads_each_cache_as_the_model_does(self):
        for kind in ("none", *served.QUANTIZED):
            for per_channel, side in ((False, "k"), (False, "v"), (True, "k"), (True, "v")):
                arguments = self.batch(kind=kind, per_channel=per_channel)
                table = arguments["block_tables"][1]
                expected = np.stack(
                    [served.Pool(arguments, side, head).read(table, 130) for head in (0, 1)], 1
                )
                np.testing.assert_array_equal(
                    cached_numbers(_as_paddle_gives(arguments), side, 1, 130), expected
                )

    def test_the_model_fits_with_each_cache_and_only_under_its_own_options(self):
        for kind in ("none", *served.QUANTIZED):
            plain = self.batch(kind=kind)
            for name, arguments in self.variants(plain):
                with self.subTest(name, kind=kind):
                    after = _modelled(arguments)
                    self.assertIsNone(_misfit(arguments, after))
                    self.assertEqual(_misfit(plain, after) is None, name == "plain")

    def test_it_finds_a_changed_older_token_a_nan_code_and_another_shape(self):
        arguments = self.batch(kind="cache_fp8")
        after = _modelled(arguments)
        for block, change, text in (
            (arguments["block_tables"][1, 0], lambda code: code ^ 1, "'value_cache' is off"),
            (arguments["block_tables"][0, 0], lambda code: 0x7F, "'value_cache' is NaN"),
        ):
            cache = after["value_cache"].copy()
            cache[block, 0, 0, 0] = change(cache[block, 0, 0, 0])
            misfit = _misfit(arguments, after | {"value_cache": cache})
            self.assertIn(text, misfit.text)
            self.assertEqual(misfit.has_nan, "NaN" in text)
        self.assertIn("[94, 1024]", _misfit(arguments, after | {"fmha_out": after["fmha_out"][1:]}).text)
