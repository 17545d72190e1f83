import numpy as np

from fastdeploy_ops._ops import internal
from unittests.support.op_case import OpCase
from unittests.support.places import FLOAT_DTYPES, PlaceCase, f32


class TestWidenLogits(OpCase, PlaceCase):
    op = staticmethod(internal.widen_logits)

    @staticmethod
    def reference(logits, vocab_size):
        out = f32(logits).copy()
        out[:, vocab_size:] = -np.inf
        return out

    def example(self, batch):
        width = int(self.rng.choice([1, 8, 13, 264]))
        logits = self.rng.standard_normal((batch, width)).astype(self.rng.choice(FLOAT_DTYPES))
        return {"logits": logits, "vocab_size": int(self.rng.integers(width + 3))}
