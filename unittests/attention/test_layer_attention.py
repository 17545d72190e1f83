import numpy as np

from fastdeploy_ops._ops import internal
from unittests.attention.test_append_attention import KINDS, MIXED, AppendCase
from unittests.model.test_norm import normalised
from unittests.support.places import PlaceCase

# With this epsilon, a head that has each number of a pair equally often is divided by a power of two. So no
# rounding depends on the order of a sum.
EPSILON, PAIRS = 1.5 / 64, np.array([[1, 2], [2, 5], [5, 10]]) / 8


def head_size_of(arguments):
    return arguments["key_cache"].shape[3] * (2 if arguments["cache_quant_type"] == "cache_int4_zp" else 1)


class TestLayerAttention(AppendCase, PlaceCase):
    op = staticmethod(internal.layer_attention)

    def reference(self, qkv, q_gains, k_gains, head_epsilon, starts_early, **arguments):
        if q_gains is not None:
            size, kv_heads = len(q_gains), arguments["key_cache"].shape[1]
            heads = qkv.reshape(len(qkv), qkv.shape[1] // size, size)
            q, k, v = np.split(heads, [-2 * kv_heads, -kv_heads], 1)
            parts = normalised(q, q_gains, head_epsilon), normalised(k, k_gains, head_epsilon), v
            qkv = np.concatenate(parts, 1).reshape(qkv.shape)
        return super().reference(qkv=qkv, **arguments)

    def with_gains(self, arguments):
        qkv, size = arguments["qkv"], head_size_of(arguments)
        heads = np.tile(PAIRS[self.rng.integers(len(PAIRS), size=qkv.size // size)], size // 2)
        heads = self.rng.permuted(heads, axis=1) * self.rng.choice([-1, 1], heads.shape)
        q_gains, k_gains = self.rng.uniform(0.5, 2, (2, size)).astype(qkv.dtype)
        return arguments | {
            "qkv": heads.reshape(qkv.shape).astype(qkv.dtype),
            "q_gains": q_gains,
            "k_gains": k_gains,
            "head_epsilon": EPSILON,
            "starts_early": bool(self.rng.integers(2)),
        }

    def example(self, batch):
        arguments = self.with_gains(super().example(batch))
        return arguments | ({} if self.rng.integers(4) else {"q_gains": None, "k_gains": None})

    def test_every_dtype_and_cache(self):
        for dtype in self.dtypes():
            for kind in KINDS:
                with self.subTest(dtype=dtype, kind=kind):
                    self.check(self.with_gains(self.batch(*MIXED, dtype=dtype, kind=kind, padding=2)))

    def test_gains_that_do_not_fit_are_named(self):
        arguments = self.with_gains(self.batch([1, 2], [3, 4]))
        short = arguments["q_gains"][:64]
        self.assert_refused(arguments, "k_gains", None, "the other gains")
        self.assert_refused(arguments | {"k_gains": short}, "q_gains", short, "D = 128")
