"""These are the shapes of the models that we and our peers are timed on."""

import json
import math
from dataclasses import dataclass
from pathlib import Path

# A decode step's tokens of context.
CONTEXT = 1024
# Calls of the experts take turns among this many routings, so that no expert is still in L2.
ROUTINGS = 20
# What a weight takes under each of the engine's quantisations, with the scales of its group.
WEIGHT_BYTES = {None: 2, "wint8": 1, "fp8": 1, "wint4": 0.5 + 2 / 128}


@dataclass(frozen=True)
class Shape:
    layers: int
    width: int
    mlp_width: int
    head_size: int
    is_tied: bool
    heads: int = 32
    kv_heads: int = 8
    vocab: int = 128_256
    # With experts, the model is a Qwen3 one, and `mlp_width` is that of each.
    experts: int = 0
    top_k: int = 0

    @property
    def matrices(self) -> list[tuple[int, int]]:
        """These are a layer's dense products, as outputs and inputs."""
        q, kv = self.heads * self.head_size, self.kv_heads * self.head_size
        mlp = [] if self.experts else [(2 * self.mlp_width, self.width), (self.width, self.mlp_width)]
        return [(q + 2 * kv, self.width), (self.width, q), *mlp]

    @property
    def expert_bytes(self) -> int:
        return 6 * self.width * self.mlp_width

    def bytes_read(self, cached_tokens: int, experts: float = 0, quantization: str | None = None) -> int:
        """`experts` is how many a layer reads."""
        weights = sum(map(math.prod, self.matrices)) + experts * self.expert_bytes / 2
        layer = weights * WEIGHT_BYTES[quantization] + 4 * cached_tokens * self.kv_heads * self.head_size
        return int(self.layers * layer) + 2 * self.vocab * self.width

    def write_config(self, folder: Path, **changes: object) -> None:
        config = {
            "model_type": "llama",
            "num_hidden_layers": self.layers,
            "hidden_size": self.width,
            "intermediate_size": self.mlp_width,
            "num_attention_heads": self.heads,
            "num_key_value_heads": self.kv_heads,
            "head_dim": self.head_size,
            "vocab_size": self.vocab,
            "tie_word_embeddings": self.is_tied,
            "max_position_embeddings": 131_072,
        }
        if self.experts:
            config |= {"model_type": "qwen3_moe", "num_experts": self.experts, "norm_topk_prob": True}
            config |= {"num_experts_per_tok": self.top_k, "moe_intermediate_size": self.mlp_width}
        (folder / "config.json").write_text(json.dumps(config | changes))


# Those of Llama 3.2 1B, Llama 3.1 8B and Qwen3-30B-A3B.
SHAPES = {
    "1B": Shape(16, 2048, 8192, 64, is_tied=True),
    "8B": Shape(32, 4096, 14_336, 128, is_tied=False),
    "30B-A3B": Shape(48, 2048, 768, 128, is_tied=False, kv_heads=4, vocab=151_936, experts=128, top_k=8),
}
# The engine's models, by names such as "8B" and "8B-wint4".
MODELS = {
    f"{name}-{quantization}" if quantization else name: (shape, quantization)
    for name, shape in SHAPES.items()
    for quantization in WEIGHT_BYTES
}
