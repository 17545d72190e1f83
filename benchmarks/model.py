"""These cases time the model's ops, in bfloat16."""

from collections.abc import Iterator
from functools import partial

import numpy as np
import paddle

import fastdeploy_ops as ops
from benchmarks.support.case import Case, normal, tensor
from benchmarks.support.inputs import CONTEXTS, HEAD_SIZE, QUERY_HEADS, SMALL_VOCAB
from benchmarks.support.random_models import random_matrix
from benchmarks.support.shapes import SHAPES
from benchmarks.support.timing import TIMER, Call, copier, on_gpu

HIDDEN = 7168
MLP_WIDTH = 12_288


def norms(batch: int) -> Iterator[Case]:
    """A copy of half the bytes moved reads and writes as much as the op."""
    for scale in (1, 32):
        tokens = scale * batch
        rows = f"{scale} x B rows"
        x, residual = (normal(tokens, HIDDEN) for _ in range(2))
        size = 8 * tokens * HIDDEN
        arguments = (x, normal(HIDDEN), 1e-6)
        rivals = {"copy": copier(size // 2)}
        yield Case(
            ops.rms_norm,
            f"{rows} of {HIDDEN}, residual",
            arguments,
            size,
            rivals,
            keywords=[{"residual": residual}],
        )
        size = 4 * tokens * QUERY_HEADS * HEAD_SIZE
        arguments = (normal(tokens, QUERY_HEADS * HEAD_SIZE), normal(HEAD_SIZE), 1e-6)
        yield Case(
            ops.rms_norm_per_head,
            f"{rows} of {QUERY_HEADS} heads",
            arguments,
            size,
            {"copy": copier(size // 2)},
        )


def activations(batch: int) -> Iterator[Case]:
    yield Case(ops.gated_silu, "decode", (normal(batch, 2 * MLP_WIDTH),), batch * 6 * MLP_WIDTH)
    if batch == 1:
        tokens = CONTEXTS[0]
        yield Case(
            ops.gated_silu,
            f"prefill, {tokens} tokens",
            (normal(tokens, 2 * MLP_WIDTH),),
            tokens * 6 * MLP_WIDTH,
        )


def embeddings(batch: int) -> Iterator[Case]:
    rows = SMALL_VOCAB // 8
    ids = tensor(np.random.default_rng(0).integers(rows, size=batch), "int64")
    size = 4 * batch * HIDDEN
    yield Case(
        ops.embedding_lookup,
        f"rows of {HIDDEN}",
        (ids, normal(rows, HIDDEN)),
        size,
        {"copy": copier(size // 2)},
    )


def products(batch: int) -> Iterator[Case]:
    if not on_gpu():
        return
    for outputs, inputs in (matrix for name in ("1B", "8B") for matrix in SHAPES[name].matrices):
        x, weight, size = normal(batch, inputs), random_matrix(outputs, inputs), 2 * outputs * inputs
        cublas = partial(paddle.matmul, x, weight, transpose_y=True)
        rivals: dict[str, Call] = {"cuBLAS": TIMER.with_cold([cublas], [weight], size)}
        yield Case(ops.fused_linear, f"{inputs} to {outputs}", (x, weight), size, rivals, cold=[weight])


GROUPS = (norms, activations, embeddings, products)
