"""Formulas and kernels that several scorers share."""

from collections.abc import Iterator
from typing import NamedTuple

import paddle
from paddle import Tensor

from fastdeploy_ops._arrays import Array, Function, Operand, Reduction, dot, matmul, multiply_add, reduce
from fastdeploy_ops._ops import internal
from fastdeploy_ops.presses._layer import Layer

# Products with an entry for each pair of tokens are computed in pieces of about this many numbers.
_CPU_PIECE, _GPU_PIECE = 1 << 22, 1 << 26


def pieces(count: int, numbers_each: int, beside: Array) -> Iterator[slice]:
    step = max((_GPU_PIECE if beside.place.is_gpu_place() else _CPU_PIECE) // max(numbers_each, 1), 1)
    return (slice(start, min(start + step, count)) for start in range(0, count, step))


def unit(vectors: Array, least_norm: float = 1e-12) -> Array:
    return vectors / vectors.norms().at_least(least_norm)[..., None]


def standardized(scores: Array) -> Array:
    """Standardise scores [H, T] over all heads and tokens together."""
    return Array.of(internal.standard_scores(scores.dense().view()))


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
    """The heads' sums of x x^T and of x, in parts along the first axis.

    Their totals times `factor` are means. If `is_centred`, that of the squares is the covariance.
    """

    squares: Array
    totals: Array
    factor: float = 1
    is_centred: bool = True


def moment_sums(vectors: Array) -> Sums:
    """Sum over the tokens of vectors [heads, T, D], or [H, G, T, D]."""
    if len(vectors.shape) == 4:
        vectors = _joined_heads(vectors)
    # Tensor cores multiply 16-bit numbers exactly, and centring would round them.
    is_centred = product_dtype(vectors) == paddle.float32
    squares, totals = internal.moments(vectors.view(), centres=vectors.mean(1).view() if is_centred else None)
    return Sums(Array.of(squares), Array.of(totals), 1 / max(vectors.shape[1], 1), is_centred)


def moments(vectors: Array) -> tuple[Array, Array]:
    """Return each head's mean, and its covariance with the divisor T."""
    sums = moment_sums(vectors)
    mean, squares = dot(sums.totals, sums.factor, 0), dot(sums.squares, sums.factor, 0)
    return mean, squares if sums.is_centred else multiply_add(mean[:, :, None], mean[:, None] * -1, squares)


def gram(vectors: Array) -> Array:
    """Return each head's sum of x x^T, from vectors [heads, T, D]."""
    squares, _ = internal.moments(vectors.view())
    return Array.of(squares).sum(0)


def quadratic_forms(vectors: Array, matrices: Array, offsets: Array) -> Array:
    """Return x (M x + b) as [H, G, T], from vectors [H, T, D], M [H, G, D, D] and b [H, G, D]."""
    return Array.of(internal.quadratic_forms(vectors.view(), matrices.view(), offsets.view()))


def projected_squares(vectors: Array, matrices: Array) -> Array:
    """Return |M x|^2 as [H, G, T], from vectors [H, T, D] and matrices [H, G, rows, D]."""
    return Array.of(internal.projected_squares(vectors.view(), matrices.view()))


def whitening(scatters: Array, ridge: float, sketches: Array | None = None) -> Array:
    """Return W [heads, K, D] with |W x|^2 = s (P^T C P + ridge I)^-1 s for s = P^T x. P is a sketch, or I."""
    return Array.of(internal.whitening(scatters.view(), _view_of(sketches), ridge))


def output_norms(layer: Layer, order: int) -> Array:
    """Return [H, G, T]: the 1-norm or 2-norm of each value after each query head's output projection."""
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
    """Return [H, G, N]: each key's "sum" or "max" of weights over the rows of queries [H, G, R, D].

    The rows are their head's newest tokens, and see its `lengths` keys [H, N, D] causally. With `own_keys`,
    [H, R, D], they follow all those keys instead. With `chunk`, which goes with no option but `scale`, they
    see their chunk, padded with zeros.
    """
    tensors = queries.view(), keys.view(), lengths.view()
    if scale is None:
        scale = keys.shape[2] ** -0.5
    if chunk:
        assert own_keys is None and row_weights is None and aggregate == "sum"
        return Array.of(internal.received_within_chunks(*tensors, scale, chunk))
    received = internal.received_attention(
        *tensors,
        scale,
        new_keys=_view_of(own_keys),
        row_weights=_view_of(row_weights),
        takes_maximum=aggregate == "max",
    )
    return Array.of(received)


def projection(rows: Array, weights: Array, biases: Array, inner_biases: Array | None = None) -> Array:
    """Return [H, T]: a linear map of rows [T, W], or with `inner_biases` one of GELU(rows + inner_biases)."""
    scores = internal.projection(rows.view(), weights.view(), biases.view(), _view_of(inner_biases))
    return Array(scores, (len(weights), len(rows)))


def product_dtype(rows: Array) -> paddle.dtype:
    """Return the dtype of weights which multiply these rows."""
    return rows.dtype if rows.place.is_gpu_place() else paddle.float32


def _view_of(array: Array | None) -> Tensor | None:
    return None if array is None else array.view()


def _joined_heads(grouped: Array) -> Array:
    """Return [H, G, ...] as [H * G, ...], if possible without a copy."""
    (heads, group, *rest), (outer, *strides) = grouped.shape, grouped.strides
    if outer == group * strides[0]:
        return Array(grouped.source, (heads * group, *rest), tuple(strides), grouped.offset)
    return grouped.reshape(heads * group, *rest)
