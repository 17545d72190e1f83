"""A real model against Transformers' recorded outputs. The first run downloads 270 MB."""

import json
import unittest

from fastdeploy_ops.engine import LLM, CheckpointError
from unittests.engine.case import FIXTURES, EngineCase

RECORDED = json.loads((FIXTURES / "transformers_smollm2.json").read_bytes())
CASES = RECORDED["generate"]


class TestSmolLM2(EngineCase):
    @classmethod
    def setUpClass(cls):
        super().setUpClass()
        try:
            cls.llm = LLM(RECORDED["model"])
        except CheckpointError as error:
            if "could not be fetched" in str(error):
                raise unittest.SkipTest(str(error)) from error
            raise
        cls.addClassCleanup(delattr, cls, "llm")

    def check(self, cases, guesses):
        prompts = [case["prompt"] for case in cases]
        completions = self.llm.generate(prompts, max_new_tokens=RECORDED["new_tokens"], guesses=guesses)
        for case, completion in zip(cases, completions, strict=True):
            self.assertGreater(min(case["margins"]), 0.01, "a near-tie makes this a poor test")
            self.assertEqual(completion.prompt_tokens, case["prompt_tokens"])
            self.assertEqual(completion.tokens + [2] * (completion.finish_reason == "stop"), case["tokens"])
            self.assertEqual(completion.text, case["text"])
        return sum(len(completion.tokens) - completion.steps for completion in completions)

    def test_greedy_alone(self):
        for case in CASES:
            self.check([case], 0)

    def test_greedy_alone_with_speculation(self):
        self.assertGreater(sum(self.check([case], 4) for case in CASES[::2]), 0)

    def test_greedy_batched(self):
        self.assertLess(self.check(CASES, 0), self.check(CASES, 3))

    def test_answers(self):
        arguments = RECORDED["answer"]["arguments"] | {"max_new_tokens": RECORDED["new_tokens"]}
        self.assertEqual(self.llm.answer(**arguments)["answers"], RECORDED["answer"]["answers"])
        self.assertIn("4417", self.llm.answer(**arguments, cache="quantized")["answers"][0])

    def test_examples_in_the_docs_run(self):
        self.run_examples(with_engine=True)
