"""These tests run `replay` on the dumps that version 0.1.0 could save, and on damaged files."""

import json
import tarfile
import tempfile
import unittest
from pathlib import Path

import numpy as np

from fastdeploy_ops._drop_in.dumps import replay
from fastdeploy_ops._drop_in.report import log
from fastdeploy_ops._library import declarations
from unittests.support.processes import ROOT

# The forms whose meaning has changed or is gone: the tensors that differ, and in which of their dumps.
DIFFERENCES = {
    # FastDeploy 2.3 has its maxima in another order.
    "get_block_shape_and_split_kv_block__step_tokens": ("max_len_tensor_cpu", "0"),
    # These calls ask for padded drafts.
    "hybrid_mtp_ngram__padded": ("draft_tokens seq_lens_this_time", "12"),
    # These calls ask for scales that are powers of two.
    "masked_per_token_quant__ue8m0": ("scales", "03"),
    # Guesses now end before a negative token, of which these histories are full.
    "ngram_match__one_buffer": ("draft_tokens seq_lens_this_time", "0123"),
    "ngram_match__padded": ("draft_tokens seq_lens_this_time", "0123"),
    "ngram_match__token_ids_all": ("draft_tokens seq_lens_this_time", "0"),
    # An idle slot now reports -1.
    "set_stop_value_multi_ends": ("next_tokens topk_ids", "0"),
    "set_stop_value_multi_ends__min_tokens": ("next_tokens topk_ids", "0"),
    # This call has a slot at step 0.
    "set_value_by_flags_and_idx__step_zero": ("pre_ids_all", "1"),
    # These calls have stopped slots.
    "speculate_update__empties_stopped": ("seq_lens_decoder", "12"),
    "speculate_update__no_rollback": ("seq_lens_decoder", "0"),
    "speculate_update_v3__empties_stopped": ("seq_lens_decoder", "12"),
    # Choices of -1 now get blocks too.
    "tritonmoe_preprocess__later_lengths": ("expert_ids num_tokens_post_pad sorted_ids", "0"),
    "tritonmoe_preprocess_func__later_lengths": ("expert_ids num_tokens_post_pad sorted_ids", "0"),
}


class TestStoredDumps(unittest.TestCase):
    maxDiff = None

    @classmethod
    def setUpClass(cls):
        folder = tempfile.TemporaryDirectory()
        cls.addClassCleanup(folder.cleanup)
        cls.folder = Path(folder.name)
        with tarfile.open(ROOT / "unittests/fixtures/shadow_dumps_v1.tar.xz") as archive:
            for member in archive:
                (cls.folder / member.name).write_bytes(archive.extractfile(member).read())
        cls.paths = sorted(cls.folder.iterdir())

    def changed(self, name, fields=(), **arrays):
        """Return a copy of a dump with other fields or arrays. None removes one."""
        with np.load(self.folder / f"{name}-0.npz") as file:
            saved = dict(file)
        call = json.loads(saved["call"].item()) | dict(fields)
        saved |= {"call": json.dumps({name: call[name] for name in call if call[name] is not None})} | arrays
        path = self.folder / "changed.npz"
        np.savez(path, **{name: array for name, array in saved.items() if array is not None})
        return path

    def test_each_agrees_wherever_its_meaning_has_stayed(self):
        with self.assertLogs(log):
            found = {path.stem: " ".join(sorted(replay(path))) for path in self.paths}
        expected = dict.fromkeys(found, "")
        for entry, (names, numbers) in DIFFERENCES.items():
            expected |= {f"{entry}-{number}": names for number in numbers}
        self.assertEqual(found, expected)
        self.assertEqual(len(found), 219)

    def test_a_deleted_form_says_what_it_runs_as(self):
        with self.assertLogs(log) as logged:
            replay(self.folder / "set_value_by_flags_and_idx__step_zero-0.npz")
        self.assertRegex(
            logged.output[0], "step_zero, so .* as set_value_by_flags_and_idx. .*wrote at step 0"
        )
        deleted = {path.stem.partition("-")[0] for path in self.paths} - declarations().keys()
        self.assertLessEqual({"speculate_update_v3", "ngram_match__padded"}, deleted)

    def test_a_migrated_dump_still_shows_a_mismatch(self):
        for entry, name in (
            ("speculate_update_v3", "seq_lens_decoder"),
            ("get_token_penalty_multi_scores__up_to_cur_len", "logits"),
            ("get_position_ids_and_mask_encoder_batch__after_cache", "position_ids"),
            ("get_block_shape_and_split_kv_block", "max_len_tensor_cpu"),
        ):
            with np.load(self.folder / f"{entry}-0.npz") as file:
                other = np.full_like(file[f"theirs/{name}"], 77)
            self.assertEqual(list(replay(self.changed(entry, **{f"theirs/{name}": other}))), [name])

    def test_a_damaged_file_is_named_with_its_fault(self):
        op, migrated, plan = (
            "min_p_sampling",
            "set_value_by_flags_and_idx__no_hole",
            "get_block_shape_and_split_kv_block",
        )
        for pattern, entry, fields, arrays in (
            ("format version up to 2, got 3", op, {"format_version": 3}, {}),
            ("format version up to 2, got None", op, {"format_version": None}, {}),
            ("'form': expected a str, got None", op, {"form": None}, {}),
            ("'others': expected a dict, got 5", op, {"others": 5}, {}),
            ("a form of one of our ops, got 'other'", op, {"form": "other"}, {}),
            ("a form of one of our ops, got 'min_p_sampling__x'", op, {"form": "min_p_sampling__x"}, {}),
            (f"a form of one of our ops, got '{migrated}'", migrated, {"format_version": 2}, {}),
            ("an op that shadow mode compares, got save_output", op, {"form": "save_output"}, {}),
            ("an op that shadow mode compares, got cuda_host_free", op, {"form": "cuda_host_free"}, {}),
            ("the argument 'probs' of min_p_sampling, got none", op, {}, {"given/probs": None}),
            ("the argument 'prompt_lens' of set_value", migrated, {}, {"given/prompt_lens": None}),
            ("min_p_sampling: argument 'probs'", op, {}, {"given/probs": np.zeros(3, np.int32)}),
            ("an outcome with the shapes", plan, {}, {"theirs/kv_num_blocks_x_cpu": np.zeros(3, np.int32)}),
            ("expected a call that shadow mode saved", op, {}, {"call": None}),
            ("expected a call that shadow mode saved", op, {}, {"call": "[1]"}),
        ):
            with self.subTest(pattern), self.assertRaisesRegex(ValueError, f"changed.npz: .*{pattern}"):
                replay(self.changed(entry, fields, **arrays))

    def test_a_missing_outcome_is_a_difference(self):
        path = self.changed("append_attention", **{"theirs/key_cache": None})
        self.assertEqual(replay(path), {"key_cache": "is missing"})

    def test_bytes_that_are_no_dump(self):
        with np.load(self.folder / "min_p_sampling-0.npz") as file:
            np.savez_compressed(path := self.folder / "bytes.npz", **file)
        whole = path.read_bytes()
        np.save(self.folder / "array.npy", np.zeros(3))
        spoiled = whole[:70] + bytes(40) + whole[110:]
        for contents in (b"", b"text", whole[:-30], spoiled, (self.folder / "array.npy").read_bytes()):
            path.write_bytes(contents)
            self.assertRaisesRegex(
                ValueError, "bytes.npz: expected a call that shadow mode saved", replay, path
            )
