"""These tests call FastDeploy's samplers as its runner does, under the swap and in shadow mode."""

import importlib
import itertools
import sys
from types import SimpleNamespace
from unittest import mock

import numpy as np
import paddle

import fastdeploy_ops as ops
from fastdeploy_ops._drop_in.after_import import after_import
from fastdeploy_ops._upstream.manifest import RELEASES
from fastdeploy_ops._upstream.modules import SAMPLERS_MODULE
from unittests.drop_in.fake import batch
from unittests.drop_in.fake.tensors import assign, flat
from unittests.drop_in.fake_case import LENGTH, SLOTS, VOCAB, SamplerCase
from unittests.support import seeded_reference
from unittests.support.frequencies import assert_frequencies
from unittests.support.places import cpu_only, f32, gpu_only, i32, i64
from unittests.support.streams import delayed_stream


def log_softmax(logits):
    return logits - np.log(np.exp(logits.astype(np.float64)).sum(-1, keepdims=True))


def favouring(*tokens, rows=SLOTS):
    """Return logits whose likeliest tokens are these, in that order."""
    logits = np.zeros((rows, VOCAB), np.float32)
    logits[:, tokens] = 10 - np.arange(len(tokens))
    return logits


def served_and_delegated(name):
    counts = ops.swap_report()[name]
    return counts["served"], counts["delegated"]


def choose_strategy(sampler, name):
    sampler.verify_strategy = importlib.import_module(SAMPLERS_MODULE).VerifyStrategy[name]


class TestSampler(SamplerCase):
    def tokens(self, logits):
        return flat(self.sample(logits).sampled_token_ids).tolist()

    def test_each_request_has_its_seed_and_top_k(self):
        seeds, top_k, logits = self.rng.integers(2**62, size=SLOTS), i64([0, 2, 3, 0, 5, 1]), self.logits()
        expected = seeded_reference.sample_tokens(logits, seeds, i64([1] * SLOTS), top_k=top_k)[0][:, None]
        for release in RELEASES:
            self.start(release, STRICT="1")
            self.make(infer_seed=seeds[:, None], top_k=top_k[:, None])
            tokens = self.sample(logits).sampled_token_ids.numpy()
            np.testing.assert_array_equal(tokens, expected, strict=True)
            self.assertEqual(served_and_delegated("Sampler"), (1, {}))

    def test_the_prompt_and_the_newest_token_are_penalised(self):
        for release in RELEASES:
            self.start(release, STRICT="1")
            rest = [-1] * (LENGTH - 3)
            if release == "2.6":
                history = {"token_ids_all": [5, -1, 6, *rest]}
            else:
                history = {"prompt_ids": [5, 7, 7, *rest], "pre_ids": [-1, 6, -1, *rest]}
            self.make(top_p=0, penalty_score=2, prompt_lens=1, **history)
            self.assertEqual(self.tokens(favouring(5, 6, 7)), [7] * SLOTS)

    def test_an_earlier_requests_bad_words_are_not_banned(self):
        for release in RELEASES:
            self.start(release, STRICT="1")
            self.make(top_p=0, bad_tokens=[5, 6] + [-1] * (VOCAB - 2), bad_tokens_len=[1, 2] * 3)
            self.assertEqual(self.tokens(favouring(5, 6, 7)), [6, 7] * 3)

    def test_masks_processors_and_logprobs_also_when_the_call_is_passed_back(self):
        def favour_three(logits):
            return self.tensor(logits.numpy() + f32(np.arange(VOCAB) == 3))

        logits = np.zeros((3, VOCAB), np.float32)
        logits[:, 4], logits[:, 5] = [0.5, 1.5, 1.5], 9
        for (release, last), is_refused in itertools.product((("2.3", 5), ("2.5", 4)), (False, True)):
            self.start(release)
            self.make(top_p=0)
            self.sampler.guided_decoding.allowed = np.arange(VOCAB) != 5
            self.metadata.max_num_logprobs = 1
            self.metadata.logits_processors = [SimpleNamespace(apply=favour_three)]
            self.metadata.seed = None if is_refused else self.metadata.seed
            ids = self.sampler(self.tensor(logits), self.metadata, [2]).logprobs_tensors.logprob_token_ids
            self.assertEqual(ids.numpy().tolist(), [[3, 4], [4, 4], [last, last]])
            self.assertEqual(ops.swap_report()["Sampler"]["passed_back"], is_refused)

    def test_masks_and_logprobs_need_none_of_fastdeploys_methods(self):
        """Slot 1 has a mask, slot 2 wants its temperature, and slot 3 its top-p."""
        logits, only = np.log(f32([[0.5, 0.3, 0.2]] * SLOTS)), np.eye(SLOTS, dtype=bool)[:, :, None]
        logits = np.pad(logits, ((0, 0), (0, VOCAB - 3)), constant_values=-np.inf)
        expected = np.log([[0.5, 0.3], [0.6, 0.4], [25 / 38, 9 / 38], [5 / 8, 3 / 8]])
        for release in RELEASES[1:]:
            self.start(release, STRICT="1")
            self.make(top_k=1, top_p=0.7, temperature=0.5, min_dec_len=0)
            self.sampler.compute_logprobs = self.sampler.gather_logprobs = None
            vars(self.sampler.guided_decoding).update(allowed=np.arange(VOCAB) != 0, masked_slots=[1])
            self.metadata.max_num_logprobs = 4
            self.metadata.temp_scaled_logprobs, self.metadata.top_p_normalized_logprobs = map(
                self.tensor, only[2:4]
            )
            given = self.tensor(logits)
            output = self.sampler(given, self.metadata)
            self.assertEqual(flat(output.sampled_token_ids).tolist(), [0, 1, 0, 0, 0, 0])
            ids, values, ranks = (tensor.numpy() for tensor in output.logprobs_tensors)
            self.assertEqual(ids[:2].tolist(), [[0, 0, 1, 2, 3], [1, 1, 2, 0, 3]])
            np.testing.assert_allclose(values[:4, 1:3], expected, atol=1e-6)
            self.assertEqual((ranks.tolist(), np.isfinite(values).all()), ([1] * SLOTS, True))
            np.testing.assert_array_equal(given.numpy(), logits)
            self.assertEqual(served_and_delegated("Sampler"), (1, {}))

    @cpu_only  # This and the others so marked need Paddle's kernels.
    def test_what_is_reported_from_the_processed_logits(self):
        for release in RELEASES:
            self.start(release, STRICT="1")
            self.make(temperature=0.5)
            logits = self.logits()
            plain, processed = self.tokens(logits), log_softmax(2 * logits)
            for mode, expected in (("processed_logprobs", processed), ("processed_logits", 2 * logits)):
                self.sampler.logprobs_mode, self.metadata.max_num_logprobs = mode, 0
                logprobs = flat(self.sample(logits).logprobs_tensors.logprobs)
                np.testing.assert_allclose(logprobs, expected[range(SLOTS), plain], atol=1e-5)
            self.metadata.max_num_logprobs, self.config.model_config.enable_entropy = None, True
            np.testing.assert_allclose(self.sample(logits).logits.numpy(), 2 * logits)
            self.config.model_config.enable_entropy, self.metadata.enable_early_stop = False, True
            self.sampler.early_stopper = mock.Mock()
            self.sample(logits)
            probs, tokens, stop_flags = self.sampler.early_stopper.process.call_args.args
            np.testing.assert_allclose(probs.numpy(), np.exp(processed), atol=1e-6)
            self.assertEqual(flat(tokens).tolist(), plain)
            self.assertIs(stop_flags, self.state["stop_flags"])
            self.assertEqual(served_and_delegated("Sampler"), (5, {}))

    def test_calls_that_need_fastdeploys_method(self):
        for reason, change in {
            "sampling mask": lambda: mock.patch.dict(vars(self.metadata), keep_sampling_mask=True),
            "FD_SAMPLING_CLASS": lambda: mock.patch.dict("os.environ", FD_SAMPLING_CLASS="air"),
            "FD_DETERMINISTIC_LOG_MODE": lambda: mock.patch.dict("os.environ", FD_DETERMINISTIC_LOG_MODE="1"),
        }.items():
            self.start("2.6", STRICT="1")
            self.make()
            with change():
                self.sample(self.logits())
            self.sample(self.logits())
            self.assertEqual(served_and_delegated("Sampler"), (1, {reason: 1}))


class TestSpeculativeSampler(SamplerCase):
    def first_tokens(self, probabilities, slots=20_000, **contents):
        """Return the first token of many requests whose guess is token 1."""
        self.make("mtp")
        self.state = batch.new_state(self.release, slots, LENGTH, len(probabilities), 2, 2)
        self.set(infer_seed=np.arange(slots)[:, None], draft_tokens=1, eos_token_id=-1, **contents)
        self.metadata = batch.sampling_metadata(self.release, self.state)
        self.verify(f32(np.log([probabilities] * 2 * slots)))
        return self.state["accept_tokens"].numpy()[:, 0]

    def test_requests_keep_the_models_distribution(self):
        probabilities = np.array([0.5, 0.3, 0.2])
        for release in RELEASES:
            self.start(release, STRICT="1")
            assert_frequencies(self.first_tokens(probabilities), probabilities)

    def test_min_p_is_honoured(self):
        for release in RELEASES:
            self.start(release, STRICT="1")
            tokens = self.first_tokens([0.6, 0.1, 0.3], min_p=0.4)
            assert_frequencies(tokens, np.array([2 / 3, 0, 1 / 3]))

    def test_the_rule_of_candidates_is_only_for_an_operator_who_asks(self):
        """The guess is the second candidate. It has top-k 1, min-p or a reasoning status against it."""
        logits = np.full((2 * SLOTS, VOCAB), -20, np.float32)
        logits[:, 5], logits[:, 6] = 10, 0
        for release, setting, strategy, is_lossy in (
            *((release, "", None, False) for release in RELEASES),
            *((release, "0", None, release != "2.6") for release in RELEASES),
            ("2.6", "", "TOPP", True),
            ("2.6", "1", "TOPP", False),
        ):
            self.start(release, EXACT_VERIFY=setting, STRICT="1")
            against = np.eye(SLOTS)[:, :, None]
            self.make(
                "mtp", draft_tokens=6, top_k=against[0], min_p=against[1] / 2, reasoning_status=against[2]
            )
            if strategy:
                choose_strategy(self.sampler, strategy)
            expected = [1, 1, 2 if release < "2.5" else 1, 2, 2, 2] if is_lossy else [1] * SLOTS
            self.assertEqual(self.verify(logits).tolist(), expected, (release, setting, strategy))

    def test_target_sampling_and_the_greedy_strategy(self):
        self.start("2.4", EXACT_VERIFY="0", STRICT="1")
        with mock.patch.dict("os.environ", SPECULATE_VERIFY_USE_TARGET_SAMPLING="1"):
            assert_frequencies(self.first_tokens([0.5, 0.3, 0.2]), np.array([0.5, 0.3, 0.2]))
        self.start("2.6", STRICT="1")
        self.make("mtp", draft_tokens=5, temperature=100)
        choose_strategy(self.sampler, "GREEDY")
        self.assertEqual(self.verify(favouring(5, rows=2 * SLOTS)).tolist(), [2] * SLOTS)

    def test_it_leaves_the_state_that_fastdeploys_method_leaves(self):
        """The requests are greedy, with a history. One is stopped, one parked, and one at its limit."""
        logits = self.logits(2 * SLOTS)
        guesses = np.where(np.arange(SLOTS) == 5, 9, logits.argmax(1)[::2])
        names = ["accept_tokens", "accept_num", "step_idx", "stop_flags", "seq_lens_this_time"]
        for release in RELEASES:
            states = []
            for mode in ("off", "swap"):
                self.start(release, mode, STRICT="1")
                history = np.full((SLOTS, LENGTH), -1)
                history[:, 1] = logits.argmax(1)[1::2]
                self.make(
                    "mtp",
                    top_p=1e-5,
                    presence_score=5,
                    prompt_lens=1,
                    draft_tokens=guesses[:, None],
                    accept_tokens=33,
                    stop_flags=np.arange(SLOTS)[:, None] == 0,
                    is_block_step=np.arange(SLOTS) == 1,
                    max_dec_len=i64([[9], [9], [2], [9], [9], [9]]),
                    **{"token_ids_all" if release == "2.6" else "pre_ids": history},
                )
                self.verify(logits)
                states.append({name: self.state[name].numpy().tolist() for name in names})
            self.assertEqual(states[1], states[0], release)
            self.assertEqual(states[1]["accept_num"], [0, 0, 1, 2, 2, 1])

    def report(self, release, logits, **fields):
        """Slots 0, 2 and 4 accept their guess. Return the output, and each new token's row of logits."""
        self.start(release, STRICT="1")
        guesses = (logits.argmax(1)[::2] + np.arange(SLOTS) % 2) % VOCAB
        self.make("mtp", top_k=1, temperature=0.5, eos_token_id=-1, draft_tokens=guesses[:, None])
        vars(self.metadata).update(fields)
        bounds = {"token_num_output_cpu": len(logits), "increment_value": 12, "real_bsz": SLOTS}
        keywords = bounds if release == "2.6" else {}
        output = self.sampler(self.tensor(logits), self.metadata, LENGTH, self.state, **keywords)
        self.assertEqual(served_and_delegated("SpeculativeSampler"), (1, {}))
        return output, [0, 1, 2, 4, 5, 6, 8, 9, 10]

    def test_the_penalties_count_the_accepted_guess(self):
        for release in RELEASES:
            self.start(release, STRICT="1")
            self.make("mtp", top_p=0, draft_tokens=5, presence_score=2)
            self.verify(favouring(5, 6, rows=2 * SLOTS))
            self.assertEqual(self.state["accept_tokens"].numpy()[:, :2].tolist(), [[5, 6]] * SLOTS)

    @cpu_only
    def test_each_token_has_the_logprobs_of_its_row(self):
        logits = self.logits(2 * SLOTS)
        for release in RELEASES:
            output, rows = self.report(release, logits, max_num_logprobs=2)
            ids, logprobs, _ = (tensor.numpy()[: len(rows)] for tensor in output.logprobs_tensors)
            self.assertEqual(ids[:, 0].tolist(), logits.argmax(1)[rows].tolist())
            expected = np.sort(log_softmax(2 * logits[rows]))[:, [-1, -1, -2]]
            np.testing.assert_allclose(logprobs, expected, atol=1e-5)
            self.assertEqual(flat(output.cu_batch_token_offset).tolist(), [0, 2, 3, 5, 6, 8, 9])
            self.assertEqual(flat(output.token_num_per_batch).tolist(), [2, 1] * 3)
            tokens = ids[:, 0] if release == "2.3" else self.state["accept_tokens"].numpy()
            np.testing.assert_array_equal(output.sampled_token_ids.numpy(), tokens, strict=True)

    @cpu_only
    def test_each_token_has_the_sampling_mask_of_its_row(self):
        logits = self.logits(2 * SLOTS)
        for release in RELEASES[1:]:
            output, rows = self.report(release, logits, keep_sampling_mask=True)
            masks = output.sampling_mask
            kept = masks[0].numpy()[masks[1].numpy()] if release == "2.6" else np.concatenate(masks)
            self.assertEqual(kept.tolist(), logits.argmax(1)[rows].tolist())
            expected = log_softmax(2 * logits[rows]).max(1)
            np.testing.assert_allclose(np.asarray(output.logz_per_batch), expected, atol=1e-5)

    def test_entropy_gets_the_penalised_logits(self):
        self.start("2.5", STRICT="1")
        self.make("mtp", temperature=0.5)
        self.config.model_config.enable_entropy, logits = True, self.logits(2 * SLOTS)
        output = self.sampler(self.tensor(logits), self.metadata, LENGTH, self.state)
        np.testing.assert_allclose(output.logits.numpy(), 2 * logits)

    @cpu_only
    def test_an_error_after_the_verification_does_not_repeat_it(self):
        self.start("2.5")
        self.make("mtp", top_p=0)
        self.sampler.logprobs_mode = "raw_logits"
        self.metadata.max_num_logprobs, self.sampler.gather_logprobs = 0, mock.Mock(side_effect=KeyError("x"))
        self.assertRaisesRegex(RuntimeError, "tokens were drawn", self.verify, favouring(5, rows=2 * SLOTS))
        self.assertEqual(flat(self.state["step_idx"]).tolist(), [2] * SLOTS)

    @cpu_only
    def test_phase_tags_apply_once(self):
        """Phase 1 refuses guesses, and phase 2 allows only token 7."""
        self.start("2.5", STRICT="1")
        self.make("mtp", top_p=0, draft_tokens=5, reasoning_status=i32([[-1], [0], [1]] * 2))
        self.sampler.enf_gen_phase_tag = True
        self.assertEqual(self.verify(favouring(5, rows=2 * SLOTS)).tolist(), [2, 1, 1] * 2)
        self.assertEqual(self.state["accept_tokens"].numpy()[:, 0].tolist(), [5, 5, 7] * 2)
        self.assertEqual(flat(self.state["reasoning_status"]).tolist(), [0, 1, 2] * 2)

    @cpu_only
    def test_refusing_all_guesses(self):
        for release in RELEASES:
            self.start(release, STRICT="1")
            self.make("mtp", top_p=0, draft_tokens=5)
            logits = favouring(5, rows=2 * SLOTS)
            self.assertEqual(self.verify(logits, reject_all_drafts=True).tolist(), [1] * SLOTS)
            self.sampler.speculative_benchmark_mode = True
            self.assertEqual(self.verify(logits).tolist(), [1] * SLOTS)
            self.assertEqual(served_and_delegated("SpeculativeSampler"), (2, {}))

    @cpu_only
    def test_the_method_without_guesses(self):
        """Slot 0 prefills, and slot 1 is empty."""
        self.start("2.6", STRICT="1")
        self.make("mtp")
        self.sampler.spec_method = "naive"
        self.state = batch.new_state("2.6", 3, LENGTH, VOCAB)
        self.set(seq_lens_this_time=[9, 0, 1], cu_seqlens_q_output=[0, 1, 1, 2], top_p=0)
        self.metadata = batch.sampling_metadata("2.6", self.state)
        self.verify(np.eye(VOCAB, dtype=np.float32)[[7, 8]])
        self.assertEqual(flat(self.state["accept_tokens"]).tolist(), [7, -1, 8])
        self.assertEqual(flat(self.state["seq_lens_this_time"]).tolist(), [1, 0, 1])

    def test_calls_that_need_fastdeploys_method(self):
        self.start("2.5", STRICT="1")
        self.make("mtp", draft_tokens=6, top_p=1e-5)
        logits = favouring(5, rows=2 * SLOTS)
        self.assertEqual(self.verify(logits, accept_all_drafts=True).tolist(), [2] * SLOTS)
        with mock.patch.dict("os.environ", SPECULATE_VERIFY_USE_TOPK="1"):
            self.verify(logits)
        reasons = {"all guesses accepted": 1, "SPECULATE_VERIFY_USE_TOPK": 1}
        self.assertEqual(served_and_delegated("SpeculativeSampler"), (0, reasons))


class TestDraftSampler(SamplerCase):
    @cpu_only
    def test_the_likeliest_guesses_and_their_logprobs(self):
        """Slot 0 prefills, so the target's token comes before its guess."""
        logits, draft_logits = self.logits(2), self.logits(3)
        for release in RELEASES:
            self.start(release, STRICT="1")
            self.make("mtp")
            self.state = batch.new_state(release, 2, LENGTH, VOCAB, 1)
            self.set(
                seq_lens_encoder=np.reshape([4, 0], self.state["seq_lens_encoder"].shape), accept_tokens=9
            )
            self.set(cu_batch_token_offset=[0, 2, 3])
            extra = {
                "batch_token_num": i32([2, 1]),
                "cu_next_token_offset": i32([0, 1, 2]),
                "draft_logits": draft_logits,
            }
            for name, value in (self.tensors(extra) | {"substep": 0}).items():
                self.state[name] = value
            metadata = batch.sampling_metadata(release, self.state)
            metadata.max_num_logprobs = 1
            sampler = importlib.import_module(SAMPLERS_MODULE).MTPSampler(self.config)
            guesses, output = sampler(self.tensor(logits), metadata, LENGTH, self.state)
            self.assertEqual(flat(guesses).tolist(), logits.argmax(1).tolist())
            ids, values, _ = (tensor.numpy() for tensor in output.logprobs_tensors)
            self.assertEqual(ids.T.tolist(), [[9, *logits.argmax(1)], draft_logits.argmax(1).tolist()])
            np.testing.assert_allclose(
                values, np.take_along_axis(log_softmax(draft_logits), ids, 1), atol=1e-5
            )
            self.assertEqual(served_and_delegated("MTPSampler"), (1, {}))


class TestTakeover(SamplerCase):
    def test_samplers_that_exist_before_the_hook(self):
        self.install("2.5")
        sampler = importlib.import_module(SAMPLERS_MODULE).Sampler()
        self.make()
        self.sampler = sampler
        self.sample(self.logits())
        self.assertEqual(served_and_delegated("Sampler"), (1, {}))

    def test_a_method_with_other_parameters_is_left_alone(self):
        self.install("2.5", EXCLUDE="SpeculativeSampler.forward_cuda")
        sampler = importlib.import_module(SAMPLERS_MODULE).Sampler
        sampler.forward_cuda = theirs = lambda self, logits, sampling_metadata, mask=None: None
        self.run_hook()
        self.assertIs(sampler.forward_cuda, theirs)
        self.assertEqual(ops.swap_report()["SpeculativeSampler"]["left_alone"], "excluded")

    def test_a_half_imported_module_is_patched_when_its_import_ends(self):
        self.install("2.5")
        (self.site / "half.py").write_text("import sys; sys.modules['hook'](); late = 1")
        importlib.invalidate_caches()
        seen = []
        with mock.patch.dict(
            sys.modules, hook=lambda: after_import("half", lambda half: seen.append(half.late))
        ):
            importlib.import_module("half")
        self.assertEqual(seen, [1])

    @gpu_only
    def test_no_call_waits_for_the_gpu(self):
        for method in ("plain", "mtp"):
            self.start("2.5", STRICT="1")
            self.make(method)
            logits = self.tensor(self.logits(SLOTS if method == "plain" else 2 * SLOTS))
            arguments = logits, self.metadata, *(() if method == "plain" else (LENGTH, self.state))
            self.sampler(*arguments)
            with delayed_stream(seconds=0.5):
                self.sampler(*arguments)
                self.assertFalse(paddle.device.current_stream().query())


class TestShadowedSamplers(SamplerCase):
    KINDS = (
        ("plain", "Sampler", "get_token_penalty_multi_scores", SLOTS),
        ("mtp", "SpeculativeSampler", "speculate_get_token_penalty_multi_scores", 2 * SLOTS),
    )

    def test_our_draws_are_inside_their_filters(self):
        settings = {
            "top_k": i64([[0], [5], [0], [9], [2], [0]]),
            "min_p": f32([[0], [0], [0.7], [0], [0], [0]]),
            "top_p": 0.6,
            "temperature": 0.7,
            "draft_tokens": 3,
        }
        for (method, name, _, rows), (release, is_exact) in itertools.product(
            self.KINDS, (("2.3", "0"), ("2.4", ""), ("2.6", ""))
        ):
            self.start(release, "shadow", EXACT_VERIFY=is_exact)
            self.make(method, **settings)
            for seed in range(10):
                self.set(infer_seed=seed, stop_flags=False, step_idx=1)
                (self.sample if method == "plain" else self.verify)(self.logits(rows))
            counts = ops.shadow_report()[name]
            self.assertEqual([counts[key] for key in ("calls", "mismatches", "skipped")], [10, 0, 0])

    def test_a_token_that_their_penalty_op_bans_is_a_mismatch(self):
        def ban_five(op, *arguments):
            logits = arguments[3 if len(arguments) == 13 else 1]
            assign(logits, np.where(np.arange(VOCAB) == 5, -1e10, logits.numpy()))
            return op(*arguments)

        for method, name, penalty, rows in self.KINDS:
            self.install("2.5", "shadow")
            self.change(penalty, ban_five)
            self.make(method, top_p=1e-5)
            (self.sample if method == "plain" else self.verify)(favouring(5, rows=rows))
            self.assertRegex(self.lines_with(f" {name} differs")[0], "not documented.*outside their filters")
