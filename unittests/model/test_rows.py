import numpy as np

import fastdeploy_ops as ops
from unittests.support.op_case import OpCase
from unittests.support.places import FLOAT_DTYPES, PlaceCase, f32, i64


class TestEmbeddingLookup(OpCase, PlaceCase):
    op = staticmethod(ops.embedding_lookup)

    @staticmethod
    def reference(ids, table):
        out = np.zeros((len(ids), table.shape[1]), table.dtype)
        known = (ids >= 0) & (ids < len(table))
        out[known] = table[ids[known]]
        return out

    def example(self, batch):
        table = self.rng.standard_normal((11, self.rng.choice([2, 7, 48, 576])))
        return {"ids": self.rng.integers(-1, 12, batch), "table": table.astype(self.rng.choice(FLOAT_DTYPES))}

    def test_wide_rows_and_wild_ids(self):
        self.check(
            {"ids": i64([2, -(2**63), 2**63 - 1, 2**32, 0]), "table": f32(self.rng.random((3, 70_001)))}
        )


class TestAddRows(OpCase, PlaceCase):
    op = staticmethod(ops.add_rows)

    @staticmethod
    def reference(x, addend):
        x[:] = (f32(x) + f32(addend)).astype(x.dtype)

    def example(self, batch):
        width, dtype = self.rng.choice([2, 8, 13, 320]), self.rng.choice(FLOAT_DTYPES)
        shapes = {"x": (batch, width), "addend": (self.rng.choice([1, batch]), width)}
        return {name: self.rng.standard_normal(shape).astype(dtype) for name, shape in shapes.items()}

    def test_a_bias_as_a_vector(self):
        self.check({"x": f32([[1, 2], [3, 4]]), "addend": f32([10, 20])})

    def test_another_row_count_is_named(self):
        self.assert_refused(
            {"x": np.ones((3, 2), np.float32), "addend": None}, "addend", f32([[1, 2]] * 2), "one row, or"
        )
