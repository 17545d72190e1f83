"""Each release serves tiny models standalone, and a NumPy model judges every token."""

import subprocess
import unittest

from fastdeploy_ops._upstream import methods
from fastdeploy_ops._upstream.modules import MODEL_PARTS, SAMPLERS
from fastdeploy_ops._upstream.records import RECORDS
from fastdeploy_ops._upstream.records.attention.plan import PLAN_OP
from unittests.real_fastdeploy import servers
from unittests.real_fastdeploy.checkouts import CheckoutCase
from unittests.real_fastdeploy.judge import greedy_misses
from unittests.real_fastdeploy.sandbox import server_python
from unittests.real_fastdeploy.scenarios import BLOCK, CHUNK

EXPERT_OPS = "moe_expert_dispatch", "moe_expert_ffn", "moe_expert_reduce"


class ServerCase(CheckoutCase):
    server = None
    serving = "append_attention", "DecoderLayer"

    @classmethod
    def setUpClass(cls):
        super().setUpClass()
        cls.served = servers.started(cls.server, cls.checkout)

    def judged(self, scenario):
        """Return the scenario's requests with their replies, once the NumPy model has accepted them."""
        if reason := self.server.why_not(scenario, self.checkout.release):
            self.skipTest(f"FastDeploy {self.checkout.release}: {reason}")
        faults = self.server.faults(self.served, scenario)
        self.assertFalse(faults, f"FASTDEPLOY_TEST_LOGS keeps the server's folder, {self.served.folder}.")
        return self.served.exchanges(scenario)

    def prefills(self, scenario):
        """Return how many tokens were cached, and how many were added, in each slot's steps of prefill."""
        return [
            (cached, added)
            for step in self.served.traced(scenario, PLAN_OP)
            for added, cached in zip(step["seq_lens_encoder"], step["seq_lens_decoder"], strict=False)
            if added > 0
        ]

    def assert_served(self, *names):
        self.assertEqual([name for name in names if not self.served.total(name)], [])

    def assert_stops(self, scenario):
        for request, reply in self.judged(scenario):
            is_cut_short = len(reply["tokens"]) < request["max_tokens"]
            self.assertEqual(is_cut_short, "stop" in request or "stop_token_ids" in request)

    def assert_drafts_accepted_and_refused(self, scenario):
        self.judged(scenario)
        op, fed = "speculate_update", "seq_lens_this_time"
        if self.checkout.release == "2.6":
            op, fed = "speculate_set_stop_value_multi_seqs", "seq_lens"
        steps = self.served.traced(scenario, op)
        runs = [run for step in steps for run in zip(step["accept_num"], step[fed], strict=False)]
        self.assertGreater(sum(accepted > 1 for accepted, _ in runs), 3, runs)
        self.assertTrue(any(0 < accepted < rows <= 6 for accepted, rows in runs), runs)

    def test_a_short_request(self):
        self.judged("short")

    def test_stop_strings_with_slot_reuse(self):
        self.assert_stops("stop_strings")

    def test_our_ops_serve_every_call(self):
        self.assert_served(PLAN_OP, "fused_rms_norm", "rebuild_padding")
        has_fused_layers = self.checkout.release in methods.RELEASES
        self.assert_served(*(op for op in self.serving if has_fused_layers or op != "DecoderLayer"))
        for process in self.served.processes():
            self.assertEqual((process["mode"], process["release"]), ("standalone", self.checkout.release))
            lacking = {op for op, record in RECORDS.items() if self.checkout.release not in record.labels}
            ops = [(op, entry) for op, entry in process["ops"].items() if op not in lacking]
            if not has_fused_layers or "DecoderLayer" not in self.serving:
                ops = [(op, entry) for op, entry in ops if op not in MODEL_PARTS]
            self.assertEqual(
                {op: entry for op, entry in ops if entry["passed_back"] or entry["left_alone"]}, {}
            )


class Traffic:
    """These tests hold what any server must get right."""

    sampler = "Sampler"

    def test_greedy_requests_of_many_lengths(self):
        for request, reply in self.judged("greedy"):
            self.assertEqual(len(reply["tokens"]), request["max_tokens"])

    def test_stop_tokens_with_slot_reuse(self):
        self.assert_stops("stop_tokens")

    def test_a_long_prompt_goes_in_chunks(self):
        self.judged("chunks")
        prefills = self.prefills("chunks")
        self.assertLessEqual(max(added for _, added in prefills), CHUNK)
        self.assertGreaterEqual(len({cached for cached, _ in prefills}), 3, prefills)

    def test_a_preempted_request_resumes_with_its_seed_and_its_penalties(self):
        replies = [reply["tokens"] for _, reply in self.judged("preemption")]
        self.assertGreater(self.served.result("preemption")["preemptions"], 0)
        self.assertEqual(replies[1:3], replies[3:])

    def test_sampled_tokens_stay_inside_their_filters(self):
        for request, reply in self.judged("sampled"):
            self.assertGreater(greedy_misses(self.server.judge, request, reply), 2, request)

    def test_our_sampler_serves(self):
        self.assertGreater(self.served.total(self.sampler), 100)
        entries = [process["ops"].get(name, {}) for process in self.served.processes() for name in SAMPLERS]
        reasons = {reason for entry in entries for reason in entry.get("delegated", ())}
        self.assertLessEqual(reasons, {"all guesses accepted"})


class PrefixHits:
    def assert_hit(self, scenario):
        """The last request's first step starts behind the two shared blocks."""
        request, _ = self.judged(scenario)[-1]
        prefills = self.prefills(scenario)
        self.assertIn((2 * BLOCK, len(request["prompt"]) - 2 * BLOCK), prefills)
        starts = sum(cached == 0 for cached, _ in prefills) // self.server.options.get(
            "tensor_parallel_size", 1
        )
        self.assertEqual(starts, len(self.served.exchanges(scenario)) - 1, prefills)

    def test_a_shared_prefix_is_not_computed_again(self):
        self.assert_hit("prefix_hit")


class TestDenseOverHttp(Traffic, PrefixHits, ServerCase):
    server = servers.DENSE

    def test_replies_are_streamed_with_their_text(self):
        for request, reply in self.judged("greedy"):
            self.assertGreaterEqual(reply["events"], request["max_tokens"])
            self.assertEqual(reply["finish_reason"], "length")
        self.assertEqual(self.judged("stop_strings")[0][1]["finish_reason"], "stop")

    def test_penalties_and_bad_words(self):
        for request, reply in self.judged("penalties"):
            self.assertGreater(greedy_misses(self.server.judge, request, reply), 0, request)

    def test_the_repetition_penalty_counts_the_prompt(self):
        [(request, reply)] = self.judged("repetition_penalty")
        self.assertGreater(greedy_misses(self.server.judge, request, reply), 0)

    def test_blocks_come_back_from_the_host_cache(self):
        self.assert_hit("host_cache")
        moves = self.served.traced("host_cache", "swap_cache_all_layers")
        self.assertEqual({move["mode"] for move in moves}, {0, 1})


class TestMoeOnTwoRanks(Traffic, PrefixHits, ServerCase):
    server = servers.TWO_RANKS

    def test_logprobs(self):
        self.judged("logprobs")

    def test_logprobs_after_a_prompt_in_chunks(self):
        self.judged("chunk_logprobs")
        self.assertTrue(any(cached for cached, _ in self.prefills("chunk_logprobs")))

    def test_each_rank_runs_our_experts(self):
        for op in EXPERT_OPS:
            serving = [process for process in self.served.processes() if process["ops"][op]["served"]]
            self.assertEqual(len(serving), 2)


class TestGuidedDecoding(ServerCase):
    server, releases = servers.GUIDED, ("2.5", "2.6")

    @classmethod
    def setUpClass(cls):
        if cls.checkout and subprocess.run([server_python(), "-c", "import xgrammar"]).returncode:
            raise unittest.SkipTest("FastDeploy's Python lacks xgrammar")
        super().setUpClass()

    def test_a_preempted_request_keeps_its_place_in_the_grammar(self):
        self.judged("guided")
        self.assertGreater(self.served.result("guided")["preemptions"], 0)
        for process in self.served.processes():
            self.assertFalse(process["ops"].get("Sampler", {}).get("delegated"))


class TestNgram(Traffic, ServerCase):
    server, sampler = servers.NGRAM, "SpeculativeSampler"

    def test_some_drafts_are_accepted(self):
        self.assert_drafts_accepted_and_refused("drafts")
        self.assert_served("ngram_match")


class TestMtp(Traffic, ServerCase):
    server, sampler = servers.MTP, "SpeculativeSampler"

    def test_some_drafts_are_accepted(self):
        self.assert_drafts_accepted_and_refused("drafts")
        self.assert_served("draft_model_preprocess", "draft_model_update", "MTPSampler", *EXPERT_OPS)


class TestMtpWithLogprobs(ServerCase):
    server = servers.MTP_LOGPROBS

    def test_logprobs(self):
        self.judged("logprobs")

    def test_logprobs_after_a_prompt_in_chunks(self):
        self.judged("chunk_logprobs")
        self.assertTrue(any(cached for cached, _ in self.prefills("chunk_logprobs")))

    def test_accepted_drafts_have_their_logprobs(self):
        self.assert_drafts_accepted_and_refused("drafts_with_logprobs")
