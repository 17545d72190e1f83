import os
from types import SimpleNamespace

import numpy as np

import fastdeploy_ops as ops
from unittests.step.test_scheduling import FlagCase, SlotState, has_work
from unittests.support.op_case import OpCase
from unittests.support.paged import evicted_of
from unittests.support.places import PlaceCase, flags, i32, i64, offsets, on_host


class AcceptedState(SlotState):
    def example(self, batch):
        rng, slots = self.rng, batch + 2
        return {
            **super().example(batch),
            "accept_tokens": rng.integers(99, size=(slots, 4)),
            "accept_num": i32(rng.integers(5, size=slots)),
            "actual_draft_token_nums": i32(rng.integers(1, 3, slots)),
            "mask_rollback": i32(np.full(slots, 9)),
            "max_draft_tokens": int(rng.integers(3)),
        }


class Update(FlagCase, AcceptedState):
    op = staticmethod(ops.speculate_update)

    def reference(self, stop_nums=None, mask_rollback=None, **arguments):
        s, batch = SimpleNamespace(**arguments), len(arguments["seq_lens_this_time"])
        for slot in np.flatnonzero(~s.is_block_step[:batch]):
            fed, count, prefill = s.seq_lens_this_time[slot], s.accept_num[slot], s.seq_lens_encoder[slot]
            decodes = not prefill and (mask_rollback is None or not s.stop_flags[slot])
            s.seq_lens_decoder[slot] += count if decodes else prefill
            s.seq_lens_encoder[slot] = 0
            if mask_rollback is not None:
                mask_rollback[slot] = (fed - count) * decodes
            if count:
                s.draft_tokens[slot, 0] = s.accept_tokens[slot, count - 1]
            if not prefill and fed > 1:
                budget, most = s.actual_draft_token_nums[slot], s.draft_tokens.shape[1] - 1
                s.actual_draft_token_nums[slot] = (
                    min(budget + 2, most) if count == budget + 1 else max(budget - 1, 1)
                )
        s.not_need_stop[0] = has_work((s.stop_flags & ~s.is_block_step)[:batch], s.stop_flags, stop_nums)

    def test_only_2_3_advances_a_slot_that_has_just_stopped(self):
        state = {
            "stop_flags": flags([1]),
            "is_block_step": flags([0]),
            "seq_lens_encoder": i32([0]),
            "seq_lens_decoder": i32([20]),
            "accept_num": i32([3]),
        }
        cached = self.check(self.example(1) | state)["seq_lens_decoder"]
        self.assertEqual(cached.tolist(), [23 if self.form == "no_rollback" else 20])


class TestUpdate(Update, PlaceCase):
    def test_worked_example_and_a_slot_that_accepted_nothing(self):
        state = {
            **dict.fromkeys(("stop_flags", "is_block_step"), flags([0, 0])),
            "seq_lens_encoder": i32([0, 0]),
            "seq_lens_decoder": i32([20, 0]),
            "seq_lens_this_time": i32([3, 0]),
            "accept_num": i32([3, 0]),
            "actual_draft_token_nums": i32([2, 2]),
            "accept_tokens": i64([[8, 3, 4, 55], [1, 1, 1, 1]]),
            "draft_tokens": i64([[9] * 4] * 2),
        }
        outcome = self.check({**self.example(2), **state})
        self.assertEqual(outcome["draft_tokens"][:, 0].tolist(), [4, 9])
        names = "seq_lens_decoder", "mask_rollback", "actual_draft_token_nums"
        self.assertEqual([outcome[name][0] for name in names], [23, 0, 3])


class TestUpdateWithoutRollback(Update, PlaceCase):
    form = "no_rollback"


class TestUpdateWithoutStopNums(Update, PlaceCase):
    form = "no_stop_nums"


class TestClearAcceptNums(OpCase, PlaceCase):
    op = staticmethod(ops.speculate_clear_accept_nums)

    @staticmethod
    def reference(accept_num, seq_lens_decoder):
        accept_num[np.flatnonzero(seq_lens_decoder == 0)] = 0

    def example(self, batch):
        lengths = i32(self.rng.integers(-1, 2, batch))
        return {"accept_num": i32(self.rng.integers(1, 5, batch + 1)), "seq_lens_decoder": lengths}


class ScheduleCache(FlagCase, AcceptedState):
    op = staticmethod(ops.speculate_schedule_cache)

    @staticmethod
    def reference(stop_nums=None, **arguments):
        s, batch = SimpleNamespace(**arguments), len(arguments["seq_lens_this_time"])
        one_step = os.environ.get("PREFILL_NODE_ONE_STEP_STOP_V1") == "1"
        for slot in np.flatnonzero(~s.stop_flags[:batch]):
            cached, table = s.seq_lens_decoder[slot], s.block_tables[slot]
            column = (cached - evicted_of(table, cached) + 2 * s.max_draft_tokens + 2) // s.block_size
            if cached < s.prompt_lens[slot] or one_step:
                s.seq_lens_encoder[slot] = 0
            elif column < len(table) and table[column] == -1:
                s.step_seq_lens_this_time[slot], s.step_seq_lens_decoder[slot] = (
                    s.seq_lens_this_time[slot],
                    cached,
                )
                s.step_draft_tokens[slot], s.accept_tokens[slot] = s.draft_tokens[slot], -1
                s.is_block_step[slot] = True
            else:
                continue
            s.stop_flags[slot] = True
            s.seq_lens_this_time[slot] = s.seq_lens_decoder[slot] = s.accept_num[slot] = 0
        s.not_need_stop[0] = has_work(s.stop_flags[:batch], s.stop_flags, stop_nums)


class TestScheduleCache(ScheduleCache, PlaceCase):
    def test_worked_example(self):
        state = {
            **dict.fromkeys(("stop_flags", "is_block_step"), flags([0, 0, 0])),
            "seq_lens_decoder": i32([59, 60, 124]),
            "block_tables": i32([[3, -1]] * 3),
            "block_size": 64,
            "max_draft_tokens": 1,
        }
        self.assertEqual(
            self.check({**self.example(3), **state})["is_block_step"].tolist(), [False, True, False]
        )

    def test_one_step_switch_is_read_on_every_call(self):
        for value in "010":
            self.set_environment(PREFILL_NODE_ONE_STEP_STOP_V1=value)
            self.check({**self.example(60), "stop_flags": flags([0] * 62)})


class TestScheduleCacheWithoutStopNums(ScheduleCache, PlaceCase):
    form = "no_stop_nums"


class TestUnifiedUpdate(OpCase, PlaceCase):
    op = staticmethod(ops.unified_update_model_status)

    @staticmethod
    def reference(**arguments):
        s = SimpleNamespace(**arguments)
        for slot, skipped in enumerate(s.stop_flags | s.is_paused):
            if skipped:
                if slot < len(s.seq_lens_this_time):
                    s.stop_flags[slot] = True
                    s.seq_lens_encoder[slot] = s.seq_lens_decoder[slot] = 0
                    s.seq_lens_this_time[slot] = s.step_output_len[slot] = 0
                continue
            run = s.step_output_ids[slot, : s.step_output_len[slot]]
            ends = np.isin(run, s.end_tokens)
            stops = ends | (s.step_idx[slot] + 1 + np.arange(len(run)) >= s.max_dec_len[slot])
            if stops.any():
                run, s.stop_flags[slot] = run[: stops.argmax() + 1], True
                run[-1] = run[-1] if ends[stops.argmax()] else s.end_tokens[0]
            column = s.prompt_lens[slot] + s.step_idx[slot]
            if column + len(run) < s.token_ids_all.shape[1]:
                s.token_ids_all[slot, column:][: len(run)] = run
            if len(run):
                s.step_input_ids[slot, 0] = run[-1]
            s.seq_lens_decoder[slot] += s.seq_lens_encoder[slot] or len(run) * (s.seq_lens_decoder[slot] > 0)
            s.seq_lens_encoder[slot], s.step_output_len[slot] = 0, len(run)
            s.step_idx[slot] += len(run)
        s.has_running_seqs[0] = not (s.stop_flags | s.is_paused).all()

    def example(self, batch):
        rng, slots = self.rng, batch + 2
        return {
            "seq_lens_encoder": i32(rng.choice([0, 0, 5], slots)),
            "seq_lens_decoder": i32(rng.integers(4, size=slots)),
            "has_running_seqs": flags([rng.integers(2)]),
            "step_input_ids": rng.integers(99, size=(slots, 4)),
            "step_output_ids": rng.integers(16, size=(slots, 4)),
            "step_output_len": i32(rng.integers(5, size=slots)),
            "stop_flags": rng.random(slots) < rng.choice([0.2, 0.2, 0.9]),
            "seq_lens_this_time": i32(rng.integers(5, size=batch)),
            "is_paused": rng.random(slots) < 0.2,
            "token_ids_all": np.full((slots, 14), -1),
            "prompt_lens": rng.integers(6, size=slots),
            "step_idx": rng.integers(8, size=slots),
            "end_tokens": i64([3, 5]),
            "max_dec_len": rng.integers(4, 20, slots),
        }

    def test_flag_on_the_cpu(self):
        for _ in range(10):
            self.check({**self.example(1), "has_running_seqs": on_host([True], bool)})

    def test_more_slots_in_the_step_than_allocated(self):
        self.assert_refused(self.example(4), "stop_flags", flags([0] * 3), "an entry for each of 4")


class TestNaiveUpdate(OpCase, PlaceCase):
    op = staticmethod(ops.naive_update_model_status)

    @staticmethod
    def reference(accept_tokens, accept_num, seq_lens_this_time, next_tokens, cu_seqlens_q_output):
        feeding = np.flatnonzero(seq_lens_this_time > 0)
        accept_tokens[feeding, 0] = next_tokens[cu_seqlens_q_output[feeding + 1] - 1]
        accept_num[: len(seq_lens_this_time)] = seq_lens_this_time[:] = seq_lens_this_time > 0

    def example(self, batch):
        rows = self.rng.integers(3, size=batch)
        return {
            "accept_tokens": np.full((batch + 1, 2), -5),
            "accept_num": i32(np.full(batch + 1, 7)),
            "seq_lens_this_time": i32(3 * rows),
            "next_tokens": self.rng.integers(99, size=rows.sum() + 1),
            "cu_seqlens_q_output": offsets(rows),
        }
