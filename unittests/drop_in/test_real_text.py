"""SmolLM2 through each stand-in worker's calls, against Transformers' recorded tokens."""

import unittest

import paddle
from fastdeploy_ops._drop_in.upstream import PLAN_OP

import fastdeploy_ops as ops
from fastdeploy_ops.engine import LLM, CheckpointError
from unittests.drop_in.stand_in_case import StandInCase
from unittests.engine.test_smollm2 import BFLOAT16_NEAR_TIE, CASES, END, RECORDED

LENGTH = 256


class TestSmolLM2InWorkers(StandInCase):
    @classmethod
    def setUpClass(cls):
        cls.addClassCleanup(paddle.set_device, paddle.get_device())
        paddle.set_device(cls.device())
        try:
            cls.llm = LLM(RECORDED["model"])
        except CheckpointError as error:
            if "could not be fetched" in str(error):
                raise unittest.SkipTest(str(error)) from error
            raise
        cls.addClassCleanup(delattr, cls, "llm")

    def check(self, release, method, mode, new_tokens, count=None):
        """Chunks, preemptions and guesses must not change the text. `pytest -s` shows it."""
        self.start(release, mode, STRICT="1")
        worker = self.worker()
        worker.input_batch.VOCAB = self.llm._config.vocab
        cases = [case for case in CASES if case["prompt_tokens"] < LENGTH - 40][:count]
        prompts = [self.llm._prompts.tokens("test", "prompt", case["prompt"]) for case in cases]
        requests = [worker.greedy_request(prompt, new_tokens) for prompt in prompts]
        engine = self.serve(method, requests, length=LENGTH, weights=self.llm._model)
        agreed = 0
        for case, request in zip(cases, requests, strict=True):
            # The worker puts the end token in place of the last that a request may have.
            tokens, recorded = request.output[:-1], case["tokens"][: new_tokens - 1]
            print(f"{release} {method}: {self.llm._text.decode(tokens)!r}")
            at = next(
                (
                    i
                    for i, pair in enumerate(zip(request.output, recorded, strict=False))
                    if pair[0] != pair[1]
                ),
                None,
            )
            self.assertTrue(
                at is None or (self.on_gpu and case["margins"][at] < BFLOAT16_NEAR_TIE), (tokens, recorded)
            )
            self.assertEqual(request.output[-1], END)
            agreed += len(recorded) if at is None else at
        # A few tokens can all follow near-ties.
        self.assertGreater(agreed, len(cases) * new_tokens / 3 if new_tokens == RECORDED["new_tokens"] else 0)
        return engine.events

    def assert_attention_was_ours(self):
        for op in ("append_attention", PLAN_OP):
            own = ops.swap_report()[op]
            self.assertEqual((own["served"] > 0, own["passed_back"], own["delegated"]), (True, 0, {}))

    def test_the_calls_of_2_5(self):
        for method, event in (("plain", "preemptions"), ("ngram", "accepted guesses")):
            events = self.check("2.5", method, "swap", RECORDED["new_tokens"])
            self.assertTrue(events["chunks"] and events[event], events)
            self.assert_attention_was_ours()

    def test_the_other_releases(self):
        for release in ("2.3", "2.6"):
            self.check(release, "plain", "swap", 8)
            self.assert_attention_was_ours()

    def test_shadow_mode_finds_no_mismatch(self):
        self.check("2.5", "plain", "shadow", 4, count=1)
        found = ops.shadow_report()
        self.assertEqual({name: own["kinds"] for name, own in found.items() if own["mismatches"]}, {})
        self.assertTrue(found["append_attention"]["calls"] and found[PLAN_OP]["calls"])
