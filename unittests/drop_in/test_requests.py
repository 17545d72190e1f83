"""These tests check what the runner's hooks leave in a slot. Real servers test the whole."""

from types import ModuleType, SimpleNamespace

import numpy as np

from fastdeploy_ops._drop_in.samplers import requests
from fastdeploy_ops._drop_in.standalone.refusals import REFUSALS
from fastdeploy_ops._upstream.manifest import manifest
from unittests.drop_in.fake import batch
from unittests.support.places import PlaceCase, cpu_only, i64


class Grammars:
    """Slot 1 has a grammar, which ends with token 6."""

    def __init__(self):
        self.logits_processors, self._prefill_done_idxs, self.accepted = [None, object()], [False] * 2, []

    def _accept_token(self, slot, token):
        assert self.logits_processors[slot]
        self.accepted.append(token)
        if token in (6, -1):
            self.logits_processors[slot] = None

    def update_output_tokens(self, tokens):
        for slot in np.flatnonzero(self._prefill_done_idxs):
            self._accept_token(slot, tokens.numpy()[slot, 0])


class Sampler:
    def __init__(self):
        self.guided_decoding = Grammars()


class TestRequests(PlaceCase):
    def runner(self, release, speculates=False):
        test = self

        class GPUModelRunner:
            def __init__(self):
                self.sampler, self.speculative_decoding = Sampler(), speculates
                self.share_inputs = batch.new_state(release, 2, 6, 9)
                self.scheduler_config = SimpleNamespace(splitwise_role="mixed")
                self.infer_seed_increment = test.tensor(i64([[4], [4]]))

            def insert_tasks_v1(self, req_dicts, running):
                batch.fill(self.share_inputs, prompt_lens=5)

        module = ModuleType("runner")
        module.GPUModelRunner = GPUModelRunner
        requests.keep_settings(module, [Sampler])
        return GPUModelRunner()

    def test_the_last_chunk_of_a_resumed_request_restores_its_output(self):
        for release, speculates, name, expected in (
            ("2.4", False, "pre_ids", [-1, 5, 6, 7, -1, -1]),
            ("2.5", True, "pre_ids", [-1, 5, 6, 7, -1, -1]),
            ("2.6", False, "token_ids_all", [3, 4, -1, 5, 6, 7]),
            ("2.6", True, "token_ids_all", [3, 4, 5, 6, 7, -1]),
        ):
            runner = self.runner(release, speculates)
            state, guided = runner.share_inputs, runner.sampler.guided_decoding
            for end, history, length, output in ((4, [-1] * 6, 5, []), (5, expected, 2, [5, 6])):
                tokens = {"prompt_token_ids": np.array([3, 4]), "output_token_ids": [5, 6, 7]}
                request = SimpleNamespace(
                    task_type=SimpleNamespace(name="PREFILL"), idx=1, prefill_end_index=end, **tokens
                )
                runner.insert_tasks_v1([request], 2)
                self.assertEqual(state[name].numpy().tolist(), [[-1] * 6, history])
                self.assertEqual(state["prompt_lens"].numpy().tolist(), [[5], [length]])
                self.assertEqual(guided.accepted, output)

    def test_a_parked_slot_keeps_its_grammar(self):
        runner = self.runner("2.6")
        grammars = runner.sampler.guided_decoding
        grammars._prefill_done_idxs[1] = True
        for token, is_parked in ((3, True), (-1, True), (4, False), (-1, False)):
            batch.fill(runner.share_inputs, is_block_step=is_parked)
            grammars.update_output_tokens(self.tensor(i64([[0], [token]])))
        self.assertEqual(grammars.accepted, [3, 4, -1])

    @cpu_only
    def test_only_fastdeploys_draws_get_a_seed_for_each_token(self):
        runner = self.runner("2.6")
        self.assertFalse(runner.infer_seed_increment.numpy().any())
        metadata = SimpleNamespace(seed=self.tensor(i64([[10], [20]])), step_idx=self.tensor(i64([[0], [3]])))
        self.assertEqual(
            requests.for_their_sampler(runner.sampler, metadata).seed.numpy().tolist(), [[10], [32]]
        )
        self.assertEqual(metadata.seed.numpy().tolist(), [[10], [20]])
        self.assertIs(requests.for_their_sampler(Sampler(), metadata), metadata)

    def test_each_refusal_names_ops_of_fastdeploys(self):
        named = {op for refusal in REFUSALS for op in refusal.ops.split()}
        self.assertLessEqual(named, manifest("2.6").keys())
