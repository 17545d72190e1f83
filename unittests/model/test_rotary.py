import numpy as np

import fastdeploy_ops as ops
from unittests.support.float8 import assert_near
from unittests.support.op_case import OpCase
from unittests.support.places import FLOAT_DTYPES, PlaceCase, assert_same_bits, f32, i32


class TestFusedRotaryPositionEncoding(OpCase, PlaceCase):
    op = staticmethod(ops.fused_rotary_position_encoding)

    @staticmethod
    def reference(query, key, position_ids, cos_sin_cache, head_size, is_neox):
        rotated = cos_sin_cache.shape[1]
        known = (position_ids >= 0) & (position_ids < len(cos_sin_cache))
        cos, sin = np.hsplit(cos_sin_cache.astype(np.float64)[position_ids * known], 2)
        turns = np.where(known[:, None], cos + 1j * sin, 1)[:, None]
        x, y = (
            (slice(rotated // 2), slice(rotated // 2, rotated))
            if is_neox
            else (slice(0, rotated, 2), slice(1, rotated, 2))
        )
        for tensor in (query, key):
            heads = tensor.reshape(len(tensor), np.prod(tensor.shape[1:]) // head_size, head_size)
            pairs = (f32(heads[..., x]) + 1j * f32(heads[..., y])) * turns
            heads[..., x], heads[..., y] = pairs.real, pairs.imag

    def assert_output(self, name, got, expected):
        if name in ("query", "key"):
            return assert_near(got, expected, name, absolute=1e-6)
        assert_same_bits(got, expected, name)

    def example(self, batch):
        dtype, (size, rotated) = (
            self.rng.choice(FLOAT_DTYPES),
            self.rng.choice([(64, 64), (48, 16), (7, 6), (2, 2)]).tolist(),
        )
        query, key = (
            self.rng.standard_normal(
                (batch, heads, size) if self.rng.integers(2) else (batch, heads * size)
            ).astype(dtype)
            for heads in self.rng.integers(1, 5, 2)
        )
        angles = self.rng.uniform(0, 7, (20, rotated // 2))
        return {
            "query": query,
            "key": key,
            "position_ids": i32(self.rng.integers(-1, 21, batch)),
            "cos_sin_cache": np.hstack([np.cos(angles), np.sin(angles)]).astype(dtype),
            "head_size": size,
            "is_neox": self.rng.random() < 0.5,
        }

    def test_a_quarter_turn(self):
        call = {"query": f32([[1, 2, 3, 4]]), "key": f32([[[1, 2, 3, 4]]]), "position_ids": i32([0])}
        call |= {"cos_sin_cache": f32([[0, 0, 1, 1]]), "head_size": 4}
        self.assertEqual(self.check(call | {"is_neox": True})["query"].tolist(), [[-3, -4, 1, 2]])
        self.assertEqual(self.check(call | {"is_neox": False})["key"].tolist(), [[[-2, 1, -4, 3]]])
        call["is_neox"] = True
        self.assert_refused(call, "key", f32([[1, 2, 3]]), r"shape \[T, heads")
        self.assert_refused(call, "query", np.ones((2, 4), np.float32), "T = 1")
        self.assert_refused(call, "cos_sin_cache", np.ones((1, 6), np.float32), "at most 'head_size'")

    def test_more_tokens_than_a_grids_second_axis(self):
        self.check(self.draw(66_000))
