"""Servers with a press serve tiny models, and a NumPy model that evicts the same tokens judges them."""

import dataclasses

import numpy as np
from safetensors.numpy import save_file

from unittests.real_fastdeploy import models, pressed_judge, scenarios, servers
from unittests.real_fastdeploy.checkouts import CheckoutCase
from unittests.real_fastdeploy.judge import NumpyModel, faults
from unittests.real_fastdeploy.pressed_judge import KEY_DIFF, OWN, SNAP_KV, STREAMING
from unittests.real_fastdeploy.sandbox import new_folder
from unittests.real_fastdeploy.scenarios import BLOCK
from unittests.real_fastdeploy.servers import Server
from unittests.real_fastdeploy.test_serving import ServerCase

RELEASES = "2.5", "2.6"
# After a preemption, 2.5 admits few requests for a while. So that scenario comes before the traffic.
ALWAYS = "short stop_strings long_prompts pressed_preemption traffic"


class Pressed:
    releases = RELEASES

    def test_long_prompts_are_pressed_and_short_ones_are_not(self):
        exchanges, whole = self.judged("long_prompts"), NumpyModel(self.server.model)
        is_as_if_whole = [not faults(whole, *pair, self.server.speculates) for pair in exchanges]
        self.assertTrue(is_as_if_whole[0])
        self.assertGreaterEqual(is_as_if_whole.count(False), 2)

    def test_each_request_of_random_traffic_is_as_if_alone(self):
        self.judged("traffic")

    def test_a_preempted_request_resumes_on_the_same_pressed_prompt(self):
        replies = [reply["tokens"] for _, reply in self.judged("pressed_preemption")]
        self.assertGreater(self.served.result("pressed_preemption")["preemptions"], 0)
        self.assertEqual(replies[1:3], replies[3:])

    def test_no_block_is_lost_or_has_two_owners(self):
        self.served.processes()
        states = [state for name in self.served.plan["scenarios"] for state in self.served.blocks(name)]
        for state in states:
            self.assertEqual(len(state["free"] + state["held"]), len({*state["free"], *state["held"]}), state)
        self.assertEqual(sorted(states[-1]["free"] + states[-1]["held"]), [*range(scenarios.BLOCKS)])
        self.assertEqual(states[-1]["running"], 0)

    def test_the_report_counts_the_blocks(self):
        self.assertGreater(self.served.total("press", "blocks_returned"), 10)
        self.assertEqual(self.served.total("press", "scorer_failures"), 0)


class Chats:
    def test_the_system_prompt_stays_whole_and_only_its_blocks_are_shared(self):
        self.judged("chats")
        ranks = self.server.options.get("tensor_parallel_size", 1)
        starts = [cached for cached, _ in self.prefills("chats")]
        # The first computes everything. The others, with its text or another, start behind one block.
        self.assertEqual([starts.count(0), starts.count(BLOCK)], [ranks, 3 * ranks], starts)

    def test_a_pressed_prompt_is_no_prefix_hit(self):
        self.judged("prefix_hit")
        ranks = self.server.options.get("tensor_parallel_size", 1)
        self.assertEqual([cached for cached, _ in self.prefills("prefix_hit")].count(0), 2 * ranks)


class TestKeyDiffOverHttp(Pressed, Chats, ServerCase):
    server = Server("key_diff", models.DENSE, f"{ALWAYS} chats prefix_hit", over_http=True, press=KEY_DIFF)


class TestSnapKvOnTwoRanks(Pressed, Chats, ServerCase):
    options = {"tensor_parallel_size": 2}  # noqa: RUF012
    server = Server("snap_kv", models.MOE, f"{ALWAYS} chats prefix_hit", options, press=SNAP_KV)


class TestOwnClassWithNgrams(Pressed, ServerCase):
    server = Server("own_press", models.DENSE, ALWAYS, servers.NGRAM.options, press=OWN)


class TestSnapKvWithMtp(Pressed, ServerCase):
    model = dataclasses.replace(models.PREDICTABLE_ERNIE, context_gain=1 / 2)
    server = Server("pressed_mtp", model, f"{ALWAYS} long_drafts", servers.MTP.options, press=SNAP_KV)

    def test_some_drafts_are_accepted(self):
        self.assert_drafts_accepted_and_refused("long_drafts")


class TestOtherServers(CheckoutCase):
    releases = RELEASES

    def assert_judged(self, server, **variables):
        run = server.start(self.checkout, **variables)
        self.assertEqual(
            [fault for name in server.scenarios.split() for fault in server.faults(run, name)], []
        )
        return run

    def test_under_the_swap(self):
        server = Server("pressed_swap", models.DENSE, "long_prompts", press=KEY_DIFF)
        extension = {"FASTDEPLOY_OPS": "swap", "FASTDEPLOY_OPS_TEST_EXTENSION": self.checkout.release}
        run = self.assert_judged(server, **extension)
        self.assertEqual({process["mode"] for process in run.processes()}, {"swap"})
        self.assertGreater(run.total("press", "blocks_returned"), 0)

    def test_an_8_bit_cache(self):
        """Rounding would change other scorers' choices."""
        model = models.Model("wide", models.DENSE.config | {"head_dim": 128}, 1, near_tie=0.25)
        quantization = {"quantization": "mix_quant", "kv_cache_quant_type": "block_wise_fp8"}
        server = Server("pressed_fp8", model, "long_prompts", {"quantization": quantization}, press=STREAMING)
        run = self.assert_judged(server, FASTDEPLOY_OPS_DTYPE="float16")
        whole = NumpyModel(model)
        self.assertTrue(any(faults(whole, *pair) for pair in run.exchanges("long_prompts")))

    def test_a_fixed_cache_holds_nearly_twice_the_requests(self):
        limits = {"max_model_len": 2304, "max_num_seqs": 48, "max_num_batched_tokens": 2048}
        options, held = limits | {"num_gpu_blocks_override": 680}, []
        for ratio in (0.0, 0.5):
            press = pressed_judge.Press(f"KeyDiff({ratio})", None, ratio)
            run = Server("crowd", models.DENSE, "crowd", options, press=press).start(self.checkout)
            self.assertEqual({len(reply["tokens"]) for _, reply in run.exchanges("crowd")}, {100})
            held.append(max(state["decoding"] for state in run.blocks("crowd")))
        print("Requests held at once, without and with the press:", held)
        # A prompt takes 32 blocks. Half of it and its output take 18.
        self.assertLessEqual(held[0], 680 // 32)
        self.assertGreaterEqual(held[1], 680 // 18)
        # 2.5 admits one more whole request than it has room to finish, which makes its gain 1.76.
        if self.checkout.release != "2.5":
            self.assertGreaterEqual(held[1], 1.8 * held[0])

    def test_scorers_that_read_weights_or_data_give_the_same_tokens_on_two_ranks(self):
        rng, folder = np.random.default_rng(0), new_folder("press-data")
        shapes = {"filters": (2, 2, 64), "weight": (2, 32, 2), "bias": (2, 2)}
        save_file(
            {name: rng.standard_normal(shape, np.float32) for name, shape in shapes.items()}, folder / "data"
        )
        data = f"data={str(folder / 'data')!r}"
        for text in (f"CriticalKV(QFilter(0.5, {data}))", f"CriticalKV(KVzap(0.5, 'linear', {data}))"):
            press, tokens = pressed_judge.Press(text, None), []
            for ranks in (1, 2):
                options = {"tensor_parallel_size": ranks}
                run = Server("data", models.MOE, "long_drafts", options, press=press).start(self.checkout)
                tokens.append([reply["tokens"] for _, reply in run.exchanges("long_drafts")])
                self.assertEqual(
                    (run.total("press", "prompts"), run.total("press", "scorer_failures")), (2, 0)
                )
            self.assertEqual(*tokens)

    def test_ratio_0_changes_nothing(self):
        press = pressed_judge.Press("KeyDiff(0.0)", None, 0.0)
        run = self.assert_judged(Server("ratio_0", models.DENSE, "long_prompts prefix_hit", press=press))
        self.assertEqual(run.total("press", "prompts"), 0)


class TestPressRefusals(CheckoutCase):
    def output(self, press, options=None, **variables):
        server = Server("refused", models.DENSE, "short", options or {}, {"FASTDEPLOY_OPS_PRESS": press})
        run = server.start(self.checkout, **variables)
        self.assertFalse((run.folder / "log/workerlog.0").exists())
        return (run.folder / "output.txt").read_text()

    def test_no_worker_starts(self):
        if self.checkout.release not in RELEASES:
            self.assertIn(f"the scheduler of FastDeploy {self.checkout.release}", self.output("KeyDiff(0.5)"))
            return
        self.assertIn("got PyramidKVPress", self.output("PyramidKV(0.5)"))
        self.assertIn("APPEND_ATTN", self.output("KeyDiff(0.5)", FD_ATTENTION_BACKEND="FLASH_ATTN"))
