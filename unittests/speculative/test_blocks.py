from types import SimpleNamespace

import numpy as np

import fastdeploy_ops as ops
from unittests.step.test_blocks import Pool, draw_pool
from unittests.support.op_case import OpCase
from unittests.support.places import PlaceCase, flags, i32


class TestMtpStepPaddle(OpCase, PlaceCase):
    op = staticmethod(ops.mtp_step_paddle)

    @staticmethod
    def reference(**arguments):
        s = SimpleNamespace(**arguments)
        pool, batch = Pool(s), len(s.seq_lens_this_time)
        columns = (s.seq_lens_decoder + s.max_draft_tokens + 1) // s.block_size

        def drop(slot):
            s.stop_flags[slot] = s.batch_drop[slot] = True
            s.seq_lens_this_time[slot] = s.seq_lens_decoder[slot] = 0

        live = ~(s.base_model_stop_flags | s.batch_drop)[:batch]
        for slot in np.flatnonzero(~live & (s.used_list_len[:batch] > 0)):
            pool.release(slot)
            s.encoder_block_lens[slot] = s.used_list_len[slot] = 0
        needy = [slot for slot in np.flatnonzero(live) if pool.lacks(slot, columns[slot])]
        while len(needy) > pool.free and s.used_list_len[:batch].any():
            victim = s.used_list_len[:batch].argmax()
            pool.release(victim)
            s.used_list_len[victim] = 0
            drop(victim)
        for slot in needy:
            if not s.batch_drop[slot] and pool.free:
                s.block_tables[slot, columns[slot]] = pool.pop()
                s.used_list_len[slot] += 1
            else:
                drop(slot)

    def example(self, batch):
        rng, slots = self.rng, batch + 1
        pool = draw_pool(rng, np.ones(slots, bool), columns=5)
        held = pool["encoder_block_lens"] + pool["used_list_len"]
        return {
            **pool,
            **{
                name: rng.random(slots) < 0.1
                for name in ("base_model_stop_flags", "stop_flags", "batch_drop")
            },
            "seq_lens_this_time": i32(rng.integers(1, 4, batch)),
            "seq_lens_encoder": i32(held),
            "seq_lens_decoder": i32(4 * held - rng.integers(4, size=slots) * rng.integers(2)),
            "block_size": 4,
            "max_draft_tokens": 1,
        }

    def test_worked_example(self):
        state = {
            "base_model_stop_flags": flags([1, 0]),
            "batch_drop": flags([0, 0]),
            "seq_lens_decoder": i32([0, 6]),
            "block_tables": i32([[5, 9, 8, -1], [3, 7, -1, -1]]),
            "encoder_block_lens": i32([1, 1]),
            "used_list_len": i32([2, 1]),
            "free_list": i32([6, -1, -1, -1]),
            "free_list_len": i32([1]),
        }
        outcome = self.check({**self.example(2), **state})
        self.assertEqual(outcome["block_tables"].tolist(), [[5, -1, -1, -1], [3, 7, 8, -1]])
        self.assertEqual(outcome["free_list"][: outcome["free_list_len"][0]].tolist(), [6, 9])

    def test_the_last_requesters_are_dropped_when_none_holds_a_block(self):
        state = {
            **dict.fromkeys(("base_model_stop_flags", "batch_drop"), flags([0] * 3)),
            "seq_lens_decoder": i32([3] * 3),
            "block_tables": i32([[1, -1]] * 3),
            "encoder_block_lens": i32([1] * 3),
            "used_list_len": i32([0] * 3),
            "free_list": i32([6]),
            "free_list_len": i32([1]),
        }
        self.assertEqual(self.check({**self.example(3), **state})["batch_drop"].tolist(), [False, True, True])
