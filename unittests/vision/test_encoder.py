import numpy as np

import fastdeploy_ops as ops
from unittests.support.float8 import assert_near
from unittests.support.op_case import OpCase
from unittests.support.places import FLOAT_DTYPES, PlaceCase, assert_same_bits, f32


class TestFusedNeoxRopeEmbedding(OpCase, PlaceCase):
    op = staticmethod(ops.fused_neox_rope_embedding)

    @staticmethod
    def reference(qkv, cos_emb, sin_emb, num_heads, head_dim):
        q, k, v = qkv.reshape(-1, 3, num_heads, head_dim).swapaxes(0, 1)
        angles = (cos_emb.ravel() + 1j * sin_emb.ravel())[: len(q) * head_dim]
        turns = angles.reshape(-1, 1, head_dim)[..., : head_dim // 2]

        def rotated(heads):
            left, right = np.split(heads.astype(np.float64), 2, -1)
            pairs = (left + 1j * right) * turns
            return np.concatenate([pairs.real, pairs.imag], -1).astype(qkv.dtype)

        return rotated(q), rotated(k), v

    def assert_output(self, name, got, expected):
        if name in "qk":
            return assert_near(got, expected, name, absolute=1e-6)
        assert_same_bits(got, expected, name)

    def example(self, batch):
        heads, size = self.rng.choice([(2, 72), (3, 80), (1, 6), (4, 2)]).tolist()
        angles = np.tile(self.rng.uniform(0, 7, (batch, 1, size // 2)), 2)
        return {
            "qkv": self.rng.standard_normal((1, batch, 3 * heads * size)).astype(
                self.rng.choice(FLOAT_DTYPES)
            ),
            "cos_emb": f32(np.cos(angles))[None],
            "sin_emb": f32(np.sin(angles))[None],
            "num_heads": heads,
            "head_dim": size,
        }

    def test_a_quarter_turn(self):
        call = {"qkv": f32([[1, 2, 3, 4, 5, 6]]), "cos_emb": f32([[0, 0]]), "sin_emb": f32([[1, 1]])}
        call |= {"num_heads": 1, "head_dim": 2}
        outcome = self.check(call)
        self.assertEqual([outcome[name].ravel().tolist() for name in "qkv"], [[-2, 1], [-4, 3], [5, 6]])
        self.assert_refused(call, "qkv", f32([[1] * 8]), "6 columns")
        self.assert_refused(call, "sin_emb", f32([[1]]), "each of 1 tokens")
