"""A tiny dense ERNIE 4.5 and its MTP layer in NumPy, without a cache."""

import numpy as np

from unittests.support import tiny_models as tiny

NAME, CHANGES = "ernie4_5_bias", {"num_nextn_predict_layers": 1}


class NumpyMtp:
    def __init__(self):
        stored = tiny.weights_of(tiny.COMMON | tiny.CONFIGS[NAME] | CHANGES)
        self.weights = {name.removeprefix("model."): w.astype("float64") for name, w in stored.items()}

    def norm(self, x, name):
        return x / np.sqrt((x * x).mean(-1, keepdims=True) + 1e-5) * self.weights[f"{name}.weight"]

    def linear(self, x, name):
        return x @ self.weights[f"{name}.weight"].T + self.weights.get(f"{name}.bias", 0)

    def layer(self, x, name):
        normed, turns = self.norm(x, f"{name}.input_layernorm"), np.arange(len(x))[:, None, None]
        q, k, v = (self.linear(normed, f"{name}.self_attn.{n}_proj").reshape(len(x), -1, 64) for n in "qkv")
        q, k = (
            (heads.view(complex) * np.exp(1j * turns / 1e4 ** (np.arange(32) / 32))).view(float)
            for heads in (q, k)
        )
        scores = np.einsum("ihd,jhd->hij", q, k.repeat(2, 1)) / 8
        weights = np.tril(np.exp(scores - scores.max(-1, keepdims=True)))
        attended = np.einsum("hij,jhd->ihd", weights / weights.sum(-1, keepdims=True), v.repeat(2, 1))
        x = x + self.linear(attended.reshape(len(x), -1), f"{name}.self_attn.o_proj")
        normed = self.norm(x, f"{name}.post_attention_layernorm")
        gate, up = (self.linear(normed, f"{name}.mlp.{part}_proj") for part in ("gate", "up"))
        return x + self.linear(gate / (1 + np.exp(-gate)) * up, f"{name}.mlp.down_proj")

    def logits(self, tokens, guesses):
        """Return the MTP layer's after the tokens, of which the last are this many guesses of its own."""
        embeddings, known = self.weights["embed_tokens.weight"][tokens], len(tokens) - guesses
        hidden = self.norm(self.layer(self.layer(embeddings[: known - 1], "layers.0"), "layers.1"), "norm")
        for end in range(known, len(tokens) + 1):
            halves = self.norm(embeddings[1:end], "mtp_emb_norm.0"), self.norm(hidden, "mtp_hidden_norm.0")
            joined = self.linear(np.hstack(halves), "mtp_linear_proj.0")
            hidden = np.vstack([hidden, self.norm(self.layer(joined, "mtp_block.0"), "norm")[-1]])
        return self.linear(hidden[-1], "lm_head")
