"""These tests check standalone mode's pieces against NumPy or literals. Real servers test the whole."""

import importlib
import sys
from types import ModuleType, SimpleNamespace
from unittest import mock

import numpy as np
import paddle

from fastdeploy_ops._drop_in.standalone import (
    config,
    cpu_device,
    cpu_kernels,
    cpu_ranks,
    optional_packages,
    without_triton,
)
from unittests.support.frequencies import assert_frequencies
from unittests.support.places import BFLOAT16, FLOAT_DTYPES, PlaceCase, f32, i64, to_numpy


class TestCpuKernels(PlaceCase):
    has_gpu_twins = False

    def parameter(self, array):
        values = self.tensor(array)
        weight = paddle.base.framework.EagerParamBase(values.shape, values.dtype)
        weight.get_tensor()._share_data_with(values.get_tensor())
        return weight

    def assert_product(self, x, weight, expected_weight, bias=None):
        got = cpu_kernels.product(self.tensor(x), weight, None if bias is None else self.tensor(bias))
        expected = x.astype(np.float64) @ expected_weight.astype(np.float64)
        expected += 0 if bias is None else bias.astype(np.float64)
        self.assertEqual(to_numpy(got).dtype, x.dtype)
        tolerance = 1e-5 if x.dtype == np.float32 else 2**-8
        np.testing.assert_allclose(to_numpy(got).astype(np.float64), expected, tolerance, 1e-4)

    def test_products_of_any_shape(self):
        for dtype in FLOAT_DTYPES:
            for shape, outputs in (((1, 24), 40), ((7, 33), 33), ((2, 3, 5), 1), ((0, 8), 4), ((3, 1), 6)):
                x, matrix, bias = (
                    self.rng.standard_normal(size).astype(dtype)
                    for size in (shape, (shape[-1], outputs), outputs)
                )
                weight = self.parameter(matrix)
                self.assert_product(x, weight, matrix)
                self.assert_product(x, weight, matrix, bias)

    def test_the_weight_is_kept_once(self):
        weight = self.parameter(self.rng.standard_normal((16, 24)).astype(BFLOAT16))
        cpu_kernels.product(self.tensor(np.ones((1, 16), BFLOAT16)), weight)
        self.assertEqual((weight._is_initialized(), weight.shape), (False, [16, 24]))

    def test_weights_that_are_loaded_again_are_used(self):
        x, first, second = (self.rng.standard_normal((12, 12), np.float32) for _ in range(3))
        for load in (
            lambda weight: weight.set_value(second),
            lambda weight: weight.copy_(self.tensor(second), False),
            lambda weight: self.tensor(second)._share_buffer_to(weight),
        ):
            weight = self.parameter(first)
            self.assert_product(x, weight, first)
            with paddle.no_grad():
                load(weight)
            self.assert_product(x, weight, second)

    def test_the_ranks_embeddings_add_up_to_the_whole(self):
        table, ids = self.rng.standard_normal((10, 4), np.float32), i64([[0, 4], [5, 9]])
        parts = (
            cpu_ranks.embedded(self.tensor(table[first:][:5]), self.tensor(ids), first, 10)
            for first in (0, 5)
        )
        np.testing.assert_array_equal(sum(part.numpy() for part in parts), table[ids])

    def test_early_stop_needs_a_whole_window_and_leaves_other_slots(self):
        stopper = SimpleNamespace(
            trunc_scores=self.tensor(f32([[0, 1, 1], [1, 0, 1], [1, 1, 1]])), threshold=0.5
        )
        stopped = self.tensor(np.zeros((3, 1), bool))
        without_triton.stop_early(
            stopper, self.tensor(f32([[0.25, 0.75]] * 2)), self.tensor(i64([[1], [1]])), stopped
        )
        self.assertEqual(stopped.tolist(), [[True], [False], [False]])
        self.assertEqual(stopper.trunc_scores.tolist(), [[0, 0, 0], [0, 1, 0.75], [1, 1, 1]])

    def test_ranks_count_ties(self):
        logprobs, drawn = f32([[-1, -2, -2, -3], [-1, -2, -2, -3]]), f32([[-2], [-1]])
        self.assertEqual(
            without_triton.token_ranks(self.tensor(logprobs), self.tensor(drawn)).tolist(), [3, 1]
        )

    def test_without_top_p_every_token_has_its_chance(self):
        rows, chances = 20_000, [0.1, 0.5, 0, 0.3, 0.1]
        tokens = without_triton.draw_tokens(
            self.tensor(f32([chances] * rows)), self.tensor(np.arange(rows)[:, None])
        )
        np.testing.assert_allclose(np.bincount(tokens.numpy()[:, 0]) / rows, chances, atol=0.015)

    def test_top_p_draws_from_the_nucleus_by_seed(self):
        rows = 20_000
        probs, seeds = (
            self.tensor(f32([[0.1, 0.5, 0, 0.3, 0.1]] * rows)),
            self.tensor(np.arange(rows)[:, None]),
        )

        def draw(top_p):
            return cpu_kernels.top_p_sampling(probs, self.tensor(f32([[top_p]] * rows)), topp_seed=seeds)[
                1
            ].numpy()

        assert_frequencies(draw(0.7).ravel(), np.array([0, 0.625, 0, 0.375, 0]))
        np.testing.assert_array_equal(draw(0.7), draw(0.7))
        self.assertEqual(np.unique(draw(0)).tolist(), [1])
        past_the_slots = cpu_kernels.top_p_sampling(probs, self.tensor(f32([[1]])), topp_seed=seeds)[1][1:]
        self.assertEqual(np.unique(past_the_slots.numpy()).tolist(), [1])


class TestSettings(PlaceCase):
    has_gpu_twins = False

    def test_the_cache_fits_the_slots_and_the_memory(self):
        def blocks(free_bytes, dtype="bfloat16", ranks=1):
            limits = SimpleNamespace(max_num_seqs=4, max_num_batched_tokens=8192)
            profiled = []
            worker = SimpleNamespace(
                fd_config=SimpleNamespace(
                    model_config=SimpleNamespace(max_model_len=130, dtype=dtype),
                    cache_config=SimpleNamespace(block_size=64, enc_dec_block_num=2),
                    scheduler_config=limits,
                    parallel_config=SimpleNamespace(tensor_parallel_size=ranks),
                ),
                model_runner=SimpleNamespace(
                    profile_run=lambda: profiled.append(limits.max_num_batched_tokens)
                ),
                cal_theortical_kvcache=lambda: 1000,
            )
            psutil = SimpleNamespace(virtual_memory=lambda: SimpleNamespace(available=free_bytes))
            with mock.patch.dict(sys.modules, psutil=psutil):
                count = cpu_device.cache_bytes(worker) // 1000
            self.assertEqual((profiled, limits.max_num_batched_tokens), ([32], 8192))
            return count

        self.assertEqual(
            [blocks(10**9), blocks(48_000), blocks(48_000, "float32"), blocks(48_000, ranks=4)],
            [20, 12, 6, 3],
        )

    def test_the_cache_manager_hears_of_float32_as_longer_heads(self):
        def widened(words):
            with mock.patch.object(sys, "argv", words.split()):
                config.widen_host_cache_arguments()
                return " ".join(sys.argv[1:])

        shapes = "--key_cache_shape 9,2,64,{0} --value_cache_shape 9,2,64,{0} --cache_dtype {1}"
        manager = "a/cache_transfer_manager.py "
        self.assertEqual(widened(manager + shapes.format(128, "bfloat16")), shapes.format(256, "bfloat16"))
        self.assertEqual(widened(manager + shapes.format(128, "uint8")), shapes.format(128, "uint8"))
        self.assertEqual(widened(manager + "--head_dim 64 --rank 1"), "--head_dim 128 --rank 1")
        self.assertEqual(widened("program.py --head_dim 64"), "--head_dim 64")

    def test_a_placeholder_imports_and_then_names_its_package(self):
        with mock.patch.object(sys, "meta_path", list(sys.meta_path)), mock.patch.dict(sys.modules):
            for name in [name for name in sys.modules if name.split(".")[0] == "triton"]:
                del sys.modules[name]
            optional_packages.stand_in(on_cpu=True)
            triton, language = map(importlib.import_module, ("triton", "triton.language"))

            def kernel(size: language.constexpr):
                pass

            for launcher in (triton.jit(kernel), triton.jit()(kernel)):
                with self.assertRaisesRegex(
                    NotImplementedError, "kernel, .*a Triton kernel, which needs a GPU"
                ):
                    launcher[(1,)](4)
            self.assertRaisesRegex(NotImplementedError, "triton.cdiv", triton.cdiv, 4, 2)

    def test_a_cpu_gets_no_graphs_and_standalone_no_custom_all_reduce(self):
        module = ModuleType("config")
        module.ModelConfig = type(
            "ModelConfig", (), {"__init__": lambda self, given: vars(self).update(given)}
        )
        module.FDConfig = type(
            "FDConfig", (), {"postprocess": lambda self: seen.append(self.graph_opt_config.use_cudagraph)}
        )
        config.adapt(module, on_cpu=True, dtype="float32")
        self.assertEqual(module.ModelConfig({"dtype": "bfloat16"}).dtype, "float32")
        for setting in ("wint8", {"quantization": "wint8"}):
            with self.assertRaisesRegex(ValueError, "expected bfloat16 or float16 with wint8, got 'float32'"):
                module.ModelConfig({"quantization": setting})
        with self.assertRaisesRegex(ValueError, "'quantization': expected one of wint8, .* got 'wint2'"):
            module.ModelConfig({"quantization": "wint2"})
        for is_standalone in (False, True):
            seen, whole = [], module.FDConfig()
            whole.worker_num_per_node, whole.model_config = 2, None
            whole.graph_opt_config = SimpleNamespace(use_cudagraph=True)
            whole.parallel_config = SimpleNamespace(
                tensor_parallel_size=2, disable_custom_all_reduce=False, enable_expert_parallel=False
            )
            with mock.patch.multiple(
                config, is_standalone=lambda own=is_standalone: own, refusal_of=lambda _: ""
            ):
                whole.postprocess()
            self.assertEqual(
                (seen, whole.parallel_config.disable_custom_all_reduce), ([False], is_standalone)
            )
            self.assertEqual(whole.parallel_config.device_ids, "0,1")
