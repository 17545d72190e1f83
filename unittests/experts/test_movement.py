import numpy as np

import fastdeploy_ops as ops
from unittests.support import moe
from unittests.support.float8 import assert_near, codes_of
from unittests.support.op_case import OpCase
from unittests.support.places import FLOAT_DTYPES, PlaceCase, assert_same_bits, f32, i32


class TestMoeExpertDispatch(OpCase, PlaceCase):
    op = staticmethod(ops.moe_expert_dispatch)
    result_count = 6
    least_range = 0

    def reference(
        self,
        input,
        gating_output,
        gating_correction_bias,
        w4a8_in_scale,
        moe_topk,
        group_moe,
        topk_only_mode,
        moe_quant_type,
    ):
        values = gating_output if topk_only_mode else moe.probabilities(gating_output)
        ids, weights = moe.chosen(values, gating_correction_bias, moe_topk)
        order = ids.ravel().argsort(kind="stable")
        rows, experts, largest = input[order // moe_topk], ids.ravel()[order], f32([1])
        if moe_quant_type == "w4a8":
            scaled = (f32(127) * w4a8_in_scale[experts, None] * f32(rows)).clip(-127, 127).astype(np.float64)
            rows = np.trunc(scaled + np.copysign(0.5, scaled)).astype(np.int8)
        elif moe_quant_type == "w4afp8" and w4a8_in_scale is not None:
            rows = codes_of(f32(448) * w4a8_in_scale[experts, None] * f32(rows))
        elif moe_quant_type == "w4afp8":
            largest = abs(f32(rows)).max(1).clip(f32(self.least_range))
            rows = codes_of(f32(440) / np.where(largest == 0, 1, largest)[:, None] * f32(rows))
        counts = np.bincount(experts, minlength=values.shape[1])
        ends = counts.cumsum()
        results = rows, ends, i32(order.argsort().reshape(ids.shape).T), weights, i32(ids), i32(experts)
        return (*results, largest, counts.max(keepdims=True))[: self.result_count]

    def assert_output(self, name, got, expected):
        (assert_near if name == "topk_weight" else assert_same_bits)(got, expected, name)

    def example(self, batch):
        experts, width = int(self.rng.choice([1, 5, 64, 256])), self.rng.choice([3, 64, 200])
        return {
            "input": self.rng.standard_normal((batch, width)).astype(self.rng.choice(FLOAT_DTYPES)),
            "gating_output": moe.spaced_logits(self.rng, batch, experts),
            "gating_correction_bias": moe.spaced_bias(self.rng, experts),
            "w4a8_in_scale": f32(self.rng.uniform(0.2, 1, experts)),
            "moe_topk": int(min(self.rng.choice([1, 3, 8]), experts)),
            "group_moe": False,
            "moe_quant_type": str(self.rng.choice(["none", "w16a16", "weight_only_int8", "w4a8", "w4afp8"])),
            "topk_only_mode": self.rng.random() < 0.3,
        }

    def plain(self, **changes):
        call = {
            "input": np.float16([[0], [1], [2]]),
            "gating_output": f32([[1, 0, 2, 0], [2, 0, 0, 1], [0, 0, 2, 1]]),
        }
        call |= {
            "gating_correction_bias": None,
            "w4a8_in_scale": None,
            "moe_topk": 2,
            "moe_quant_type": "none",
        }
        return self.example(1) | call | changes

    def test_a_worked_example(self):
        outcome = self.check(self.plain())
        self.assertEqual(outcome["permute_input"].ravel().tolist(), [0, 1, 0, 2, 1, 2])
        self.assertEqual(outcome["tokens_expert_prefix_sum"].tolist(), [2, 2, 4, 6])
        self.assertEqual(outcome["permute_indices_per_token"].tolist(), [[2, 1, 3], [0, 4, 5]])
        self.assertEqual(outcome["expert_idx_per_token"].tolist(), [0, 0, 2, 2, 3, 3])

    def test_nan_logits_still_give_each_choice_a_row(self):
        for skips_softmax in (False, True):
            logits = f32([[np.nan] * 4, [1, np.nan, 3, 2], [0, 0, 0, 0]])
            outcome = self.check(self.plain(gating_output=logits, topk_only_mode=skips_softmax))
            self.assertEqual(outcome["topk_idx"].tolist(), [[0, 1], [2, 3], [0, 1]])

    def test_what_is_left_to_fastdeploy_is_named(self):
        self.assert_refused(self.plain(), "group_moe", True, "False")
        self.assert_refused(self.plain(), "moe_quant_type", "w4a8", "a tensor")


class TestMoeExpertDispatchDequantScale(TestMoeExpertDispatch):
    form = "dequant_scale"
    result_count = 7

    def test_each_row_can_have_its_own_scale(self):
        for batch in (1, 40):
            self.check(self.example(batch) | {"moe_quant_type": "w4afp8", "w4a8_in_scale": None})
        scales = self.check(self.plain(moe_quant_type="w4afp8"))["dequant_scale"]
        assert_same_bits(scales, f32([self.least_range, 1, self.least_range, 2, 1, 2]))


class TestMoeExpertDispatchMaxTokens(TestMoeExpertDispatchDequantScale):
    form = "max_tokens"
    result_count = 8
    least_range = 1e-4

    def test_the_busiest_expert_is_counted(self):
        logits = f32([[0, 0, 2, 1], [1, 0, 2, 0], [0, 1, 2, 0]])
        for kind in ("w16a16", "w4afp8"):
            outcome = self.check(self.plain(gating_output=logits, moe_quant_type=kind))
            self.assertEqual(outcome["max_tokens_per_expert"].tolist(), [3])


class TestMoeExpertReduce(OpCase, PlaceCase):
    op = staticmethod(ops.moe_expert_reduce)

    @staticmethod
    def reference(
        ffn_out,
        top_k_weight,
        permute_indices_per_token,
        top_k_indices,
        down_proj_bias,
        norm_topk_prob,
        routed_scaling_factor,
    ):
        out = np.zeros((len(top_k_weight), ffn_out.shape[1]))
        weights = moe.over_sums(top_k_weight) if norm_topk_prob else top_k_weight
        for (token, j), expert in np.ndenumerate(top_k_indices):
            if expert >= 0 and 0 <= (row := permute_indices_per_token[j, token]) < len(ffn_out):
                bias = 0 if down_proj_bias is None else f32(down_proj_bias[expert])
                out[token] += weights[token, j] * (f32(ffn_out[row]) + bias)
        return (out * routed_scaling_factor).astype(ffn_out.dtype)

    def assert_output(self, name, got, expected):
        assert_near(got, expected, name, absolute=1e-5) if name == "out" else assert_same_bits(
            got, expected, name
        )

    def example(self, batch):
        count, width, dtype = (
            self.rng.choice([1, 6, 8, 11]),
            self.rng.choice([5, 8, 136]),
            self.rng.choice(FLOAT_DTYPES),
        )
        return {
            "ffn_out": self.rng.standard_normal((batch * count, width)).astype(dtype),
            "top_k_weight": f32(self.rng.random((batch, count))),
            "permute_indices_per_token": i32(self.rng.permutation(batch * count).reshape(count, batch)),
            "top_k_indices": i32(self.rng.integers(-1, 9, (batch, count))),
            "down_proj_bias": self.rng.standard_normal((9, width)).astype(dtype),
            "norm_topk_prob": self.rng.random() < 0.5,
            "routed_scaling_factor": float(self.rng.choice([1, 2.5])),
        }

    def test_choices_without_a_row_add_nothing(self):
        call = {"ffn_out": np.float16([[np.nan], [8]]), "top_k_weight": f32([[1, 1, 2], [0, 0, 0]])}
        call |= {
            "permute_indices_per_token": i32([[0, 1], [-1, 1], [1, 2]]),
            "top_k_indices": i32([[-1, 0, 0], [0, 1, 2]]),
        }
        call |= {"down_proj_bias": None, "norm_topk_prob": True, "routed_scaling_factor": 1.0}
        self.assertEqual(self.check(call)["out"].tolist(), [[4], [0]])
