"""This module lists FastDeploy's op tests that do not pass on our ops, and why."""

from typing import NamedTuple

from fastdeploy_ops._upstream.manifest import RELEASES

# These would take many gigabytes and hours on a CPU.
TOO_LARGE = {
    "test_tree_mask.py": "it attends over 64 prompts of 8,192 tokens",
    "test_fused_masked_swiglu_quant.py": "it times 300 million numbers with CUDA's events",
}
TOO_LARGE_TESTS = "test_very_large_tokens"


class Failure(NamedTuple):
    """`tests` is a shell pattern, and `error` a regular expression that each of their errors must have."""

    tests: str
    error: str
    reason: str
    releases: tuple[str, ...] = RELEASES


FAILURES = [
    Failure(
        "*::test_bsz_exceeds_block_size",
        "Exception not raised",
        "FastDeploy's kernel has one thread block, and so refuses more than 1,024 slots.",
        ("2.6",),
    ),
    Failure(
        "test_fused_rotary_position_encoding.py::*::test_exceed_max_tokens",
        "Exception not raised",
        "FastDeploy's kernel refuses more than 65,535 tokens.",
        ("2.3", "2.4", "2.5"),
    ),
    Failure(
        "test_tritonmoe_preprocess.py::*::test_unsupported_num_experts",
        "OSError not raised",
        "FastDeploy's kernel is built for only seven numbers of experts.",
        ("2.3", "2.4", "2.5"),
    ),
    Failure(
        "test_moe_redundant_topk_select.py::*::test_with_bias",
        "argument 'bias'",
        "It has logits for 12 experts and tables for 4, so FastDeploy's kernel reads past their ends.",
    ),
    Failure(
        "test_moe_redundant_topk_select.py::*::test_with_norm_weight",
        "argument 'expert_id_to_ep_rank_array'",
        "It has logits for 10 experts and tables for 4, so FastDeploy's kernel reads past their ends.",
    ),
    Failure(
        "test_reasoning_phase_token_constraint.py::*::test_perf*",
        "argument 'input_ids'",
        "It gives `get_padding_offset` tokens for 2 of 256 slots, and FastDeploy reads past their end.",
        ("2.5", "2.6"),
    ),
    Failure("*::test_cutlass_scaled_mm_int8", "argument 'a'", "Ours takes only fp8."),
    Failure("*::test_cutlass_scaled_mm_fp8", "sm89", "It skips itself, since a CPU passes for an sm_80."),
]


def expected_failures(release):
    return {failure.tests: failure for failure in FAILURES if release in failure.releases}
