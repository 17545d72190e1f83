"""The judge must find what it is there to find. These tests need no FastDeploy."""

import unittest

import numpy as np

from unittests.real_fastdeploy.judge import NumpyModel, faults
from unittests.real_fastdeploy.models import DENSE, END, MOE, PREDICTABLE_ERNIE, text_of
from unittests.real_fastdeploy.scenarios import BLOCK, request

MODEL = NumpyModel(DENSE)
PROMPT = [5, 80, 17, 200]
BEST = MODEL.continuation(PROMPT, 6)


def faults_of(tokens, max_tokens=7, more=(), **settings):
    return " ".join(faults(MODEL, request(PROMPT, max_tokens, **settings), {"tokens": tokens, **dict(more)}))


class TestJudge(unittest.TestCase):
    def test_a_reply_from_another_context_is_refused(self):
        rng = np.random.RandomState(0)
        for model in map(NumpyModel, (DENSE, MOE, PREDICTABLE_ERNIE)):
            prompt = rng.randint(255, size=BLOCK + 9).tolist()
            reply = {"tokens": [*model.continuation(prompt, 23), END]}
            self.assertEqual(faults(model, request(prompt, 24), reply), [])
            prompt[:BLOCK] = rng.randint(255, size=BLOCK)
            self.assertTrue(faults(model, request(prompt, 24), reply))

    def test_endings(self):
        stop = {"stop": [text_of(BEST[2:4])]}
        for tokens, settings in (([*BEST, END], {}), ([*BEST[:4], END], stop), ([*BEST[:3], END], stop)):
            self.assertEqual(faults_of(tokens, **settings), "")
        self.assertIn("does not end", faults_of([]))
        self.assertIn("does not end", faults_of([*BEST, END], 6))
        self.assertIn(f"token 0 is {END}", faults_of([END]))
        self.assertIn(f"token 2 is {END}", faults_of([*BEST[:2], END], **stop))
        self.assertIn("token 4 follows a stop", faults_of([*BEST, END], **stop))
        self.assertIn("the text is", faults_of([*BEST, END], more={"text": ""}))

    def test_each_filter(self):
        logits = MODEL.logits(PROMPT)[-1]
        order = np.argsort(-logits)
        probs = np.exp(logits[order]) / np.exp(logits).sum()
        third = [int(order[2]), END]
        for wide, narrow in (
            ({"top_k": 3}, {"top_k": 2}),
            ({"top_p": probs[:2].sum() * 1.01}, {"top_p": probs[:2].sum() * 0.99}),
            ({"min_p": probs[2] / probs[0] * 0.99}, {"min_p": probs[2] / probs[0] * 1.01}),
        ):
            self.assertEqual(faults_of(third, 2, **{"top_p": 1} | wide), "")
            self.assertIn("behind", faults_of(third, 2, **{"top_p": 1} | narrow))

    def test_logprobs(self):
        logits = MODEL.logits(PROMPT)[-1]
        ids = [BEST[0], *np.argsort(-logits)[:2].tolist()]
        entry = {"ids": ids, "values": (logits - np.log(np.exp(logits).sum()))[ids], "rank": 1}
        for change, sign in (
            ({}, "^$"),
            ({"ids": ids[::-1]}, "its logprobs are of"),
            ({"values": entry["values"] + 0.01}, "has the logprobs"),
            ({"rank": 2}, "has the rank"),
        ):
            listed = {"logprobs": [entry | change, entry]}
            self.assertRegex(faults_of([BEST[0], END], 2, listed, logprobs=2), sign)
