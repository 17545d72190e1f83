"""These tests run shadow mode, against the fake FastDeploy."""

import os
from functools import partial
from pathlib import Path

import numpy as np
import paddle
from paddle.utils.cpp_extension import load_op_meta_info_and_register_op

import fastdeploy_ops as ops
from fastdeploy_ops._drop_in.report import report
from fastdeploy_ops._upstream.calls import run_on_copies
from fastdeploy_ops._upstream.differences import difference
from fastdeploy_ops._upstream.record import Disagreement
from fastdeploy_ops._upstream.records import RECORDS
from unittests.drop_in.fake_case import SLOTS, SamplerCase
from unittests.support.places import BFLOAT16, f32, flags, gpu_only, i32, i64, offsets
from unittests.support.references import example_of


class TestShadow(SamplerCase):
    def counts(self, name):
        return [ops.shadow_report()[name][count] for count in ("calls", "mismatches", "skipped")]

    def renormalize(self, top_k, dtype="float32"):
        return self.gpu.top_k_renorm_probs(
            self.tensor(np.array([[0.1, 0.4, 0]], dtype)), self.tensor(i64([top_k]))
        )

    def start_with_faults(self, **settings):
        """A row that nothing is cut from keeps its sum, as upstream. With top-k 1 it is all zeros."""
        self.install("2.5", "shadow", **settings)
        self.change(
            "top_k_renorm_probs", lambda _, probs, k: self.tensor(probs.numpy() * (k.numpy()[0] != 1))
        )
        self.run_hook()

    def test_only_the_documented_difference_is_called_so(self):
        self.start_with_faults()
        self.assertEqual(self.renormalize(2).numpy()[0, 1], np.float32(0.4))
        self.assertIn(
            "divided by its sum", ops.shadow_report()["top_k_renorm_probs"]["documented_difference"]
        )
        for top_k in (1, 1, 2):
            self.renormalize(top_k)
        self.renormalize(0, "float64")
        entry = ops.shadow_report()["top_k_renorm_probs"]
        self.assertEqual(
            (entry["documented_difference"], [kind["count"] for kind in entry["kinds"].values()]),
            ("", [2, 2, 1]),
        )
        patterns = (
            r"\(documented difference: a row.* at 2 of 3 places",
            r"\(not documented\).*0.0, and ours 1.0",
            "ours raised ValueError",
        )
        for line, pattern in zip(self.lines_with("differs"), patterns, strict=True):
            self.assertRegex(line, pattern)
        report.log()
        self.assertIn("top_k_renorm_probs 5 calls, 5 mismatches, 2 in", self.logged[-1])

    def test_each_documented_difference_is_told_from_any_other(self):
        def example(op, batch=4):
            return example_of(op, self.rng, batch)

        stops = example("set_stop_value_multi_ends", 2) | {
            "topk_ids": i64([6, 6]),
            "stop_flags": flags([0, 0]),
            "pre_ids": i64([[8, 8], [8, 9]]),
            "step_idx": i64([2, 2]),
            "stop_seqs": i64([[[8, 9]]] * 2),
            "stop_seqs_len": i32([[2]] * 2),
        }
        candidates = example("top_p_candidates", 1)
        candidates |= {"probs": f32([[0.4, 0.4, 0.2]]), "top_p": f32([0.3]), "candidates_len": 2}
        update = example("speculate_update") | {"accept_num": i32([0] * 6)}
        rows = example("eagle_get_self_hidden_states", 2) | {
            "last_seq_lens_this_time": i32([0, 1]),
            "seq_lens_this_time": i32([1, 1]),
            "step_idx": i64([5, 5]),
        }
        paddle.set_device(self.device())
        for op, arguments, changes in (
            (
                "set_stop_value_multi_ends",
                stops,
                {"topk_ids": (1, 6), "next_tokens": (1, 6), "stop_flags": (1, False)},
            ),
            ("top_p_candidates", candidates, {"verify_tokens": ((0, 0), 1)}),
            ("speculate_update", update, {"draft_tokens": ((1, 0), 12345)}),
            ("eagle_get_self_hidden_states", rows, {"out": (0, 0)}),
        ):
            record, call = RECORDS[op], self.tensors(arguments)
            ours = run_on_copies(form := record.form(""), call)
            theirs = {name: array.copy() for name, array in ours.items()}
            for name, (index, value) in changes.items():
                theirs[name][index] = value
            self.assertTrue(record.known_difference(Disagreement(form, call, theirs, ours)), op)
            theirs[next(iter(changes))][:] = 2 if op == "top_p_candidates" else 0
            self.assertFalse(record.known_difference(Disagreement(form, call, theirs, ours)), op)

    def test_the_first_row_of_bad_tokens_for_all(self):
        self.install("2.3", "shadow", EXCLUDE="Sampler")
        self.change(
            "get_token_penalty_multi_scores", lambda op, *given: op(*given[:8], given[8][:1], *given[9:])
        )
        self.make(bad_tokens=np.arange(SLOTS)[:, None])
        self.sample(self.logits())
        self.assertIn(
            "own row", ops.shadow_report()["get_token_penalty_multi_scores"]["documented_difference"]
        )

    def test_one_call_in_three(self):
        self.start_with_faults(SHADOW_EVERY="3")
        for _ in range(7):
            self.renormalize(1)
        self.assertEqual(self.counts("top_k_renorm_probs"), [3, 3, 4])

    def test_a_failing_call_can_be_replayed(self):
        self.start_with_faults(SHADOW_DUMP=str(self.folder / "calls"))
        for _ in range(2):
            self.renormalize(1)
        [path] = (self.folder / "calls").iterdir()
        self.assertIn(str(path), self.lines_with("differs")[0])
        self.assertIn("at 1 of 3 places", self.python("-m", "fastdeploy_ops", "replay", path, status=1))

    def test_last_bits_are_no_mismatch(self):
        for dtype in (np.dtype("float32"), np.dtype("float16"), BFLOAT16):
            numbers = np.array([1.5, np.nan, np.inf], dtype)
            bits = numbers.view(f"u{dtype.itemsize}")
            near, far = ((bits + np.array([step, 0, 0], bits.dtype)).view(dtype) for step in (1, 1000))
            compare = partial(difference, self.tensor(numbers).numpy())
            self.assertEqual(
                [bool(compare(self.tensor(other).numpy())) for other in (near, far)], [False, True]
            )

    @gpu_only
    def test_a_graph_gets_their_op_alone(self):
        self.install("2.3", "shadow")
        self.change("speculate_clear_accept_nums", lambda _, *given: ops.speculate_clear_accept_nums(*given))
        self.run_hook()
        arguments = self.tensor(i32([2, 3])), self.tensor(i32([0, 1]))
        with self.capture() as graph:
            self.gpu.speculate_clear_accept_nums(*arguments)
        graph.replay()
        self.assertEqual(
            (self.counts("speculate_clear_accept_nums"), arguments[0].numpy().tolist()), ([0, 0, 1], [0, 3])
        )

    @gpu_only
    def test_beside_fastdeploys_own_kernels(self):
        if not (path := os.environ.get("FASTDEPLOY_OPS_TEST_UPSTREAM")):
            self.skipTest("FASTDEPLOY_OPS_TEST_UPSTREAM names no library with FastDeploy's logits ops")
        registered = load_op_meta_info_and_register_op(str(Path(path).resolve()))
        self.install("2.3", "shadow")
        for name in ("speculate_get_logits", "speculate_insert_first_token", "speculate_get_target_logits"):
            [theirs] = (op for op in registered if op.endswith(name))
            self.change(name, lambda _, *given, op=theirs: paddle.base.core.eager._run_custom_op(op, *given))
        self.run_hook()

        def rows(count):
            return self.tensor(self.rng.standard_normal((count, 4096), np.float32))

        for batch in (1, 7, 64, 300):
            is_prefill, drafts = self.rng.random(batch) < 0.3, self.rng.integers(1, 4, batch)
            this_time, encoder = (
                self.tensor(i32(np.where(is_prefill, 9, drafts))),
                self.tensor(i32(9 * is_prefill)),
            )
            given, wanted = np.where(is_prefill, 1, drafts), np.where(is_prefill, 2, drafts)
            counts = [self.tensor(i32([0] * size)) for size in (batch, batch, batch + 1, batch + 1)]
            self.gpu.speculate_get_logits(
                rows(wanted.sum()), *counts, rows(given.sum()), rows(batch), this_time, encoder
            )
            tokens = (
                self.tensor(self.rng.integers(99, size=size))
                for size in (wanted.sum(), (batch, 4), given.sum())
            )
            self.gpu.speculate_insert_first_token(*tokens, *counts[2:], this_time, encoder)
            accepted = self.rng.integers(1, given + 1)
            starts = map(self.tensor, (offsets(accepted), offsets(given)))
            self.gpu.speculate_get_target_logits(
                rows(accepted.sum()),
                rows(given.sum()),
                *starts,
                this_time,
                encoder,
                self.tensor(i32(accepted)),
            )
        self.assertEqual(
            [self.counts(name) for name in ops.shadow_report()], [[4, 0, 0]] * 3, ops.shadow_report()
        )
