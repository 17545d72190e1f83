"""Tensors of more than 2^31 elements. Most pages are never written, so the CPU needs little real memory."""

import os

import numpy as np
import paddle

import fastdeploy_ops as ops
from unittests.places import PlaceCase, assert_same_bits, f32, i32, i64, on_host

VOCAB = 151_936
ROWS = 2**31 // VOCAB + 4


class TestPastTwoToThe31(PlaceCase):
    def setUp(self):
        super().setUp()
        if os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") < 20 << 30:
            self.skipTest("needs 20 GiB of memory")
        if self.on_gpu:
            self.addCleanup(paddle.device.cuda.empty_cache)

    def copy_rows(self, to, to_row, source, source_row, count):
        runs = [to_row, to_row + count], [source_row, source_row + count], [count], [0], [count]
        ops.speculate_get_target_logits(to, source, *(self.tensor(i32(values)) for values in runs))

    def test_logits(self):
        rows = self.rng.random((2, VOCAB), np.float32)
        huge = paddle.empty([ROWS, VOCAB], "float32")
        self.copy_rows(huge, ROWS - 2, self.tensor(rows), 0, 2)
        assert_same_bits(huge[ROWS - 2 :].numpy(), rows)

        back = self.tensor(np.zeros_like(rows))
        self.copy_rows(back, 0, huge, ROWS - 2, 2)
        assert_same_bits(back.numpy(), rows)

        padding = self.tensor(np.zeros(ROWS, np.int32))
        tokens = ops.top_p_candidates(huge, self.tensor(f32([99])), padding, 5, 1)[1]
        assert_same_bits(tokens.numpy()[-2:], np.argsort(-rows, kind="stable")[:, :5])

        seeds = self.tensor(np.arange(ROWS))
        drawn = ops.sample_tokens(huge, seeds, seeds, temperature=0).tokens
        assert_same_bits(drawn.numpy()[-2:], rows.argmax(1))

        # The last slot's first-token row lies past 2^31, and so does the place that it goes to.
        encoder = np.arange(ROWS) == ROWS - 1
        plan = [self.tensor(np.zeros(ROWS + 1, np.int32)) for _ in range(4)]
        ops.speculate_get_logits(back, *plan, self.tensor(rows), huge, padding, self.tensor(i32(encoder)))
        assert_same_bits(back.numpy(), rows[::-1])
        plan[3] = self.tensor(i32([ROWS - 2, 0]))
        ops.speculate_get_logits(huge, *plan, back, back, self.tensor(i32([2])), padding)
        assert_same_bits(huge[ROWS - 2 :].numpy(), rows[::-1])

    def test_input_ids(self):
        width = 2**20
        slots = 2**31 // width + 1
        huge = paddle.empty([slots, width], "int64")
        tokens, zero = self.tensor(i64([7, 8, 9])), self.tensor(i32([0]))
        run = self.tensor(i32([0, 3]))
        last_row = huge[slots - 1 :].reshape([width])
        ops.speculate_insert_first_token(last_row, huge, tokens, run, run, self.tensor(i32([3])), zero)
        lengths = self.tensor(i32([0] * (slots - 1) + [3]))
        packed = ops.get_padding_offset(huge, lengths, self.tensor(on_host([3], np.int64)), lengths)[0]
        self.assertEqual(packed.numpy().tolist(), [7, 8, 9])
