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
