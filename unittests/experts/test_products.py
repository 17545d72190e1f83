import itertools

import numpy as np

import fastdeploy_ops as ops
from unittests.support import gemm_weights, moe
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
    "down_proj_in_scale",
    "expert_idx_per_token",
    "max_tokens_per_expert",
)
# Hidden and inner widths: whole panels, parts of them, many rounds, and what no tuned kernel takes.
WIDTHS = (128, 64), (72, 40), (328, 136), (8, 8), (13, 5)
PACKED_WIDTHS = (128, 64), (64, 192), (320, 128)
FFN_KINDS = [kind for kind in gemm_weights.PACKED_KINDS if not kind.has_zero_points]
first_form_only = only_if(lambda cls: not cls.form)


def any_experts(rng, quantized_kinds):
    """Return the hidden and inner widths, the dtype and the kind of weight."""
    if rng.integers(2):
        return WIDTHS[rng.integers(len(WIDTHS))], rng.choice(FLOAT_DTYPES), moe.UNQUANTIZED
    widths = PACKED_WIDTHS[rng.integers(len(PACKED_WIDTHS))]
    return widths, rng.choice(FLOAT_DTYPES[1:]), quantized_kinds[rng.integers(len(quantized_kinds))]


class TestMoeExpertFfn(OpCase, PlaceCase):
    op = staticmethod(ops.moe_expert_ffn)

    def reference(
        self,
        permute_input,
        tokens_expert_prefix_sum,
        up_gate_proj_bias,
        quant_method,
        used_in_ep_low_latency,
        activation,
        **weights,
    ):
        out, start = np.zeros_like(permute_input), 0
        for expert, end in enumerate(tokens_expert_prefix_sum):
            rows = (expert, slice(max(end, 0))) if used_in_ep_low_latency else slice(start, end)
            bias = 0 if up_gate_proj_bias is None else up_gate_proj_bias[expert].ravel()
            multiply = moe.multiplier(weights, expert, quant_method.removeprefix("weight_only_"), self.on_gpu)
            out[rows], start = moe.expert_mlp(permute_input[rows], multiply, bias, activation), end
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

    def call_for(self, counts, widths, dtype, is_masked=False, kind=moe.UNQUANTIZED, **changes):
        experts, (width, inner) = len(counts), widths
        rows = (experts, max(counts)) if is_masked else (sum(counts),)
        return {
            "permute_input": (2 * self.rng.standard_normal((*rows, width))).astype(dtype),
            "tokens_expert_prefix_sum": i64(counts if is_masked else np.cumsum(counts)),
            **moe.expert_weights(self.rng, experts, width, inner, dtype, kind),
            "up_gate_proj_bias": self.rng.normal(
                0, 3, (experts, *[1] * self.rng.integers(2), 2 * inner)
            ).astype(dtype),
            **dict.fromkeys(UNUSED),
            "quant_method": "w16a16" if kind == moe.UNQUANTIZED else f"weight_only_{kind.format}",
            "used_in_ep_low_latency": is_masked,
            "estimate_total_token_nums": int(sum(counts)),
            "hadamard_block_size": 128,
            "activation": str(self.rng.choice(["swiglu", "swigluoai"])),
        } | changes

    def example(self, batch):
        counts = self.rng.multinomial(batch, self.rng.dirichlet([0.3] * self.rng.choice([1, 4, 9])))
        widths, dtype, kind = any_experts(self.rng, FFN_KINDS)
        return self.call_for(counts, widths, dtype, self.rng.random() < 0.3, kind)

    @first_form_only
    def test_tiles_of_each_height_with_any_rows(self):
        kinds, dtypes = (
            (moe.UNQUANTIZED, *FFN_KINDS[:2], FFN_KINDS[-1]),
            itertools.cycle((BFLOAT16, np.float16, BFLOAT16)),
        )
        for kind, expected_rows in itertools.product(kinds, (1, 25, 80, 250, 450, 3000)):
            with self.subTest(kind=kind, expected_rows=expected_rows):
                call = self.call_for([0, 1, 9, 17, 33, 65, 129, 450], (320, 192), next(dtypes), True, kind)
                self.check(call | {"estimate_total_token_nums": expected_rows})

    @first_form_only
    def test_few_rows_of_a_long_k(self):
        for kind, counts in itertools.product((moe.UNQUANTIZED, *FFN_KINDS), ([1, 0, 2], [30, 0, 70])):
            with self.subTest(kind=kind, counts=counts):
                self.check(self.call_for(counts, (2112, 64), BFLOAT16, kind=kind))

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
        for kind in (moe.UNQUANTIZED, *FFN_KINDS[:2]):
            call = self.taken(self.call_for([200, 150], (1088, 192), BFLOAT16, kind=kind))
            whole = to_numpy(self.op(**self.tensors(call)))
            few = {
                "permute_input": call["permute_input"][[77, 200, 349]],
                "tokens_expert_prefix_sum": i64([1, 3]),
            }
            assert_same_bits(to_numpy(self.op(**self.tensors(call | few))), whole[[77, 200, 349]])

    def test_packed_weights_that_do_not_suit_their_method_are_named(self):
        call = self.call_for([1, 1], (128, 64), np.float16, kind=gemm_weights.Kind("int4"))
        for method in ("w4a8", "w4afp8"):
            self.assert_refused(call, "quant_method", method, "anything but")
        self.assert_refused(call, "down_proj_scale", None, "a tensor for int4 weights")
        self.assert_refused(call, "up_gate_proj_scale", call["up_gate_proj_scale"][:1], r"shape \[2, 128\]")
        self.assert_refused(
            call | {"quant_method": "weight_only_int8"},
            "up_gate_proj_scale",
            call["up_gate_proj_scale"],
            r"shape \[2, 64\]",
        )
        self.assert_refused(
            call | {"quant_method": "none"},
            "up_gate_proj_weight",
            call["up_gate_proj_weight"],
            "no quantised format",
        )

    def test_sizes_that_do_not_fit_are_named(self):
        call = self.call_for([1, 1], (8, 8), np.float16)
        self.assert_refused(call, "up_gate_proj_weight", np.ones((2, 8, 8), np.float16), "2 I = 16 outputs")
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

    def reference(
        self, hidden_states, router_logits, top_k, bias, raw_weights, residual, weight_format, **matrices
    ):
        # A hidden number that rounds the other way can change its fp8 code, or a whole row's scale.
        self.step = 0.06 if weight_format == "fp8" else None
        ids, weights = moe.chosen(moe.probabilities(router_logits), bias, top_k)
        weights = weights if raw_weights else moe.over_sums(weights)
        out = np.zeros(hidden_states.shape) if residual is None else residual.astype(np.float64)
        for expert in np.unique(ids):
            tokens, j = np.nonzero(ids == expert)
            rows = moe.expert_mlp(
                hidden_states[tokens], moe.multiplier(matrices, expert, weight_format, self.on_gpu)
            )
            out[tokens] += weights[tokens, j, None] * f32(rows)
        return out.astype(hidden_states.dtype)

    def assert_output(self, name, got, expected):
        if name != "out":
            return assert_same_bits(got, expected, name)
        moe.assert_rows_near(got, expected, name, self.step)

    def example(self, batch):
        return self.layer(
            batch, int(self.rng.choice([1, 4, 20, 50])), *any_experts(self.rng, gemm_weights.QUANTIZED_KINDS)
        )

    def layer(self, batch, experts, widths, dtype, kind=moe.UNQUANTIZED):
        width, inner = widths
        return {
            "hidden_states": self.rng.standard_normal((batch, width)).astype(dtype),
            "router_logits": moe.spaced_logits(self.rng, batch, experts),
            **moe.expert_weights(self.rng, experts, width, inner, dtype, kind),
            "weight_format": "" if kind == moe.UNQUANTIZED else kind.format,
            "top_k": int(min(self.rng.choice([1, 3]), experts)),
            "bias": moe.spaced_bias(self.rng, experts),
            "raw_weights": self.rng.random() < 0.3,
            "residual": (0.1 * self.rng.standard_normal((batch, width))).astype(dtype),
        }

    def test_it_has_the_bits_of_the_three_ops_in_every_run(self):
        for batch in (1, 2, 2, 9, 70, 700, 701):
            widths, _, kind = any_experts(self.rng, FFN_KINDS)
            tensors = self.tensors(self.layer(batch, 50, widths, BFLOAT16, kind) | {"residual": None})
            x, logits, bias, count, is_raw = (
                tensors[name] for name in ("hidden_states", "router_logits", "bias", "top_k", "raw_weights")
            )
            rows, ends, places, weights, ids, _ = ops.moe_expert_dispatch(
                x, logits, bias, None, count, False, "none", False
            )
            matrices = tensors["up_gate_proj_weight"], tensors["down_proj_weight"]
            scales = tensors["up_gate_proj_scale"], tensors["down_proj_scale"]
            method = "none" if kind == moe.UNQUANTIZED else f"weight_only_{kind.format}"
            rows = ops.moe_expert_ffn(
                rows, ends, *matrices, None, *scales, None, None, method, False, -1, 128, "swiglu"
            )
            apart = to_numpy(ops.moe_expert_reduce(rows, weights, places, ids, None, not is_raw, 1.0))
            for _ in range(3):
                assert_same_bits(to_numpy(self.op(**tensors)), apart)

    def test_tokens_that_share_an_expert_unsorted_sorted_and_on_tall_tiles(self):
        kinds = moe.UNQUANTIZED, gemm_weights.PACKED_KINDS[-1], *gemm_weights.FP8_KINDS[:2]
        for kind, (batch, experts) in itertools.product(kinds, ((3, 64), (40, 5), (300, 3))):
            with self.subTest(kind=kind, batch=batch):
                call = self.layer(batch, experts, (320, 192), np.float16, kind)
                self.check(call | {"top_k": 2, "residual": None, "bias": f32([2] + [0] * (experts - 1))})

    def test_16_bit_weights_give_the_results_of_float32_ones(self):
        call = self.layer(11, 4, (328, 136), BFLOAT16)
        wide = {name: f32(value) for name, value in call.items() if getattr(value, "dtype", None) == BFLOAT16}
        mixed = call | {name: wide[name] for name in ("hidden_states", "residual")}
        assert_same_bits(self.check(mixed)["out"], self.check(call | wide)["out"])

    def test_a_token_with_nan_logits_gets_only_its_residual(self):
        call = self.example(5)
        call["router_logits"][2] = np.nan
        assert_same_bits(self.check(call)["out"][2], call["residual"][2])
