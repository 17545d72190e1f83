"""A real checkpoint. Its attention is FastDeploy's backend, and the rest is the engine's layers."""

import numpy as np

from fastdeploy import tensor
from fastdeploy.model_executor.layers.attention import BLOCK, AppendAttentionBackend
from fastdeploy_ops.engine._models.layers import to_float32


class Llama:
    def __init__(self, weights, slots, length, guesses):
        self.weights, config = weights, weights.config
        angles = np.tile(config.rope.tables(length), 2)[:, None, :, None]
        self.backend = AppendAttentionBackend(
            slots, config.heads // config.kv_heads, tensor(angles, "float32"), guesses
        )
        shape = slots * (length // BLOCK + 2), config.kv_heads, BLOCK, config.head_size
        zeros = np.zeros(shape, weights.embeddings[:1].numpy().dtype)
        self.caches = [(tensor(zeros), tensor(zeros)) for _ in weights.layers]

    def forward(self, state):
        def attend(layer, _, qkv):
            return self.backend.forward(layer, qkv, self.caches[layer], state)

        stream = self.weights.hidden_states(state["ids_remove_padding"], attend, lambda rows: rows)
        return stream.normalized(self.weights.norm)

    def compute_logits(self, hidden):
        return tensor(to_float32(self.weights.head(hidden)))
