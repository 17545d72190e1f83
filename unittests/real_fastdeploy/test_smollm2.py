"""These tests check a real model in FastDeploy's OpenAI server against Transformers' recorded answers."""

import json
import subprocess

from fastdeploy_ops import needle, presses
from fastdeploy_ops._needle import prompts
from fastdeploy_ops.engine import LLM
from unittests.real_fastdeploy.checkouts import CheckoutCase
from unittests.real_fastdeploy.sandbox import new_folder, server_python
from unittests.real_fastdeploy.scenarios import request
from unittests.real_fastdeploy.servers import Run
from unittests.support.processes import ROOT

RECORDED = json.loads((ROOT / "unittests/fixtures/transformers_smollm2.json").read_bytes())
CASES = RECORDED["generate"]
END = 2


def _asked(case):
    """FastDeploy puts the end token in place of the last that a request may have, so it may have one more."""
    asked = request(case["prompt"], RECORDED["new_tokens"] + 1)
    if not isinstance(case["prompt"], str):
        asked["messages"] = asked.pop("prompt")
    return asked


def _served(checkout, variables, requests, more_plan=None, **options):
    """The first run downloads 270 MB. `pytest -s` shows the answers."""
    folder = new_folder("smollm2")
    command = server_python(), "-m", "fastdeploy_ops", "convert", RECORDED["model"], folder / "model"
    converted = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    assert converted.returncode == 0, converted.stderr
    options |= {"model": str(folder / "model"), "max_model_len": 2048, "max_num_seqs": len(CASES)}
    plan = {"over_http": True, "options": options, "scenarios": {"answers": [requests]}}
    return Run(checkout, folder, plan | (more_plan or {}), variables)


class TestSmolLM2(CheckoutCase):
    releases = ("2.6",)

    def served(self, variables, **options):
        return _served(self.checkout, variables, [*map(_asked, CASES)], **options)

    def test_wint8_answers_start_as_recorded(self):
        served = self.served({"FASTDEPLOY_OPS_DTYPE": "bfloat16"}, quantization="wint8")
        starts = []
        for case, reply in zip(CASES, served.result("answers")["replies"], strict=True):
            print(f"{case['prompt']!r:.70} -> {reply['text']!r}")
            starts.append(reply["tokens"][:4] == case["tokens"][:4])
        self.assertGreaterEqual(sum(starts), 5)
        self.assertTrue(served.total("DecoderLayer"))

    def test_six_answers_are_streamed_as_recorded(self):
        served = self.served({})
        replies = served.result("answers")["replies"]
        self.assertEqual(len(replies), 6)
        for case, reply in zip(CASES, replies, strict=True):
            print(f"{case['prompt']!r:.70} -> {reply['text']!r}")
            ending = [] if case["tokens"][-1] == END else [END]
            self.assertEqual((reply["tokens"], reply["text"]), (case["tokens"] + ending, case["text"]))
            self.assertGreaterEqual(reply["events"], len(case["tokens"]))
        self.assertTrue(served.total("append_attention") and served.total("Sampler"))


class TestPressedSmolLM2(CheckoutCase):
    releases = "2.5", "2.6"
    tokens, samples, length = 20, 12, 600

    @classmethod
    def setUpClass(cls):
        super().setUpClass()
        cls.llm = LLM(RECORDED["model"], prefix_caching=False)
        texts = (prompts.generated(1, 450 + 90 * i, i, lambda text: len(text) // 4) for i in range(4))
        cls.prompts = [
            cls.llm.encode(text.context + text.question + "\n" + text.answer_prefix) for text in texts
        ]

    def engines_tokens(self, press):
        results = self.llm.generate(self.prompts, max_new_tokens=self.tokens, press=press, progress=False)
        return [result.tokens for result in results]

    def servers_tokens(self, press, **more_plan):
        requests = [request(prompt, self.tokens + 1) for prompt in self.prompts]
        plan = {"batch_seconds": 300} | more_plan
        self.run_ = _served(
            self.checkout, {"FASTDEPLOY_OPS_PRESS": press}, requests, plan, max_num_batched_tokens=256
        )
        return [reply["tokens"][:-1] for reply in self.run_.result("answers")["replies"]]

    def test_ratio_0_gives_the_tokens_of_no_press(self):
        self.assertEqual(self.servers_tokens("KeyDiff(0)"), self.engines_tokens(None))

    def test_snap_kv_gives_the_engines_tokens(self):
        expected = self.engines_tokens(presses.SnapKVPress(0.5))
        self.assertNotEqual(expected, self.engines_tokens(None))
        self.assertEqual(self.servers_tokens("SnapKV(0.5)"), expected)

    def test_key_diff_gives_the_engines_tokens_and_accuracy(self):
        words = f"--lengths {self.length} --samples {self.samples} --max-new-tokens 12".split()
        served = self.servers_tokens("KeyDiff(0.5)", needle=words)
        self.assertEqual(served, self.engines_tokens(presses.KeyDiffPress(0.5)))
        self.assertGreater(self.run_.total("press", "prompts"), self.samples)
        rows = [*map(json.loads, (self.run_.folder / "needle-results/rows.jsonl").read_text().splitlines())]
        options = {"ratios": [0.5], "lengths": [self.length], "samples": self.samples, "max_new_tokens": 12}
        results = needle.evaluate(self.llm, ["KeyDiff"], **options)[1::2]
        self.assertEqual([row["expected"] for row in rows], [result.expected for result in results])
        counts = sum(row["correct"] for row in rows), sum(result.correct for result in results)
        print("Correct in the server, and in the engine:", counts)
        # The server keeps the system prompt, and presses the question too.
        self.assertLessEqual(abs(counts[0] - counts[1]), 2)
