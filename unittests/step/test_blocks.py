from types import SimpleNamespace

import numpy as np

import fastdeploy_ops as ops
from unittests.support.op_case import OpCase
from unittests.support.places import PlaceCase, flags, i32, i64


class Pool:
    """This is the block pool of the device scheduler, over the op's arguments."""

    def __init__(self, state):
        self.state = state

    @property
    def free(self):
        return self.state.free_list_len[0]

    def held(self, slot):
        return self.state.block_tables[slot, self.state.encoder_block_lens[slot] :][
            : self.state.used_list_len[slot]
        ]

    def release(self, slot):
        held = self.held(slot)
        self.state.free_list[self.free :][: len(held)] = held
        self.state.free_list_len += len(held)
        held[:] = -1

    def pop(self):
        self.state.free_list_len -= 1
        return self.state.free_list[self.free]

    def lacks(self, slot, column):
        return column < self.state.block_tables.shape[1] and self.state.block_tables[slot, column] == -1


def draw_pool(rng, holds_blocks, columns):
    """Return tables, the host's and the pool's columns in each, and the free stack with its length."""
    slots = len(holds_blocks)
    host, used = rng.integers(1, 3, slots), rng.integers(0, 4, slots)
    free = int(rng.choice([0, 1, slots // 4, 3 * slots]))
    blocks = iter(rng.permutation(free + used.sum()) + 1000)
    tables = np.full((slots, columns), -1, np.int32)
    for slot in range(slots):
        owned = [next(blocks) for _ in range(used[slot] * holds_blocks[slot])]
        tables[slot, : host[slot] + len(owned)] = [*range(host[slot]), *owned]
    stack = [next(blocks) for _ in range(free)] + [-7] * (used.sum() + 2)
    return {
        "block_tables": tables,
        "encoder_block_lens": i32(host),
        "used_list_len": i32(used),
        "free_list": i32(stack),
        "free_list_len": i32([free]),
    }


class TestStepPaddle(OpCase, PlaceCase):
    op = staticmethod(ops.step_paddle)

    @staticmethod
    def reference(**arguments):
        s = SimpleNamespace(**arguments)
        pool, slots, most = Pool(s), range(len(s.seq_lens_this_time)), s.input_ids.shape[1] // s.block_size
        requests = []
        for slot in slots:
            if s.stop_flags[slot] and not s.is_block_step[slot]:
                s.first_token_ids[slot] = -1
                if s.used_list_len[slot]:
                    pool.release(slot)
                    s.encoder_block_lens[slot] = s.used_list_len[slot] = 0
            elif s.seq_lens_this_time[slot] and pool.lacks(slot, s.seq_lens_decoder[slot] // s.block_size):
                requests.append(slot)

        while len(requests) > pool.free:
            held = np.where(s.is_block_step, 0, s.used_list_len)[: len(slots)]
            preferred = np.where(held == most, 0, held)
            victim = preferred.argmax() if preferred.any() else held.argmax() if held.any() else requests[-1]
            pool.release(victim)
            s.step_block_list[s.step_lens[0]] = victim
            s.step_lens += 1
            s.stop_flags[victim] = s.is_block_step[victim] = True
            s.seq_lens_this_time[victim] = s.seq_lens_decoder[victim] = 0
            requests = [slot for slot in requests if slot != victim]

        for slot in requests:
            s.block_tables[slot, s.seq_lens_decoder[slot] // s.block_size] = pool.pop()
            s.used_list_len[slot] += 1

        for resumed, slot in enumerate(s.step_block_list[: s.step_lens[0]][::-1].copy()):
            needed = min(s.used_list_len[slot] + 1, most - s.encoder_block_lens[slot])
            if needed > pool.free:
                break
            s.step_lens -= 1
            s.step_block_list[s.step_lens[0]], s.recover_block_list[resumed], s.used_list_len[slot] = (
                -1,
                slot,
                needed,
            )
            pool.held(slot)[:] = [pool.pop() for _ in range(needed)]
            prompt, generated = s.ori_seq_lens_encoder[slot], s.step_idx[slot]
            row = s.input_ids[slot]
            tokens = [
                s.first_token_ids[slot],
                *row[1:prompt],
                *s.pre_ids[slot, 1:generated],
                s.next_tokens[slot],
            ]
            tokens = tokens[: len(row)]
            row[: len(tokens)] = tokens
            s.seq_lens_this_time[slot] = s.seq_lens_encoder[slot] = len(tokens)
            s.stop_flags[slot] = s.is_block_step[slot] = False

    def example(self, batch, width=24):
        rng, slots = self.rng, batch + 1
        stop = rng.random(slots) < 0.4
        parked = stop & (rng.random(slots) < 0.5) & (np.arange(slots) < batch)
        pool = draw_pool(rng, ~parked, width // 4)
        filled = 4 * (pool["encoder_block_lens"] + pool["used_list_len"]) - rng.integers(2, size=slots)
        stack = rng.permutation(np.flatnonzero(parked))
        return {
            **pool,
            "stop_flags": stop,
            "seq_lens_this_time": i32(~stop[:batch]),
            "ori_seq_lens_encoder": i32(rng.integers(1, 5, slots)),
            "seq_lens_encoder": i32([0] * slots),
            "seq_lens_decoder": i32(filled * ~stop),
            "is_block_step": parked,
            "step_block_list": i32([*stack, *[-1] * (slots - len(stack))]),
            "step_lens": i32([len(stack)]),
            "recover_block_list": i32([-1] * slots),
            "recover_lens": i32([0]),
            "need_block_list": i32([-1] * slots),
            "need_block_len": i32([0]),
            "input_ids": rng.integers(99, size=(slots, width)),
            "pre_ids": rng.integers(100, 199, (slots, width)),
            "step_idx": rng.integers(1, width - 4, slots),
            "next_tokens": rng.integers(200, 299, slots),
            "first_token_ids": rng.integers(300, 399, slots),
            "block_size": 4,
            "encoder_decoder_block_num": 0,
        }

    def running(self, tables, host, used, decoder, free=(), width=32):
        batch = len(tables)
        return {
            **self.example(batch, width),
            "block_tables": i32([[*table, *[-1] * (width // 4 - len(table))] for table in tables]),
            "encoder_block_lens": i32(host),
            "used_list_len": i32(used),
            "free_list": i32([*free, *[-7] * 12]),
            "free_list_len": i32([len(free)]),
            "stop_flags": flags([0] * batch),
            "is_block_step": flags([0] * batch),
            "seq_lens_this_time": i32([1] * batch),
            "seq_lens_decoder": i32(decoder),
            "step_block_list": i32([-1] * batch),
            "step_lens": i32([0]),
        }

    def parked(self, arguments, stack):
        arguments["stop_flags"][stack] = arguments["is_block_step"][stack] = True
        arguments["seq_lens_this_time"][stack] = 0
        arguments["step_block_list"][: len(stack)], arguments["step_lens"][0] = stack, len(stack)
        return arguments

    def test_worked_example(self):
        arguments = self.running([[0, 10, 11], [1, 12]], host=[1, 1], used=[2, 1], decoder=[10, 8])
        arguments |= {"ori_seq_lens_encoder": i32([3, 3]), "step_idx": i64([8, 6])}
        arguments |= self.check(arguments)
        self.assertEqual(arguments["block_tables"][:, :3].tolist(), [[0, -1, -1], [1, 12, 11]])
        arguments["stop_flags"][1] = True
        outcome = self.check(arguments)
        self.assertEqual(outcome["block_tables"][0, :5].tolist(), [0, 11, 12, 10, -1])
        self.assertEqual(outcome["seq_lens_this_time"][0], 11)

    def test_requests_without_a_victim_are_parked(self):
        outcome = self.check(self.running([[0], [1], [2]], [1] * 3, [0] * 3, [4] * 3, free=[9]))
        self.assertEqual(outcome["is_block_step"].tolist(), [False, True, True])
        self.assertEqual(outcome["block_tables"][0, 1], 9)

    def test_full_slot_is_evicted_last(self):
        outcome = self.check(
            self.running([[5, 6, 7, 8, 9, 10, 11, 12], [0, 13], [1]], [0, 1, 1], [8, 1, 0], [30, 5, 4])
        )
        self.assertEqual(outcome["is_block_step"].tolist(), [False, True, False])

    def test_each_resumed_slot_uses_its_own_host_columns(self):
        arguments = self.running([[0] * 6, [1]], [6, 1], [2, 4], [0, 0], free=range(20, 30))
        self.assertEqual(self.check(self.parked(arguments, [1, 0]))["used_list_len"].tolist(), [2, 5])

    def test_many_slots_resume_at_once(self):
        arguments = self.running([[0]] * 600, [1] * 600, [1] * 600, [0] * 600, free=range(1200))
        self.assertFalse(self.check(self.parked(arguments, np.arange(600)))["stop_flags"].any())

    def test_long_history_resumes(self):
        arguments = self.running([[0], [1]], [1, 1], [900, 0], [0, 1], free=range(1000), width=4096)
        self.check({**self.parked(arguments, [0]), "step_idx": i64([3600, 1])})

    def test_restart_and_column_stay_within_the_rows(self):
        arguments = self.running([[0], list(range(8))], [1, 8], [1, 0], [0, 32], free=[8, 9, 10])
        arguments |= {"ori_seq_lens_encoder": i32([9, 9]), "step_idx": i64([30, 1])}
        self.assertEqual(self.check(self.parked(arguments, [0]))["seq_lens_this_time"].tolist(), [32, 1])
