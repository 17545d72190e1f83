import collections
import json

import numpy as np
import paddle
from safetensors.numpy import save_file

import fastdeploy_ops as ops
from fastdeploy_ops.engine import LLM
from unittests.support import tiny_models as tiny
from unittests.support.places import PlaceCase
from unittests.support.processes import ROOT, ProcessCase

FIXTURES = ROOT / "unittests/fixtures"
FILTERS = "temperature", "top_k", "top_p", "min_p"
PENALTIES = "repetition_penalty", "frequency_penalty", "presence_penalty"


class EngineCase(PlaceCase, ProcessCase):
    """The CPU computes in float32, as the references do. On a GPU, the tiny models run in float16."""

    cards = ()

    @property
    def near_tie(self):
        """Of two logits that are closer than this, rounding may make either the larger."""
        return 0.04 if self.on_gpu else 0

    def load(self, folder, **options):
        return LLM(folder, **{"dtype": "float16" if self.on_gpu else None} | options)

    def tiny(self, name="qwen3", changes=None, **options):
        return self.load(tiny.write_checkpoint(self.folder / name, name, changes), **options)

    def cycling(self, text, files=None, **options):
        """A model that always gives the token after its last one in `text`, whose tokens must differ.

        `files` has other contents for the JSON files, by name.
        """
        files = files or {}
        config = tiny.COMMON | tiny.CONFIGS["qwen3"] | files.get("config", {})
        cycle = list(text.encode() if isinstance(text, str) else text)
        weights = {
            name: np.zeros(w.shape, "float32") + ("norm" in name)
            for name, w in tiny.weights_of(config).items()
        }
        for name in ("model.embed_tokens.weight", "lm_head.weight"):
            weights[name] = np.zeros((config["vocab_size"], config["hidden_size"]), "float32")
        weights["model.embed_tokens.weight"][cycle, range(len(cycle))] = 1
        weights["lm_head.weight"][np.roll(cycle, -1), range(len(cycle))] = 1
        save_file(weights, tiny.write_checkpoint(self.folder, "qwen3") / "model.safetensors")
        for name, settings in (files | {"config": config}).items():
            self.write(f"{name}.json", json.dumps(settings))
        return self.load(self.folder, **options)

    def assert_reply(self, text, expected):
        """The text may leave the NumPy model's reply only at a near-tie."""
        # Float16 keys and values fall on other 4-bit codes, which moves a margin by up to 0.2.
        near_tie = self.near_tie * (6 if expected.is_quantized else 1)
        if min(expected.margins) >= near_tie:
            self.assertEqual(text, expected.text)
        else:
            start = expected.text_before(near_tie)
            self.assertEqual(text[: len(start)], start)

    def cache_bytes(self, tokens):
        """The size of this many tokens of the tiny Qwen3: 2 layers of 2 heads of 64, at full precision."""
        return tokens * 2 * 2 * 64 * 2 * (2 if self.on_gpu else 4)

    def assert_drawn_as_in_a_plain_loop(self, llm, prompt, sampling, tokens, is_whole=True):
        """Each token must be the one drawn from the logits of one pass, without a batch or guesses."""
        logits = llm.logits(prompt + tokens)[len(prompt) - 1 :]
        for position, token in enumerate((tokens + [tiny.END] * is_whole)[: sampling.max_new_tokens]):
            self.assert_can_draw(logits[position], prompt, sampling, tokens[:position], token, self.near_tie)
        self.assertLessEqual(len(tokens), sampling.max_new_tokens)

    def assert_can_draw(self, logits, prompt, sampling, earlier, token, near_tie):
        """The token must be the one drawn after the `earlier` ones, give or take a near-tie."""
        settings = {name: getattr(sampling, name) for name in FILTERS + PENALTIES}
        # Rounding can also move another token across a filter's edge.
        shape = 16 if near_tie else 1, len(logits)
        errors = np.random.default_rng(0).uniform(-0.5, 0.5, shape).astype(np.float32) * near_tie
        row = logits.copy()
        row[token] += near_tie
        for biased, bias in (sampling.logit_bias or {}).items():
            row[biased] += bias
        row[[*sampling.banned_tokens, *[tiny.END] * (len(earlier) < sampling.min_tokens)]] = -np.inf
        if sampling.token_mask:
            row[~sampling.token_mask(earlier)] = -np.inf
        values = sampling.seed, len(earlier), [-1, *earlier], prompt
        *arguments, history, prompt_ids = (paddle.to_tensor([value] * len(errors)) for value in values)
        rows = paddle.to_tensor(row + errors)
        drawn = ops.sample_tokens(rows, *arguments, history=history, prompt_ids=prompt_ids, **settings)
        self.assertIn(token, drawn.tokens.tolist(), len(earlier))

    def assert_logprobs(self, llm, tokens, logprobs, likeliest):
        """`logprobs` are those of the last tokens."""
        logits = llm.logits(tokens)[len(tokens) - 1 - len(logprobs) : -1].astype(np.float64)
        expected = logits - np.logaddexp.reduce(logits, axis=1, keepdims=True)
        slack = self.near_tie or 1e-4
        for token, given, row in zip(tokens[len(tokens) - len(logprobs) :], logprobs, expected, strict=True):
            self.assertEqual(given.keys(), {*list(given)[:likeliest], token})
            np.testing.assert_allclose(list(given.values()), row[list(given)], atol=slack)
            np.testing.assert_allclose(
                list(given.values())[:likeliest], np.sort(row)[::-1][:likeliest], atol=slack
            )

    def finish(self, llm):
        """Step until all added requests have ended, and return their completions by id."""
        completions = {}
        while llm.has_unfinished_requests():
            completions |= {delta.index: delta.completion for delta in llm.step() if delta.completion}
        return completions

    def completions_of(self, deltas):
        """Check that each request's deltas add up to its completion, and return those by index and sample."""
        by_request = collections.defaultdict(list)
        for delta in deltas:
            by_request[delta.index, delta.sample].append(delta)
        for *earlier, last in by_request.values():
            done, all_deltas = last.completion, [*earlier, last]
            self.assertFalse(any(delta.completion for delta in earlier))
            self.assertEqual([token for delta in all_deltas for token in delta.tokens], done.tokens)
            self.assertEqual("".join(delta.text for delta in all_deltas), done.text)
            if done.logprobs is not None:
                self.assertEqual([entry for delta in all_deltas for entry in delta.logprobs], done.logprobs)
        return {key: by_request[key][-1].completion for key in sorted(by_request)}
