"""Tiny checkpoints whose sizes suit the quantised formats, and what a quantised model must equal."""

import numpy as np
import paddle
from safetensors.numpy import load_file, save_file

from unittests.support import tiny_models as tiny
from unittests.support.engine_case import EngineCase

# The width ends in half a group of 128, and the keys' outputs are half a block.
SIZES = {
    "hidden_size": 192,
    "intermediate_size": 320,
    "moe_intermediate_size": 128,
    "num_attention_heads": 4,
    "num_key_value_heads": 1,
    "head_dim": 64,
}
TOKENS = tiny.TOKENS[:140]


class QuantizedCase(EngineCase):
    def plain(self, family, changes=None, name="plain"):
        """Write an unquantised checkpoint. Returns its folder and its tensors."""
        folder = tiny.write_checkpoint(self.folder / name, family, SIZES | (changes or {}))
        return folder, load_file(folder / "model.safetensors")

    @staticmethod
    def projections_of(tensors):
        return {
            name.removesuffix(".weight"): w for name, w in tensors.items() if name.endswith("_proj.weight")
        }

    @staticmethod
    def save(folder, tensors):
        save_file({name: np.array(t, order="C") for name, t in tensors.items()}, folder / "model.safetensors")

    @staticmethod
    def formats_of(llm):
        """Return the formats that the layers' products run in."""
        parts = [
            part
            for layer in llm._model.layers
            for part in (layer.qkv, layer.output, layer.gate_up, layer.down)
        ]
        experts = [layer.experts for layer in llm._model.layers if layer.experts]
        weights = [part.weight for part in parts if part] + [w for e in experts for w in (e.gate_up, e.down)]
        return {weight.format for weight in weights}

    def assert_same_logits(self, llm, reference):
        """A GPU rounds to 16 bits, and the rows of an fp8 product to fp8. That can change the experts."""
        got, expected = llm.logits(TOKENS), reference.logits(TOKENS)
        errors = np.linalg.norm(got - expected, axis=1) / np.linalg.norm(expected, axis=1)
        if not self.on_gpu:
            return self.assertLess(errors.max(), 1e-4)
        is_bfloat16 = llm._model.embeddings.dtype == paddle.bfloat16
        self.assertLess(
            np.quantile(errors, 0.7), 0.25 if "fp8" in self.formats_of(llm) else 0.08 if is_bfloat16 else 0.02
        )
