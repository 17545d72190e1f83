"""These tests cover a press's settings and its side of the scheduler. Real servers test the whole."""

import sys
import threading
import unittest
from types import ModuleType, SimpleNamespace
from unittest import mock

import numpy as np

from fastdeploy_ops import presses, swap_report
from fastdeploy_ops._drop_in.pressing import cuts, openings, refusals
from fastdeploy_ops._drop_in.pressing.scheduler import Scheduler
from fastdeploy_ops._drop_in.pressing.takeover import read_press
from fastdeploy_ops._drop_in.report import Tally
from fastdeploy_ops._upstream.modules import PREFIX_CACHE_MODULE, SCHEDULER_MODULE
from unittests.drop_in.fake_case import FakeCase
from unittests.support.places import cpu_only

BLOCK = 16


class Acting(presses.KnormPress):
    def after_step(self, layer):
        layer.evict(np.ones((layer.kv_heads, 1), bool))


def manager_with_press():
    """FastDeploy's methods are mocks, so each test sees what they are told."""
    manager = mock.Mock(lock=threading.Lock())
    manager.config.cache_config.block_size = BLOCK
    manager.allocated_slots = lambda request: BLOCK * len(request.block_tables)
    manager.get_new_block_nums = lambda request, count: request.num_computed_tokens + count
    manager._get_running_request_reserve_blocks = lambda request: 3
    manager._get_num_new_tokens = lambda request, budget: budget
    manager._get_can_schedule_prefill_threshold_block = lambda blocks: blocks
    manager._prepare_prefill_task = lambda request, count: setattr(
        request, "prefill_end_index", request.num_computed_tokens + count
    )
    theirs = SimpleNamespace(
        **{name: getattr(manager, name) for name in ("_free_blocks", "cache_output_tokens")}
    )
    theirs.match, theirs.update = (
        manager.cache_manager.request_match_blocks,
        manager.cache_manager.update_cache_blocks,
    )
    tally = Tally("press", counts=dict.fromkeys(("prompts", "tokens_evicted", "blocks_returned"), 0))
    Scheduler(manager, presses.KnormPress(0.5), 50, tally)
    return manager, theirs, tally


class TestScheduler(unittest.TestCase):
    def setUp(self):
        self.manager, self.theirs, self.tally = manager_with_press()
        self.recycle = self.manager.cache_manager.recycle_gpu_blocks

    def added(self, tokens, output=0, opening=0):
        request = SimpleNamespace(request_id="r", prompt_token_ids=[*range(tokens)], num_computed_tokens=0)
        request.need_prefill_tokens = request.num_total_tokens = tokens + output
        request.output_token_ids, request.fastdeploy_ops_opening = [9] * output, opening
        self.manager.add_request(request)
        return request

    def prefill(self, request):
        count = self.manager._get_num_new_tokens(request, request.need_prefill_tokens)
        request.block_tables = [*range(-(-count // BLOCK))]
        self.manager._prepare_prefill_task(request, count)
        request.num_computed_tokens = count

    def test_short_prompts_and_openings_stay_whole(self):
        found = [
            cuts.cut_of(self.added(tokens, 0, opening))
            for tokens, opening in ((49, 0), (50, 0), (90, 31), (60, 59))
        ]
        self.assertEqual(found, [None, (50, 0, 25), (90, 31, 60), None])

    def test_blocks_come_back_with_the_first_token_and_nothing_is_preempted_meanwhile(self):
        request = self.added(100)
        self.prefill(request)
        self.assertEqual(len(request.block_tables), 7)
        self.manager.schedule()
        self.assertEqual(
            (request.block_tables, self.manager.allocated_slots(request)), ([0, 1, 2, 3], 64 + 50)
        )
        self.assertFalse(self.manager._trigger_preempt(request, 2, [], []))
        self.recycle.assert_not_called()
        request.num_total_tokens += 1
        for _ in range(2):
            self.manager.schedule()
        self.assertTrue(self.manager._trigger_preempt(request, 2, [], []))
        self.manager._free_blocks(request)
        self.recycle.assert_called_once_with([4, 5, 6], "r")
        self.assertEqual(self.tally.counts, {"prompts": 1, "tokens_evicted": 50, "blocks_returned": 3})

    def test_a_request_that_ends_before_its_first_token_returns_its_blocks_once(self):
        for steps, returned in ((0, []), (1, [mock.call([4, 5, 6], "r")])):
            self.prefill(request := self.added(100))
            for _ in range(steps):
                self.manager.schedule()
            self.manager._free_blocks(request)
            self.manager.schedule()
            self.assertEqual(self.recycle.call_args_list, returned)
            self.assertEqual(self.manager.get_new_block_nums(request, 1), 101)
        self.assertEqual(self.theirs._free_blocks.call_count, 2)

    def test_a_resumed_request_ends_a_chunk_at_its_prompt_and_keeps_room_for_its_output(self):
        self.prefill(request := self.added(100, output=20))
        self.assertEqual(request.num_computed_tokens, 100)
        self.assertEqual(self.manager._get_can_schedule_prefill_threshold_block(1), sys.maxsize)
        self.manager.schedule()
        self.assertEqual(self.manager._get_can_schedule_prefill_threshold_block(1), 1)
        self.assertEqual((len(request.block_tables), self.manager.get_new_block_nums(request, 20)), (5, 70))

    def test_room_that_a_pressed_request_holds_is_not_reserved_again(self):
        for tokens, reserves in ((49, [3, 3]), (100, [3, 1])):
            self.prefill(request := self.added(tokens))
            self.manager.schedule()
            for reserve in reserves:
                self.assertEqual(self.manager._get_running_request_reserve_blocks(request), reserve)
                request.block_tables += [8, 9]

    def test_the_prefix_cache_sees_only_the_opening(self):
        self.theirs.match.side_effect = lambda task, size: setattr(task, "num_cached_blocks", 2)
        cache = self.manager.cache_manager
        for request, matched, cached, outputs in (
            (self.added(100, 5, 40), 33, 40, 0),
            (self.added(49), 49, 49, 1),
        ):
            cache.request_match_blocks(request, BLOCK)
            shown = self.theirs.match.call_args.args[0]
            self.assertEqual((shown.prompt_token_ids, shown.output_token_ids), ([*range(matched)], []))
            self.assertEqual(request.num_cached_blocks, 2)
            cache.update_cache_blocks(request, BLOCK, len(request.prompt_token_ids))
            self.theirs.update.assert_called_with(request, BLOCK, cached)
            self.manager.cache_output_tokens(request)
            self.assertEqual(self.theirs.cache_output_tokens.call_count, outputs)


class TestOpenings(unittest.TestCase):
    def test_a_chats_opening_reaches_the_scheduler_and_no_caller_can_set_it(self):
        class Processor:
            def messages2ids(self, request, tools=""):
                return [*tools, *"".join(f"<{message['content']}>" for message in request["messages"])]

            def process_request_dict(self, request):
                if "messages" in request:
                    request["prompt_token_ids"] = self.messages2ids(request, tools="tool")

        class InputPreprocessor:
            def create_processor(self):
                self.processor = Processor()
                return self.processor

        class Request:
            from_dict = classmethod(lambda cls, fields: cls())

            def to_dict(self):
                return {}

        module = SimpleNamespace(InputPreprocessor=InputPreprocessor, Request=Request)
        openings.measure_openings(module, 0)
        openings.carry_openings(module)
        processor, user = InputPreprocessor().create_processor(), {"role": "user", "content": "Why?"}
        for fields, expected in (
            ({"messages": [{"role": "system", "content": "Be brief"}, user, user]}, len("tool<Be brief><")),
            ({"prompt": "Why?", "fastdeploy_ops_opening": 3}, 0),
            ({"messages": [user]}, len("tool<")),
        ):
            messages = list(fields.get("messages", ()))
            processor.process_request_dict(fields)
            self.assertEqual(
                openings.opening_of(Request.from_dict(Request.from_dict(fields).to_dict())), expected
            )
            self.assertEqual(fields.get("messages", []), messages)


class TestSettings(FakeCase):
    has_gpu_twins = False

    def test_only_scorers_with_an_even_budget_are_taken(self):
        data = "data={'weight': [[[1]]], 'bias': [[0]]}"
        for text in ("CriticalKV(Knorm(0.5))", "TOVA(token_budget=9)", f"KVzap(0.5, 'linear', {data})"):
            self.assertIsInstance(read_press(text), presses.ScorerPress)
        for text, name in (
            ("PyramidKV(0.5)", "PyramidKVPress"),
            ("AdaKV(Knorm(0.5))", "AdaKVPress"),
            ("Composed([Knorm(0.5)])", "ComposedPress"),
            (f"KVzap(0.5, 'linear', {data}, shared_budget=True)", "KVzapPress"),
            (f"{__name__}.Acting(0.5)", "Acting"),
            ("KeyDif(0.5)", "KeyDif"),
            ("KeyDiff(1.5)", "1.5"),
            ("QFilter(0.5)", "none"),
        ):
            with self.assertRaisesRegex(ValueError, f"FASTDEPLOY_OPS_PRESS: .*got {name}"):
                read_press(text)

    def test_a_rank_gets_its_heads_of_the_data(self):
        filters = np.arange(8.0).reshape(1, 4, 2)
        for ranks, rank, heads in ((1, 0, [0, 1, 2, 3]), (2, 1, [2, 3]), (8, 5, [2])):
            press = presses.QFilterPress(0.5, data=filters)
            press._keep_heads_of(rank, ranks)
            np.testing.assert_array_equal(press.data.arrays["filters"], filters[:, heads])

    def test_a_server_whose_ops_would_not_be_ours_does_not_start(self):
        for release, mode, more, expected in (
            ("2.6", "off", {}, "FASTDEPLOY_OPS=swap, got off"),
            ("2.6", "shadow", {}, "shadow mode"),
            ("2.4", "swap", {}, "scheduler of FastDeploy 2.4"),
            ("2.5", "swap", {"EXCLUDE": "update_inputs_v1"}, "own update_inputs_v1.*excluded"),
            ("2.6", "swap", {"PRESS_MIN_TOKENS": "many"}, "MIN_TOKENS: expected a whole number"),
        ):
            self.install(release, mode, PRESS="KeyDiff(0.5)", **more)
            with self.assertRaisesRegex(ValueError, f"FASTDEPLOY_OPS_PRESS.*{expected}"):
                self.run_hook()

    @cpu_only
    def test_a_refused_call_is_not_passed_back(self):
        self.start("2.6", PRESS="KeyDiff(0.5)")
        with self.assertRaisesRegex(TypeError, "recover_decode_task"):
            self.gpu.recover_decode_task(*[None] * 12)
        report = swap_report()
        self.assertEqual((report["recover_decode_task"]["passed_back"], report["press"]["prompts"]), (0, 0))

    def test_an_unknown_scheduler_or_a_configuration_is_refused_by_name(self):
        config = mock.Mock()
        config.cache_config = SimpleNamespace(enc_dec_block_num=2, kvcache_storage_backend=None)
        config.model_config = SimpleNamespace(enable_mm=False, runner_type="generate", layer_types=None)
        config.scheduler_config.splitwise_role, config.routing_replay_config = "mixed", None
        config.graph_opt_config = SimpleNamespace(
            graph_opt_level=0, full_cuda_graph=True, cudagraph_only_prefill=False
        )
        envs = SimpleNamespace(FD_ATTENTION_BACKEND="APPEND_ATTN", ENABLE_V1_KVCACHE_SCHEDULER=1)
        scheduler = ModuleType(SCHEDULER_MODULE)
        exec("class ResourceManagerV1:\n def _free_blocks(self): self.share_tails()", vars(scheduler))
        modules = {"fastdeploy.envs": envs, SCHEDULER_MODULE: scheduler, PREFIX_CACHE_MODULE: mock.Mock()}
        with mock.patch.dict(sys.modules, modules):
            with self.assertRaisesRegex(ValueError, "_free_blocks has changed, and uses share_tails"):
                refusals.check_configuration(config)
            config.model_config.layer_types = ["full_attention", "sliding_attention"]
            with self.assertRaisesRegex(ValueError, "a model with sliding windows"):
                refusals.check_configuration(config)
