"""The default attention backend: the plan once a step, and `append_attention` once a layer."""

import numpy as np

from fastdeploy import RELEASE, tensor
from fastdeploy.model_executor.ops.gpu import append_attention as append_attention_gpu
from fastdeploy.model_executor.ops.gpu import get_block_shape_and_split_kv_block

BLOCK = 64


class AppendAttentionBackend:
    def __init__(self, slots, group, rotary_embs, guesses):
        def tile_list():
            return [tensor(np.zeros(1024 * slots), "int32") for _ in range(2)] + [tensor([0], "int32", True)]

        self.decoder, self.encoder, self.kv = tile_list(), tile_list(), tile_list()
        self.on_device = [tensor([0], "int32") for _ in range(2)]
        self.maxima = tensor([0] * 9, "int32", True)
        self.group, self.rotary_embs, self.guesses = group, rotary_embs, guesses

    def forward(self, layer, qkv, caches, state):
        lengths = [state[f"seq_lens_{name}"] for name in ("encoder", "decoder", "this_time")]
        if layer == 0:
            get_block_shape_and_split_kv_block(
                *lengths, *self.decoder, *self.on_device, self.maxima, *self.encoder, *self.kv,
                64, 16, self.group, BLOCK, *[self.guesses + 1] * (RELEASE == "2.3"),
            )  # fmt: skip
        length = self.rotary_embs.shape[2]
        return append_attention_gpu(
            qkv, *caches, *lengths, state["batch_id_per_token"], state["cu_seqlens_q"], state["block_tables"],
            *self.encoder, *self.kv, *self.decoder, self.maxima, self.rotary_embs, *[None] * 16,
            1e-6, "bf16", "none", True, False, length, 0.0, 0.0, -1.0, 64, 16, 1024, length,
            self.guesses + 1, True, self.guesses > 0, 0, *[0] * (RELEASE != "2.3"),
        )  # fmt: skip
