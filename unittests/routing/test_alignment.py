import numpy as np

import fastdeploy_ops as ops
from unittests.support.op_case import OpCase
from unittests.support.places import PlaceCase, i32, i64


class ChoicesCase(OpCase):
    def example(self, batch):
        experts = int(self.rng.choice([1, 3, 8, 128, 300]))
        # Most experts of a skewed batch are empty.
        ids = self.rng.integers(-1, self.rng.choice([2, experts + 1]), (batch, self.rng.choice([1, 6, 8])))
        return {
            "topk_ids": ids.astype(self.rng.choice(["int32", "int64"])),
            "num_experts": experts,
            "GEMM_BLOCK_SIZE_M": int(self.rng.choice([1, 3, 16, 64])),
            "compute_padded_cumsum": self.rng.random() < 0.5,
        }

    def test_a_vector_and_the_most_experts(self):
        self.check(self.example(1) | {"topk_ids": self.rng.integers(0, 8192, 3000), "num_experts": 8192})
        self.assert_refused(self.draw(1), "num_experts", 8193, "at most 8192")


class TestTritonmoePreprocess(ChoicesCase, PlaceCase):
    op = staticmethod(ops.tritonmoe_preprocess)

    def reference(self, topk_ids, num_experts, GEMM_BLOCK_SIZE_M):
        count, block, listed, experts = topk_ids.size, GEMM_BLOCK_SIZE_M, [], []
        for expert in range(-1 if self.form else 0, num_experts):
            choices = np.flatnonzero(topk_ids == expert).tolist()
            listed += choices + [count] * (-len(choices) % block)
            experts += [expert] * (len(listed) // block - len(experts))
        length = count + num_experts * (block - 1)
        blocks = length // block
        if self.form:
            length = count * block if count <= num_experts else length + block - 1
            blocks = -(-length // block)
        return (
            i32(listed + [count] * (length - len(listed))),
            i32(experts + [0] * (blocks - len(experts))),
            i32([len(listed)]),
        )

    def test_a_worked_example(self):
        outcome = self.check({"topk_ids": i64([[1], [0], [1]]), "num_experts": 2, "GEMM_BLOCK_SIZE_M": 2})
        self.assertEqual(outcome["sorted_ids"][:5].tolist(), [1, 3, 0, 2, 3])
        self.assertEqual(
            (outcome["expert_ids"][:2].tolist(), outcome["num_tokens_post_pad"].item()), ([0, 1], 4)
        )


class TestTritonmoePreprocessLaterLengths(TestTritonmoePreprocess):
    form = "later_lengths"

    def test_choices_of_no_expert_come_first(self):
        outcome = self.check({"topk_ids": i64([[1, -1], [0, 1]]), "num_experts": 2, "GEMM_BLOCK_SIZE_M": 2})
        self.assertEqual(outcome["sorted_ids"].tolist(), [1, 4, 2, 4, 0, 3, 4])
        self.assertEqual(outcome["expert_ids"][:3].tolist(), [-1, 0, 1])


class TestTritonmoePreprocessFunc(TestTritonmoePreprocess):
    op = staticmethod(ops.tritonmoe_preprocess_func)
    cards = ()


class TestTritonmoePreprocessFuncLaterLengths(TestTritonmoePreprocessFunc):
    form = "later_lengths"


class TestCountTokensPerExpertFunc(ChoicesCase, PlaceCase):
    op = staticmethod(ops.count_tokens_per_expert_func)

    @staticmethod
    def reference(topk_ids, num_experts, compute_padded_cumsum=False):
        counts = np.bincount(topk_ids[topk_ids >= 0], minlength=num_experts)[:num_experts]
        padded = counts + -counts % 128
        return i32([counts, padded, padded.cumsum()][: 2 + compute_padded_cumsum])


class TestCountTokensPerExpertFuncWithFlag(TestCountTokensPerExpertFunc):
    form = "with_flag"

    def test_the_flag_adds_the_sums_of_the_padded_counts(self):
        call = {"topk_ids": i64([[2]] * 129 + [[0]]), "num_experts": 3, "compute_padded_cumsum": True}
        self.assertEqual(self.check(call)["counts"].tolist(), [[1, 0, 129], [128, 0, 256], [128, 128, 384]])
