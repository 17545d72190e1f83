import numpy as np

import fastdeploy_ops as ops
from unittests.support.op_case import OpCase
from unittests.support.places import PlaceCase, i32, i64


class TestGetPositionIdsAndSlotMapping(OpCase, PlaceCase):
    op = staticmethod(ops.get_position_ids_and_slot_mapping)

    @staticmethod
    def reference(
        seq_lens_decoder,
        seq_lens_this_time,
        batch_id_per_token,
        block_tables,
        position_ids,
        slot_mapping,
        block_size,
        **unread,
    ):
        runs = zip(seq_lens_decoder, seq_lens_this_time, strict=False)
        for token, position in enumerate(cached + i for cached, count in runs for i in range(count)):
            column, offset = divmod(position, block_size)
            table = block_tables[batch_id_per_token[token]]
            position_ids[token] = position
            slot_mapping[token] = (table[column] if column < len(table) else -1) * block_size + offset

    def example(self, batch):
        counts = i32(self.rng.choice([0, 1, 3, 40], batch))
        return {
            "seq_lens_encoder": counts,
            "seq_lens_decoder": i32(self.rng.integers(70, size=batch)),
            "seq_lens_this_time": counts,
            "batch_id_per_token": i32(np.repeat(range(batch), counts)),
            "block_tables": i32(self.rng.integers(-1, 999, (batch, 6))),
            "position_ids": i64([-7] * (counts.sum() + 2)),
            "slot_mapping": i64([-7] * (counts.sum() + 2)),
            "block_size": 16,
        }

    def test_a_run_across_two_blocks(self):
        call = self.example(1) | {"seq_lens_decoder": i32([15]), "seq_lens_this_time": i32([2])}
        call |= {"batch_id_per_token": i32([0, 0]), "block_tables": i32([[5, 2]])}
        self.assertEqual(self.check(call)["slot_mapping"][:2].tolist(), [95, 32])


class TestGetPositionIds(OpCase, PlaceCase):
    op = staticmethod(ops.get_position_ids)

    @staticmethod
    def reference(seq_lens_decoder, seq_lens_this_time, position_ids, **unread):
        runs = zip(seq_lens_decoder, seq_lens_this_time, strict=False)
        positions = [cached + i for cached, count in runs for i in range(count)]
        position_ids[: len(positions)] = positions

    def example(self, batch):
        call = TestGetPositionIdsAndSlotMapping.example(self, batch)
        return call | {"position_ids": i32(call["position_ids"])}
