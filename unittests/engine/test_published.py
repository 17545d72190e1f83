"""Checkpoints that are already quantised. Each must give the logits of its own numbers, unquantised."""

import itertools
import json
import re
import tarfile
import warnings
from functools import partial
from unittest import mock

import numpy as np
from safetensors.numpy import load_file

import fastdeploy_ops as ops
from fastdeploy_ops._arrays import Array
from fastdeploy_ops.engine import CheckpointError
from fastdeploy_ops.engine._loading.checkpoint import Checkpoint
from fastdeploy_ops.engine._models.config import Config
from fastdeploy_ops.engine._models.reader import Reader
from unittests.support import published_formats as write
from unittests.support import tiny_models as tiny
from unittests.support.engine_case import FIXTURES
from unittests.support.places import FLOAT8, gpu_only
from unittests.support.quantized_models import QuantizedCase

GPTQ = {"quant_method": "gptq", "bits": 4, "group_size": 128, "sym": True, "desc_act": False}
AWQ = {"quant_method": "awq", "bits": 4, "group_size": 128, "version": "GEMM", "zero_point": True}
FP8 = {"quant_method": "fp8", "activation_scheme": "static"}
BLOCKS = FP8 | {"fmt": "e4m3", "weight_block_size": [128, 128]}
INT4 = {
    "type": "int",
    "num_bits": 4,
    "strategy": "group",
    "group_size": 128,
    "symmetric": True,
    "actorder": "weight",
}
FLOAT = {"type": "float", "num_bits": 8, "strategy": "channel"}
# With these, the queries and the keys end where blocks do. The values and the inputs do not.
WHOLE_BLOCKS = {"num_key_value_heads": 2, "intermediate_size": 384}
in_blocks = partial(write.fp8, block=(128, 128), name="weight_scale_inv")


def compressed(*weights, format="pack-quantized", **group):
    groups = {f"group_{i}": {"targets": ["Linear"], "weights": w} | group for i, w in enumerate(weights)}
    return {
        "quant_method": "compressed-tensors",
        "format": format,
        "config_groups": groups,
        "ignore": ["re:.*gate$"],
    }


class PublishedCase(QuantizedCase):
    def publish(self, settings, writer, family="qwen2", changes=None, also=(), key="quantization_config"):
        """Write a quantised checkpoint, and one of the same numbers. `writer` can be a dict, by pattern."""
        self.reference, plain = self.plain(family, changes)
        self.checkpoint, self.tensors_of = self.plain(family, changes, "quantized")
        for module in (*self.projections_of(plain), *also):
            by_pattern = writer if isinstance(writer, dict) else {"": writer}
            if own := next(
                function for pattern, function in by_pattern.items() if re.search(pattern, module)
            ):
                tensors, plain[f"{module}.weight"] = own(self.tensors_of.pop(f"{module}.weight"))
                self.tensors_of |= {f"{module}.{name}": tensor for name, tensor in tensors.items()}
        self.save(self.reference, plain)
        self.save(self.checkpoint, self.tensors_of)
        self.state(settings, key)

    def state(self, settings, key="quantization_config"):
        path = self.checkpoint / "config.json"
        path.write_text(json.dumps(json.loads(path.read_text()) | {key: settings}))

    def change(self, tensors):
        """None removes a tensor."""
        self.save(
            self.checkpoint, {name: t for name, t in (self.tensors_of | tensors).items() if t is not None}
        )

    def check(self, *formats, **options):
        """With the format "", some products must run unquantised."""
        llm = self.load(self.checkpoint, **options)
        self.assertEqual(self.formats_of(llm), {*formats})
        self.assert_same_logits(llm, self.load(self.reference, **options))
        return llm

    def assert_named(self, *words, **options):
        with self.assertRaisesRegex(CheckpointError, ".*".join(map(re.escape, words))):
            self.load(self.checkpoint, **options)


class TestMakersLayers(PublishedCase):
    def test_each_gives_the_results_of_its_makers_unpacking(self):
        with tarfile.open(FIXTURES / "quantized_layers.tar.xz") as archive:
            archive.extractall(self.folder, filter="data")
        cases = sorted(self.folder.iterdir())
        self.assertEqual(len(cases), 28)
        dtype = "float16" if self.on_gpu else "float32"
        for folder in cases:
            with self.subTest(folder.name), warnings.catch_warnings(record=True):
                settings = {"quantization_config": json.loads((folder / "quantization.json").read_text())}
                (folder / "config.json").write_text(
                    json.dumps(tiny.COMMON | tiny.CONFIGS["qwen3"] | settings)
                )
                recorded, checkpoint = load_file(folder / "results.safetensors"), Checkpoint(folder)
                rows, expected = recorded["rows"], recorded["results"]
                reader = Reader(checkpoint, Config(checkpoint, self.on_gpu), dtype)
                weight = reader.projections(rows.shape[1], {"layer": expected.shape[1]})
                reader.check_all_taken()
                self.assertEqual(weight.format == "", "32" in folder.name.split())
                # The rows are all 1 or -1, which fp8 holds exactly.
                got = Array.of(
                    ops.fused_linear(self.tensor(rows.astype(dtype)), weight.numbers, **weight.keywords)
                )
                np.testing.assert_allclose(
                    got.numpy(), expected, atol=(0.03 if self.on_gpu else 1e-5) * expected.std()
                )


class TestPublishedModels(PublishedCase):
    def test_gptq(self):
        kinds = itertools.product((4, 8), (64, 128, 256, -1), (True, False))
        for bits, size, sym in kinds:
            family, less = self.rng.choice(["qwen2", "qwen3_moe", "ernie4_5_moe"]), self.rng.integers(2)
            with self.subTest(bits=bits, size=size, sym=sym, family=family, less=less):
                settings = GPTQ | {"bits": bits, "group_size": size, "sym": sym, "desc_act": not sym}
                settings["checkpoint_format"] = "gptq" if less else "gptq_v2"
                self.publish(
                    settings, partial(write.gptq, bits=bits, group_size=size, sym=sym, less=less), family
                )
                llm = self.check(f"int{bits}")
                self.assertEqual(llm._model.layers[0].qkv.weight.zero_points is None, sym)

    def test_awq(self):
        for family, size in (("qwen2", 128), ("qwen3_moe", 64), ("ernie4_5_moe", -1)):
            self.publish(AWQ | {"group_size": size}, partial(write.awq, group_size=size), family)
            self.check("int4")

    def test_fp8(self):
        for family, (settings, writer) in itertools.product(
            ("qwen2", "qwen3_moe"),
            (
                (FP8, partial(write.fp8, block=(0, 0), scale_shape=())),
                (
                    {"quant_method": "fbgemm_fp8", "activation_scale_ub": 1200.0},
                    partial(write.fp8, block=(1, 0)),
                ),
                (BLOCKS, in_blocks),
                (
                    compressed(FLOAT, format="float-quantized"),
                    partial(write.fp8, block=(1, 0), scale_shape=-1),
                ),
            ),
        ):
            with self.subTest(family=family, settings=settings):
                self.publish(settings, writer, family, WHOLE_BLOCKS)
                self.check("fp8")

    def test_pack_quantized(self):
        for bits, size, sym, packs in (
            (4, 128, True, True),
            (4, 64, False, True),
            (8, -1, False, True),
            (4, 128, False, False),
            (8, 128, True, False),
        ):
            with self.subTest(bits=bits, size=size, sym=sym, packs=packs):
                weights = INT4 | {
                    "num_bits": bits,
                    "group_size": size,
                    "symmetric": sym,
                    "strategy": "group" if size > 0 else "channel",
                }
                self.publish(
                    compressed(weights),
                    partial(
                        write.pack_quantized, bits=bits, group_size=size, sym=sym, packs_zero_points=packs
                    ),
                    "qwen3_moe",
                )
                self.check(f"int{bits}")

    @gpu_only
    def test_float16_scales_in_bfloat16(self):
        self.publish(AWQ, write.awq, "qwen3_moe")
        self.check("int4", dtype="bfloat16")

    def test_what_the_gemm_cannot_take_runs_unquantised(self):
        some = {r"k_proj|experts\.3\.down": None, "": write.awq}
        for settings, writer, changes, reason, formats in (
            (
                AWQ | {"group_size": 32},
                partial(write.awq, group_size=32),
                {},
                "multiple of 64 inputs, and it has 32",
                [],
            ),
            (GPTQ, write.gptq, {"hidden_size": 200}, "and it has 384 and 200", []),
            (BLOCKS, in_blocks, {}, "one scale for each 128 outputs", ["fp8"]),
            (
                BLOCKS | {"weight_block_size": [64, 32]},
                partial(in_blocks, block=(64, 32)),
                {},
                "multiple of 128",
                [],
            ),
            (AWQ | {"modules_to_not_convert": ["k_proj"]}, some, {}, "different formats", ["int4"]),
        ):
            with (
                self.subTest(reason),
                self.assertWarnsRegex(UserWarning, f"layers.0.self_attn.q_proj.*{reason}"),
            ):
                self.publish(settings, writer, "ernie4_5_moe", changes)
                self.check("", *formats)

    def test_modules_that_are_left_out_whole_need_no_warning(self):
        self.publish(compressed(INT4), {r"layers\.0\.mlp|o_proj": None, "": write.pack_quantized})
        with warnings.catch_warnings():
            warnings.filterwarnings("error", ".*unquantised")
            self.check("", "int4")

    def test_modules_with_settings_of_their_own(self):
        dynamic = {r"+:.*\.(k|down)_proj": {"bits": 8, "group_size": 64}, "-:.*o_proj": {}}
        writers = {
            "(k|down)_proj": partial(write.gptq, bits=8, group_size=64),
            "o_proj": None,
            "": write.gptq,
        }
        self.publish(GPTQ | {"dynamic": dynamic}, writers, "ernie4_5_moe")
        self.check("", "int4", "int8")
        writers = {"mlp": write.pack_quantized, "": partial(write.fp8, block=(1, 0))}
        self.publish(compressed(INT4, FLOAT, format="mixed-precision"), writers)
        self.check("int4", "fp8")

    def test_a_quantised_head_router_and_embedding(self):
        others = "lm_head", "model.embed_tokens", "model.layers.1.mlp.gate"
        for settings, writer in (
            (GPTQ, write.gptq),
            (AWQ, write.awq),
            (compressed(INT4), write.pack_quantized),
        ):
            self.publish(settings, writer, "qwen3_moe", also=others)
            self.check("int4")
        self.publish(BLOCKS, in_blocks, "qwen2", WHOLE_BLOCKS, also=["model.embed_tokens"])
        self.check("fp8")

    def test_tensors_that_change_nothing(self):
        attention = "model.layers.0.self_attn"
        self.publish(
            compressed(INT4) | {"kv_cache_scheme": FLOAT, "sparsity_config": {"format": "dense"}},
            write.pack_quantized,
        )
        idle = {
            f"{attention}.{name}": np.ones(1, np.float32)
            for name in ("k_scale", "v_scale", "k_proj.output_scale")
        }
        idle[f"{attention}.o_proj.bias"] = np.zeros(192, np.float16)
        idle[f"{attention}.q_proj.weight_g_idx"] = np.full(192, -1, np.int32)
        idle[f"{attention}.k_proj.weight_g_idx"] = np.arange(192, dtype=np.int32) // 128
        self.change(idle)
        self.check("int4")

    def test_settings_in_other_places(self):
        self.publish(None, write.awq)
        own = self.checkpoint / "quant_config.json"
        own.write_text(json.dumps({"zero_point": True, "q_group_size": 128, "w_bit": 4, "version": "GEMM"}))
        self.check("int4")
        own.unlink()
        self.publish(
            {"quantization_config": compressed(INT4)}, write.pack_quantized, key="compression_config"
        )
        self.check("int4")
        self.publish(None, partial(write.gptq, less=0))
        settings = {
            "bits": 4,
            "group_size": 128,
            "checkpoint_format": "gptq_v2",
            "model_file_base_name": "gptq_model-4bit-128g",
        }
        (self.checkpoint / "quantize_config.json").write_text(json.dumps(settings))
        (self.checkpoint / "model.safetensors").rename(self.checkpoint / "gptq_model-4bit-128g.safetensors")
        self.check("int4")
        self.state(GPTQ)
        self.check("int4")

    def test_the_digest_covers_codes_scales_and_zero_points(self):
        self.publish(AWQ, write.awq, "qwen3_moe")
        digests = {self.load(self.checkpoint)._digest()}
        for module, part in itertools.product(
            ("self_attn.v", "mlp.experts.5.down"), ("qweight", "scales", "qzeros")
        ):
            name = f"model.layers.1.{module}_proj.{part}"
            self.change({name: self.tensors_of[name][:, ::-1]})
            digests.add(self.load(self.checkpoint)._digest())
        self.assertEqual(len(digests), 7)


class TestRefusedCheckpoints(PublishedCase):
    has_gpu_twins = False

    def test_settings_are_refused_before_the_weights_are_fetched(self):
        self.publish(GPTQ, write.gptq)
        int8 = {"type": "int", "num_bits": 8, "strategy": "channel"}
        for settings, *words in (
            (
                {"quant_method": "bitsandbytes", "load_in_4bit": True},
                "quant_method",
                "'awq'",
                "got 'bitsandbytes'",
            ),
            ({"bits": 4, "group_size": 64}, "quant_method", "got None"),
            ("gptq", "expected an object"),
            (GPTQ | {"bits": 3}, "bits", "4 or 8, got 3"),
            (GPTQ | {"dynamic": {".*": {"bits": 2}}}, "dynamic", "bits", "got 2"),
            (GPTQ | {"group_size": 0}, "group_size", "got 0"),
            (GPTQ | {"checkpoint_format": "marlin"}, "checkpoint_format", "got 'marlin'"),
            (GPTQ | {"checkpoint_format": "gptq", "format": "gptq_v2"}, "format", "got 'gptq_v2'"),
            (GPTQ | {"is_marlin_format": True}, "is_marlin_format"),
            (GPTQ | {"pack_dtype": "int16"}, "pack_dtype"),
            (GPTQ | {"rotation": "hadamard"}, "rotation", "hadamard"),
            (AWQ | {"version": "gemv"}, "version", "got 'gemv'"),
            (AWQ | {"backend": "llm-awq"}, "backend"),
            (AWQ | {"bits": 8}, "bits", "got 8"),
            (FP8 | {"fmt": "e5m2"}, "fmt", "e5m2"),
            (FP8 | {"weight_block_size": [128]}, "weight_block_size", "two positive"),
            (FP8 | {"weight_scale_semantics": "inverse"}, "weight_scale_semantics"),
            (
                compressed(int8, format="int-quantized", input_activations=int8),
                "group_0",
                "input_activations",
                "W8A8",
            ),
            (compressed(INT4, input_activations=FLOAT), "input_activations", "W4A8"),
            (compressed(INT4, format="marlin-24"), "format", "marlin-24"),
            (compressed(INT4, format="dense"), "format", "dense"),
            (compressed(FLOAT | {"num_bits": 4}, format="nvfp4-pack-quantized"), "format", "nvfp4"),
            (compressed(FLOAT | {"symmetric": False}, format="float-quantized"), "symmetric"),
            (compressed(INT4 | {"num_bits": 2}), "num_bits", "got 2"),
            (compressed(INT4 | {"actorder": "group"}), "actorder", "got 'group'"),
            (compressed(INT4 | {"actorder": True}), "actorder", "got True"),
            (compressed(INT4 | {"strategy": "tensor_group"}), "strategy", "tensor_group"),
            (
                compressed(INT4) | {"sparsity_config": {"format": "sparse-24-bitmask"}},
                "sparsity_config",
                "24",
            ),
            (compressed(INT4) | {"transform_config": {"config_groups": {"R1": {}}}}, "transform_config"),
        ):
            with self.subTest(settings), mock.patch.object(Checkpoint, "weights", side_effect=AssertionError):
                self.state(settings)
                self.assert_named("config.json: quantization_config", *words)

    def test_a_second_quantisation_is_refused(self):
        self.publish(GPTQ, write.gptq)
        with mock.patch.object(Checkpoint, "weights", side_effect=AssertionError):
            self.assert_named("'quantization'", "already quantised", "got 'wint8'", quantization="wint8")

    def test_tensors_that_do_not_suit_the_settings_are_named(self):
        module, order = "model.layers.1.mlp.up_proj", np.int32(np.arange(192) % 2)
        asymmetric = compressed(INT4 | {"symmetric": False}), partial(write.pack_quantized, sym=False)
        by_gptq, packed, blocks = (
            (GPTQ | {"desc_act": True}, write.gptq),
            (compressed(INT4), write.pack_quantized),
            (BLOCKS, in_blocks),
        )
        for kind, name, tensor, *words in (
            (by_gptq, "g_idx", order, "activation order (desc_act)"),
            (by_gptq, "g_idx", None),
            (by_gptq, "qzeros", None),
            (by_gptq, "qweight", np.zeros((48, 320), np.int32), "I32 [24, 320]", "got I32 [48, 320]"),
            (by_gptq, "scales", np.ones((3, 320), np.float16), "[2, 320]", "got F16 [3, 320]"),
            (by_gptq, "scales", np.full((2, 320), np.inf, np.float16), "not finite"),
            (by_gptq, "bias", np.ones(320, np.float16)),
            (by_gptq, "weight", np.ones((320, 192), np.float16)),
            (packed, "weight_g_idx", order, "activation order (actorder)"),
            (packed, "weight_shape", np.int64([320, 190]), "[320, 192]", "got [320, 190]"),
            (packed, "weight_global_scale", np.ones(1, np.float32)),
            (asymmetric, "weight_zero_point", None),
            (asymmetric, "weight_zero_point", np.full((320, 2), 8, np.int8), "4 bits"),
            (blocks, "weight", np.full((320, 192), np.nan, FLOAT8), "not finite"),
            (blocks, "weight_scale_inv", np.ones((3, 2), np.uint8), "got U8"),
            (blocks, "weight_zero_point", np.ones(1, FLOAT8)),
        ):
            with self.subTest(name=name, words=words), warnings.catch_warnings(record=True):
                self.publish(*kind)
                self.change({f"{module}.{name}": tensor})
                self.assert_named(f"{module}.{name}", *words)

    def test_scales_that_fit_two_settings_are_refused(self):
        self.publish(compressed(INT4, INT4 | {"group_size": 96}), write.pack_quantized)
        self.assert_named("weight_scale", "(1, 96)", "(1, 128)")

    def test_zero_points_of_the_other_format_are_noticed(self):
        for less, stated in ((0, "gptq"), (1, "gptq_v2")):
            self.publish(GPTQ | {"checkpoint_format": stated}, partial(write.gptq, less=less))
            self.assert_named("checkpoint_format", "the other format", f"got '{stated}'")

    def test_codes_without_settings_are_refused(self):
        self.publish(None, in_blocks)
        self.assert_named("q_proj.weight", "got F8_E4M3")
