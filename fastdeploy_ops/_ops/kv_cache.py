"""The ops of custom_ops/kv_cache. scripts/generate_api.py writes this file from their declarations."""

# fmt: off
from typing import Any, overload

from paddle import Tensor

from fastdeploy_ops._dispatch import entry_points, op
from fastdeploy_ops._forms import call_form, shown_as


@op
def apply_rope(
    x: Tensor,
    positions: Tensor,
    cos: Tensor,
    sin: Tensor,
    head_size: int,
    *,
    interleaved: bool = False,
) -> Tensor:
    """Rotate each token's heads as `rope_and_cache` does, without a cache.

    Args:
        x: float32, float16 or bfloat16 [T, C]. The heads side by side.
        positions: int64 [>=T]. Each token's row of `cos` and `sin`, clamped to them.
        cos: float32 [N, R]. One column for each pair. Channels from 2 * R on are not rotated.
        sin: float32 [N, R].
        head_size: int. D, a divisor of C.
        interleaved: bool, by keyword. Pair j is channels 2j and 2j + 1, as in ERNIE, and not j and j + R, as
            in Llama and Qwen.

    Returns:
        rotated: float32, float16 or bfloat16 [T, C].
    """
    return entry_points().apply_rope(
        x, positions, cos, sin, head_size, interleaved,
    )


@op
def assign_cache_blocks(
    block_tables: Tensor,
    entries: Tensor,
    blocks: Tensor,
) -> None:
    """Change some entries of block tables, so that a scheduler need not upload them all.

    Args:
        block_tables: int32 [R, H, M], written in place.
        entries: int64 [B]. Distinct flat indices. Those outside the tables are skipped.
        blocks: int32 [>=B].
    """
    return entry_points().assign_cache_blocks(
        block_tables, entries, blocks,
    )


@op
def assign_cache_pages(
    block_tables: Tensor,
    pages: Tensor,
    count: int,
) -> None:
    """Change one column of a slot's tables in all layers and heads at once. Those blocks are a page.

    Args:
        block_tables: int32 [R, H, M], written in place. The tables of L layers, one after the other.
        pages: int32 [N, W]. A slot, a column, and then each layer's H blocks. A place outside the tables is
            skipped, and none may come twice.
        count: int. How many rows of `pages` to use.
    """
    return entry_points().assign_cache_pages(
        block_tables, pages, count,
    )


@op
def copy_cache_blocks(
    key_cache: Tensor,
    value_cache: Tensor,
    sources: Tensor,
    targets: Tensor,
) -> None:
    """Copy whole blocks within a pool, as before a write to a shared one.

    Args:
        key_cache: float32, float16 or bfloat16 [P, S, D], written in place.
        value_cache: float32, float16 or bfloat16 [P, S, D], written in place.
        sources: int32 [B]. A pair with a block outside the pool is skipped.
        targets: int32 [>=B]. They must differ from each other and from the sources.
    """
    return entry_points().copy_cache_blocks(
        key_cache, value_cache, sources, targets,
    )


@op
def copy_packed_blocks(
    packed_codes: Tensor,
    packed_ranges: Tensor,
    sources: Tensor,
    targets: Tensor,
) -> None:
    """Copy whole blocks within a pool of 4-bit blocks.

    Args:
        packed_codes: int32 [Q, S, W], written in place.
        packed_ranges: float32, float16 or bfloat16 [Q, S, G], written in place.
        sources: int32 [B]. A pair with a block outside the pool is skipped.
        targets: int32 [>=B]. They must differ from each other and from the sources.
    """
    return entry_points().copy_packed_blocks(
        packed_codes, packed_ranges, sources, targets,
    )


@op
def decode_mla_write_cache(
    kv_nope: Tensor,
    kv_pe: Tensor,
    kv_cache: Tensor,
    seq_lens: Tensor,
    seq_lens_encoder: Tensor,
    batch_id_per_token: Tensor,
    cu_seqlens_q: Tensor,
    block_tables: Tensor,
    cache_quant_type_str: str,
    max_seq_len: int,
    speculate_decoder: bool,
) -> None:
    """Like `prefill_mla_write_cache`, for the slots that have cached tokens and do not prefill.

    Args:
        kv_nope: float32, float16 or bfloat16 [T, C].
        kv_pe: float32, float16 or bfloat16 [X?, Y, R].
        kv_cache: float32, float16 or bfloat16 [N, 1, S, D], written in place.
        seq_lens: int32 [B]. Each slot's cached tokens before this step.
        seq_lens_encoder: int32 [>=B]. Positive for a slot that prefills.
        batch_id_per_token: int32 [>=T].
        cu_seqlens_q: int32 [U].
        block_tables: int32 [>=B, W].
        cache_quant_type_str: str, one of `none`.
        max_seq_len: int. Not read.
        speculate_decoder: bool. Guesses past the end of the tables are dropped.
    """
    return entry_points().decode_mla_write_cache(
        kv_nope, kv_pe, kv_cache, seq_lens, seq_lens_encoder, batch_id_per_token, cu_seqlens_q, block_tables,
        cache_quant_type_str, max_seq_len, speculate_decoder,
    )


@overload
def prefill_mla_write_cache(
    kv_nope: Tensor,
    kv_pe: Tensor,
    kv_cache: Tensor,
    seq_lens: Tensor,
    seq_lens_decoder: Tensor,
    batch_id_per_token: Tensor,
    cu_seqlens_q: Tensor,
    block_tables: Tensor,
    cache_quant_type_str: str,
    max_seq_len: int,
) -> None:
    ...
@overload
def prefill_mla_write_cache(
    kv_nope: Tensor,
    kv_pe: Tensor,
    kv_cache: Tensor,
    seq_lens: Tensor,
    seq_lens_decoder: Tensor,
    batch_id_per_token: Tensor,
    cu_seqlens_q: Tensor,
    block_tables: Tensor,
    kv_signal_data: Tensor | None,
    cache_quant_type_str: str,
    max_seq_len: int,
) -> None:
    ...
@op
@shown_as("""
    kv_nope kv_pe kv_cache seq_lens seq_lens_decoder batch_id_per_token cu_seqlens_q block_tables
    cache_quant_type_str max_seq_len
""")
def prefill_mla_write_cache(*arguments: Any, **keywords: Any) -> Any:
    """Append the tokens of the slots that prefill to MLA's cache.

    A slot's token i goes to place `seq_lens_decoder + i`. A missing block raises RuntimeError, as in
    `append_attention`.

    Args:
        kv_nope: float32, float16 or bfloat16 [T, C]. Each token's compressed vector.
        kv_pe: float32, float16 or bfloat16 [X?, Y, R]. Each token's D - C rotated channels.
        kv_cache: float32, float16 or bfloat16 [N, 1, S, D], written in place. N blocks of S tokens.
        seq_lens: int32 [B]. Positive for a slot that prefills.
        seq_lens_decoder: int32 [>=B]. Each slot's cached tokens before this step.
        batch_id_per_token: int32 [>=T]. Each row's slot, or -1 for padding.
        cu_seqlens_q: int32 [U]. Each slot's first row, then the end of the last.
        block_tables: int32 [>=B, W].
        cache_quant_type_str: str, one of `none`.
        max_seq_len: int. Not read.

    The form `signal`, of FastDeploy 2.4, 2.5, 2.6, takes `(kv_nope, kv_pe, kv_cache, seq_lens,
    seq_lens_decoder, batch_id_per_token, cu_seqlens_q, block_tables, kv_signal_data, cache_quant_type_str,
    max_seq_len)`. It also takes the signal of disaggregated serving, which must be off.
        kv_signal_data: any tensor, or None. Not read.
    """
    return call_form("prefill_mla_write_cache", arguments, keywords)


@op
def quantize_cache(
    key_cache: Tensor,
    value_cache: Tensor,
    block_tables: Tensor,
    cache_lens: Tensor,
    packed_codes: Tensor,
    packed_ranges: Tensor,
    packed_tables: Tensor,
    packed_lens: Tensor,
) -> None:
    """Append each head's first `cache_lens` tokens to its packed ones, at 4 bits a number.

    Each run of 64 channels gets `scale = (max - min) / 15` and the codes `round((x - min) / scale)`. Tokens
    that are already packed, and both lengths, are left as they are. D must be a multiple of 64.

    Args:
        key_cache: float32, float16 or bfloat16 [P, S, D]. A pool of P blocks, each for S tokens of one KV
            head.
        value_cache: float32, float16 or bfloat16 [P, S, D].
        block_tables: int32 [B, H, M]. The blocks of each slot's H KV heads, in token order.
        cache_lens: int32 [>=B, H]. Each head's tokens.
        packed_codes: int32 [Q, S, W], written in place. A pool of 4-bit blocks. W is D / 4.
        packed_ranges: float32, float16 or bfloat16 [Q, S, G], written in place. Their scales and minima. G is
            D / 16.
        packed_tables: int32 [>=B, H, K]. Each head's blocks in that pool.
        packed_lens: int32 [>=B, H]. Each head's packed tokens, which precede its others.
    """
    return entry_points().quantize_cache(
        key_cache, value_cache, block_tables, cache_lens, packed_codes, packed_ranges, packed_tables,
        packed_lens,
    )


@op
def read_cache(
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
    first: int = 0,
) -> list[Tensor]:
    """Copy each head's first tokens out of a paged cache, as attention sees them.

    Packed tokens come first, restored as `scale * code + min`. Places past a head's length hold zeros.

    Args:
        key_cache: float32, float16 or bfloat16 [P, S, D]. A pool of P blocks, each for S tokens of one KV
            head.
        value_cache: float32, float16 or bfloat16 [P, S, D].
        block_tables: int32 [B, H, M]. The blocks of each slot's H KV heads, in token order.
        cache_lens: int32 [>=B, H]. Each head's tokens.
        length: int N. How many tokens to read.
        packed_codes: int32 [Q, S, W], or None, by keyword. A pool of 4-bit blocks. W is D / 4.
        packed_ranges: float32, float16 or bfloat16 [Q, S, G], or None, by keyword. Their scales and minima. G
            is D / 16.
        packed_tables: int32 [>=B, H, K], or None, by keyword. Each head's blocks in that pool.
        packed_lens: int32 [>=B, H], or None, by keyword. Each head's packed tokens, which precede its others.
        first: int, by keyword. How many tokens to skip.

    Returns:
        keys: float32, float16 or bfloat16 [R, N, D]. R is B * H.
        values: float32, float16 or bfloat16 [R, N, D].
    """
    return entry_points().read_cache(
        key_cache, value_cache, block_tables, cache_lens, length, packed_codes, packed_ranges, packed_tables,
        packed_lens, first,
    )


@op
def rope_and_cache(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    positions: Tensor,
    cos: Tensor,
    sin: Tensor,
    cu_seqlens_q: Tensor,
    key_cache: Tensor,
    value_cache: Tensor,
    block_tables: Tensor,
    cache_lens: Tensor,
    *,
    interleaved: bool = False,
    starts_early: bool = False,
    q_norm_weight: Tensor | None = None,
    k_norm_weight: Tensor | None = None,
    epsilon: float = 0.0,
) -> Tensor:
    """Rotate a packed batch's queries and keys, and append the keys and values to a paged cache.

    A slot's token i goes to place `cache_lens + i` of each head, whatever its position. The lengths are left
    as they are, for `paged_attention`. A token whose place has no block in the pool is not stored.

    Args:
        q: float32, float16 or bfloat16 [T, C]. The query heads side by side. C is a multiple of E.
        k: float32, float16 or bfloat16 [T, E]. E is H * D.
        v: float32, float16 or bfloat16 [T, E].
        positions: int64 [>=T]. Each token's row of `cos` and `sin`, clamped to them.
        cos: float32 [N, R]. One column for each pair. Channels from 2 * R on are not rotated.
        sin: float32 [N, R].
        cu_seqlens_q: int32 [B+1]. Each slot's first token, then the end of the last. Later tokens are
            padding.
        key_cache: float32, float16 or bfloat16 [P, S, D], written in place. A pool of P blocks, each for S
            tokens of one KV head.
        value_cache: float32, float16 or bfloat16 [P, S, D], written in place.
        block_tables: int32 [>=B, H, M]. The blocks of each slot's H KV heads, in token order.
        cache_lens: int32 [>=B, H]. Each head's tokens before this step.
        interleaved: bool, by keyword. Pair j is channels 2j and 2j + 1, as in ERNIE, and not j and j + R, as
            in Llama and Qwen.
        starts_early: bool, by keyword. Lets Hopper read the positions, offsets, tables and lengths while
            earlier ops still run. It is a promise that they were written before the latest op that was called
            without it.
        q_norm_weight: float32, float16 or bfloat16 [D], or None, by keyword. With these two,
            `rms_norm_per_head` comes before the rotation.
        k_norm_weight: float32, float16 or bfloat16 [D], or None, by keyword.
        epsilon: float, by keyword.

    Returns:
        rotated_q: float32, float16 or bfloat16 [T, C].
    """
    return entry_points().rope_and_cache(
        q, k, v, positions, cos, sin, cu_seqlens_q, key_cache, value_cache, block_tables, cache_lens,
        interleaved, starts_early, q_norm_weight, k_norm_weight, epsilon,
    )


@op
def set_cache_lens(
    cache_lens: Tensor,
    lengths: Tensor,
    shortfalls: Tensor,
    *,
    added: Tensor | None = None,
    block_tables: Tensor | None = None,
    pool_blocks: int = 0,
    block_size: int = 0,
    missing_blocks: Tensor | None = None,
    surplus: Tensor | None = None,
) -> None:
    """Write every head's length before a step, and count the blocks that its tables lack.

    A head has `lengths - surplus - shortfalls` tokens, clamped to 0 and 2^29. Its entry of `cache_lens`
    leaves out the newest `added` of them.

    Args:
        cache_lens: int32 [L, B, H], written in place. For L layers.
        lengths: int32 [>=B]. The tokens of each slot's longest head.
        shortfalls: int32 [B, L, H]. How many fewer each head has.
        added: int32 [>=B], or None, by keyword. The step's tokens. The tables of a slot with none are not
            checked.
        block_tables: int32 [R, H, M], or None, by keyword. R is L * B.
        pool_blocks: int, by keyword. An entry below 0, or this or more, is missing.
        block_size: int, by keyword.
        missing_blocks: int32 [>=1], or None, by keyword, written in place. Its first entry grows by the
            count.
        surplus: int64 [>=B], or None, by keyword. Rejected guesses that `lengths` still counts.
    """
    return entry_points().set_cache_lens(
        cache_lens, lengths, shortfalls, added, block_tables, pool_blocks, block_size, missing_blocks,
        surplus,
    )


@op
def write_cache_keys(
    keys: Tensor,
    key_cache: Tensor,
    block_tables: Tensor,
    cache_lens: Tensor,
    *,
    packed_lens: Tensor | None = None,
) -> None:
    """Replace the keys of each head's first N tokens, as far as they are at full precision.

    Args:
        keys: float32, float16 or bfloat16 [R, N, D]. As `read_cache` returns them. R is B * H.
        key_cache: float32, float16 or bfloat16 [P, S, D], written in place.
        block_tables: int32 [B, H, M].
        cache_lens: int32 [>=B, H].
        packed_lens: int32 [>=B, H], or None, by keyword. Each head's packed tokens, which precede these.
    """
    return entry_points().write_cache_keys(
        keys, key_cache, block_tables, cache_lens, packed_lens,
    )


@op
def write_packed_keys(
    keys: Tensor,
    packed_codes: Tensor,
    packed_ranges: Tensor,
    packed_tables: Tensor,
    packed_lens: Tensor,
    *,
    as_values: bool = False,
) -> None:
    """Quantize new keys for each head's first N tokens, as far as they are packed. Their values stay as they
    are.

    Args:
        keys: float32, float16 or bfloat16 [R, N, D]. As `read_cache` returns them. R is B * H.
        packed_codes: int32 [Q, S, W], written in place.
        packed_ranges: float32, float16 or bfloat16 [Q, S, G], written in place.
        packed_tables: int32 [B, H, M].
        packed_lens: int32 [>=B, H].
        as_values: bool, by keyword. Replace the values instead, and leave the keys.
    """
    return entry_points().write_packed_keys(
        keys, packed_codes, packed_ranges, packed_tables, packed_lens, as_values,
    )
