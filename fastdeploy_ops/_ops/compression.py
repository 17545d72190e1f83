"""The ops of custom_ops/compression. scripts/generate_api.py writes this file from their declarations."""

# fmt: off
from paddle import Tensor

from fastdeploy_ops._dispatch import entry_points, op


@op
def compact_cache(
    key_cache: Tensor,
    value_cache: Tensor,
    block_tables: Tensor,
    cache_lens: Tensor,
    keep: Tensor,
    *,
    target_tables: Tensor | None = None,
    packed_lens: Tensor | None = None,
) -> Tensor:
    """Move each head's kept tokens to its front, in order, and return how many they are.

    The blocks after a head's last survivor are then free. The lengths and tables are left as they are, and
    tokens before a head's first evicted one are not written.

    Args:
        key_cache: float32, float16 or bfloat16 [P, S, D], written in place.
        value_cache: float32, float16 or bfloat16 [P, S, D], written in place.
        block_tables: int32 [B, H, M].
        cache_lens: int32 [>=B, H].
        keep: bool [B, H, N]. A mark for each token, packed ones first. Tokens past N are kept.
        target_tables: int32 [B, H, M], or None, by keyword. Where the survivors go: the same tables, with a
            free block in place of each shared one that would change.
        packed_lens: int32 [>=B, H], or None, by keyword. Each head's packed tokens, which precede these.

    Returns:
        kept_lens: int32 [B, H].
    """
    return entry_points().compact_cache(
        key_cache, value_cache, block_tables, cache_lens, keep, target_tables, packed_lens,
    )


@op
def compact_packed_cache(
    packed_codes: Tensor,
    packed_ranges: Tensor,
    packed_tables: Tensor,
    packed_lens: Tensor,
    keep: Tensor,
    *,
    target_tables: Tensor | None = None,
) -> Tensor:
    """Do the same as `compact_cache` for the packed tokens. Their codes move unchanged.

    Args:
        packed_codes: int32 [Q, S, W], written in place.
        packed_ranges: float32, float16 or bfloat16 [Q, S, G], written in place.
        packed_tables: int32 [B, H, M].
        packed_lens: int32 [>=B, H].
        keep: bool [B, H, N]. A mark for each token, packed ones first. Tokens past N are kept.
        target_tables: int32 [B, H, M], or None, by keyword. Where the survivors go: the same tables, with a
            free block in place of each shared one that would change.

    Returns:
        kept_lens: int32 [B, H].
    """
    return entry_points().compact_packed_cache(
        packed_codes, packed_ranges, packed_tables, packed_lens, keep, target_tables,
    )


@op
def keydiff_scores(
    key_cache: Tensor,
    value_cache: Tensor,
    block_tables: Tensor,
    cache_lens: Tensor,
    length: int,
    *,
    packed_codes: Tensor | None = None,
    packed_ranges: Tensor | None = None,
    packed_tables: Tensor | None = None,
    packed_lens: Tensor | None = None,
) -> Tensor:
    """Score each cached token by the cosine between its key and its head's mean unit key, negated.

    Args:
        key_cache: float32, float16 or bfloat16 [P, S, D]. A pool of P blocks, each for S tokens of one KV
            head.
        value_cache: float32, float16 or bfloat16 [P, S, D].
        block_tables: int32 [B, H, M]. The blocks of each slot's H KV heads, in token order.
        cache_lens: int32 [>=B, H]. Each head's tokens.
        length: int N. The scores' width. Later tokens are ignored.
        packed_codes: int32 [Q, S, W], or None, by keyword. A pool of 4-bit blocks. W is D / 4.
        packed_ranges: float32, float16 or bfloat16 [Q, S, G], or None, by keyword. Their scales and minima. G
            is D / 16.
        packed_tables: int32 [>=B, H, K], or None, by keyword. Each head's blocks in that pool.
        packed_lens: int32 [>=B, H], or None, by keyword. Each head's packed tokens, which precede its others.

    Returns:
        scores: float32 [B, H, N]. Places past a head's length hold -inf.
    """
    return entry_points().keydiff_scores(
        key_cache, value_cache, block_tables, cache_lens, length, packed_codes, packed_ranges, packed_tables,
        packed_lens,
    )


@op
def knorm_scores(
    key_cache: Tensor,
    value_cache: Tensor,
    block_tables: Tensor,
    cache_lens: Tensor,
    length: int,
    *,
    packed_codes: Tensor | None = None,
    packed_ranges: Tensor | None = None,
    packed_tables: Tensor | None = None,
    packed_lens: Tensor | None = None,
) -> Tensor:
    """Score each cached token by its key's norm, negated.

    Args:
        key_cache: float32, float16 or bfloat16 [P, S, D]. A pool of P blocks, each for S tokens of one KV
            head.
        value_cache: float32, float16 or bfloat16 [P, S, D].
        block_tables: int32 [B, H, M]. The blocks of each slot's H KV heads, in token order.
        cache_lens: int32 [>=B, H]. Each head's tokens.
        length: int N. The scores' width. Later tokens are ignored.
        packed_codes: int32 [Q, S, W], or None, by keyword. A pool of 4-bit blocks. W is D / 4.
        packed_ranges: float32, float16 or bfloat16 [Q, S, G], or None, by keyword. Their scales and minima. G
            is D / 16.
        packed_tables: int32 [>=B, H, K], or None, by keyword. Each head's blocks in that pool.
        packed_lens: int32 [>=B, H], or None, by keyword. Each head's packed tokens, which precede its others.

    Returns:
        scores: float32 [B, H, N]. Places past a head's length hold -inf.
    """
    return entry_points().knorm_scores(
        key_cache, value_cache, block_tables, cache_lens, length, packed_codes, packed_ranges, packed_tables,
        packed_lens,
    )


@op
def qfilter_scores(
    key_cache: Tensor,
    value_cache: Tensor,
    block_tables: Tensor,
    cache_lens: Tensor,
    length: int,
    filters: Tensor,
    *,
    packed_codes: Tensor | None = None,
    packed_ranges: Tensor | None = None,
    packed_tables: Tensor | None = None,
    packed_lens: Tensor | None = None,
) -> Tensor:
    """Score each cached token by the product of its key and its head's filter, negated.

    Args:
        key_cache: float32, float16 or bfloat16 [P, S, D]. A pool of P blocks, each for S tokens of one KV
            head.
        value_cache: float32, float16 or bfloat16 [P, S, D].
        block_tables: int32 [B, H, M]. The blocks of each slot's H KV heads, in token order.
        cache_lens: int32 [>=B, H]. Each head's tokens.
        length: int N. The scores' width. Later tokens are ignored.
        filters: float32 [F?, H, D]. A set for each slot, or one for all.
        packed_codes: int32 [Q, S, W], or None, by keyword. A pool of 4-bit blocks. W is D / 4.
        packed_ranges: float32, float16 or bfloat16 [Q, S, G], or None, by keyword. Their scales and minima. G
            is D / 16.
        packed_tables: int32 [>=B, H, K], or None, by keyword. Each head's blocks in that pool.
        packed_lens: int32 [>=B, H], or None, by keyword. Each head's packed tokens, which precede its others.

    Returns:
        scores: float32 [B, H, N]. Places past a head's length hold -inf.
    """
    return entry_points().qfilter_scores(
        key_cache, value_cache, block_tables, cache_lens, length, filters, packed_codes, packed_ranges,
        packed_tables, packed_lens,
    )


@op
def select_across_heads(
    scores: Tensor,
    lens: Tensor,
    budgets: Tensor,
    *,
    forced: Tensor | None = None,
    unscored: Tensor | None = None,
) -> Tensor:
    """Mark each slot's `budgets` best tokens, wherever they are among its heads.

    Scores are ordered as in `select_per_head`, and of equal ones the lower head wins. To share a budget among
    layers, pass the heads of all of them.

    Args:
        scores: float32 [B, H, N].
        lens: int32 [>=B, H]. Each head's tokens, packed ones included.
        budgets: int64 [>=B].
        forced: bool [B, H, N], or None, by keyword. Tokens that use up the budget first, and are kept even
            past it.
        unscored: int32 [>=B], or None, by keyword, written in place. Set to 1 where one of the slot's heads
            has only NaN for scores.

    Returns:
        keep: bool [B, H, N].
    """
    return entry_points().select_across_heads(
        scores, lens, budgets, forced, unscored,
    )


@op
def select_per_head(
    scores: Tensor,
    lens: Tensor,
    counts: Tensor,
    *,
    unscored: Tensor | None = None,
) -> Tensor:
    """Mark each head's `counts` best tokens, or all if it has fewer.

    Of equal scores, the lower index wins. NaN counts as -inf, and inf as the largest finite number.

    Args:
        scores: float32 [B, H, N].
        lens: int32 [>=B, H]. Each head's tokens, packed ones included.
        counts: int32 [>=B, H].
        unscored: int32 [>=B], or None, by keyword, written in place. Set to 1 where one of the slot's heads
            has only NaN for scores.

    Returns:
        keep: bool [B, H, N].
    """
    return entry_points().select_per_head(
        scores, lens, counts, unscored,
    )


@op
def streaming_scores(
    lens: Tensor,
    counts: Tensor,
    length: int,
    n_sink: int,
) -> Tensor:
    """Score each head's first `n_sink` tokens and its newest ones 1, `counts` in all, and the others 0.

    Args:
        lens: int32 [B, H]. Each head's tokens, packed ones included.
        counts: int32 [>=B, H].
        length: int N. The scores' width. Later tokens are ignored.
        n_sink: int.

    Returns:
        scores: float32 [B, H, N]. Places past a head's length hold -inf.
    """
    return entry_points().streaming_scores(
        lens, counts, length, n_sink,
    )


@op
def window_attention_scores(
    q: Tensor,
    key_cache: Tensor,
    value_cache: Tensor,
    block_tables: Tensor,
    cache_lens: Tensor,
    length: int,
    kernel_size: int,
    *,
    packed_codes: Tensor | None = None,
    packed_ranges: Tensor | None = None,
    packed_tables: Tensor | None = None,
    packed_lens: Tensor | None = None,
    across_heads: bool = False,
) -> Tensor:
    """Score each cached token by the attention that it gets from its head's last U tokens, as SnapKV does.

    A token before that window gets its mean weight under the window's causal softmaxes, over the query heads
    that read it. Those means are then averaged over `kernel_size` neighbours, with zeros past both ends. The
    window's own tokens get 1 more than the slot's largest score. On a GPU, the dtype must be float16 or
    bfloat16, and D 64 or 128.

    Args:
        q: float32, float16 or bfloat16 [B, U, C]. The window's rotated query heads, side by side.
        key_cache: float32, float16 or bfloat16 [P, S, D]. A pool of P blocks, each for S tokens of one KV
            head.
        value_cache: float32, float16 or bfloat16 [P, S, D].
        block_tables: int32 [B, H, M]. The blocks of each slot's H KV heads, in token order.
        cache_lens: int32 [>=B, H]. Each head's tokens.
        length: int N. The scores' width. Later tokens are ignored.
        kernel_size: int. An odd number. 1 leaves the means as they are.
        packed_codes: int32 [Q, S, W], or None, by keyword. A pool of 4-bit blocks. W is D / 4.
        packed_ranges: float32, float16 or bfloat16 [Q, S, G], or None, by keyword. Their scales and minima. G
            is D / 16.
        packed_tables: int32 [>=B, H, K], or None, by keyword. Each head's blocks in that pool.
        packed_lens: int32 [>=B, H], or None, by keyword. Each head's packed tokens, which precede its others.
        across_heads: bool, by keyword. Average over the slot's KV heads too, as TOVA does.

    Returns:
        scores: float32 [B, H, N]. Places past a head's length hold -inf.
    """
    return entry_points().window_attention_scores(
        q, key_cache, value_cache, block_tables, cache_lens, length, kernel_size, packed_codes, packed_ranges,
        packed_tables, packed_lens, across_heads,
    )
