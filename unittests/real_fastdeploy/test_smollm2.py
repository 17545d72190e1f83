"""These tests check a real model in FastDeploy's OpenAI server against Transformers' recorded answers."""

import json
import subprocess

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


class TestSmolLM2(CheckoutCase):
    releases = ("2.6",)

    def served(self, variables, **options):
        """The first run downloads 270 MB. `pytest -s` shows the answers."""
        folder = new_folder("smollm2")
        command = server_python(), "-m", "fastdeploy_ops", "convert", RECORDED["model"], folder / "model"
        converted = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
        self.assertEqual(converted.returncode, 0, converted.stderr)
        options |= {"model": str(folder / "model"), "max_model_len": 2048, "max_num_seqs": len(CASES)}
        plan = {"over_http": True, "options": options, "scenarios": {"answers": [[*map(_asked, CASES)]]}}
        return Run(self.checkout, folder, plan, variables)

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
