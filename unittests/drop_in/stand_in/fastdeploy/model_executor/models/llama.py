"""A real checkpoint. Its attention is FastDeploy's backend, and the rest is the engine's layers."""

import numpy as np
import paddle

import fastdeploy_ops as ops
from fastdeploy import tensor
from fastdeploy.model_executor.layers.attention import BLOCK, AppendAttentionBackend
from fastdeploy_ops.engine._model import to_float32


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
        hidden, residual = ops.embedding_lookup(state["ids_remove_padding"], self.weights.embeddings), None
        for index, layer in enumerate(self.weights.layers):
            normed, residual = layer.attention_norm(hidden, residual)
            attended = self.backend.forward(index, layer.qkv(normed), self.caches[index], state)
            normed, residual = layer.mlp_norm(layer.output(attended), residual)
            hidden = layer.mlp(normed)
        return self.weights.norm(hidden, residual)[0]

    def compute_logits(self, hidden):
        return tensor(to_float32(paddle.matmul(hidden, self.weights.head, transpose_y=True)))
