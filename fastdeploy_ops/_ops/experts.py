"""The ops of custom_ops/experts. scripts/generate_api.py writes this file from their declarations."""

# fmt: off
from typing import Any, overload

from paddle import Tensor

from fastdeploy_ops._dispatch import entry_points, op
from fastdeploy_ops._forms import call_form, shown_as


@op
def depermute_prefill_combine(
    x: Tensor,
    indice_map: Tensor,
    topk_weights: Tensor,
    num_worst_tokens: int,
) -> Tensor:
    """Like `ep_moe_expert_combine`, for the layout of `prefill_permute_to_masked_gemm`, in the order of the
    choices.

    Args:
        x: float32, float16 or bfloat16 [E, M, H].
        indice_map: int32 [>=T, K]. Each choice's row among all E M.
        topk_weights: float32 [>=T, K].
        num_worst_tokens: int T.

    Returns:
        depermuted_x: float32, float16 or bfloat16 [T, H].
    """
    return entry_points().depermute_prefill_combine(
        x, indice_map, topk_weights, num_worst_tokens,
    )


@op
def ep_moe_expert_combine(
    ffn_out: Tensor,
    expert_scales_float: Tensor,
    permute_indices_per_token: Tensor,
    top_k_indices: Tensor,
    down_proj_bias: Tensor | None,
    norm_topk_prob: bool,
    routed_scaling_factor: float,
) -> Tensor:
    """Sum each token's rows by their weights, in float32 and in the order of the experts.

    An index that is no row adds nothing, and a token without rows gets zeros.

    Args:
        ffn_out: float32, float16 or bfloat16 [R, H].
        expert_scales_float: float32 [>=R]. Each row's weight.
        permute_indices_per_token: int32 [E, T].
        top_k_indices: int32 [T, E]. The row of the bias that goes with each index.
        down_proj_bias: float32, float16 or bfloat16 [F, H], or None. It is added for each row without its
            weight, as in FastDeploy.
        norm_topk_prob: bool. Not read, as in FastDeploy.
        routed_scaling_factor: float. Not read, as in FastDeploy.

    Returns:
        out: float32, float16 or bfloat16 [T, H].
    """
    return entry_points().ep_moe_expert_combine(
        ffn_out, expert_scales_float, permute_indices_per_token, top_k_indices, down_proj_bias,
        norm_topk_prob, routed_scaling_factor,
    )


@op
def ep_moe_expert_dispatch_fp8(
    input: Tensor,
    scale: Tensor,
    topk_ids: Tensor,
    topk_weights: Tensor,
    token_nums_per_expert: Tensor,
    token_nums_per_expert_padded: Tensor,
    use_in_ep: bool,
    token_nums_this_rank_padded: int,
) -> list[Tensor]:
    """Copy each token and its scales to a row for each of its experts, in runs that are padded for DeepGEMM.

    An id that is no expert's is skipped, and so is a repeated one, and a token for which its expert has no
    room. Rows without a token are not written.

    Args:
        input: float32, float16, bfloat16 or float8_e4m3fn [T, H].
        scale: int32 or float32 [>=T, S]. int32 stands for packed exponents.
        topk_ids: int64 [T, K].
        topk_weights: float32 [T, K].
        token_nums_per_expert: int32 [E].
        token_nums_per_expert_padded: int32 [E]. The rows of each expert's run.
        use_in_ep: bool. R is the next argument, and not T K + 127 E.
        token_nums_this_rank_padded: int.

    Returns:
        permute_input: float32, float16, bfloat16 or float8_e4m3fn [R, H].
        permute_scale: int32 or float32 [R, S]. Packed ones have contiguous columns.
        permute_indices_per_token: int32 [E, T]. The token's row, or -1.
        token_nums_per_expert_cumsum: int64 [E].
        token_nums_per_expert_padded_cumsum: int64 [E].
        dst_weights: float32 [R]. Each row's weight, or 0.
        dst_indices: int32 [T, E]. The expert if the token has a row there, or -1.
        cumsum_idx_gpu: int32 [E]. Each expert's filled rows.
        m_indices: int32 [R]. Each row's expert, or -1.
    """
    return entry_points().ep_moe_expert_dispatch_fp8(
        input, scale, topk_ids, topk_weights, token_nums_per_expert, token_nums_per_expert_padded, use_in_ep,
        token_nums_this_rank_padded,
    )


@op
def fused_moe_layer(
    hidden_states: Tensor,
    router_logits: Tensor,
    up_gate_proj_weight: Tensor,
    down_proj_weight: Tensor,
    top_k: int,
    *,
    bias: Tensor | None = None,
    raw_weights: bool = False,
    residual: Tensor | None = None,
    weight_format: str = "",
    up_gate_proj_scale: Tensor | None = None,
    down_proj_scale: Tensor | None = None,
    up_gate_proj_zero_points: Tensor | None = None,
    down_proj_zero_points: Tensor | None = None,
) -> Tensor:
    """Route the tokens, run their experts and sum the results.

    It gives the bits of `moe_expert_dispatch`, `moe_expert_ffn` and `moe_expert_reduce` in turn. While
    experts have few rows, it makes no sorted copy of the tokens. On the CPU, float32 tokens with 16-bit
    weights give the results of float32 weights.

    Args:
        hidden_states: float32, float16 or bfloat16 [T, H].
        router_logits: float32 [T, E].
        up_gate_proj_weight: int8, float32, float16, bfloat16 or float8_e4m3fn [E, A, B]. [E, H, 2 I] if it is
            not quantised. The gates are the first I outputs.
        down_proj_weight: int8, float32, float16, bfloat16 or float8_e4m3fn [E, C, D]. [E, I, H] if it is not
            quantised.
        top_k: int.
        bias: float32 [1?, E], or None, by keyword. As in `moe_topk_select`.
        raw_weights: bool, by keyword. Do not divide a token's weights by their sum.
        residual: float32, float16 or bfloat16 [T, H], or None, by keyword. It is added before the result is
            rounded.
        weight_format: str, one of `int8`, `int4`, `fp8`, by keyword. Each expert's quantised weight is as
            `fused_linear` takes it.
        up_gate_proj_scale: float32, float16 or bfloat16 [F?, G?, J], or None, by keyword. Each expert's
            scales, if the weights are quantised.
        down_proj_scale: float32, float16 or bfloat16 [L?, M?, N], or None, by keyword.
        up_gate_proj_zero_points: uint8 [F?, G?, J], or None, by keyword. Those of int8 or int4 weights.
        down_proj_zero_points: uint8 [L?, M?, N], or None, by keyword.

    Returns:
        out: float32, float16 or bfloat16 [T, H].
    """
    return entry_points().fused_moe_layer(
        hidden_states, router_logits, up_gate_proj_weight, down_proj_weight, top_k, bias, raw_weights,
        residual, weight_format, up_gate_proj_scale, down_proj_scale, up_gate_proj_zero_points,
        down_proj_zero_points,
    )


@op
def grouped_scaled_mm(
    c: Tensor,
    a: Tensor,
    b: Tensor,
    a_scales: Tensor,
    b_scales: Tensor,
    rows_of_experts: Tensor,
    *,
    expected_rows: int = 0,
) -> None:
    """Apply `cutlass_scaled_mm` to each expert's rows, with that expert's weight.

    With two axes, `a` has rows that are sorted by expert. With three, each expert has R rows to itself, and
    uses only the first few. Its later ones are neither used nor written.

    Args:
        c: float16 or bfloat16 [X?, R, N], written in place. The results.
        a: float8_e4m3fn [X?, R, K].
        b: float8_e4m3fn [E, N, K].
        a_scales: float32 [Y?, S?, G]. For each row of `a`, one scale or one for each block. It may have any
            strides.
        b_scales: float32 [F?, P?, H]. [E], [E, N], or [E, N / 128, K / 128] in blocks.
        rows_of_experts: int64 [E]. Where each expert's sorted rows end, and later rows get zeros. With three
            axes, it has each expert's count.
        expected_rows: int, by keyword. About how many rows are used in all, if it is not 0. It helps to
            choose a kernel.
    """
    return entry_points().grouped_scaled_mm(
        c, a, b, a_scales, b_scales, rows_of_experts, expected_rows,
    )


@op
def moe_expert_dispatch(
    input: Tensor,
    gating_output: Tensor,
    gating_correction_bias: Tensor | None,
    w4a8_in_scale: Tensor | None,
    moe_topk: int,
    group_moe: bool,
    moe_quant_type: str,
    topk_only_mode: bool,
) -> list[Tensor]:
    """Choose each token's experts as `moe_topk_select` does, without normalising, and copy it to a row for
    each.

    The rows are sorted by expert, and then by token.

    Args:
        input: float32, float16 or bfloat16 [T, H].
        gating_output: float32 [T, E].
        gating_correction_bias: float32 [1?, E], or None.
        w4a8_in_scale: float32 [1?, E], or None. Each expert's s.
        moe_topk: int K.
        group_moe: bool. It must be False.
        moe_quant_type: str. `w4a8` gives int8 rows of `127 s x`, with ties away from zero, and `w4afp8` fp8
            rows of `448 s x`. Any other gives copies.
        topk_only_mode: bool. `gating_output` has the weights themselves.

    Returns:
        permute_input: int8, float32, float16, bfloat16 or float8_e4m3fn [R, H]. R is T K.
        tokens_expert_prefix_sum: int64 [E]. Where each expert's rows end.
        permute_indices_per_token: int32 [K, T]. The row of each choice.
        topk_weight: float32 [T, K].
        topk_idx: int32 [T, K].
        expert_idx_per_token: int32 [R]. The expert of each row.

    The form `dequant_scale`, of FastDeploy 2.4, takes the same arguments. It has a seventh result, and
    `w4afp8` needs no scales.
        dequant_scale: float32 [M]. For `w4afp8` without scales, each row's largest magnitude m. The codes are
            then of `(440 / m) x`. Otherwise [1.0].

    The form `max_tokens`, of FastDeploy 2.5, 2.6, takes the same arguments. It has an eighth result, and m is
    at least 1e-4.
        dequant_scale: float32 [M]. For `w4afp8` without scales, each row's largest magnitude m. The codes are
            then of `(440 / m) x`. Otherwise [1.0].
        max_tokens_per_expert: int64 [1]. The most rows that one expert has.
    """
    return call_form("moe_expert_dispatch", (
        input, gating_output, gating_correction_bias, w4a8_in_scale, moe_topk, group_moe, moe_quant_type,
        topk_only_mode,
    ), {})


@overload
def moe_expert_ffn(
    permute_input: Tensor,
    tokens_expert_prefix_sum: Tensor,
    up_gate_proj_weight: Tensor,
    down_proj_weight: Tensor,
    up_gate_proj_bias: Tensor | None,
    up_gate_proj_scale: Tensor | None,
    down_proj_scale: Tensor | None,
    down_proj_in_scale: Tensor | None,
    expert_idx_per_token: Tensor | None,
    quant_method: str,
    used_in_ep_low_latency: bool,
    estimate_total_token_nums: int,
    hadamard_block_size: int,
    activation: str,
) -> Tensor:
    ...
@overload
def moe_expert_ffn(
    permute_input: Tensor,
    tokens_expert_prefix_sum: Tensor,
    up_gate_proj_weight: Tensor,
    down_proj_weight: Tensor,
    up_proj_in_scale: Tensor | None,
    up_gate_proj_bias: Tensor | None,
    up_gate_proj_scale: Tensor | None,
    down_proj_scale: Tensor | None,
    down_proj_in_scale: Tensor | None,
    expert_idx_per_token: Tensor | None,
    quant_method: str,
    used_in_ep_low_latency: bool,
    estimate_total_token_nums: int,
    hadamard_block_size: int,
    activation: str,
) -> Tensor:
    ...
@overload
def moe_expert_ffn(
    permute_input: Tensor,
    tokens_expert_prefix_sum: Tensor,
    up_gate_proj_weight: Tensor,
    down_proj_weight: Tensor,
    up_proj_in_scale: Tensor | None,
    up_gate_proj_bias: Tensor | None,
    up_gate_proj_scale: Tensor | None,
    down_proj_scale: Tensor | None,
    down_proj_in_scale: Tensor | None,
    expert_idx_per_token: Tensor | None,
    max_tokens_per_expert: Tensor | None,
    quant_method: str,
    used_in_ep_low_latency: bool,
    estimate_total_token_nums: int,
    hadamard_block_size: int,
    activation: str,
) -> Tensor:
    ...
@op
@shown_as("""
    permute_input tokens_expert_prefix_sum up_gate_proj_weight down_proj_weight up_gate_proj_bias
    up_gate_proj_scale down_proj_scale down_proj_in_scale expert_idx_per_token quant_method
    used_in_ep_low_latency estimate_total_token_nums hadamard_block_size activation
""")
def moe_expert_ffn(*arguments: Any, **keywords: Any) -> Any:
    """Run each expert's gated MLP on its rows.

    With `y = x W1 + bias`, the result is `(silu(y[:I]) * y[I:]) W2`. Sums are in float32, and y, the
    activation and the result are each rounded to the dtype. An expert without rows is not read. With
    unquantised weights, tensor cores need one 16-bit dtype, and H and I that are multiples of 8. With packed
    weights, H and I are multiples of 64.

    Args:
        permute_input: float32, float16 or bfloat16 [X?, R, H]. Rows sorted by expert.
        tokens_expert_prefix_sum: int64 [E]. Where each expert's rows end. Later rows get zeros.
        up_gate_proj_weight: int8, float32, float16, bfloat16 or float8_e4m3fn [E, A, B]. [E, H, 2 I] if it is
            not quantised. The gates are the first I outputs.
        down_proj_weight: int8, float32, float16, bfloat16 or float8_e4m3fn [E, C, D]. [E, I, H] if it is not
            quantised.
        up_gate_proj_bias: float32, float16 or bfloat16 [U?, V?, W], or None. 2 I numbers for each expert.
        up_gate_proj_scale: float32, float16 or bfloat16 [F?, G?, J], or None. Each expert's scales, if the
            weights are quantised.
        down_proj_scale: float32, float16 or bfloat16 [L?, M?, N], or None.
        down_proj_in_scale: any tensor, or None. Not read.
        expert_idx_per_token: any tensor, or None. Not read.
        quant_method: str. With `weight_only_int8` or `weight_only_int4`, each expert's weight and scales are
            as `weight_quantize` returns them. Other names mean unquantised weights.
        used_in_ep_low_latency: bool. The input is [E, R, H], and the sums are each expert's count. Its later
            rows are neither used nor written.
        estimate_total_token_nums: int. In that mode, it helps to choose a kernel.
        hadamard_block_size: int. It has no effect.
        activation: str, one of `swiglu`, `swigluoai`. With `swigluoai`, gates g and their partners u
            alternate. The activation is then `g sigmoid(1.702 g) (u + 1)`, with g at most 7 and u from -7 to
            7.

    Returns:
        out: float32, float16 or bfloat16 [X?, R, H].

    The form `in_scale`, of FastDeploy 2.4, takes `(permute_input, tokens_expert_prefix_sum,
    up_gate_proj_weight, down_proj_weight, up_proj_in_scale, up_gate_proj_bias, up_gate_proj_scale,
    down_proj_scale, down_proj_in_scale, expert_idx_per_token, quant_method, used_in_ep_low_latency,
    estimate_total_token_nums, hadamard_block_size, activation)`. It also takes the scales of fp8 rows.
        up_proj_in_scale: any tensor, or None. Not read.

    The form `max_tokens`, of FastDeploy 2.5, 2.6, takes `(permute_input, tokens_expert_prefix_sum,
    up_gate_proj_weight, down_proj_weight, up_proj_in_scale, up_gate_proj_bias, up_gate_proj_scale,
    down_proj_scale, down_proj_in_scale, expert_idx_per_token, max_tokens_per_expert, quant_method,
    used_in_ep_low_latency, estimate_total_token_nums, hadamard_block_size, activation)`. It also takes the
    eighth result of `moe_expert_dispatch`, which only `w4afp8` needs.
        up_proj_in_scale: any tensor, or None. Not read.
        max_tokens_per_expert: any tensor, or None. Not read.
    """
    return call_form("moe_expert_ffn", arguments, keywords)


@op
def moe_expert_reduce(
    ffn_out: Tensor,
    top_k_weight: Tensor,
    permute_indices_per_token: Tensor,
    top_k_indices: Tensor,
    down_proj_bias: Tensor | None,
    norm_topk_prob: bool,
    routed_scaling_factor: float,
) -> Tensor:
    """Sum each token's rows by their weights, in float32 and in the order of its choices.

    A choice whose id is negative, or whose row does not exist, adds nothing. Its weight still counts in the
    sum of weights.

    Args:
        ffn_out: float32, float16 or bfloat16 [R, H].
        top_k_weight: float32 [T, K].
        permute_indices_per_token: int32 [K, T].
        top_k_indices: int32 [T, K].
        down_proj_bias: float32, float16 or bfloat16 [E, H], or None. An expert's is added to each of its
            rows.
        norm_topk_prob: bool. Divide by the sum of the weights, unless that is 0.
        routed_scaling_factor: float. It multiplies the result.

    Returns:
        out: float32, float16 or bfloat16 [T, H].
    """
    return entry_points().moe_expert_reduce(
        ffn_out, top_k_weight, permute_indices_per_token, top_k_indices, down_proj_bias, norm_topk_prob,
        routed_scaling_factor,
    )


@op
def prefill_permute_to_masked_gemm(
    x: Tensor,
    scale: Tensor,
    topk_ids: Tensor,
    num_local_experts: int,
    max_token_num: int,
) -> list[Tensor]:
    """Copy each token and its scales to the next free row of each of its experts, for a masked GEMM.

    It skips what `ep_moe_expert_dispatch_fp8` does. Rows without a token are not written.

    Args:
        x: float32, float16, bfloat16 or float8_e4m3fn [T, H].
        scale: int32 or float32 [>=T, S].
        topk_ids: int64 [T, K].
        num_local_experts: int E.
        max_token_num: int. M, the rows of each expert.

    Returns:
        permute_x: float32, float16, bfloat16 or float8_e4m3fn [E, M, H].
        permute_scale: int32 or float32 [E, M, S]. Each expert's have contiguous columns.
        permuted_indice_map: int32 [T, K]. Each choice's row among all E M, or -1.
        token_nums_per_expert: int32 [E, 1].
    """
    return entry_points().prefill_permute_to_masked_gemm(
        x, scale, topk_ids, num_local_experts, max_token_num,
    )
