"""The ops of custom_ops/attention. scripts/generate_api.py writes this file from their declarations."""

# fmt: off
from paddle import Tensor

from fastdeploy_ops._dispatch import entry_points, op


@op
def paged_attention(
    q: Tensor,
    cu_seqlens_q: Tensor,
    key_cache: Tensor,
    value_cache: Tensor,
    block_tables: Tensor,
    cache_lens: Tensor,
    *,
    packed_codes: Tensor | None = None,
    packed_ranges: Tensor | None = None,
    packed_tables: Tensor | None = None,
    packed_lens: Tensor | None = None,
    max_query_len: int = 0,
) -> Tensor:
    """Causal attention for a packed batch of prefill, decode and draft tokens, over a paged cache.

    Call `rope_and_cache` first. In each KV head, a slot's token i then reads all the packed tokens and the
    first `cache_lens + i + 1` others, with scores scaled by 1 / sqrt(D). A block outside the pool reads as
    zeros, and padding tokens get zeros. On a GPU, the dtype must be float16 or bfloat16, and D 64 or 128.

    Args:
        q: float32, float16 or bfloat16 [T, C]. The rotated query heads side by side. Each KV head serves an
            equal run of them.
        cu_seqlens_q: int32 [B+1]. Each slot's first token, then the end of the last. Later tokens are
            padding.
        key_cache: float32, float16 or bfloat16 [P, S, D]. A pool of P blocks, each for S tokens of one KV
            head.
        value_cache: float32, float16 or bfloat16 [P, S, D].
        block_tables: int32 [>=B, H, M]. The blocks of each slot's H KV heads, in token order.
        cache_lens: int32 [>=B, H]. Each head's tokens before this step.
        packed_codes: int32 [Q, S, W], or None, by keyword. A pool of 4-bit blocks. W is D / 4.
        packed_ranges: float32, float16 or bfloat16 [Q, S, G], or None, by keyword. Their scales and minima. G
            is D / 16.
        packed_tables: int32 [>=B, H, K], or None, by keyword. Each head's blocks in that pool.
        packed_lens: int32 [>=B, H], or None, by keyword. Each head's packed tokens, which precede its others.
        max_query_len: int, by keyword. The most tokens of a slot, or 0 if unknown. A small one saves a
            kernel, and a wrong one only costs time.

    Returns:
        out: float32, float16 or bfloat16 [T, C].
    """
    return entry_points().paged_attention(
        q, cu_seqlens_q, key_cache, value_cache, block_tables, cache_lens, packed_codes, packed_ranges,
        packed_tables, packed_lens, max_query_len,
    )
