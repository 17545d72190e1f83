import os
from types import SimpleNamespace

import numpy as np

import fastdeploy_ops as ops
from unittests.step.test_scheduling import FlagCase
from unittests.support.op_case import OpCase
from unittests.support.places import PlaceCase, flags, i32, i64, on_host
from unittests.support.row_maps import first_row, row_map, rows_per_slot


def put(row, first, tokens):
    for column, token in enumerate(tokens, first):
        if 0 <= column < len(row):
            row[column] = token


def draft_state(rng, batch):
    slots = batch + 1
    return {
        "draft_tokens": rng.integers(99, size=(slots, 3)),
        "pre_ids": np.full((slots, 9), -1),
        "stop_flags": rng.random(slots) < rng.choice([0.2, 0.2, 1]),
        "seq_lens_this_time": i32(rng.integers(5, size=batch)),
        "seq_lens_encoder": i32(rng.choice([0, 0, 0, 2, 6, 7], slots)),
        "seq_lens_decoder": i32(rng.integers(9, size=slots)),
        "step_idx": rng.integers(11, size=slots),
        "not_need_stop": on_host([rng.integers(2)], bool),
        "max_dec_len": rng.integers(5, 20, slots),
        "base_model_draft_tokens": rng.integers(99, size=(slots, 4)),
    }


class Preprocess(FlagCase, OpCase):
    op = staticmethod(ops.draft_model_preprocess)

    def reference(self, **arguments):
        s, slots = SimpleNamespace(**arguments), range(len(arguments["seq_lens_this_time"]))
        for slot in slots:
            s.stop_flags[slot] = not self.follow(s, slot)
            if s.stop_flags[slot]:
                s.seq_lens_this_time[slot] = s.seq_lens_encoder[slot] = s.seq_lens_decoder[slot] = 0
        s.not_need_stop[0] = not s.stop_flags[slots].all()

    @staticmethod
    def feed(s, slot, target_step):
        count = s.seq_lens_this_time[slot] = s.accept_num[slot]
        put(s.draft_tokens[slot], 0, s.accept_tokens[slot, :count])
        put(s.pre_ids[slot], target_step - count, s.accept_tokens[slot, :count])

    def follow(self, s, slot):
        """Return whether the slot is active."""
        if not s.splitwise_prefill:
            s.base_model_draft_tokens[slot, 1:] = -1
            if s.base_model_stop_flags[slot] and s.base_model_is_block_step[slot]:
                (s.is_block_step if s.kvcache_scheduler_v1 else s.batch_drop)[slot] = True
            if s.base_model_stop_flags[slot] or s.batch_drop[slot]:
                return False
        if s.seq_lens_encoder[slot] > 0:
            s.seq_lens_this_time[slot] = s.seq_lens_encoder[slot] + (not s.truncate_first_token)
            put(s.input_ids[slot], s.seq_lens_this_time[slot] - 1, s.accept_tokens[slot, :1])
            if not s.splitwise_prefill:
                s.pre_ids[slot, 0] = s.accept_tokens[slot, 0]
            return True
        if s.splitwise_prefill:
            return False
        back = s.num_model_step - 1
        if s.stop_flags[slot]:
            s.seq_lens_decoder[slot], s.step_idx[slot] = (
                s.base_model_seq_lens_decoder[slot],
                s.base_model_step_idx[slot],
            )
            back = s.base_model_seq_lens_this_time[slot:][:1].sum()
        elif self.form == "recompute":
            back, s.recompute_token_num[slot] = s.recompute_token_num[slot], back
            s.mask_rollback[slot] += back
        s.seq_lens_decoder[slot] -= back
        s.step_idx[slot] -= back
        self.feed(s, slot, s.base_model_step_idx[slot])
        if s.kvcache_scheduler_v1:
            s.is_block_step[slot] &= s.base_model_is_block_step[slot]
        return True

    def test_the_target_may_have_fewer_slots(self):
        arguments = self.example(40)
        self.check(
            arguments | {"base_model_seq_lens_this_time": arguments["base_model_seq_lens_this_time"][:3]}
        )

    def example(self, batch):
        rng, slots = self.rng, batch + 1
        counts = (
            "mask_rollback",
            "recompute_token_num",
            "base_model_seq_lens_this_time",
            "base_model_seq_lens_encoder",
        )
        marks = "is_block_step", "batch_drop", "base_model_stop_flags", "base_model_is_block_step"
        arguments = {
            **draft_state(rng, batch),
            **{name: i32(rng.integers(4, size=slots)) for name in counts},
            **{name: rng.random(slots) < 0.25 for name in marks},
            "input_ids": rng.integers(99, size=(slots, 6)),
            "accept_tokens": rng.integers(100, 200, (slots, 4)),
            "accept_num": i32(rng.choice([0, 1, 2, 3, 4, 14], slots)),
            "base_model_seq_lens_decoder": i32(rng.integers(30, size=slots)),
            "base_model_step_idx": rng.integers(12, size=slots),
            "num_model_step": int(rng.integers(1, 4)),
            "truncate_first_token": bool(rng.integers(2)),
            **dict.fromkeys(("splitwise_prefill", "is_splitwise_prefill"), bool(rng.random() < 0.25)),
            "kvcache_scheduler_v1": bool(rng.integers(2)),
        }
        return {name.replace("base_", "target_"): value for name, value in arguments.items()} | arguments


class TestPreprocess(Preprocess, PlaceCase):
    def test_worked_example(self):
        state = {
            **dict.fromkeys(("stop_flags", "batch_drop"), flags([0, 0, 0])),
            "base_model_stop_flags": flags([0, 0, 1]),
            "seq_lens_encoder": i32([4, 0, 0]),
            "seq_lens_decoder": i32([0, 21, 9]),
            "step_idx": i64([0, 7, 3]),
            "input_ids": i64([[11, 12, 13, 0]] * 3),
            "accept_tokens": i64([[50, 0], [60, 61], [0, 0]]),
            "accept_num": i32([1, 2, 0]),
            "base_model_step_idx": i64([1, 8, 3]),
            "num_model_step": 2,
            "truncate_first_token": True,
            "splitwise_prefill": False,
            "kvcache_scheduler_v1": 1,
        }
        outcome = self.check({**self.example(3), **state})
        self.assertEqual(outcome["input_ids"][0].tolist(), [11, 12, 13, 50])
        self.assertEqual(outcome["pre_ids"][1, 6:8].tolist(), [60, 61])
        names = "seq_lens_this_time", "seq_lens_decoder", "step_idx"
        self.assertEqual([outcome[name].tolist() for name in names], [[4, 2, 0], [0, 20, 0], [0, 6, 3]])


class TestPreprocessWithRecompute(Preprocess, PlaceCase):
    form = "recompute"


class TestPreprocessFromTarget(Preprocess, PlaceCase):
    form = "from_target"

    def follow(self, s, slot):
        s.target_model_draft_tokens[slot, 1:], step = -1, s.target_model_step_idx[slot]
        is_spent = not s.is_splitwise_prefill and step + s.num_model_step >= s.max_dec_len[slot]
        if s.target_model_stop_flags[slot] or is_spent:
            s.step_idx[slot] = 0
            return False
        if s.seq_lens_encoder[slot] > 0:
            s.pre_ids[slot, 0], s.step_idx[slot] = s.accept_tokens[slot, 0], step - 1
            s.seq_lens_this_time[slot] = s.seq_lens_encoder[slot]
            put(s.input_ids[slot], s.seq_lens_encoder[slot] - 1, s.accept_tokens[slot, :1])
        else:
            s.seq_lens_decoder[slot] = s.target_model_seq_lens_decoder[slot] - s.accept_num[slot]
            s.step_idx[slot] = step - s.accept_num[slot]
            self.feed(s, slot, step)
        return True


class Update(FlagCase, OpCase):
    op = staticmethod(ops.draft_model_update)

    @staticmethod
    def decodes(s, slot):
        return s.seq_lens_decoder[slot] > 0 and s.seq_lens_encoder[slot] == 0

    def advance(self, s, slot, token):
        decodes, fed = self.decodes(s, slot), s.seq_lens_this_time[slot]
        s.seq_lens_decoder[slot] += fed if decodes else s.seq_lens_encoder[slot]
        s.step_idx[slot] += fed if decodes else 1
        put(s.pre_ids[slot], s.step_idx[slot] if decodes else 1, [token])
        s.draft_tokens[slot, 0], s.seq_lens_encoder[slot], s.seq_lens_this_time[slot] = token, 0, 1

    @staticmethod
    def guess(s, slot, token):
        put(s.base_model_draft_tokens[slot], s.substep + 1, [token])

    @staticmethod
    def stop(s, slot):
        s.stop_flags[slot], s.seq_lens_this_time[slot], s.seq_lens_encoder[slot] = True, 0, 0

    def guess_nothing(self, s, slot):
        s.draft_tokens[slot, 0] = -1
        self.guess(s, slot, -1)
        self.stop(s, slot)

    def example(self, batch):
        state = draft_state(self.rng, batch)
        rows = rows_per_slot(state["seq_lens_this_time"], state["seq_lens_encoder"])
        samples = self.rng.integers(12, size=rows.sum())
        ends = {"end_ids": i64([2, 5]), "substep": int(self.rng.integers(4))}
        return {**state, **row_map(rows), **ends, "inter_next_tokens": samples}


class StoppingUpdate(Update):
    def reference(self, **arguments):
        s = SimpleNamespace(**arguments)
        samples = s.inter_next_tokens.ravel()
        for slot, fed in enumerate(s.seq_lens_this_time.tolist()):
            slot_samples = samples[first_row(s, slot) :][: fed if self.decodes(s, slot) else 1]
            if s.stop_flags[slot] or not len(slot_samples):
                self.guess_nothing(s, slot)
                continue
            self.advance(s, slot, slot_samples[-1])
            self.guess(s, slot, slot_samples[-1])
            if slot_samples[-1] in s.end_ids or os.environ.get("PREFILL_NODE_ONE_STEP_STOP") == "1":
                self.stop(s, slot)
            elif s.step_idx[slot] >= s.max_dec_len[slot]:
                self.guess(s, slot, s.end_ids[0])
                put(s.draft_tokens[slot], fed - 1, s.end_ids[:1])
                self.stop(s, slot)
        s.not_need_stop[0] = s.seq_lens_this_time.any()


class TestUpdateWithFirstRows(StoppingUpdate, PlaceCase):
    form = "first_rows"

    def test_worked_example(self):
        state = {
            "inter_next_tokens": i64([30, 31, 32]),
            "cu_seqlens_q_output": i32([0, 2, 3]),
            "stop_flags": flags([0, 0]),
            "seq_lens_this_time": i32([2, 1]),
            "seq_lens_encoder": i32([0, 0]),
            "seq_lens_decoder": i32([5, 5]),
            "max_dec_len": i64([99, 99]),
            "substep": 0,
        }
        self.assertEqual(
            self.check(self.example(2) | state)["base_model_draft_tokens"][:2, 1].tolist(), [31, 32]
        )


class TestUpdate(StoppingUpdate, PlaceCase):
    def test_worked_example(self):
        state = {
            "inter_next_tokens": i64([[70], [71], [2]]),
            "output_cum_offsets": i32([0, 99, 197]),
            "stop_flags": flags([0, 0, 1]),
            "seq_lens_this_time": i32([4, 2, 0]),
            "seq_lens_encoder": i32([4, 0, 0]),
            "seq_lens_decoder": i32([0, 20, 0]),
            "step_idx": i64([0, 6, 3]),
            "max_seq_len": 100,
            "substep": 0,
        }
        outcome = self.check({**self.example(3), **state})
        self.assertEqual(outcome["base_model_draft_tokens"][:3, 1].tolist(), [70, 2, -1])
        names = "seq_lens_this_time", "seq_lens_decoder", "step_idx"
        self.assertEqual([outcome[name].tolist() for name in names], [[1, 0, 0], [4, 22, 0], [1, 8, 3]])

    def test_samples_of_any_shape_are_read_flat(self):
        arguments = self.example(5)
        for shape in ((24,), (24, 1), (6, 4), (2, 3, 4)):
            self.check({**arguments, "inter_next_tokens": np.arange(24).reshape(shape)})

    def test_one_step_switch_is_read_on_every_call(self):
        for value in "010":
            self.set_environment(PREFILL_NODE_ONE_STEP_STOP=value)
            self.check({**self.example(60), "stop_flags": flags([0] * 61)})


class TestUpdateThatNeverStops(Update, PlaceCase):
    form = "never_stops"

    def reference(self, **arguments):
        s = SimpleNamespace(**arguments)
        feeding = np.flatnonzero(s.seq_lens_this_time)
        s.not_need_stop[0] = s.stop_flags[feeding].sum() < len(s.seq_lens_this_time)
        for slot, token in zip(feeding, s.inter_next_tokens, strict=False):
            has_room = s.step_idx[slot] < s.max_dec_len[slot] - 1
            if s.stop_flags[slot]:
                self.guess_nothing(s, slot)
                continue
            if self.decodes(s, slot) and not has_room:
                self.guess(s, slot, -1)
            elif self.decodes(s, slot) or s.seq_lens_encoder[slot]:
                self.advance(s, slot, token)
                if has_room:
                    self.guess(s, slot, token)
            s.seq_lens_this_time[slot] = 1


class TestSetValueByFlags(OpCase, PlaceCase):
    op = staticmethod(ops.draft_model_set_value_by_flags)

    @staticmethod
    def reference(draft_tokens, pre_ids_all, stop_flags, seq_lens_this_time, step_idx, **_):
        for slot, fed in enumerate(seq_lens_this_time):
            if fed and not stop_flags[slot]:
                count = fed if step_idx[slot] >= 2 else step_idx[slot]
                put(pre_ids_all[slot], step_idx[slot] - count + 1, draft_tokens[slot, :count])
                seq_lens_this_time[slot] = 1

    def example(self, batch):
        state = draft_state(self.rng, batch)
        return {**state, "pre_ids_all": state["pre_ids"]}


class TestDraftModelPostprocess(OpCase, PlaceCase):
    op = staticmethod(ops.draft_model_postprocess)

    @staticmethod
    def reference(
        base_model_draft_tokens,
        base_model_seq_lens_this_time,
        base_model_seq_lens_encoder,
        base_model_stop_flags,
    ):
        for slot in range(len(base_model_seq_lens_this_time)):
            if base_model_stop_flags[slot]:
                base_model_seq_lens_this_time[slot] = 0
            elif base_model_seq_lens_encoder[slot] == 0:
                base_model_seq_lens_this_time[slot] = np.count_nonzero(base_model_draft_tokens[slot] + 1)

    def example(self, batch, width=None):
        width = self.rng.choice([2, 4, 33, 200]) if width is None else width
        return {
            "base_model_draft_tokens": self.rng.integers(-2, 2, (batch + 1, width)),
            "base_model_seq_lens_this_time": i32(self.rng.integers(0, 9, batch)),
            "base_model_seq_lens_encoder": i32(self.rng.choice([0, 0, 0, 7, -1], batch + 1)),
            "base_model_stop_flags": self.rng.random(batch + 1) < 0.3,
        }

    def test_worked_example(self):
        outcome = self.check(
            {
                "base_model_draft_tokens": i64([[5, -1, 0, -1]] * 4),
                "base_model_seq_lens_this_time": i32([9, 9, 9, 9]),
                "base_model_seq_lens_encoder": i32([0, 9, 0, 9]),
                "base_model_stop_flags": np.array([False, False, True, True]),
            }
        )
        self.assertEqual(outcome["base_model_seq_lens_this_time"].tolist(), [2, 9, 0, 0])

    def test_row_widths(self):
        for width in (0, 1, 128, 129, 513, 9191, 100_000):
            with self.subTest(width=width):
                self.check(self.example(10, width))
