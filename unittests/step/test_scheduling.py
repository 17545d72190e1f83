import os

import numpy as np

import fastdeploy_ops as ops
from unittests.support.op_case import OpCase
from unittests.support.paged import NONE_EVICTED, evicted_of
from unittests.support.places import PlaceCase, flags, gpu_only, i32, i64, on_host


def has_block(table, position, block_size):
    return position // block_size < len(table) and table[position // block_size] != -1


def has_work(idle, stop_flags, stop_nums):
    """`idle` covers the step's slots. The allocated slots past them are idle too."""
    count = len(stop_flags) - len(idle) + np.count_nonzero(idle)
    return count < (len(stop_flags) if stop_nums is None else stop_nums[0])


class SlotState(OpCase):
    def example(self, batch):
        rng, slots = self.rng, batch + 2
        stop = rng.random(slots) < rng.choice([0.3, 1], p=[0.8, 0.2])
        stop[0] &= batch < 4
        tables = np.where(rng.random((slots, 3)) < 0.3, -1, 7)
        is_pressed = rng.random(slots) < 0.3
        tables[is_pressed, -1] = NONE_EVICTED - rng.integers(1, 9, is_pressed.sum())
        return {
            "stop_flags": stop,
            "not_need_stop": on_host([rng.random() < 0.5], bool),
            "seq_lens_this_time": i32(rng.integers(4, size=batch)),
            "seq_lens_encoder": i32(rng.choice([0, 3], slots)),
            "seq_lens_decoder": i32(rng.integers(14, size=slots)),
            "step_seq_lens_decoder": i32(rng.integers(16, size=slots)),
            "prompt_lens": rng.integers(8, size=slots),
            "topk_ids": rng.integers(99, size=slots),
            "input_ids": rng.integers(99, size=(slots, 3)),
            "block_tables": i32(tables),
            "stop_nums": i64([slots - rng.integers(3)]),
            "next_tokens": rng.integers(-1, 99, slots),
            "is_block_step": stop & (rng.random(slots) < 0.5),
            "draft_tokens": rng.integers(99, size=(slots, 3)),
            "step_draft_tokens": rng.integers(99, size=(slots, 3)),
            "step_seq_lens_this_time": i32(rng.integers(1, 4, slots)),
            "block_size": 4,
            "max_draft_tokens": 2,
        }


class FlagCase:
    """This case is for ops that write `not_need_stop`."""

    def test_flag_in_the_tensors_place(self):
        for _ in range(10):
            self.check(self.with_written_cells_beside_the_rest(self.draw(3)))

    @gpu_only
    def test_capture_refuses_a_flag_on_the_cpu(self):
        self.assert_capture_refused(self.tensors(self.draw(3)), "not_need_stop")


class UpdateInputs(FlagCase, SlotState):
    op = staticmethod(ops.update_inputs)

    @staticmethod
    def reference(
        stop_flags,
        not_need_stop,
        seq_lens_this_time,
        seq_lens_encoder,
        seq_lens_decoder,
        input_ids,
        next_tokens,
        is_block_step,
        stop_nums=None,
    ):
        batch = slice(len(seq_lens_this_time))
        running = ~stop_flags[batch]
        seq_lens_decoder[batch] = (
            running * (seq_lens_decoder + np.where(seq_lens_encoder > 0, seq_lens_encoder, 1))[batch]
        )
        seq_lens_this_time[:], seq_lens_encoder[batch], input_ids[batch, 0] = running, 0, next_tokens[batch]
        not_need_stop[0] = has_work(~running & ~is_block_step[batch], stop_flags, stop_nums)


class TestUpdateInputs(UpdateInputs, PlaceCase):
    def test_parked_slots_are_work(self):
        for parked in (False, True):
            state = {
                "stop_flags": flags([1] * 4),
                "is_block_step": flags([0, parked, 0, 0]),
                "stop_nums": i64([4]),
            }
            self.assertEqual(self.check({**self.example(2), **state})["not_need_stop"].tolist(), [parked])


class TestUpdateInputsWithoutStopNums(UpdateInputs, PlaceCase):
    form = "no_stop_nums"


class UpdateInputsV1(FlagCase, SlotState):
    op = staticmethod(ops.update_inputs_v1)

    def reference(
        self,
        stop_flags,
        not_need_stop,
        seq_lens_this_time,
        seq_lens_encoder,
        seq_lens_decoder,
        step_seq_lens_decoder,
        prompt_lens,
        topk_ids,
        input_ids,
        block_tables,
        next_tokens,
        is_block_step,
        block_size,
        stop_nums=None,
    ):
        for slot, cached in enumerate(seq_lens_this_time + seq_lens_decoder[: len(seq_lens_this_time)]):
            was_stopped, stop_flags[slot] = stop_flags[slot], True
            seq_lens_this_time[slot] = seq_lens_encoder[slot] = seq_lens_decoder[slot] = 0
            if was_stopped:
                if self.form and cached < prompt_lens[slot]:
                    topk_ids[slot] = -1
                continue
            if cached < prompt_lens[slot]:
                topk_ids[slot] = -1
            elif not os.environ.get("PREFILL_NODE_ONE_STEP_STOP_V1", "").startswith("1"):
                input_ids[slot, 0] = next_tokens[slot]
                if has_block(block_tables[slot], cached - evicted_of(block_tables[slot], cached), block_size):
                    stop_flags[slot], seq_lens_this_time[slot], seq_lens_decoder[slot] = False, 1, cached
                else:
                    is_block_step[slot], step_seq_lens_decoder[slot] = True, cached
        not_need_stop[0] = has_work(stop_flags[: len(seq_lens_this_time)], stop_flags, stop_nums)

    def test_a_chunk_that_sampled_an_end_token_reports_it_only_in_2_3(self):
        state = {
            "stop_flags": flags([1]),
            "seq_lens_this_time": i32([4]),
            "seq_lens_decoder": i32([0]),
            "prompt_lens": i64([8]),
            "topk_ids": i64([2]),
        }
        self.assertEqual(self.check(self.example(1) | state)["topk_ids"].tolist(), [-1 if self.form else 2])


class TestUpdateInputsV1(UpdateInputsV1, PlaceCase):
    def test_slot_parks_at_an_empty_column_or_the_end_of_its_table(self):
        state = {
            "stop_flags": flags([0, 0, 0]),
            "is_block_step": flags([0, 0, 0]),
            "seq_lens_this_time": i32([1, 1, 1]),
            "seq_lens_decoder": i32([7, 11, 6]),
            "prompt_lens": i64([5, 5, 5]),
            "block_tables": i32([[7, 3, -1], [1, 2, 4], [5, 6, 8]]),
        }
        outcome = self.check({**self.example(3), **state})
        self.assertEqual(outcome["is_block_step"].tolist(), [True, True, False])
        self.assertEqual(outcome["step_seq_lens_decoder"][:2].tolist(), [8, 12])

    def test_one_step_switch_is_read_on_every_call(self):
        for value in ("0", "1", "0"):
            self.set_environment(PREFILL_NODE_ONE_STEP_STOP_V1=value)
            self.check({**self.example(60), "stop_flags": flags([0] * 62)})


class TestUpdateInputsV1WithoutStopNums(UpdateInputsV1, PlaceCase):
    form = "no_stop_nums"


class TestUpdateInputsV1HidingStoppedChunks(UpdateInputsV1, PlaceCase):
    form = "hides_stopped_chunks"


class RecoverDecodeTask(SlotState):
    op = staticmethod(ops.recover_decode_task)

    @staticmethod
    def reference(
        stop_flags,
        seq_lens_this_time,
        seq_lens_encoder,
        seq_lens_decoder,
        step_seq_lens_decoder,
        block_tables,
        is_block_step,
        block_size,
        draft_tokens,
        step_draft_tokens,
        step_seq_lens_this_time,
        max_draft_tokens,
    ):
        for slot in np.flatnonzero(is_block_step[: len(seq_lens_this_time)]):
            position, tokens = step_seq_lens_decoder[slot], 1
            position -= evicted_of(block_tables[slot], position)
            if draft_tokens is not None:
                column = min((position + 2 * max_draft_tokens + 1) // block_size, block_tables.shape[1] - 1)
                position, tokens = column * block_size, step_seq_lens_this_time[slot]
            if has_block(block_tables[slot], position, block_size):
                is_block_step[slot] = stop_flags[slot] = seq_lens_encoder[slot] = 0
                seq_lens_this_time[slot], seq_lens_decoder[slot] = tokens, step_seq_lens_decoder[slot]
                if draft_tokens is not None:
                    draft_tokens[slot, :tokens] = step_draft_tokens[slot, :tokens]


class TestRecoverDecodeTaskWithDrafts(RecoverDecodeTask, PlaceCase):
    def test_column_is_capped_within_the_slots_own_table(self):
        state = {
            "is_block_step": flags([1, 1]),
            "step_seq_lens_decoder": i32([11, 11]),
            "block_tables": i32([[1, 2, 3], [-1, -1, -1]]),
        }
        self.assertEqual(self.check({**self.example(2), **state})["is_block_step"].tolist(), [False, True])

    def test_drafts_need_their_saved_state(self):
        for name in ("step_draft_tokens", "step_seq_lens_this_time"):
            self.assert_refused(self.example(2), name, None, "a tensor")


class TestRecoverDecodeTask(RecoverDecodeTask, PlaceCase):
    def example(self, batch):
        absent = dict.fromkeys(("draft_tokens", "step_draft_tokens", "step_seq_lens_this_time"))
        return {**super().example(batch), **absent, "max_draft_tokens": 0}
