"""Formulas and kernels that several scorers share."""

from collections.abc import Iterator
from typing import NamedTuple

import paddle

from fastdeploy_ops._arrays import (
    Array,
    Function,
    Operand,
    Reduction,
    dot,
    matmul,
    multiply_add,
    reduce,
    run_kernel,
)
from fastdeploy_ops._transfers import empty
from fastdeploy_ops.presses._layer import Layer

# Products with an entry for each pair of tokens are computed in pieces of about this many numbers.
_CPU_PIECE, _GPU_PIECE = 1 << 22, 1 << 26
# The moments' kernel runs about this many thread blocks, each with at least that many tokens.
_MOMENT_BLOCKS, _MOMENT_TOKENS = 264, 256


def pieces(count: int, numbers_each: int, beside: Array) -> Iterator[slice]:
    step = max((_GPU_PIECE if beside.place.is_gpu_place() else _CPU_PIECE) // max(numbers_each, 1), 1)
    return (slice(start, min(start + step, count)) for start in range(0, count, step))


def unit(vectors: Array, least_norm: float = 1e-12) -> Array:
    return vectors / vectors.norms().at_least(least_norm)[..., None]


def standardized(scores: Array) -> Array:
    """Over all heads and tokens together."""
    flat = scores.reshape(-1)
    results = Array.empty(flat.shape, flat.place)
    run_kernel("standard_scores", results, flat)
    return Array(results.source, scores.shape)


def framed(scores: Array, before: int, after: int, value: Operand) -> Array:
    """Give the tokens before and after those of `scores` one value."""
    whole = Array.full((len(scores), before + scores.shape[1] + after), value, scores.place)
    whole[:, before : before + scores.shape[1]] = scores
    return whole


def with_ends(scores: Array, first: int, last: int, value: Operand) -> Array:
    """Replace the scores of the first and the last few tokens, in place."""
    scores[:, :first] = value
    scores[:, max(scores.shape[1] - last, 0) :] = value
    return scores


class Sums(NamedTuple):
    """Summed over their first axis, times `factor`: the heads' means of x x^T, or covariance, and of x."""

    squares: Array
    totals: Array
    factor: float = 1
    is_centred: bool = True


def moment_sums(vectors: Array) -> Sums:
    """From [heads, T, D], or [H, G, T, D]."""
    vectors = _joined_heads(vectors) if len(vectors.shape) == 4 else vectors
    heads, tokens, size = vectors.shape
    if not _suits_tensor_cores(vectors):
        mean = vectors.mean(1)
        centred = vectors - mean[:, None]
        return Sums((matmul(centred, centred, transpose_a=True) / tokens)[None], mean[None])
    parts = max(min(_MOMENT_BLOCKS // heads, tokens // _MOMENT_TOKENS), 1)
    sums = Array.empty((parts, heads, size + 1, size), vectors.place)
    run_kernel("moments", sums, _aligned(vectors))
    return Sums(sums[:, :, :size], sums[:, :, size], 1 / tokens, is_centred=False)


def moments(vectors: Array) -> tuple[Array, Array]:
    """Each head's mean, and its covariance with the divisor T."""
    sums = moment_sums(vectors)
    mean, squares = dot(sums.totals, sums.factor, 0), dot(sums.squares, sums.factor, 0)
    return mean, squares if sums.is_centred else multiply_add(mean[:, :, None], mean[:, None] * -1, squares)


def gram(vectors: Array) -> Array:
    """From [heads, T, D]: each head's sum of x x^T."""
    if _suits_tensor_cores(vectors):
        return moment_sums(vectors).squares.sum(0)
    wide = vectors.astype(paddle.float32).dense()
    return matmul(wide, wide, transpose_a=True)


def quadratic_forms(vectors: Array, matrices: Array, offsets: Array) -> Array:
    """[H, G, T]: x (M x + b), from vectors [H, T, D], matrices [H, G, D, D] and offsets [H, G, D]."""
    if _suits_tensor_cores(vectors):
        return _forms(vectors, matrices, offsets.dense())
    forms = Array.empty((*matrices.shape[:2], vectors.shape[1]), vectors.place)
    wide = vectors.astype(paddle.float32).dense()
    for member in range(matrices.shape[1]):
        forms[:, member] = dot(matmul(wide, matrices[:, member]) + offsets[:, member, None], wide)
    return forms


def projected_squares(vectors: Array, matrices: Array) -> Array:
    """[H, G, T]: |M x|^2, from vectors [H, T, D] and matrices [H, G, rows, D]."""
    rows, size = matrices.shape[2:]
    if _suits_tensor_cores(vectors):
        first, *others = (
            _forms(vectors, matrices[:, :, at : at + size], None) for at in range(0, rows, size)
        )
        return sum(others, first)
    squares = Array.empty((*matrices.shape[:2], vectors.shape[1]), vectors.place)
    wide = vectors.astype(paddle.float32).dense()
    for member in range(matrices.shape[1]):
        squares[:, member] = matmul(wide, matrices[:, member], transpose_b=True).squares()
    return squares


def whitening(scatters: Array, ridge: float, sketches: Array | None = None) -> Array:
    """[count, K, D]: W with |W x|^2 = s (P^T C P + ridge I)^-1 s for s = P^T x. P is a sketch, or I."""
    count, size, _ = scatters.shape
    matrices = Array.empty((count, size if sketches is None else sketches.shape[2], size), scatters.place)
    run_kernel("whitening", matrices, scatters.dense(), sketches, numbers=(ridge,))
    return matrices


def output_norms(layer: Layer, order: int) -> Array:
    """[H, G, T]: the 1-norm or 2-norm of each value after each query head's output projection."""
    weights, values = layer._output_weights, layer._values
    heads, group, size, width = weights.shape
    if order == 2:
        grams = gram(_joined_heads(weights.transpose(0, 1, 3, 2))).split_axis(0, group)
        return (
            quadratic_forms(values, grams, Array.full((heads, group, size), 0, values.place))
            .at_least(0)
            .sqrt()
        )
    norms = Array.empty((heads, group, layer.length), values.place)
    side_by_side = weights.transpose(0, 2, 1, 3).reshape(heads, size, group * width)
    for part in pieces(layer.length, heads * group * width, values):
        outputs = matmul(values[:, part], side_by_side).split_axis(2, width)
        norms[:, :, part] = reduce(Reduction.SUM_OF_MAGNITUDES, -1, Function.COPY, outputs).transpose(0, 2, 1)
    return norms


def received_attention(
    queries: Array,
    keys: Array,
    lengths: Array,
    *,
    own_keys: Array | None = None,
    row_weights: Array | None = None,
    chunk: int = 0,
    scale: float | None = None,
    aggregate: str = "sum",
) -> Array:
    """[H, G, N]: each key's "sum" or "max" of weights over the rows of queries [H, G, R, D].

    The rows are their head's newest tokens, and see its `lengths` keys [H, N, D] causally. With `own_keys`,
    [H, R, D], they follow all those keys instead. With `chunk`, they see their own chunk, padded with zeros.
    """
    received = Array.empty((*queries.shape[:2], keys.shape[1]), keys.place)
    own_keys = None if own_keys is None else _aligned(own_keys)
    numbers = keys.shape[2] ** -0.5 if scale is None else scale, chunk, aggregate == "max"
    arrays = _aligned(queries), _aligned(keys), lengths, own_keys, row_weights
    run_kernel("received_attention", received, *arrays, numbers=numbers)
    return received


def projection(rows: Array, weights: Array, biases: Array, inner_biases: Array | None = None) -> Array:
    """[H, T]: a linear map of rows [T, W], or with `inner_biases` one of GELU(rows + inner_biases)."""
    # Its tensor has the batch axis that selection takes, which spares a reshape.
    shape = len(weights), len(rows)
    scores = Array(empty([1, *shape], paddle.float32, rows.place), shape)
    run_kernel(
        "projection", scores, rows if rows.strides[1] == 1 else rows.copy(), weights, biases, inner_biases
    )
    return scores


def product_dtype(rows: Array) -> paddle.dtype:
    """That of weights which multiply these rows."""
    return rows.dtype if rows.place.is_gpu_place() else paddle.float32


def _suits_tensor_cores(vectors: Array) -> bool:
    is_16_bit = vectors.dtype in (paddle.float16, paddle.bfloat16)
    return is_16_bit and vectors.shape[-1] in (64, 128) and vectors.place.is_gpu_place()


def _aligned(vectors: Array) -> Array:
    """With rows that start at multiples of 16 bytes."""
    *outer, inner = vectors.strides
    start = vectors.source.data_ptr() // vectors.source.element_size() + vectors.offset
    return vectors if inner == 1 and not any(step % 8 for step in (start, *outer)) else vectors.copy()


def _joined_heads(grouped: Array) -> Array:
    """[H, G, ...] as [H * G, ...], if possible without a copy."""
    (heads, group, *rest), (outer, *strides) = grouped.shape, grouped.strides
    if outer == group * strides[0]:
        return Array(grouped.source, (heads * group, *rest), tuple(strides), grouped.offset)
    return grouped.reshape(heads * group, *rest)


def _forms(vectors: Array, matrices: Array, offsets: Array | None) -> Array:
    results = Array.empty((*matrices.shape[:2], vectors.shape[1]), vectors.place)
    run_kernel("quadratic_forms", results, _aligned(vectors), matrices.dense(), offsets)
    return results
