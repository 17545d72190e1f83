import numpy as np

import fastdeploy_ops as ops
from unittests.op_case import OpCase
from unittests.places import PlaceCase, i32, i64, offsets, on_host


class TestGetPaddingOffset(OpCase, PlaceCase):
    op = staticmethod(ops.get_padding_offset)

    @staticmethod
    def reference(input_ids, cum_offsets, token_num, seq_len):
        lengths, total = np.maximum(seq_len, 0), token_num.item()
        rows = np.pad(input_ids, ((0, 0), (0, max(lengths, default=0))))
        tokens = [token for slot, length in enumerate(lengths) for token in rows[slot, :length]]
        owners = np.arange(len(lengths)).repeat(lengths)
        tail = [0] * total
        return (
            i64([*tokens, *tail][:total]),
            i32([*owners, *tail][:total]),
            offsets(lengths),
            offsets(lengths),
        )

    def case(self, lengths, width, total=None):
        lengths = i32(lengths)
        return {
            "input_ids": self.rng.integers(-1, 2**40, (len(lengths) + 2, width)),
            "cum_offsets": i32(np.cumsum(width - lengths)),
            "token_num": on_host([lengths.sum() if total is None else total], np.int64),
            "seq_len": lengths,
        }

    def example(self, batch):
        width = int(self.rng.integers(2, 40))
        return self.case(self.rng.integers(1, width + 1, batch) * (np.arange(batch) % 4 != 2), width)

    def test_worked_example(self):
        arguments = self.case([2, 0, 1], 3)
        arguments["input_ids"] = i64([[5, 6, 0], [1, 1, 1], [9, 0, 0]])
        outcome = self.check(arguments)
        self.assertEqual(outcome["x_remove_padding"].tolist(), [5, 6, 9])
        self.assertEqual(outcome["batch_id_per_token"].tolist(), [0, 0, 2])
        self.assertEqual(outcome["cu_seqlens_q"].tolist(), [0, 2, 2, 3])

    def test_returns_a_list_of_separate_buffers(self):
        returned = self.op(**self.tensors(self.example(3)))
        self.assertIsInstance(returned, list)
        self.assertEqual(len({tensor.data_ptr() for tensor in returned}), 4)

    def test_long_prompts(self):
        self.check(self.case([1, 70_001, 0, 1, 131_072, 90_000], 131_072))

    def test_no_tokens(self):
        self.check(self.case([0] * 300, 4))

    def test_token_num_that_disagrees(self):
        for total in (0, 3, 700):
            self.check(self.case([4, 0, 3], 5, total))

    def test_bad_length_leaves_other_slots_whole(self):
        self.check(self.case([2, -5, 9, 3], 4, total=14))

    def test_token_num_in_the_tensors_place_and_without_axes(self):
        for shape in ((), (1,), (1, 1)):
            self.check({**self.case([2, 1], 3), "token_num": np.full(shape, 3)})

    def test_token_num_out_of_range(self):
        for total in (-1, 2**31):
            self.assert_refused(self.example(2), "token_num", i64([total]), "a count from 0")

    def test_capture_refuses_token_num_on_the_gpu(self):
        self.require_gpu()
        from paddle.device.cuda.graphs import CUDAGraph

        capturable = self.tensors(self.case([2, 1], 3))
        token_num = self.tensor(i64([3]))
        graph = CUDAGraph()
        graph.capture_begin()
        try:
            with self.assertRaisesRegex(ValueError, "'token_num'.*CUDA graph"):
                self.op(**{**capturable, "token_num": token_num})
            tokens = self.op(**capturable)[0]
        finally:
            graph.capture_end()
        graph.replay()
        self.assertEqual(tokens.numpy()[0], capturable["input_ids"].numpy()[0, 0])
        graph.reset()
