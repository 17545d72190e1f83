import numpy as np

import fastdeploy_ops as ops
from unittests.support import moe
from unittests.support.op_case import OpCase
from unittests.support.places import (
    BFLOAT16,
    FLOAT_DTYPES,
    PlaceCase,
    assert_same_bits,
    f32,
    i64,
    only_if,
    to_numpy,
)

UNUSED = (
    "up_proj_in_scale",
    "up_gate_proj_scale",
    "down_proj_scale",
    "down_proj_in_scale",
    "expert_idx_per_token",
    "max_tokens_per_expert",
)
# Hidden and inner widths: whole panels, parts of them, many rounds, and what no tuned kernel takes.
WIDTHS = (128, 64), (72, 40), (328, 136), (8, 8), (13, 5)
first_form_only = only_if(lambda cls: not cls.form)


class TestMoeExpertFfn(OpCase, PlaceCase):
    op = staticmethod(ops.moe_expert_ffn)

    @staticmethod
    def reference(
        permute_input,
        tokens_expert_prefix_sum,
        up_gate_proj_weight,
        down_proj_weight,
        up_gate_proj_bias,
        used_in_ep_low_latency,
        activation,
        **unused,
    ):
        out, start = np.zeros_like(permute_input), 0
        for expert, end in enumerate(tokens_expert_prefix_sum):
            rows = (expert, slice(max(end, 0))) if used_in_ep_low_latency else slice(start, end)
            bias = 0 if up_gate_proj_bias is None else up_gate_proj_bias[expert].ravel()
            weights = up_gate_proj_weight[expert], down_proj_weight[expert]
            out[rows], start = moe.expert_mlp(permute_input[rows], *weights, bias, activation), end
        return out

    def assert_outcome(self, arguments, *others):
        self.used = ...
        if arguments["used_in_ep_low_latency"]:
            self.used = (
                np.arange(arguments["permute_input"].shape[1])
                < arguments["tokens_expert_prefix_sum"][:, None]
            )
        return super().assert_outcome(arguments, *others)

    def assert_output(self, name, got, expected):
        if name != "out":
            return assert_same_bits(got, expected, name)
        self.assertEqual(got.shape, expected.shape)
        moe.assert_rows_near(got[self.used], expected[self.used], name)

    def call_for(self, counts, widths, dtype, is_masked=False, **changes):
        experts, (width, inner) = len(counts), widths
        rows = (experts, max(counts)) if is_masked else (sum(counts),)
        return {
            "permute_input": (2 * self.rng.standard_normal((*rows, width))).astype(dtype),
            "tokens_expert_prefix_sum": i64(counts if is_masked else np.cumsum(counts)),
            **moe.expert_weights(self.rng, experts, width, inner, dtype),
            "up_gate_proj_bias": self.rng.normal(
                0, 3, (experts, *[1] * self.rng.integers(2), 2 * inner)
            ).astype(dtype),
            **dict.fromkeys(UNUSED),
            "quant_method": "w16a16",
            "used_in_ep_low_latency": is_masked,
            "estimate_total_token_nums": int(sum(counts)),
            "hadamard_block_size": 128,
            "activation": str(self.rng.choice(["swiglu", "swigluoai"])),
        } | changes

    def example(self, batch):
        counts = self.rng.multinomial(batch, self.rng.dirichlet([0.3] * self.rng.choice([1, 4, 9])))
        widths = WIDTHS[self.rng.integers(len(WIDTHS))]
        return self.call_for(counts, widths, self.rng.choice(FLOAT_DTYPES), self.rng.random() < 0.3)

    @first_form_only
    def test_each_kernel_at_the_edges_of_its_tiles(self):
        few, many = [0, 1, 16, 17, 64, 65, *[0] * 4], [63, 0, 128, 129, 1, 200]
        for i, widths in enumerate(WIDTHS[:4] * 2):
            for counts in (few, many):
                with self.subTest(widths=widths, counts=counts):
                    call = self.call_for(counts, widths, (BFLOAT16, np.float16)[i % 2], is_masked=i % 3 == 2)
                    self.check(call | {"activation": "swiglu", "up_gate_proj_bias": None} if i < 4 else call)

    @first_form_only
    def test_more_tiles_than_thread_blocks(self):
        self.check(self.call_for([1] * 2300, (8, 8), BFLOAT16))
        self.check(self.call_for([130] * 150, (72, 8), BFLOAT16))

    def test_empty_experts_are_not_read_and_later_rows_get_zeros(self):
        call = self.call_for([3, 0, 4], (64, 64), np.float16, tokens_expert_prefix_sum=i64([3, 3, 5]))
        call["up_gate_proj_weight"][1] = call["down_proj_weight"][1] = call["permute_input"][5:] = np.nan
        self.assertEqual(self.check(call)["out"].any(1).tolist(), [True] * 5 + [False] * 2)

    @first_form_only
    def test_a_nan_row_stays_alone(self):
        for count in (20, 200):
            tensors = self.tensors(self.taken(call := self.call_for([count, count], (72, 40), BFLOAT16)))
            clean = to_numpy(self.op(**tensors))
            call["permute_input"][count] = np.nan
            spoiled = to_numpy(self.op(**tensors | {"permute_input": self.tensor(call["permute_input"])}))
            assert_same_bits(np.delete(spoiled, count, 0), np.delete(clean, count, 0))

    @first_form_only
    def test_a_row_has_the_same_bits_in_any_batch_in_deterministic_mode(self):
        self.set_environment(FD_DETERMINISTIC_MODE="1")
        call = self.taken(self.call_for([200, 150], (328, 136), BFLOAT16))
        whole = to_numpy(self.op(**self.tensors(call)))
        few = {
            "permute_input": call["permute_input"][[77, 200, 349]],
            "tokens_expert_prefix_sum": i64([1, 3]),
        }
        assert_same_bits(to_numpy(self.op(**self.tensors(call | few))), whole[[77, 200, 349]])

    def test_packed_weights_are_refused_by_their_method(self):
        call = self.call_for([1, 1], (8, 8), np.float16)
        call |= {name: call[name].view(np.int8) for name in ("up_gate_proj_weight", "down_proj_weight")}
        for method in ("weight_only_int8", "weight_only_int4", "w4a8", "w4afp8"):
            self.assert_refused(call, "quant_method", method, "anything but")

    def test_sizes_that_do_not_fit_are_named(self):
        call = self.call_for([1, 1], (8, 8), np.float16)
        self.assert_refused(call, "up_gate_proj_weight", np.ones((2, 8, 8), np.float16), "2 I = 16 columns")
        self.assert_refused(call, "up_gate_proj_bias", np.ones(16, np.float16), "32 in all")
        self.assert_refused(call, "permute_input", np.ones((2, 2, 8), np.float16), r"\[R, H\]")
        self.assert_refused(call, "used_in_ep_low_latency", True, r"\[E, C, H\]")


class TestMoeExpertFfnInScale(TestMoeExpertFfn):
    form = "in_scale"
    cards = ()


class TestMoeExpertFfnMaxTokens(TestMoeExpertFfnInScale):
    form = "max_tokens"


class TestFusedMoeLayer(OpCase, PlaceCase):
    op = staticmethod(ops.fused_moe_layer)

    @staticmethod
    def reference(
        hidden_states,
        router_logits,
        up_gate_proj_weight,
        down_proj_weight,
        top_k,
        bias,
        raw_weights,
        residual,
    ):
        ids, weights = moe.chosen(moe.probabilities(router_logits), bias, top_k)
        weights = weights if raw_weights else moe.over_sums(weights)
        out = np.zeros(hidden_states.shape) if residual is None else residual.astype(np.float64)
        for expert in np.unique(ids):
            tokens, j = np.nonzero(ids == expert)
            rows = moe.expert_mlp(
                hidden_states[tokens], up_gate_proj_weight[expert], down_proj_weight[expert]
            )
            out[tokens] += weights[tokens, j, None] * f32(rows)
        return out.astype(hidden_states.dtype)

    def assert_output(self, name, got, expected):
        (moe.assert_rows_near if name == "out" else assert_same_bits)(got, expected, name)

    def example(self, batch, dtype=None):
        experts, (width, inner) = int(self.rng.choice([1, 4, 20, 50])), WIDTHS[self.rng.integers(len(WIDTHS))]
        dtype = dtype or self.rng.choice(FLOAT_DTYPES)
        return {
            "hidden_states": self.rng.standard_normal((batch, width)).astype(dtype),
            "router_logits": moe.spaced_logits(self.rng, batch, experts),
            **moe.expert_weights(self.rng, experts, width, inner, dtype),
            "top_k": int(min(self.rng.choice([1, 3]), experts)),
            "bias": moe.spaced_bias(self.rng, experts),
            "raw_weights": self.rng.random() < 0.3,
            "residual": (0.1 * self.rng.standard_normal((batch, width))).astype(dtype),
        }

    def test_it_has_the_bits_of_the_three_ops_in_every_run(self):
        for batch in (1, 2, 2, 9, 70, 700, 701):
            tensors = self.tensors(self.example(batch, BFLOAT16) | {"residual": None})
            x, logits, gate_up, down, count, bias, is_raw, _ = tensors.values()
            rows, ends, places, weights, ids, _ = ops.moe_expert_dispatch(
                x, logits, bias, None, count, False, "none", False
            )
            rows = ops.moe_expert_ffn(
                rows, ends, gate_up, down, *[None] * 5, "none", False, -1, 128, "swiglu"
            )
            apart = to_numpy(ops.moe_expert_reduce(rows, weights, places, ids, None, not is_raw, 1.0))
            for _ in range(3):
                assert_same_bits(to_numpy(self.op(**tensors)), apart)

    def test_tokens_that_share_an_expert_unsorted_and_on_large_tiles(self):
        for batch, experts in ((3, 64), (300, 3)):
            call = self.example(batch, np.float16) | moe.expert_weights(
                self.rng, experts, 136, 72, np.float16
            )
            call |= {
                "hidden_states": np.float16(self.rng.standard_normal((batch, 136))),
                "top_k": 2,
                "residual": None,
            }
            self.check(
                call
                | {
                    "router_logits": moe.spaced_logits(self.rng, batch, experts),
                    "bias": f32([2] + [0] * (experts - 1)),
                }
            )

    def test_16_bit_weights_give_the_results_of_float32_ones(self):
        call = self.example(11, BFLOAT16)
        wide = {name: f32(value) for name, value in call.items() if getattr(value, "dtype", None) == BFLOAT16}
        mixed = call | {name: wide[name] for name in ("hidden_states", "residual")}
        assert_same_bits(self.check(mixed)["out"], self.check(call | wide)["out"])

    def test_a_token_with_nan_logits_gets_only_its_residual(self):
        call = self.example(5)
        call["router_logits"][2] = np.nan
        assert_same_bits(self.check(call)["out"][2], call["residual"][2])
