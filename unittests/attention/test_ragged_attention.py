import numpy as np

import fastdeploy_ops as ops
from unittests.support import paged, served
from unittests.support.op_case import OpCase
from unittests.support.places import (
    BFLOAT16,
    FLOAT_DTYPES,
    PlaceCase,
    assert_same_bits,
    gpu_only,
    i32,
    offsets,
    to_numpy,
)

# The vision encoders', those of the flash backend and of MLA, and some that need padding.
HEAD_SIZES = (72, 72), (80, 80), (64, 64), (128, 128), (192, 128), (8, 24), (96, 64)


class TestRaggedAttention(OpCase, PlaceCase):
    op = staticmethod(ops.ragged_attention)

    @staticmethod
    def reference(q, k, v, cu_seqlens_q, cu_seqlens_k, causal, scale=0.0, key_ranges=None):
        out, group = np.zeros((*q.shape[:2], v.shape[2])), q.shape[1] // k.shape[1]
        for slot in range(len(cu_seqlens_q) - 1):
            rows, keys = (slice(*starts[slot : slot + 2]) for starts in (cu_seqlens_q, cu_seqlens_k))
            count, places = len(q[rows]), np.arange(len(k[keys]))
            if key_ranges is None:
                visible = (places <= np.arange(len(places) - count, len(places))[:, None]) | (not causal)
            else:
                first, end = key_ranges.reshape(-1, 2, 1)[rows].swapaxes(0, 1)
                visible = (first <= places) & (places < end)
            for head in range(k.shape[1]):
                own = slice(head * group, (head + 1) * group)
                out[rows, own] = served.attend(
                    q[rows, own], k[keys, head], v[keys, head], visible, scale=scale
                )
        return out

    def assert_output(self, name, got, expected):
        if name == "out":
            return paged.assert_attention_close(got, expected)
        assert_same_bits(got, expected, name)

    def case(self, queries, keys, sizes, heads=2, group=1, dtype=BFLOAT16, padding=0, **options):
        def normal(tokens, count, size):
            return self.rng.standard_normal((sum(tokens) + padding, count, size), np.float32)

        k, v = (normal(keys, heads, size) for size in sizes)
        k[sum(keys) :] = v[sum(keys) :] = np.nan
        return {
            "q": (3 * normal(queries, heads * group, sizes[0])).astype(dtype),
            "k": k.astype(dtype),
            "v": v.astype(dtype),
            "cu_seqlens_q": offsets(queries),
            "cu_seqlens_k": offsets(keys),
            "causal": False,
            "scale": 0.0,
            "key_ranges": None,
        } | options

    def example(self, batch):
        pick, lengths = self.rng.choice, [0, 1, 5, 70, 140] if batch < 14 else [0, 1, 3]
        queries, padding = pick(lengths, batch), int(pick([0, 3]))
        keys = queries if pick(2) else pick(lengths, batch)
        ends = self.rng.integers(-1, max(lengths) + 3, (queries.sum() + padding, 2))
        return self.case(
            queries,
            keys,
            pick(HEAD_SIZES),
            group=pick([1, 1, 3]),
            dtype=pick(FLOAT_DTYPES[self.on_gpu :]),
            padding=padding,
            causal=bool(pick(2)),
            scale=float(pick([0, 0.05])),
            key_ranges=i32(np.sort(ends).ravel()) if pick(4) == 0 else None,
        )

    def test_long_sequences_at_every_head_size(self):
        for sizes in HEAD_SIZES:
            for causal, keys in ((False, [700, 129, 256]), (True, [700, 400, 200])):
                with self.subTest(sizes=sizes, causal=causal):
                    self.check(self.case([700, 129, 256], keys, sizes, causal=causal))

    def test_a_sequence_of_nan_harms_no_other(self):
        call = self.case([100, 60, 100], [100, 60, 100], (72, 72))
        clean = self.check(call)["out"]
        for name in "qkv":
            call[name][100:160] = np.nan
        others = np.r_[:100, 160:260]
        assert_same_bits(to_numpy(self.op(**self.tensors(call)))[others], clean[others])

    def test_fastdeploys_op_writes_its_result(self):
        call = self.case([3, 9], [20, 9], (128, 128), group=2, causal=True)
        q, k, v, starts, key_starts, *_ = self.tensors(call).values()
        out = self.tensor(np.zeros((12, 512), BFLOAT16))
        ops.flash_mask_attention(q, k, v, starts, key_starts, starts, out, None, 4, 2, 128)
        paged.assert_attention_close(to_numpy(out), self.reference(**call).reshape(12, 512))

    @gpu_only
    def test_a_head_size_past_the_limit_is_named(self):
        call = self.case([3], [3], (64, 64))
        self.assert_refused(call, "v", np.zeros((3, 2, 136), BFLOAT16), "128")
