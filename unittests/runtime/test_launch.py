"""Launch plans under other cards' traits, and the helpers that the GPU tests rely on."""

import numpy as np
import paddle

import fastdeploy_ops as ops
from unittests.support.places import (
    PlaceCase,
    assert_same_bits,
    f32,
    gpu_only,
    i32,
    only_if,
    real_gpu_only,
    runs_to_static,
)
from unittests.support.streams import delayed_stream

VOCAB = 151_936


class TestLaunch(PlaceCase):
    @gpu_only
    def test_real_rows_fit_at_every_cluster_size(self):
        for batch in (1, 13, 18, 26, 35, 66, 86, 140):
            probs = self.rng.random((batch, VOCAB), np.float32)
            tensor, half = self.tensor(probs), self.tensor(f32([0.5] * batch))
            expected = np.where(probs >= probs.max(1, keepdims=True) / 2, probs, 0)
            assert_same_bits(ops.min_p_sampling(tensor, half).numpy(), expected)
            tokens = ops.rejection_top_p_sampling(tensor, self.tensor(f32([0.1] * batch)), None, 1).numpy()
            assert_same_bits(probs[np.arange(batch), tokens[:, 0]], probs.max(1))

    @real_gpu_only
    def test_a_launch_past_the_traits_fails(self):
        pool = self.tensor(np.zeros((1, 16, 64), np.float16))
        q = self.tensor(np.zeros((1, 64), np.float16))
        tables = [self.tensor(i32(values)) for values in ([[[0]]], [[0]])]
        self.impose(30, 64 << 10, 64 << 10, False)
        with self.assertRaisesRegex(
            RuntimeError, r"paged_attention: a kernel needs \d+ bytes .* allows 65536"
        ):
            ops.paged_attention(q, self.tensor(i32([0, 1])), pool, pool, *tables)

    @real_gpu_only
    def test_work_on_the_wrong_stream_sees_stale_inputs(self):
        """Without this, each op's `test_on_another_stream` would prove nothing."""
        ids, table, late = (self.tensor(values) for values in ([0], f32([[1]]), f32([[2]])))
        ops.embedding_lookup(ids, table)
        default = paddle.device.current_stream()
        with delayed_stream(seconds=1):
            table.copy_(late, False)
            right = ops.embedding_lookup(ids, table)
            with paddle.device.stream_guard(default):
                wrong = ops.embedding_lookup(ids, table)
        paddle.device.synchronize()
        self.assertEqual((right.tolist(), wrong.tolist()), ([[2]], [[1]]))

    @only_if(lambda cls: not cls.card and not runs_to_static(cls.device()))
    def test_to_static(self):
        """One skip stands for every op's test of this name."""
        self.skipTest(f"this Paddle cannot run to_static on {self.device()}")
