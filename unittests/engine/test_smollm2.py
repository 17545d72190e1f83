"""A real model against Transformers' recorded outputs. The first run downloads 270 MB."""

import itertools
import json
import operator
from functools import partial
from unittest import mock

import numpy as np
import paddle

from fastdeploy_ops import paged_attention
from fastdeploy_ops._needle import prompts
from fastdeploy_ops.engine import LLM
from fastdeploy_ops.presses import KeyDiffPress, Layer, Press, RestoreKVPress
from unittests.support import paged
from unittests.support.engine_case import FIXTURES, EngineCase
from unittests.support.places import cpu_only
from unittests.support.presses import default_presses, set_ratio, stand_in_data
from unittests.support.processes import ROOT

RECORDED = json.loads((FIXTURES / "transformers_smollm2.json").read_bytes())
CASES = RECORDED["generate"]
END = 2
# Logits from 16 to 32 are 0.125 apart in bfloat16, and 30 layers of rounding move them by a few such steps.
BFLOAT16_NEAR_TIE = 0.4


def with_end(completion):
    return [*completion.tokens, END] if completion.finish_reason == "stop" else completion.tokens


class TestSmolLM2(EngineCase):
    @classmethod
    def setUpClass(cls):
        cls.addClassCleanup(paddle.set_device, paddle.get_device())
        paddle.set_device(cls.device())
        cls.llm = LLM(RECORDED["model"])
        cls.addClassCleanup(delattr, cls, "llm")

    def check(self, cases, guesses):
        prompts = [case["prompt"] for case in cases]
        completions = self.llm.generate(prompts, max_new_tokens=RECORDED["new_tokens"], guesses=guesses)
        for case, completion in zip(cases, completions, strict=True):
            self.assertGreater(min(case["margins"]), 0.01, "a near-tie makes this a poor test")
            self.assertEqual(completion.prompt_tokens, case["prompt_tokens"])
            if self.on_gpu:
                self.check_up_to_near_ties(case, completion, guesses)
            else:
                self.assertEqual(with_end(completion), case["tokens"])
                self.assertEqual(completion.text, case["text"])
        return sum(len(completion.tokens) - completion.steps for completion in completions)

    def check_up_to_near_ties(self, case, completion, guesses):
        """After a near-tie, the model continues from the recorded token. `pytest -s` lists them."""
        prompt, recorded = self.llm._prompts.tokens("test", "prompt", case["prompt"]), case["tokens"]
        tokens = with_end(completion)
        while tokens != recorded:
            at = next(i for i, pair in enumerate(zip(tokens, recorded, strict=False)) if pair[0] != pair[1])
            gap = case["margins"][at]
            print(f"near-tie: {self._testMethodName}, prompt {CASES.index(case)}, token {at}, gap {gap}")
            self.assertLess(gap, BFLOAT16_NEAR_TIE)
            tokens = recorded[: at + 1]
            if left := len(recorded) - len(tokens):
                tokens += with_end(
                    self.llm.generate([prompt + tokens], max_new_tokens=left, guesses=guesses)[0]
                )

    def test_greedy_alone(self):
        for case in CASES:
            self.check([case], 0)

    def test_greedy_alone_with_speculation(self):
        self.assertGreater(sum(self.check([case], 4) for case in CASES[::2]), 0)

    def test_greedy_batched(self):
        self.assertLess(self.check(CASES, 0), self.check(CASES, 3))

    def test_near_ties_excuse_only_part_of_a_run(self):
        """In short runs too, over a third of the tokens come before the first difference."""
        cases = [case for case in CASES if case["prompt_tokens"] < 100]
        for new_tokens in (8, RECORDED["new_tokens"]):
            completions = self.llm.generate([case["prompt"] for case in cases], max_new_tokens=new_tokens)
            agreed = 0
            for case, completion in zip(cases, completions, strict=True):
                equal = map(operator.eq, with_end(completion), case["tokens"])
                agreed += sum(itertools.takewhile(bool, equal))
            self.assertGreater(agreed, len(cases) * new_tokens / 3)

    def test_a_long_text_has_the_tokens_that_transformers_gives(self):
        text = ((ROOT / "README.md").read_text() * 300)[:300_000]
        self.assertEqual(self.llm.encode(text), self.llm._text._tokenizer.backend_tokenizer.encode(text).ids)

    def test_answers(self):
        arguments = RECORDED["answer"]["arguments"] | {"max_new_tokens": RECORDED["new_tokens"]}
        answers = self.llm.answer(**arguments)["answers"]
        # The second question has no clear answer, so bfloat16 may give another.
        certain = 1 if self.on_gpu else 2
        self.assertEqual(answers[:certain], RECORDED["answer"]["answers"][:certain])
        self.assertIn("4417", self.llm.answer(**arguments, cache="quantized")["answers"][0])

    def test_a_press_keeps_the_answer_and_frees_memory(self):
        arguments = RECORDED["answer"]["arguments"] | {"max_new_tokens": 8}
        for cache in ("dynamic", "quantized"):
            with self.subTest(cache):
                result = self.llm.answer(**arguments, press=KeyDiffPress(0.3), cache=cache)
                self.assertIn("4417", result["answers"][0])
                self.assertLess(result["cache_bytes_after"], result["cache_bytes_before"])

    def check_presses(self, cache):
        """kvpress's own test. This model often misses the needle, so only certainties are asserted."""
        prompt = prompts.generated(0, 520, 0, lambda text: len(self.llm.encode(text)) + 32)
        presses, evict, errors = default_presses(stand_in_data(30, 9, 3, 64, 576)), Layer.evict, []
        ask = partial(
            self.llm.compare,
            prompt.context,
            question=prompt.question,
            answer_prefix=prompt.answer_prefix,
            cache=cache,
            max_new_tokens=9,
        )
        settable = [press for press in presses if set_ratio(press, 0)]
        plain, *results = ask([None, *settable])
        self.assertEqual(results, [plain] * 24)

        def evict_and_attend(layer, keep):
            keys, values, marks = layer.keys.numpy(), layer.values.numpy(), np.asarray(keep)
            evict(layer, keep)
            q, cached = (
                np.random.default_rng(0).standard_normal((1, 3, 3, 64), np.float32),
                dict(layer.arguments),
            )
            del cached["length"]
            # The query takes the place of the last token at full precision, if there is one.
            lens = cached["cache_lens"].numpy()
            cached |= {
                "cache_lens": paddle.to_tensor((lens - 1).clip(0)),
                "block_tables": cached["block_tables"][:, :, : 99 * bool(lens.any())],
            }
            out = paged_attention(
                paddle.to_tensor(q.reshape(1, -1)), paddle.to_tensor([0, 1], "int32"), **cached
            )
            for head, got in enumerate(out.numpy().reshape(3, 3, 64)):
                masked = (np.delete(dense[head], np.flatnonzero(~marks[head]), 0) for dense in (keys, values))
                errors.append(abs(got - paged.attend(q[:, head], *masked, 9999)[0]).max() / abs(values).max())
            before, after = 3 * np.ceil(marks.shape[1] / 64), np.ceil(layer.lengths / 64).sum()
            owners[layer.context.slot].freed_blocks.append(before - after)

        def note_owner(press, context, *arguments, compress=Press.compress, **keywords):
            owners[context.slot] = press
            compress(press, context, *arguments, **keywords)

        for press in settable:
            press.compression_ratio = 0.1
        # The engine runs a snapshot of each press, which shares this list with it.
        for press in presses:
            press.freed_blocks = []
        owners = {}
        with (
            mock.patch.object(Layer, "evict", evict_and_attend),
            mock.patch.object(Press, "compress", note_owner),
        ):
            results = ask(presses)
        self.assertTrue(len(errors) > 22 * 90 and max(errors) < 1e-4, max(errors))
        block_bytes = 64 * 64 * (8 if cache == "dynamic" else 1.25)
        for press, result in zip(presses, results, strict=True):
            with self.subTest(type(press)):
                freed = result["cache_bytes_before"] - result["cache_bytes_after"]
                if not (
                    cache == "quantized" and isinstance(press, RestoreKVPress)
                ):  # Its own tokens are not packed.
                    self.assertEqual(freed, sum(press.freed_blocks) * block_bytes)
                    self.assertTrue(freed > 0 or press not in settable)

    @cpu_only
    def test_every_press_on_the_plain_cache(self):
        self.check_presses("dynamic")

    @cpu_only
    def test_every_press_on_the_4_bit_cache(self):
        self.check_presses("quantized")

    @cpu_only
    def test_json_example(self):
        printed = self.python(ROOT / "examples/json_output.py")
        self.assertIn("0 {'city': 'Paris', 'continent': 'Europe'}", printed)
        self.assertRegex(printed, r"1 \{'city': '.*', 'continent': '\w+'\}")

    @cpu_only
    def test_examples_in_the_docs_run(self):
        self.run_examples(with_engine=True)
