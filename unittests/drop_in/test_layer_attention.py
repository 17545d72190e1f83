"""These tests cover the way of a fused layer's `qkv` through FastDeploy's attention to our op."""

from types import SimpleNamespace

import numpy as np

from fastdeploy_ops._drop_in.model.attention import LayerQkv
from fastdeploy_ops._drop_in.model.trials import rows_differ
from unittests.drop_in.attention_case import OP, AttentionCase, reading
from unittests.model.test_norm import normalised
from unittests.support.places import BFLOAT16, to_numpy


class TestLayerQkv(AttentionCase):
    def results(self):
        """Return those for a `LayerQkv`, and for heads that NumPy has normalised."""
        arguments, gains = self.batch(), self.rng.uniform(0.5, 2, (2, 128)).astype(BFLOAT16)
        q, k, v = np.split(arguments["qkv"].reshape(22, 6, 128), [4, 5], 1)
        normed = np.hstack([normalised(q, gains[0], 1e-6), normalised(k, gains[1], 1e-6), v]).reshape(22, -1)
        self.separate_norms = 0

        def normalise(rows, forward_meta):
            self.separate_norms += 1
            return self.tensor(normed)

        norms = SimpleNamespace(layer=normalise, arguments=lambda: (*map(self.tensor, gains), 1e-6))
        tensors = self.tensors(arguments)
        tensors["qkv"] = LayerQkv(tensors["qkv"], norms, None)
        got = self.gpu.append_attention(*(tensors[name] for name in self.form(OP).parameters))
        return [to_numpy(out).astype(np.float32) for out in (got, self.call(arguments | {"qkv": normed})[0])]

    def test_our_op_normalises_the_heads(self):
        self.start_counting()
        self.assertEqual((rows_differ(*self.results()), self.separate_norms), ("", 0))

    def test_fastdeploys_op_gets_heads_that_its_own_layer_has_normalised(self):
        self.start_with(reading(use_neox_rotary_style=lambda call: not call["use_neox_rotary_style"]))
        self.assertEqual((rows_differ(*self.results()), self.separate_norms), ("", 1))
