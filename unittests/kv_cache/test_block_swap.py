import numpy as np
import paddle

import fastdeploy_ops as ops
from unittests.support.places import BFLOAT16, PlaceCase, assert_same_bits, gpu_only, to_numpy


class TestSwapCacheAllLayers(PlaceCase):
    cards = ()

    def call(self, dtype="uint8", block=(2, 4, 8), is_pinned=False):
        """Return the arguments, and a function that reads the host's blocks."""
        caches, copies = (
            [self.rng.integers(0, 99, (count, *block)).astype(dtype) for _ in range(3)] for count in (9, 12)
        )
        if is_pinned:
            bits = (layer.view(np.uint16) if layer.dtype == BFLOAT16 else layer for layer in copies)
            pinned = [paddle.to_tensor(layer, place=paddle.CUDAPinnedPlace()) for layer in bits]
        return {
            "cache_gpu_tensors": [*map(self.tensor, caches)],
            "cache_cpu_ptrs": [layer.data_ptr() for layer in pinned]
            if is_pinned
            else [layer.ctypes.data for layer in copies],
            "max_block_num_cpu": 12,
            "swap_block_ids_gpu": self.rng.integers(0, 9, 7).tolist(),
            "swap_block_ids_cpu": self.rng.integers(0, 12, 7).tolist(),
            "rank": 0,
            "mode": 0,
        }, lambda: np.array([*map(to_numpy, pinned)] if is_pinned else copies)

    def test_scattered_and_repeated_blocks_both_ways(self):
        kinds = ("uint8", (2, 4, 8)), (BFLOAT16, (2, 64, 128)), ("float16", (3, 5)), ("uint8", (1, 3, 1))
        for is_pinned in {False, self.on_gpu}:
            for mode, (dtype, block) in enumerate(kinds * 2):
                call, read_host = self.call(dtype, block, is_pinned)
                caches, copies = np.array([*map(to_numpy, call["cache_gpu_tensors"])]), read_host()
                for gpu_id, partner in zip(
                    call["swap_block_ids_gpu"], call["swap_block_ids_cpu"], strict=True
                ):
                    if mode < 4:
                        caches[:, gpu_id] = copies[:, partner]
                    else:
                        copies[:, partner] = caches[:, gpu_id]
                returned = ops.swap_cache_all_layers(**call | {"mode": mode + 1 if mode < 4 else 0})
                self.assertEqual([*map(id, returned)], [*map(id, call["cache_gpu_tensors"])])
                assert_same_bits(read_host(), copies)
                assert_same_bits(np.array([*map(to_numpy, call["cache_gpu_tensors"])]), caches)

    def test_nothing_to_copy(self):
        call, read_host = self.call()
        before = read_host()
        ops.swap_cache_all_layers(**call | {"swap_block_ids_gpu": [], "swap_block_ids_cpu": []})
        ops.swap_cache_all_layers(**call | {"cache_gpu_tensors": [], "cache_cpu_ptrs": []})
        assert_same_bits(read_host(), before)

    def test_mistakes_are_named_and_nothing_is_written(self):
        call, read_host = self.call()
        before, ids = read_host(), call["swap_block_ids_gpu"]
        for name, value, expected in (
            ("swap_block_ids_gpu", [9, *ids[1:]], "numbers from 0 to 8"),
            ("swap_block_ids_cpu", [*ids[1:], -1], "numbers from 0 to 11"),
            ("swap_block_ids_cpu", ids[1:], "7 entries"),
            ("swap_block_ids_gpu", [0.5] * 7, "a list of integers"),
            ("cache_cpu_ptrs", [0, 0, 0], "numbers from 1"),
            ("cache_cpu_ptrs", call["cache_cpu_ptrs"][1:], "3 entries"),
            ("cache_gpu_tensors", call["cache_gpu_tensors"][0], "a list of tensors"),
            ("cache_gpu_tensors", [layer[:, :1] for layer in call["cache_gpu_tensors"]], "contiguous"),
            ("mode", "0", "an integer"),
        ):
            with self.assertRaisesRegex(
                (TypeError, ValueError), f"^swap_cache_all_layers: argument '{name}': expected {expected}"
            ):
                ops.swap_cache_all_layers(**call | {name: value})
        assert_same_bits(read_host(), before)

    @gpu_only
    def test_a_graph_cannot_wait(self):
        call, _ = self.call()
        with self.capture(), self.assertRaisesRegex(ValueError, "CUDA graph"):
            ops.swap_cache_all_layers(**call)
