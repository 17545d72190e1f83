"""Shadow mode explains FastDeploy's known faults, and only in the releases that have them."""

from fastdeploy_ops._upstream.calls import run_on_copies
from fastdeploy_ops._upstream.record import Disagreement
from fastdeploy_ops._upstream.records import RECORDS
from unittests.support.places import PlaceCase, f32, flags, i32, i64
from unittests.support.references import example_of


class TestKnownDifferences(PlaceCase):
    cards = ()

    def explanation(self, op, release, state, changes):
        """FastDeploy's outcome is ours, with `changes` to the second slot."""
        record = RECORDS[op]
        form = record.form(record.labels[release])
        arguments = example_of(form.entry, self.rng, 2) | state
        call = self.tensors({name: arguments[name] for name in form.parameters})
        ours = run_on_copies(form, call)
        theirs = {name: array.copy() for name, array in ours.items()}
        for name, value in changes.items():
            theirs[name][1] = value
        return record.known_difference(Disagreement(form, call, theirs, ours))

    def stop_explanation(self, release, is_idle, changes, length=2):
        state = {
            **dict.fromkeys(("pre_ids", "token_ids_all"), i64([[8, 8], [8, 9]])),
            **dict.fromkeys(("prompt_lens", "min_tokens"), i64([0, 0])),
            "topk_ids": i64([6, 6]),
            "stop_flags": flags([0, is_idle]),
            "seq_lens": i32([1, not is_idle]),
            "step_idx": i64([2, 2]),
            "stop_seqs": i64([[[8, 9]]] * 2),
            "stop_seqs_len": i32([[length]] * 2),
        }
        return self.explanation("set_stop_value_multi_ends", release, state, changes)

    def test_a_match_in_an_idle_slot(self):
        matched = {"topk_ids": 2, "next_tokens": 2}
        for release in ("2.3", "2.5", "2.6"):
            self.assertIn("idle slot", self.stop_explanation(release, True, matched))
            self.assertEqual(self.stop_explanation(release, True, matched, length=0), "")
            self.assertEqual(self.stop_explanation(release, True, {"topk_ids": 5}), "")

    def test_a_missed_stop_sequence_is_known_until_2_5(self):
        missed = {"topk_ids": 6, "next_tokens": 6, "stop_flags": False}
        self.assertIn("every slot", self.stop_explanation("2.5", False, missed))
        self.assertEqual(self.stop_explanation("2.6", False, missed), "")

    def test_one_row_of_bad_tokens_for_all_is_known_until_2_4(self):
        state = {
            **dict.fromkeys(
                ("penalty_scores", "frequency_scores", "presence_scores", "temperatures"), f32([1, 1])
            ),
            "logits": f32([[0, 0]] * 2),
            "bad_tokens": i64([[0], [1]]),
            "bad_tokens_len": i64([1, 1]),
            "cur_len": i64([-1, -1]),
        }
        for release, is_known in (("2.4", True), ("2.5", False)):
            text = self.explanation("get_token_penalty_multi_scores", release, state, {"logits": [-1e10, 0]})
            self.assertEqual(bool(text), is_known)
