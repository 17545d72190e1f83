"""These cases time quantisation and rotary encoding in bfloat16. Each copy moves as much as its op."""

from collections.abc import Iterator
from typing import Any

import numpy as np
import paddle

import fastdeploy_ops as ops
from benchmarks.model import HIDDEN
from benchmarks.support.case import Case, normal, tensor
from benchmarks.support.timing import copier

RUN, HEAD_SIZE, EXPERTS = 128, 64, 8


def _cases(rows: int, name: str) -> Iterator[Case]:
    def case(op: Any, bytes_each: int, *arguments: Any, **keywords: Any) -> Case:
        size = bytes_each * rows * HIDDEN
        return Case(
            op, f"{name} of {HIDDEN}", arguments, size, {"copy": copier(size // 2)}, keywords=[keywords]
        )

    x, wide = normal(rows, HIDDEN), normal(rows, 2 * HIDDEN)
    yield case(ops.per_token_quant, 3, x, RUN)
    yield case(ops.per_token_quant_padding, 3, x, RUN)
    yield case(ops.rms_norm_quant, 7, x, normal(HIDDEN), 1e-6, residual=normal(rows, HIDDEN), padded=True)

    experts = EXPERTS if rows % EXPERTS == 0 else 1
    counts = tensor([rows // experts] * experts)
    yield case(ops.masked_per_token_quant, 3, x.reshape([experts, -1, HIDDEN]), counts, RUN)
    wide = wide.reshape([experts, -1, 2 * HIDDEN])
    yield case(ops.group_swiglu_with_masked, 6, wide, counts)
    yield case(ops.fused_mask_swiglu_fp8_quant, 5, wide, counts, RUN)

    codes = ops.per_token_quant(x, RUN)[0]
    yield case(ops.static_scaled_fp8_quant, 3, codes, x, tensor([0.01], "float32"))
    yield case(ops.dynamic_scaled_fp8_quant, 5, codes, x, tensor([0], "float32"))
    yield case(ops.dynamic_per_token_scaled_fp8_quant, 3, codes, x, paddle.empty([rows], "float32"), 0.0)

    angles = np.arange(rows)[:, None] * 0.75 ** np.arange(HEAD_SIZE // 2)
    table = tensor(np.hstack([np.cos(angles), np.sin(angles)]), "bfloat16")
    heads = normal(rows, HIDDEN - HEAD_SIZE), normal(rows, HEAD_SIZE)
    yield case(ops.fused_rotary_position_encoding, 4, *heads, tensor(range(rows)), table, HEAD_SIZE, False)
    yield case(ops.gelu_tanh, 4, x)


def quantization(batch: int) -> Iterator[Case]:
    yield from _cases(batch, "B rows")
    if batch == 1:
        yield from _cases(8192, "8192 rows")


GROUPS = (quantization,)
