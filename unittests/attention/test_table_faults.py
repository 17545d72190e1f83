"""These tests give `append_attention` a missing block, or a position past a table."""

import contextlib
import types

import numpy as np
import paddle

import fastdeploy_ops as ops
from fastdeploy_ops._upstream.records.attention.dummy_runs import excuse_dummy_runs
from unittests.attention.served_inputs import pressed, served_batch
from unittests.support import served
from unittests.support.places import PlaceCase, assert_same_bits, cpu_only, gpu_only, i32, to_numpy


class TestTableFaults(PlaceCase):
    cards = ()

    def batch(self, counts, cached, **options):
        """The tables have 16 tokens to a block."""
        options = {"heads": 1, "group": 2, "size": 64, "block_size": 16} | options
        arguments = served_batch(self.rng, counts, cached, **options)
        del arguments["fmha_out"]
        return arguments

    def next_step(self):
        if self.on_gpu:
            paddle.device.synchronize()
        ops.gelu_tanh(self.tensor(np.zeros(1, np.float32)))

    def step(self, arguments):
        out = ops.append_attention(**self.tensors(arguments))
        self.next_step()
        return to_numpy(out)

    @contextlib.contextmanager
    def assert_fault(self, argument, slot, position, got):
        where = " or a cache writer, in an earlier call" if self.on_gpu else ""
        expected = f"expected .* for position {position} of slot {slot}, got {got}"
        with self.assertRaisesRegex(
            RuntimeError, f"^append_attention{where}: argument '{argument}': {expected}"
        ):
            yield
        self.next_step()  # It is raised once.

    def test_a_pressed_slot_needs_blocks_for_its_survivors_and_angles_for_its_position(self):
        arguments = pressed(self.batch([1], [32]), [500])
        self.step(arguments)
        with self.assert_fault("rotary_embs", 0, 532, "a table that ends before it"):
            self.step(arguments | {"rotary_embs": arguments["rotary_embs"][:, :, :532].copy()})
        arguments["block_tables"][0, 2] = -1
        with self.assert_fault("block_tables", 0, 532, "a negative entry"):
            self.step(arguments)

    def test_any_block_that_a_slot_reads_or_writes_is_checked(self):
        for _ in range(25):
            counts, cached = self.rng.choice([1, 4, 50], 3), self.rng.choice([0, 15, 16, 2500], 3)
            arguments, slot = self.batch(counts, cached), self.rng.integers(3)
            last = (counts[slot] + cached[slot] - 1) // 16
            column = self.rng.choice([0, self.rng.integers(last + 1), last])
            block = self.rng.choice([-1, -(2**31), len(arguments["key_cache"]), 2**31 - 1])
            arguments["block_tables"][slot, column] = block
            got = "a negative entry" if block < 0 else "a block that 'key_cache' does not have"
            with self.assert_fault("block_tables", slot, 16 * column, got):
                self.step(arguments)

    def test_a_quantised_cache_is_checked(self):
        arguments = self.batch([1, 1], [5, 64], size=128, block_size=64, kind="cache_int8")
        arguments["block_tables"][1, 1] = -1
        with self.assert_fault("block_tables", 1, 64, "a negative entry"):
            self.step(arguments)

    def test_a_position_past_either_table(self):
        for count, cached, position in ((1, 32, 32), (9, 28, 32), (1, 40, 40)):
            arguments = self.batch([1, count], [3, cached])
            for name, short in (
                ("block_tables", arguments["block_tables"][:, :2]),
                ("rotary_embs", served.rotary_table(32, 32)),
            ):
                with self.assert_fault(name, 1, position, "a table that ends before it"):
                    self.step(arguments | {name: short})

    def test_the_last_position_of_both_tables_is_fine(self):
        arguments = self.batch([1], [31])
        exact = {"block_tables": arguments["block_tables"][:, :2], "rotary_embs": served.rotary_table(32, 32)}
        assert_same_bits(self.step(arguments | exact), self.step(arguments))

    def test_drafts_may_pass_the_longest_context(self):
        drafts = {"speculate_decoder": True, "speculate_max_draft_token_num": 4}
        arguments = self.batch([4], [30], **drafts)
        expected = self.step(arguments)
        arguments["rotary_embs"], arguments["block_tables"][0, 2:] = served.rotary_table(32, 32), -1
        assert_same_bits(self.step(arguments)[:2], expected[:2])
        self.step(arguments | {"seq_lens_decoder": i32([36])})
        for changes, position in (
            ({"seq_lens_decoder": i32([37])}, 37),
            ({"seq_lens_encoder": i32([4])}, 32),
        ):
            with self.assert_fault("rotary_embs", 0, position, "a table"):
                self.step(arguments | changes)

    def test_blocks_that_nothing_reads_may_be_missing(self):
        # The slots decode, idle, are parked, and pad a graph's batch.
        arguments = self.batch([1, 0, 0, 1], [100, 70, 0, 9], padding=2, sliding_window=21)
        arguments["batch_id_per_token"][1] = -1
        expected, tables = self.step(arguments), arguments["block_tables"]
        tables[1:] = tables[0, :5] = tables[0, 7:] = -1
        assert_same_bits(self.step(arguments)[0], expected[0])
        with self.assert_fault("block_tables", 0, 79, "a negative entry"):
            self.step(arguments | {"sliding_window": 22})

    def test_a_dummy_run_is_excused_and_nothing_later(self):
        arguments = self.batch([20, 20], [0, 0])
        arguments["block_tables"][1] += len(arguments["key_cache"]) + 1

        class GPUModelRunner:
            def _dummy_run(runner, steps):
                return [ops.append_attention(**self.tensors(arguments)).shape for _ in range(steps)]

        excuse_dummy_runs(types.SimpleNamespace(GPUModelRunner=GPUModelRunner))
        for _ in range(2):
            self.assertEqual(GPUModelRunner()._dummy_run(steps=2), [[40, 128]] * 2)
            self.next_step()
        arguments["block_tables"][1, 0] = 0
        with self.assert_fault("block_tables", 1, 16, "a block that"):
            self.step(arguments)

    @cpu_only
    def test_nothing_is_written(self):
        arguments = self.batch([1, 1], [3, 16])
        arguments["block_tables"][1, 1] = -1
        tensors = self.tensors(arguments)
        with self.assert_fault("block_tables", 1, 16, "a negative entry"):
            ops.append_attention(**tensors)
        assert_same_bits(to_numpy(tensors["key_cache"]), arguments["key_cache"])

    @gpu_only
    def test_a_replay_reports_to_the_next_op(self):
        arguments = self.batch([1, 1], [3, 16])
        tensors = self.tensors(arguments)
        with self.capture() as graph:
            out = ops.append_attention(**tensors)
        graph.replay()
        self.next_step()
        expected = to_numpy(out)
        arguments["block_tables"][1, 1] = -1
        tensors["block_tables"].copy_(self.tensor(arguments["block_tables"]), True)
        graph.replay()
        with self.assert_fault("block_tables", 1, 16, "a negative entry"):
            self.next_step()
        assert_same_bits(to_numpy(out)[0], expected[0])
