"""The package's internal ops. scripts/generate_api.py writes this file from their declarations."""

# fmt: off
from paddle import Tensor

from fastdeploy_ops._dispatch import entry_points, op


@op
def advance_rivals(
    rivals: Tensor,
    survives: Tensor,
    keep: Tensor,
    next_token: int,
    width: int,
) -> Tensor:
    """Unmark the tokens that lost a round of BlockPress, and list the next round's rivals.

    Args:
        rivals: int32 [H, R]. The tokens that competed in each head.
        survives: bool [H, R].
        keep: bool [H, N], written in place. A loser's mark becomes False.
        next_token: int. The first token that has yet to compete.
        width: int L.

    Returns:
        next_rivals: int32 [H, L]. The survivors in order, and then the tokens from `next_token` on.
    """
    return entry_points().advance_rivals(
        rivals, survives, keep, next_token, width,
    )


@op
def argsort_descending(
    numbers: Tensor,
) -> Tensor:
    """Sort each row's indices from its largest number down. Ties keep their order, and NaN may land anywhere.

    Args:
        numbers: float32 [R, N].

    Returns:
        order: int32 [R, N].
    """
    return entry_points().argsort_descending(
        numbers,
    )


@op
def expected_forms(
    squares: Tensor,
    totals: Tensor,
    rotation: Tensor,
    factor: float,
    is_centred: bool,
    interleaved: bool,
) -> list[Tensor]:
    """From the moments of unrotated queries, make M and b for which k (M k + b) is a key's expected logit.

    With the queries' mean m and covariance C, and RoPE's mean rotation A, M is A C A^T / 2D and b is A m /
    sqrt(D).

    Args:
        squares: float32 [P, Q, D, D]. Each query head's sums of x x^T, in P parts.
        totals: float32 [P, Q, D]. Its sums of x.
        rotation: float32 [2, R]. The mean cos and sin of the first R pairs of channels.
        factor: float. What turns the sums into means.
        is_centred: bool. Whether `squares` is taken about the mean already.
        interleaved: bool. Whether a pair's channels are neighbours.

    Returns:
        matrices: float32 [Q, D, D].
        offsets: float32 [Q, D].
    """
    return entry_points().expected_forms(
        squares, totals, rotation, factor, is_centred, interleaved,
    )


@op
def expected_scores(
    logits: Tensor,
    values: Tensor | None,
    lengths: Tensor,
    sinks: int,
    epsilon: float,
) -> Tensor:
    """Score each token after the sinks by its softmax weight, on average over the query heads that read it.

    With `values`, the score is that weight plus `epsilon`, times the norm of the token's value. The sinks get
    1 more than the largest score of all heads, or NaN in a head that has no other number.

    Args:
        logits: float32 [H, G, L]. Those of the tokens after the sinks.
        values: float32, float16 or bfloat16 [H, L, D], or None. The same tokens' values.
        lengths: int32 [H]. Each head's tokens, with the sinks.
        sinks: int.
        epsilon: float.

    Returns:
        scores: float32 [H, T]. T is `sinks` + L. Places past a head's length hold 0.
    """
    return entry_points().expected_scores(
        logits, values, lengths, sinks, epsilon,
    )


@op
def fill_normal(
    numbers: Tensor,
    key: int,
    spread: float,
) -> None:
    """Fill a tensor with normal numbers of mean 0. Each depends only on the key and its index.

    Args:
        numbers: float32 [N], written in place.
        key: int.
        spread: float. The standard deviation.
    """
    return entry_points().fill_normal(
        numbers, key, spread,
    )


@op
def keydiff_rounds(
    key_cache: Tensor,
    value_cache: Tensor,
    block_tables: Tensor,
    cache_lens: Tensor,
    length: int,
    counts: Tensor,
    most_kept: int,
    block_size: int,
    rounds: int,
    *,
    packed_codes: Tensor | None = None,
    packed_ranges: Tensor | None = None,
    packed_tables: Tensor | None = None,
    packed_lens: Tensor | None = None,
    unscored: Tensor | None = None,
) -> Tensor:
    """Mark the tokens that survive BlockPress under KeyDiff.

    A head's first `counts` tokens are its first survivors. In each round the next `block_size` tokens join
    them, all are scored as `keydiff_scores` would score them alone, and `counts` stay as in
    `select_per_head`. Tokens that no round reaches are not kept.

    Args:
        key_cache: float32, float16 or bfloat16 [P, S, D]. A pool of P blocks, each for S tokens of one KV
            head.
        value_cache: float32, float16 or bfloat16 [P, S, D].
        block_tables: int32 [B, H, M]. The blocks of each slot's H KV heads, in token order.
        cache_lens: int32 [>=B, H]. Each head's tokens.
        length: int N. The scores' width. Later tokens are ignored.
        counts: int32 [>=B, H].
        most_kept: int. A larger count is cut to this, which sizes the launches.
        block_size: int.
        rounds: int.
        packed_codes: int32 [Q, S, W], or None, by keyword. A pool of 4-bit blocks. W is D / 4.
        packed_ranges: float32, float16 or bfloat16 [Q, S, G], or None, by keyword. Their scales and minima. G
            is D / 16.
        packed_tables: int32 [>=B, H, K], or None, by keyword. Each head's blocks in that pool.
        packed_lens: int32 [>=B, H], or None, by keyword. Each head's packed tokens, which precede its others.
        unscored: int32 [>=B], or None, by keyword, written in place. Set to 1 where a key that is not finite
            made all the scores of a round NaN.

    Returns:
        keep: bool [B, H, N].
    """
    return entry_points().keydiff_rounds(
        key_cache, value_cache, block_tables, cache_lens, length, counts, most_kept, block_size, rounds,
        packed_codes, packed_ranges, packed_tables, packed_lens, unscored,
    )


@op
def moments(
    vectors: Tensor,
    *,
    centres: Tensor | None = None,
) -> list[Tensor]:
    """Sum each head's vectors x, and their outer products x x^T.

    The op divides the tokens into P parts, and the caller adds the parts' sums.

    Args:
        vectors: float32, float16 or bfloat16 [H, T, D].
        centres: float32 [H, D], or None, by keyword. The outer products are then those of x - centre, which
            keeps a covariance exact beside a large mean.

    Returns:
        squares: float32 [P, H, D, D]. The sums of the outer products.
        totals: float32 [P, H, D]. The sums of x.
    """
    return entry_points().moments(
        vectors, centres,
    )


@op
def plan_compaction(
    keep: Tensor,
    bounds: Tensor,
) -> Tensor:
    """Count what a compaction would do to each head's tokens from a start up to an end.

    Args:
        keep: bool [B, H, N]. A mark for each token. Tokens past N are kept.
        bounds: int32 [2, B, H]. The starts, and then the ends.

    Returns:
        counts: int32 [2, B, H]. How many tokens would stay where they are, and then how many would be kept.
    """
    return entry_points().plan_compaction(
        keep, bounds,
    )


@op
def projected_squares(
    vectors: Tensor,
    matrices: Tensor,
) -> Tensor:
    """Compute the squared norm of M x for each of a head's vectors x, and each of its G matrices M.

    Args:
        vectors: float32, float16 or bfloat16 [H, T, D].
        matrices: float32 [H, G, K, D].

    Returns:
        squares: float32 [H, G, T].
    """
    return entry_points().projected_squares(
        vectors, matrices,
    )


@op
def projection(
    rows: Tensor,
    weights: Tensor,
    biases: Tensor,
    inner_biases: Tensor | None = None,
) -> Tensor:
    """Map each token's row linearly to a score for each head.

    Args:
        rows: float32, float16 or bfloat16 [T, W].
        weights: float32 [H, W].
        biases: float32 [H].
        inner_biases: float32 [W], or None. With these, the map is one of GELU(row + inner_biases).

    Returns:
        scores: float32 [1, H, T]. It has the batch axis that selection takes.
    """
    return entry_points().projection(
        rows, weights, biases, inner_biases,
    )


@op
def quadratic_forms(
    vectors: Tensor,
    matrices: Tensor,
    offsets: Tensor,
) -> Tensor:
    """Compute x (M x + b) for each of a head's vectors x, and each of its G matrices M and offsets b.

    Args:
        vectors: float32, float16 or bfloat16 [H, T, D].
        matrices: float32 [H, G, D, D].
        offsets: float32 [H, G, D].

    Returns:
        forms: float32 [H, G, T].
    """
    return entry_points().quadratic_forms(
        vectors, matrices, offsets,
    )


@op
def received_attention(
    queries: Tensor,
    keys: Tensor,
    lengths: Tensor,
    scale: float,
    *,
    new_keys: Tensor | None = None,
    row_weights: Tensor | None = None,
    takes_maximum: bool = False,
) -> Tensor:
    """Sum the attention weights that each key gets from R rows of queries, without storing their matrix.

    The rows are their head's newest tokens, and see its keys causally. On a GPU, the dtype must be float16 or
    bfloat16, and D 64 or 128.

    Args:
        queries: float32, float16 or bfloat16 [H, G, R, D].
        keys: float32, float16 or bfloat16 [H, N, D].
        lengths: int32 [H]. How many keys each head has.
        scale: float. The factor of the logits.
        new_keys: float32, float16 or bfloat16 [H, R, D], or None, by keyword. The rows' keys, if they follow
            those of `keys`. They count only in the softmax.
        row_weights: float32 [R], or None, by keyword. A factor of each row's weights, 0 or more.
        takes_maximum: bool, by keyword. Take the maximum over the rows, not the sum.

    Returns:
        received: float32 [H, G, N]. Places past a head's length hold 0.
    """
    return entry_points().received_attention(
        queries, keys, lengths, scale, new_keys, row_weights, takes_maximum,
    )


@op
def received_within_chunks(
    queries: Tensor,
    keys: Tensor,
    lengths: Tensor,
    scale: float,
    chunk_size: int,
) -> Tensor:
    """Do the same as `received_attention` for queries that see all the keys of their chunk, and no others.

    Keys of zeros pad a chunk that a head's length cuts short.

    Args:
        queries: float32, float16 or bfloat16 [H, G, N, D].
        keys: float32, float16 or bfloat16 [H, N, D].
        lengths: int32 [H]. How many keys each head has.
        scale: float. The factor of the logits.
        chunk_size: int.

    Returns:
        received: float32 [H, G, N]. Places past a head's length hold 0.
    """
    return entry_points().received_within_chunks(
        queries, keys, lengths, scale, chunk_size,
    )


@op
def rope_tables(
    frequencies: Tensor,
    first_position: int,
    count: int,
    gain: float,
) -> list[Tensor]:
    """Make the tables of `apply_rope` for consecutive positions.

    Args:
        frequencies: float32 [P]. One for each pair of channels.
        first_position: int.
        count: int T.
        gain: float. A factor of both tables.

    Returns:
        cos: float32 [T, P].
        sin: float32 [T, P].
    """
    return entry_points().rope_tables(
        frequencies, first_position, count, gain,
    )


@op
def standard_scores(
    numbers: Tensor,
) -> Tensor:
    """Subtract the mean of all the numbers, and divide by their sample standard deviation, or by 1e-6 if that
    is more.

    Args:
        numbers: float32 [H, T].

    Returns:
        scores: float32 [H, T].
    """
    return entry_points().standard_scores(
        numbers,
    )


@op
def weight_dequantize(
    x: Tensor,
    scale: Tensor,
    algo: str,
    group_size: int,
    zero_points: Tensor | None = None,
) -> Tensor:
    """Unpack a weight from Paddle's layout, and apply its scales.

    Args:
        x: int8 [P, K]. P is N for int8, and N / 2 for int4.
        scale: float16 or bfloat16 [G?, N].
        algo: str, one of `weight_only_int8`, `weight_only_int4`.
        group_size: int.
        zero_points: uint8 [G?, N], or None.

    Returns:
        out: float16 or bfloat16 [K, N].
    """
    return entry_points().weight_dequantize(
        x, scale, algo, group_size, zero_points,
    )


@op
def weight_only_linear(
    x: Tensor,
    weight: Tensor,
    weight_scale: Tensor,
    bias: Tensor | None,
    weight_dtype: str,
    group_size: int,
    zero_points: Tensor | None = None,
) -> Tensor:
    """Multiply rows by a weight in Paddle's packed layout, and add the bias.

    Args:
        x: float16 or bfloat16 [A?, B?, M?, K].
        weight: int8 [P, K]. P is N for int8, and N / 2 for int4.
        weight_scale: float16 or bfloat16 [G?, N].
        bias: float16 or bfloat16 [N], or None.
        weight_dtype: str, one of `int8`, `int4`.
        group_size: int.
        zero_points: uint8 [G?, N], or None.

    Returns:
        out: float16 or bfloat16 [A?, B?, M?, N].
    """
    return entry_points().weight_only_linear(
        x, weight, weight_scale, bias, weight_dtype, group_size, zero_points,
    )


@op
def weight_quantize(
    x: Tensor,
    algo: str,
    group_size: int,
) -> list[Tensor]:
    """Quantise a weight, and pack it in Paddle's layout.

    Args:
        x: float16 or bfloat16 [K, N].
        algo: str, one of `weight_only_int8`, `weight_only_int4`.
        group_size: int.

    Returns:
        out: int8 [P, K]. P is N for int8, and N / 2 for int4.
        scale: float16 or bfloat16 [G, N]. Without groups, G is 1.
    """
    return entry_points().weight_quantize(
        x, algo, group_size,
    )


@op
def whitening(
    scatters: Tensor,
    sketches: Tensor | None,
    ridge: float,
) -> Tensor:
    """Make the matrix W for which |W x|^2 is the leverage s (P^T C P + ridge I)^-1 s of s = P^T x.

    A ridge below 1e-5 of the largest diagonal entry of P^T C P is raised to that.

    Args:
        scatters: float32 [H, D, D]. Each head's C, a sum of x x^T.
        sketches: float32 [H, D, K], or None. Each head's P. None stands for the identity.
        ridge: float.

    Returns:
        matrices: float32 [H, R, D]. Each is lower triangular times P^T. R is K, or D without sketches.
    """
    return entry_points().whitening(
        scatters, sketches, ridge,
    )
