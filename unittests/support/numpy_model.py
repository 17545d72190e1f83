"""The tiny Qwen3 model in NumPy, on a dense cache that masks evicted tokens."""

from dataclasses import dataclass
from types import SimpleNamespace

import numpy as np

from unittests.support import paged
from unittests.support import tiny_models as tiny


def text_of(tokens):
    return bytes(token for token in tokens if token < 256).decode(errors="replace")


@dataclass
class Reply:
    tokens: list
    margins: list  # Each token's lead over the runner-up.
    is_quantized: bool

    @property
    def text(self):
        return text_of(self.tokens)

    def text_before(self, near_tie):
        """Up to the first token with a smaller margin. A last incomplete character is left out."""
        sure = next(i for i, margin in enumerate(self.margins) if margin < near_tie)
        return text_of(self.tokens[:sure]).rstrip("\N{REPLACEMENT CHARACTER}")


class NumpyQwen3:
    """If `quantized`, it rounds to 4 bits where the quantized cache should."""

    def __init__(self, quantized):
        self.weights = {
            k: v.astype("float32") for k, v in tiny.weights_of(tiny.COMMON | tiny.CONFIGS["qwen3"]).items()
        }
        self.cache, self.packed, self.quantized = np.zeros((2, 2, 0, 2, 64), "float32"), 0, quantized
        self.keep = np.ones((2, 2, 0), bool)  # [layers, KV heads, first tokens]
        self.seen = []  # What each layer's attention got in the last call.

    def norm(self, x, name):
        return x / np.sqrt((x * x).mean(-1, keepdims=True) + 1e-5) * self.weights[f"model.{name}.weight"]

    def project(self, x, name):
        return x @ self.weights[f"model.{name}_proj.weight"].T

    def feed(self, tokens):
        return self.feed_embeddings(self.weights["model.embed_tokens.weight"][tokens])

    def feed_embeddings(self, x):
        before, self.seen = self.cache.shape[2], []
        angles = (before + np.arange(len(x)))[:, None] * 5e4 ** (-np.arange(32) / 32)
        self.cache = np.pad(self.cache, [(0, 0), (0, 0), (0, len(x)), (0, 0), (0, 0)])
        for index, (keys, values) in enumerate(self.cache):
            layer = f"layers.{index}"
            normed = self.norm(x, f"{layer}.input_layernorm")
            q, k, v = (self.project(normed, f"{layer}.self_attn.{n}").reshape(len(x), -1, 64) for n in "qkv")
            q, k = self.norm(q, f"{layer}.self_attn.q_norm"), self.norm(k, f"{layer}.self_attn.k_norm")
            self.seen.append(SimpleNamespace(hidden=normed, raw_q=q))
            q, k = (paged.rotate(heads, np.cos(angles), np.sin(angles)) for heads in (q, k))
            keys[before:], values[before:], self.seen[-1].q = k, v, q
            out = []
            for h, evicted in enumerate(map(np.flatnonzero, ~self.keep[index])):
                kept = (np.delete(both[:, h], evicted, 0) for both in (keys, values))
                out.append(paged.attend(q[:, 2 * h : 2 * h + 2], *kept, before - len(evicted)))
            x = x + self.project(np.hstack(out).reshape(len(x), -1), f"{layer}.self_attn.o")
            normed = self.norm(x, f"{layer}.post_attention_layernorm")
            gate, up = (self.project(normed, f"{layer}.mlp.{name}") for name in ("gate", "up"))
            x = x + self.project(gate / (1 + np.exp(-gate)) * up, f"{layer}.mlp.down")
        if self.quantized and (before == 0 or before - self.packed >= 127):
            self.cache[:, :, self.packed :] = paged.round_trip(self.cache[:, :, self.packed :])
            self.packed = self.cache.shape[2]
        self.logits = self.weights["lm_head.weight"] @ self.norm(x[-1], "norm")
        return int(self.logits.argmax())

    def probe(self, tokens):
        """Run the tokens without keeping them. Returns logits [layers, KV heads, group, rows, keys]."""
        cache = self.cache
        self.feed(tokens)
        keys, self.cache = self.cache[:, 0], cache
        queries = np.array([layer.q for layer in self.seen]).reshape(2, -1, 2, 2, 64)
        is_later = np.arange(keys.shape[1]) > cache.shape[2] + np.arange(len(tokens))[:, None]
        return np.where(is_later, -np.inf, np.einsum("lihgd,ljhd->lhgij", queries, keys, optimize=True) / 8)

    def reply(self, question, count):
        reply, fed = Reply([], [], self.quantized), list(question.encode())
        while len(reply.tokens) < count and fed != [tiny.END]:
            fed = [self.feed(fed)]
            reply.tokens += fed
            reply.margins.append(np.diff(np.sort(self.logits)[-2:]).item())
        return reply

    def answer(self, opening, question, count):
        self.feed([tiny.BEGIN, *opening.encode()])
        return self.reply(question, count)
