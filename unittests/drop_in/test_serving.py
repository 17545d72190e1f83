"""Whole requests through each release's stand-in worker, with the swap and without it."""

import inspect

import numpy as np
from fastdeploy_ops._releases import RELEASES, entry_name

import fastdeploy_ops as ops
from unittests.drop_in.stand_in_case import StandInCase
from unittests.support.places import assert_same_bits

METHODS = "plain", "mtp", "ngram"
BOTH_SAMPLERS = "Sampler,SpeculativeSampler"


def served():
    return {name for name, own in ops.swap_report().items() if own["served"]}


class ServingCase(StandInCase):
    def assert_same_run(self, got, expected):
        self.assertEqual([own.output for own in got.requests], [own.output for own in expected.requests])
        for step, (state, wanted) in enumerate(zip(got.states, expected.states, strict=True)):
            self.assertEqual(state.keys(), wanted.keys())
            for name in wanted:
                assert_same_bits(state[name], wanted[name], f"{name} after step {step}")

    def assert_nothing_passed_back(self):
        self.assertEqual(
            {name: own["first_refusal"] for name, own in ops.swap_report().items() if own["passed_back"]}, {}
        )


class TestServing(ServingCase):
    def assert_follows_the_model(self, request):
        models, text = self.worker().models, list(request.prompt)
        for token in request.output[:-1]:
            logits = models.LOGITS[models.state_of(text[-1], text[-2])].copy()
            logits[models.END] -= 99 * (text == request.prompt)
            self.assertEqual(token, logits.argmax())
            text.append(token)

    def check(self, release, method, **settings):
        self.start(release, "off")
        expected = self.serve(method)
        for request in expected.requests:
            if request.is_plain:
                self.assert_follows_the_model(request)
        # The n-gram op of 2.6 reads its key one column too far, and so finds nothing.
        finds_guesses = method == "mtp" or (method == "ngram" and release != "2.6")
        wanted = {"chunks", "preemptions", "parks"} | ({"accepted guesses"} if finds_guesses else set())
        self.assertLessEqual(wanted, {name for name, count in expected.events.items() if count})
        sampler = "Sampler" if method == "plain" else "SpeculativeSampler"
        for excluded in ("", BOTH_SAMPLERS):
            self.start(release, EXCLUDE=excluded, STRICT="1", **settings)
            self.assert_same_run(self.serve(method), expected)
            self.assert_nothing_passed_back()
            self.assertEqual(sampler in served(), not excluded)
            for op in served() - {sampler}:
                self.assertEqual(ops.swap_report()[op]["form"], entry_name(op, RELEASES[release][op]))
            self.assertLessEqual({"recover_decode_task", "rebuild_padding"}, served())
            self.assertEqual([op for op in RELEASES[release] if ops.swap_report()[op]["left_alone"]], [])

    def test_each_release_and_method(self):
        for release in RELEASES:
            for method in METHODS:
                with self.subTest(release=release, method=method):
                    self.check(release, method)

    def test_the_n_gram_op_of_nightly_builds(self):
        runs = []
        for mode in ("off", "swap"):
            self.install("2.6", mode, STRICT="1")
            self.gpu.ngram_match = self.gpu.from_reference("ngram_match__one_buffer")
            runs.append(self.serve("ngram"))
        self.assert_same_run(*runs)
        self.assertTrue(runs[1].events["accepted guesses"] and "ngram_match" in served())

    def test_the_exact_rule(self):
        self.check("2.5", "mtp", EXACT_VERIFY="1")

    def test_target_sampling(self):
        self.set_environment(SPECULATE_VERIFY_USE_TARGET_SAMPLING="1")
        self.check("2.3", "mtp")

    def test_the_other_strategies_of_2_6(self):
        for strategy in "12":
            self.set_environment(STAND_IN_STRATEGY=strategy)
            self.check("2.6", "mtp")

    def test_an_unknown_release_gets_every_op_that_passes(self):
        self.check("2.6", "plain", version="3.1.0")

    def test_shadow_mode_finds_no_mismatch(self):
        for release in RELEASES:
            for method in METHODS:
                with self.subTest(release=release, method=method):
                    self.start(release, "off")
                    expected = self.serve(method, 3)
                    self.start(release, "shadow")
                    self.assert_same_run(self.serve(method, 3), expected)
                    found = ops.shadow_report()
                    self.assertEqual(
                        {name: own["kinds"] for name, own in found.items() if own["mismatches"]}, {}
                    )
                    self.assertGreater(
                        found["Sampler" if method == "plain" else "SpeculativeSampler"]["calls"], 5
                    )


def _surplus_token_three(op, *arguments):
    from fastdeploy import assign

    tokens, slots, *rest = op(*arguments)
    assign(tokens, np.where(slots.numpy() < 0, 3, tokens.numpy()))
    return [tokens, slots, *rest]


def _then_write(position, change):
    def wrap(op, *arguments):
        from fastdeploy import assign

        returned = op(*arguments)
        assign(arguments[position], change(arguments[position].numpy()))
        return returned

    return wrap


def _negated_rows(op, *arguments):
    from fastdeploy import tensor

    returned = op(*arguments)
    return (
        [tensor(-returned[0].numpy()), returned[1]]
        if isinstance(returned, list)
        else tensor(-returned.numpy())
    )


class TestChangedOps(ServingCase):
    def test_an_op_with_another_signature_is_left_alone(self):
        for release in RELEASES:
            seen = set()
            for method in METHODS:
                self.start(release, EXCLUDE=BOTH_SAMPLERS)
                expected = self.serve(method, 1)
                # A queue with one end of ours is tested with the queue ops.
                for op in sorted(
                    op for op in served() - seen if not op.endswith(("save_output", "get_output"))
                ):
                    with self.subTest(release=release, op=op):
                        seen.add(op)
                        self.install(release)
                        theirs = getattr(self.gpu, op)
                        self.gpu.with_names(
                            theirs, [*inspect.signature(theirs).parameters, "a", "b", "c", "d", "e"]
                        )
                        self.run_hook()
                        self.assertIs(getattr(self.gpu, op), theirs)
                        self.assert_same_run(self.serve(method, 1), expected)
                        self.assert_nothing_passed_back()
                        self.assertIn("unknown signature", ops.swap_report()[op]["left_alone"])
            self.assertGreater(len(seen), 22)

    def test_an_op_with_another_meaning_is_left_alone(self):
        for release, method, op, wrap in (
            ("2.5", "plain", "get_padding_offset", _surplus_token_three),
            ("2.5", "plain", "update_inputs_v1", _then_write(7, lambda ids: np.where(ids < 0, -2, ids))),
            (
                "2.6",
                "plain",
                "set_value_by_flags_and_idx",
                _then_write(0, lambda ids: np.where(ids == 7, 8, ids)),
            ),
            (
                "2.6",
                "plain",
                "get_token_penalty_multi_scores",
                _then_write(1, lambda logits: logits + np.float32(1)),
            ),
            ("2.3", "mtp", "eagle_get_hidden_states", _negated_rows),
            ("2.6", "mtp", "eagle_get_hidden_states", _negated_rows),
            ("2.5", "mtp", "eagle_get_self_hidden_states", _negated_rows),
            (
                "2.5",
                "ngram",
                "speculate_limit_thinking_content_length",
                _then_write(3, lambda steps: steps + (steps == 3)),
            ),
            (
                "2.6",
                "ngram",
                "speculate_set_stop_value_multi_seqs",
                _then_write(0, lambda ids: np.where(ids == 5, 6, ids)),
            ),
        ):
            with self.subTest(release=release, op=op):
                runs = []
                for mode in ("off", "swap"):
                    self.install(release, mode)
                    self.change(op, wrap)
                    runs.append(self.serve(method, 3))
                self.assert_same_run(*runs)
                self.assertIn("unknown result", ops.swap_report()[op]["left_alone"])
                self.assertEqual((op in served(), len(self.lines_with(f"{op} is left alone"))), (False, 1))
                if op == "get_token_penalty_multi_scores":
                    self.assertIn(op, ops.swap_report()["Sampler"]["left_alone"])

    def test_a_probe_finds_the_forms_that_no_release_has(self):
        for op, label in (
            ("set_value_by_flags_and_idx", "no_hole"),
            ("get_token_penalty_multi_scores", "up_to_cur_len"),
            ("update_inputs_v1", "reports_stopped_chunks"),
        ):
            runs = []
            for mode, excluded in (("off", ""), ("swap", ""), ("swap", BOTH_SAMPLERS)):
                self.install("2.6", mode, EXCLUDE=excluded)
                setattr(self.gpu, op, self.gpu.from_reference(entry_name(op, label)))
                runs.append(self.serve("plain", 3))
                self.assert_same_run(runs[-1], runs[0])
            self.assertEqual(ops.swap_report()[op]["form"], entry_name(op, label))
