"""The ops of custom_ops/routing. scripts/generate_api.py writes this file from their declarations."""

# fmt: off
from typing import Any, overload

from paddle import Tensor

from fastdeploy_ops._dispatch import entry_points, op
from fastdeploy_ops._forms import call_form, shown_as


@overload
def count_tokens_per_expert_func(
    topk_ids: Tensor,
    num_experts: int,
) -> Tensor:
    ...
@overload
def count_tokens_per_expert_func(
    topk_ids: Tensor,
    num_experts: int,
    compute_padded_cumsum: bool,
) -> Tensor:
    ...
@op
@shown_as("""
    topk_ids num_experts
""")
def count_tokens_per_expert_func(*arguments: Any, **keywords: Any) -> Any:
    """Count each expert's choices.

    Args:
        topk_ids: int32 or int64 [A?, T?, K]. An id that is no expert's, such as -1, is skipped.
        num_experts: int E.

    Returns:
        counts: int32 [2, E]. The counts, and then the same rounded up to 128.

    The form `with_flag`, of FastDeploy 2.5, 2.6, takes `(topk_ids, num_experts, compute_padded_cumsum)`. It
    has one more option.
        compute_padded_cumsum: bool. Adds a third row.
        counts: int32 [N, E]. The third row has the running sums of the second.
    """
    return call_form("count_tokens_per_expert_func", arguments, keywords)


@op
def grouped_topk(
    gating_output: Tensor,
    e_score_correction_bias: Tensor,
    n_group: int,
    topk_group: int,
    topk: int,
    renormalize: bool,
    routed_scaling_factor: float,
) -> list[Tensor]:
    """Like `noaux_tc`, with the sigmoids of the logits as scores, and those plus the bias to choose by.

    Args:
        gating_output: float32, float16 or bfloat16 [T, E].
        e_score_correction_bias: float32 [1?, E].
        n_group: int. The experts form this many equal runs.
        topk_group: int.
        topk: int K.
        renormalize: bool. Divide the chosen scores by their sum plus 1e-20.
        routed_scaling_factor: float. It then multiplies them.

    Returns:
        sparse_scores: float32 [T, E]. The weights at the chosen experts, and 0 elsewhere.
        topk_weights: float32 [T, K].
        topk_ids: int64 [T, K]. The best first.
    """
    return entry_points().grouped_topk(
        gating_output, e_score_correction_bias, n_group, topk_group, topk, renormalize, routed_scaling_factor,
    )


@op
def moe_redundant_topk_select(
    gating_logits: Tensor,
    expert_id_to_ep_rank_array: Tensor,
    expert_in_rank_num_list: Tensor,
    tokens_per_expert_stats_list: Tensor,
    bias: Tensor | None,
    moe_topk: int,
    apply_norm_weight: bool,
    enable_softmax_top_k_fused: bool,
    redundant_ep_rank_num_plus_one: int,
) -> list[Tensor]:
    """Like `moe_topk_select`, but give a replica of each chosen expert, and count the choices.

    Token t gets replica t modulo the expert's number. Tables that are too small are refused if
    `apply_norm_weight` is true and `enable_softmax_top_k_fused` false. Under other flags they are left out,
    as FastDeploy leaves out any.

    Args:
        gating_logits: float32 [A?, S, E].
        expert_id_to_ep_rank_array: int32 [X?, Y]. [E, n]: the ids of each expert's replicas.
        expert_in_rank_num_list: int32 [U]. [E]: how many each has.
        tokens_per_expert_stats_list: int32 [V], written in place. [E]: each choice adds 1 to its expert's
            entry.
        bias: float32 [1?, E], or None. It affects the choice, and not the weights.
        moe_topk: int K.
        apply_norm_weight: bool. Divide a token's weights by their sum.
        enable_softmax_top_k_fused: bool. It has no effect.
        redundant_ep_rank_num_plus_one: int. n.

    Returns:
        topk_ids: int64 [T, K]. The best first. T is A S.
        topk_weights: float32 [T, K]. Their probabilities.
    """
    return entry_points().moe_redundant_topk_select(
        gating_logits, expert_id_to_ep_rank_array, expert_in_rank_num_list, tokens_per_expert_stats_list,
        bias, moe_topk, apply_norm_weight, enable_softmax_top_k_fused, redundant_ep_rank_num_plus_one,
    )


@op
def moe_router_logits(
    x: Tensor,
    weight: Tensor,
) -> Tensor:
    """Compute `x @ weight.T` in float32, without a float32 copy of `x`.

    Args:
        x: float32, float16 or bfloat16 [T, H].
        weight: float32 [E, H]. A row for each expert.

    Returns:
        logits: float32 [T, E].
    """
    return entry_points().moe_router_logits(
        x, weight,
    )


@op
def moe_topk_select(
    gating_logits: Tensor,
    bias: Tensor | None,
    moe_topk: int,
    apply_norm_weight: bool,
    enable_softmax_top_k_fused: bool,
) -> list[Tensor]:
    """Choose each token's experts: those with the largest `softmax(logits) + bias`, the lower on ties.

    A NaN logit has probability 0. A row without any other still gets distinct experts, with weights of 0.

    Args:
        gating_logits: float32 [A?, S, E].
        bias: float32 [1?, E], or None. It affects the choice, and not the weights.
        moe_topk: int K.
        apply_norm_weight: bool. Divide a token's weights by their sum.
        enable_softmax_top_k_fused: bool. It has no effect.

    Returns:
        topk_ids: int64 [T, K]. The best first. T is A S.
        topk_weights: float32 [T, K]. Their probabilities.
    """
    return entry_points().moe_topk_select(
        gating_logits, bias, moe_topk, apply_norm_weight, enable_softmax_top_k_fused,
    )


@op
def noaux_tc(
    scores: Tensor,
    scores_with_bias: Tensor,
    n_group: int,
    topk_group: int,
    topk: int,
    renormalize: bool,
    routed_scaling_factor: float,
) -> list[Tensor]:
    """Choose each token's experts from its best groups, as DeepSeek-V3 does.

    A group's score is the sum of its two largest biased values, and one that is not finite counts as minus
    infinity. Ties go to the lower group or expert. If too few groups have a finite score, the token gets the
    first K experts with weights of 1 / K, and its `scores` stay.

    Args:
        scores: float32 [T, E], written in place. It gets the weights at the chosen experts, and 0 elsewhere.
        scores_with_bias: float32 [T, E]. What the choice goes by.
        n_group: int. The experts form this many equal runs.
        topk_group: int.
        topk: int K.
        renormalize: bool. Divide the chosen scores by their sum plus 1e-20.
        routed_scaling_factor: float. It then multiplies them.

    Returns:
        sparse_scores: float32 [T, E]. `scores` itself.
        topk_weights: float32 [T, K].
        topk_ids: int64 [T, K]. The best first.
    """
    return entry_points().noaux_tc(
        scores, scores_with_bias, n_group, topk_group, topk, renormalize, routed_scaling_factor,
    )


@op
def noaux_tc_redundant(
    scores: Tensor,
    scores_with_bias: Tensor,
    expert_id_to_ep_rank_array: Tensor,
    expert_in_rank_num_list: Tensor,
    tokens_per_expert_stats_list: Tensor,
    n_group: int,
    topk_group: int,
    topk: int,
    renormalize: bool,
    routed_scaling_factor: float,
    redundant_ep_rank_num_plus_one: int,
) -> list[Tensor]:
    """Like `noaux_tc`, with the replicas and counts of `moe_redundant_topk_select`.

    Args:
        scores: float32 [T, E], written in place. It gets the weights at the chosen experts, and 0 elsewhere.
        scores_with_bias: float32 [T, E]. What the choice goes by.
        expert_id_to_ep_rank_array: int32 [X?, Y]. [E, n]: the ids of each expert's replicas.
        expert_in_rank_num_list: int32 [U]. [E]: how many each has.
        tokens_per_expert_stats_list: int32 [V], written in place. [E]: each choice adds 1 to its expert's
            entry.
        n_group: int. The experts form this many equal runs.
        topk_group: int.
        topk: int K.
        renormalize: bool. Divide the chosen scores by their sum plus 1e-20.
        routed_scaling_factor: float. It then multiplies them.
        redundant_ep_rank_num_plus_one: int. n.

    Returns:
        sparse_scores: float32 [T, E]. `scores` itself.
        topk_weights: float32 [T, K].
        topk_ids: int64 [T, K]. The best first.

    The form `returns_stats`, of FastDeploy 2.5, 2.6, takes the same arguments. It has a fourth result.
        stats: int32 [V]. `tokens_per_expert_stats_list` itself.
    """
    return call_form("noaux_tc_redundant", (
        scores, scores_with_bias, expert_id_to_ep_rank_array, expert_in_rank_num_list,
        tokens_per_expert_stats_list, n_group, topk_group, topk, renormalize, routed_scaling_factor,
        redundant_ep_rank_num_plus_one,
    ), {})


@op
def tritonmoe_preprocess(
    topk_ids: Tensor,
    num_experts: int,
    GEMM_BLOCK_SIZE_M: int,
) -> list[Tensor]:
    """List each expert's choices in ascending order, in blocks of m that do not mix experts.

    Args:
        topk_ids: int32 or int64 [A?, T?, K]. An id that is no expert's, such as -1, is skipped.
        num_experts: int E.
        GEMM_BLOCK_SIZE_M: int. m.

    Returns:
        sorted_ids: int32 [L]. Flat positions in `topk_ids`, padded with their number n. L is n + E (m - 1).
        expert_ids: int32 [B]. Each used block's expert, and then 0. B is L // m.
        num_tokens_post_pad: int32 [1]. The length of the used blocks.

    The form `later_lengths`, of FastDeploy 2.6, takes the same arguments. Choices of -1 come first, in blocks
    of the expert -1. L is n m if n is at most E, and otherwise n + (E + 1)(m - 1). B is L / m, rounded up.
    """
    return call_form("tritonmoe_preprocess", (
        topk_ids, num_experts, GEMM_BLOCK_SIZE_M,
    ), {})


@op
def tritonmoe_preprocess_func(
    topk_ids: Tensor,
    num_experts: int,
    GEMM_BLOCK_SIZE_M: int,
) -> list[Tensor]:
    """The name of `tritonmoe_preprocess` in FastDeploy's eager code.

    Args:
        topk_ids: int32 or int64 [A?, T?, K]. An id that is no expert's, such as -1, is skipped.
        num_experts: int E.
        GEMM_BLOCK_SIZE_M: int. m.

    Returns:
        sorted_ids: int32 [L]. Flat positions in `topk_ids`, padded with their number n. L is n + E (m - 1).
        expert_ids: int32 [B]. Each used block's expert, and then 0. B is L // m.
        num_tokens_post_pad: int32 [1]. The length of the used blocks.

    The form `later_lengths`, of FastDeploy 2.6, takes the same arguments. Choices of -1 come first, in blocks
    of the expert -1. L is n m if n is at most E, and otherwise n + (E + 1)(m - 1). B is L / m, rounded up.
    """
    return call_form("tritonmoe_preprocess_func", (
        topk_ids, num_experts, GEMM_BLOCK_SIZE_M,
    ), {})
