"""These cases time routing, with DeepSeek-V3's 256 experts in 8 groups."""

from collections.abc import Iterator

import numpy as np

import fastdeploy_ops as ops
from benchmarks.support.case import Case, beside_copy, normal, tensor

EXPERTS, GROUP_COUNT, KEPT_GROUPS, TOP_K = 256, 8, 4, 8
REDUCED_WIDTH = 2048


def routing(batch: int) -> Iterator[Case]:
    name, rng = f"{EXPERTS} experts", np.random.default_rng(0)
    logits, scores = (tensor(rng.random((batch, EXPERTS)), "float32") for _ in range(2))
    bias = tensor(rng.random(EXPERTS) / 1000, "float32")
    yield Case(ops.moe_topk_select, name, (logits, bias, TOP_K, True, False))
    # This is ERNIE-4.5-21B-A3B's choice.
    few = tensor(rng.random((batch, 64)), "float32"), tensor(rng.random(64) / 1000, "float32")
    yield Case(ops.moe_topk_select, "6 of 64 experts", (*few, 6, True, False))
    yield Case(ops.noaux_tc, name, (scores, logits, GROUP_COUNT, KEPT_GROUPS, TOP_K, True, 2.5))
    yield beside_copy(
        Case(
            ops.grouped_topk,
            name,
            (logits, bias, GROUP_COUNT, KEPT_GROUPS, TOP_K, True, 2.5),
            8 * batch * EXPERTS,
        )
    )
    ids = ops.moe_topk_select(logits, bias, TOP_K, True, False)[0]
    yield Case(ops.tritonmoe_preprocess, name, (ids, EXPERTS, 64))
    yield Case(ops.count_tokens_per_expert_func, name, (ids, EXPERTS))
    x = normal(batch, REDUCED_WIDTH)
    rows, _, places, weights, ids, _ = ops.moe_expert_dispatch(
        x, logits, None, None, TOP_K, False, "none", False
    )
    yield Case(ops.moe_expert_reduce, name, (rows, weights, places, ids, None, True, 1.0))


GROUPS = (routing,)
