"""These records cover fp8, routing, the experts, rotary encoding and GELU. Each op has a trial."""

from collections.abc import Sequence
from typing import Any

from fastdeploy_ops._upstream.form import Function
from fastdeploy_ops._upstream.record import OpRecord, Probe, ProbeInputs
from fastdeploy_ops._upstream.records.model import comparison, parallel, samples


def _count_dispatch_results(op: Function, x: ProbeInputs) -> tuple[Any, ...]:
    return (len(op(x.of("float16", [1] * 128), x.f32([0] * 8), None, None, 2, False, "none", False)),)


def _count_routing_results(op: Function, x: ProbeInputs) -> tuple[Any, ...]:
    scores, replicas = (x.f32([1, 0]), x.f32([1, 0])), (x.i32(0, 1), x.i32(1, 1).reshape([2]), x.zeros(2))
    return (len(op(*scores, *replicas, 1, 1, 1, False, 1.0, 1)),)


def _align_choices(op: Function, x: ProbeInputs) -> tuple[Any, ...]:
    return tuple(result.shape[0] for result in op(x.i64([1, 0]), 8, 4))


def _record(
    name: str, sample: samples.Sample, *settle: comparison.Settle, varying: Sequence[str] = (), **more: Any
) -> OpRecord:
    """`varying` names the arguments that change from step to step, or whose last axis does."""
    return OpRecord(
        name, trial=samples.trial_on(sample, varying), compare=comparison.close_after(*settle), **more
    )


def _masked(name: str, counts: str, **more: Any) -> OpRecord:
    settle = comparison.counted_rows(counts), comparison.unpacked_exponents
    return _record(name, samples.masked_rows("input", counts), *settle, **more)


def _alignment(name: str) -> OpRecord:
    probe = Probe(_align_choices, {(26, 6, 1): "", (8, 2, 1): "later_lengths"})
    forms = {"2.3": "", "2.6": "later_lengths"}
    return _record(
        name,
        samples.chosen_experts,
        comparison.ordered_within_experts,
        varying=["topk_ids"],
        forms=forms,
        probe=probe,
    )


_UE8M0_FORMS = {"2.3": "", "2.6": "ue8m0"}

RECORDS = [
    _record(
        "count_tokens_per_expert_func",
        samples.chosen_experts,
        varying=["topk_ids"],
        forms={"2.3": "", "2.5": "with_flag"},
    ),
    _record("cutlass_scaled_mm", samples.fp8_rows, weights=samples.FP8_WEIGHTS),
    _record("dynamic_per_token_scaled_fp8_quant", samples.rows_with_a_scale_each, varying=["scales"]),
    _record("dynamic_scaled_fp8_quant", samples.rows_to_scale("scale", [0])),
    _masked(
        "fused_mask_swiglu_fp8_quant",
        "token_nums_per_expert",
        forms={"2.5": "ue8m0"},
        defaults={"use_ue8m0": False},
    ),
    _record("fused_rotary_position_encoding", samples.rotated_rows, varying=["position_ids"]),
    _record("grouped_topk", samples.rows("gating_output")),
    _record("gelu_tanh", samples.flat_rows("input")),
    _record(
        "group_swiglu_with_masked", samples.masked_rows("x", "counts"), comparison.counted_rows("counts")
    ),
    _masked("masked_per_token_quant", "recv_expert_count"),
    _record(
        "moe_expert_dispatch",
        samples.rows("input", "gating_output"),
        comparison.dispatched_rows,
        forms={"2.3": "", "2.4": "dequant_scale", "2.5": "max_tokens"},
        probe=Probe(_count_dispatch_results, {(6,): "", (7,): "dequant_scale", (8,): "max_tokens"}),
    ),
    _record(
        "moe_expert_ffn",
        samples.sorted_rows,
        comparison.counted_rows_if_masked,
        varying=["estimate_total_token_nums"],
        forms={"2.3": "", "2.4": "in_scale", "2.5": "max_tokens"},
        weights=samples.EXPERT_WEIGHTS,
    ),
    _record("moe_expert_reduce", samples.expert_outputs, varying=["permute_indices_per_token"]),
    _record("moe_redundant_topk_select", samples.flat_rows("gating_logits"), comparison.first_replicas),
    _record("moe_topk_select", samples.flat_rows("gating_logits")),
    _record("noaux_tc", samples.biased_scores),
    _record(
        "noaux_tc_redundant",
        samples.biased_scores,
        comparison.first_replicas,
        forms={"2.4": "", "2.5": "returns_stats"},
        probe=Probe(_count_routing_results, {(3,): "", (4,): "returns_stats"}),
    ),
    _record("per_token_quant", samples.rows("input"), comparison.unpacked_exponents, forms=_UE8M0_FORMS),
    _record(
        "per_token_quant_padding",
        samples.rows("input"),
        comparison.unpadded_rows,
        comparison.unpacked_exponents,
        forms=_UE8M0_FORMS,
    ),
    _record("static_scaled_fp8_quant", samples.rows_to_scale("scale", [0.01])),
    _alignment("tritonmoe_preprocess"),
    _alignment("tritonmoe_preprocess_func"),
    *parallel.RECORDS,
]
