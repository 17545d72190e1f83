"""The registered ops inside larger programs. Paddle's own kernels take part, so these run on the CPU."""

import unittest

import numpy as np
import paddle
from paddle.static import InputSpec

import fastdeploy_ops as ops
from unittests.support.places import f32, i32, i64, runs_to_static


def count_then_pack(drafts, lengths, encoder, stop, token_num):
    ops.draft_model_postprocess(drafts, lengths, encoder, stop)
    tokens = ops.get_padding_offset(drafts, lengths, token_num, lengths)[0]
    return tokens + 100, lengths * 2


def only_count(drafts, lengths, encoder, stop):
    ops.draft_model_postprocess(drafts, lengths, encoder, stop)
    return drafts + 1


def best_three(probs, top_p, padding):
    return ops.top_p_candidates(probs, top_p, padding, 3, 8)


@unittest.skipUnless(runs_to_static("cpu"), "this Paddle cannot run to_static")
class TestStaticGraphs(unittest.TestCase):
    def setUp(self):
        self.addCleanup(paddle.set_device, paddle.get_device())
        paddle.set_device("cpu")

    def state(self):
        arrays = i64([[5, 6, -1], [7, -1, -1]]), i32([9, 9]), i32([0, 0]), np.zeros(2, bool), i64([3])
        return [paddle.to_tensor(array) for array in arrays]

    def test_later_ops_see_a_write_whose_alias_is_dropped(self):
        for full_graph in (True, False):
            with self.subTest(full_graph=full_graph):
                state = self.state()
                tokens, doubled = paddle.jit.to_static(count_then_pack, full_graph=full_graph)(*state)
                self.assertEqual(tokens.tolist(), [105, 106, 107])
                self.assertEqual(doubled.tolist(), [4, 2])
                self.assertEqual(state[1].tolist(), [2, 1])

    def test_a_write_that_nothing_reads_is_kept(self):
        for full_graph in (True, False):
            with self.subTest(full_graph=full_graph):
                state = self.state()[:4]
                paddle.jit.to_static(only_count, full_graph=full_graph)(*state)
                self.assertEqual(state[1].tolist(), [2, 1])

    def test_shapes_and_dtypes_are_inferred(self):
        def step(probs, top_p, padding, ids, lengths, token_num):
            candidates = ops.top_p_candidates(probs, top_p, padding, 3, 8)
            return candidates + ops.get_padding_offset(ids, lengths, token_num, lengths)

        specs = ([None, 9], "float16"), ([4], "float16"), ([None], "int32")
        specs += ([4, 8], "int64"), ([4, 1], "int32"), ([1], "int64")
        static = paddle.jit.to_static(step, [InputSpec(*spec) for spec in specs], full_graph=True)
        outputs = static.concrete_program.outputs
        self.assertEqual([list(o.shape) for o in outputs], [[-1, 3], [-1, 3], [-1], [-1], [-1], [5], [5]])
        dtypes = [paddle.base.data_feeder.convert_dtype(output.dtype) for output in outputs]
        self.assertEqual(dtypes, ["float16", "int64", "int32", "int64", "int32", "int32", "int32"])

    def test_checks_apply(self):
        inputs = [paddle.to_tensor(array) for array in (f32([[1, 2]]), f32([1]), i64([0]))]
        with self.assertRaisesRegex(ValueError, "top_p_candidates: argument 'output_padding_offset'"):
            paddle.jit.to_static(best_three, full_graph=True)(*inputs)

    def test_input_that_tracks_gradients(self):
        inputs = [paddle.to_tensor(array) for array in (f32([[1, 3, 2, 0]]), f32([9]), i32([0]))]
        inputs[0].stop_gradient = False
        self.assertEqual(paddle.jit.to_static(best_three, full_graph=True)(*inputs)[1].tolist(), [[1, 2, 0]])
