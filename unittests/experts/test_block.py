import itertools

import numpy as np

from fastdeploy_ops._ops import internal
from unittests.experts.test_products import FFN_KINDS, any_experts
from unittests.model.test_norm import normalised
from unittests.support import gemm_weights, moe
from unittests.support.op_case import OpCase
from unittests.support.places import BFLOAT16, PlaceCase, assert_same_bits, f32, to_numpy

KINDS = FFN_KINDS + gemm_weights.FP8_KINDS
# A rounding moves a logit by less. If the choice depends on so little, either expert is right.
NEAR_TIE = 0.04


class TestMoeBlock(OpCase, PlaceCase):
    op = staticmethod(internal.moe_block)

    def reference(
        self, hidden_states, norm_weight, epsilon, router_weight, bias, top_k, weight_format, **matrices
    ):
        x = hidden_states if norm_weight is None else normalised(hidden_states, norm_weight, epsilon)
        logits = (x.astype(np.float64) @ router_weight.astype(np.float64)).astype(router_weight.dtype)
        ids, weights = moe.chosen(moe.probabilities(logits), bias, top_k)
        lowered = f32(logits) - NEAR_TIE * (np.arange(logits.shape[1]) == ids[..., None]).any(1)
        self.is_clear = (np.sort(moe.chosen(moe.probabilities(lowered), bias, top_k)[0]) == np.sort(ids)).all(
            1
        )
        self.step = 0.06 if "fp8" in (weight_format, matrices["shared_format"]) else None

        out = np.zeros(x.shape) if norm_weight is None else hidden_states.astype(np.float64)
        if matrices["shared_up_gate_weight"] is not None:
            out += f32(moe.expert_mlp(x, self.shared_multiplier(matrices)))
        for expert in np.unique(ids):
            tokens, j = np.nonzero(ids == expert)
            rows = moe.expert_mlp(x[tokens], moe.multiplier(matrices, expert, weight_format, self.on_gpu))
            out[tokens] += moe.over_sums(weights)[tokens, j, None] * f32(rows)
        return out.astype(x.dtype)

    def shared_multiplier(self, matrices):
        def multiply(rows, name):
            weight, scales = (matrices[f"shared_{name[:-5]}_{part}"] for part in ("weight", "scale"))
            weight = weight if matrices["shared_format"] else weight.T
            return gemm_weights.product(rows, matrices["shared_format"], weight, scales, None, self.on_gpu)

        return multiply

    def assert_output(self, name, got, expected):
        if name != "out":
            return assert_same_bits(got, expected, name)
        self.assertGreaterEqual(self.is_clear.sum(), len(got) // 2 - 4)
        moe.assert_rows_near(got[self.is_clear], expected[self.is_clear], name, self.step)

    def block(
        self, batch, experts, widths, dtype, kind=moe.UNQUANTIZED, shared=None, router_dtype=np.float32
    ):
        """The tokens are small, so that the residual hides nothing."""
        width, inner = widths
        call = {
            "hidden_states": (self.rng.standard_normal((batch, width)) / 8).astype(dtype),
            "norm_weight": self.rng.uniform(0.5, 1.5, width).astype(dtype),
            "epsilon": 0.01,
            "router_weight": (self.rng.standard_normal((width, experts)) / width**0.5).astype(router_dtype),
            "bias": moe.spaced_bias(self.rng, experts),
            "top_k": min(2, experts),
            "weight_format": "" if kind == moe.UNQUANTIZED else kind.format,
            **moe.expert_weights(self.rng, experts, width, inner, dtype, kind),
            "shared_format": shared.format if shared else "",
        }
        for name, sizes in {"up_gate": (width, 4 * inner), "down": (2 * inner, width)}.items():
            weight, scales, _ = (
                gemm_weights.random_weight(self.rng, shared, *sizes, dtype) if shared else [None] * 3
            )
            call |= {f"shared_{name}_weight": weight, f"shared_{name}_scale": scales}
        return call

    def example(self, batch):
        widths, dtype, kind = any_experts(self.rng, KINDS)
        experts, shared = int(self.rng.choice([1, 5, 8, 24])), kind if self.rng.integers(2) else None
        call = self.block(batch, experts, widths, dtype, kind, shared, self.rng.choice([np.float32, dtype]))
        if self.rng.integers(3) == 0:
            call |= {"norm_weight": None, "hidden_states": (8 * f32(call["hidden_states"])).astype(dtype)}
        return call

    def test_routers_of_each_size_and_dtype(self):
        sizes = (
            (64, 2560, 3),
            (72, 96, 9),
            (128, 2048, 20),
            (200, 64, 140),
            (256, 7168, 2),
            (264, 32, 300),
            (8, 32, 600),
        )
        for (experts, width, batch), dtype, is_wide in itertools.product(
            sizes, (BFLOAT16, np.float16), (False, True)
        ):
            with self.subTest(experts=experts, dtype=dtype, is_wide=is_wide):
                router_dtype = np.float32 if is_wide else dtype
                self.check(self.block(batch, experts, (width, 8), dtype, router_dtype=router_dtype))

    def test_a_float32_router_keeps_its_precision(self):
        """Each expert beats the one before by less than TF32 can tell."""
        call = self.block(9, 64, (128, 64), BFLOAT16) | {"bias": None, "norm_weight": None, "top_k": 1}
        call["hidden_states"] = abs(call["hidden_states"])
        call["router_weight"] = f32(np.tile((1 + np.arange(64) * 2**-17) / 8, (128, 1)))
        by_bias = call | {"bias": f32(np.arange(64))}
        assert_same_bits(*(to_numpy(self.op(**self.tensors(self.taken(one)))) for one in (call, by_bias)))

    def test_shared_experts_of_another_format_give_the_same_bits_in_every_run(self):
        int4, int8_groups = gemm_weights.Kind("int4"), gemm_weights.Kind("int8", 128)
        for batch in (1, 2, 30, 130, 700):
            call = self.block(batch, 16, (1024, 256), BFLOAT16, int4, int8_groups)
            first, tensors = self.check(call)["out"], self.tensors(self.taken(call))
            for out in [self.op(**tensors) for _ in range(5)]:
                assert_same_bits(to_numpy(out), first)

    def test_shared_weights_with_a_row_for_each_output(self):
        call = self.block(5, 8, (128, 64), BFLOAT16, shared=moe.UNQUANTIZED) | {"shared_format": ""}
        self.check(
            call | {name: call[name].T.copy() for name in ("shared_up_gate_weight", "shared_down_weight")}
        )

    def test_what_does_not_fit_is_named(self):
        call = self.block(3, 8, (128, 64), BFLOAT16, shared=moe.UNQUANTIZED)
        self.assert_refused(
            call, "router_weight", call["router_weight"].astype(np.float16), "float32, or that of"
        )
        self.assert_refused(call, "top_k", 9, "at most the 8 experts")
        self.assert_refused(call, "shared_down_weight", None, "the other shared weight")
        self.assert_refused(call, "shared_down_weight", call["shared_down_weight"][:, :64], "H = 128")
