"""The package's internal ops. scripts/generate_api.py writes this file from their declarations."""

# fmt: off
from typing import NamedTuple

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
def advance_slots(
    accept_tokens: Tensor,
    accept_num: Tensor,
    cu_seqlens_q_output: Tensor,
    history_lens: Tensor,
    drawn: Tensor,
    *,
    rejected: Tensor | None = None,
    draft_tokens: Tensor | None = None,
    guess: int = 0,
) -> None:
    """Count the tokens that `verify_tokens` has given each slot with a row of logits.

    Args:
        accept_tokens: int64 [B, D].
        accept_num: int32 [B].
        cu_seqlens_q_output: int32 [B+1].
        history_lens: int64 [>=B], written in place. Grows by `accept_num`.
        drawn: int64 [>=B], written in place. So does this.
        rejected: int64 [>=B], or None, by keyword, written in place. Gets the number of guesses that were
            turned down.
        draft_tokens: int64 [>=B, G], or None, by keyword, written in place. Gets the slot's first token.
        guess: int, by keyword. The column of `draft_tokens`.
    """
    return entry_points().advance_slots(
        accept_tokens, accept_num, cu_seqlens_q_output, history_lens, drawn, rejected, draft_tokens, guess,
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
def count_step(
    step_idx: Tensor,
    stop_flags: Tensor,
    max_dec_len: Tensor,
) -> None:
    """Count a token for each slot that has not stopped, and stop those that have reached their limit.

    Args:
        step_idx: int64 [B], written in place.
        stop_flags: bool [B], written in place.
        max_dec_len: int64 [B].
    """
    return entry_points().count_step(
        step_idx, stop_flags, max_dec_len,
    )


class DenseBlockResult(NamedTuple):
    """What `dense_block` returns."""

    out: Tensor
    qkv: Tensor | None


@op
def dense_block(
    attended: Tensor,
    hidden_states: Tensor,
    output_weight: Tensor,
    mlp_norm_weight: Tensor,
    up_gate_weight: Tensor,
    down_weight: Tensor,
    *,
    qkv_norm_weight: Tensor | None = None,
    qkv_weight: Tensor | None = None,
    epsilon: float = 0.0,
    weight_format: str = "",
    output_scale: Tensor | None = None,
    output_zero_points: Tensor | None = None,
    output_bias: Tensor | None = None,
    up_gate_scale: Tensor | None = None,
    up_gate_zero_points: Tensor | None = None,
    up_gate_bias: Tensor | None = None,
    down_scale: Tensor | None = None,
    down_zero_points: Tensor | None = None,
    down_bias: Tensor | None = None,
    qkv_scale: Tensor | None = None,
    qkv_zero_points: Tensor | None = None,
    qkv_bias: Tensor | None = None,
) -> DenseBlockResult:
    """Add attention's output projection and then a gated MLP to the hidden states, and project the next QKV.

    That is four calls of `fused_linear`, whose weights have one format. With up to eight rows, Hopper runs
    them as one kernel. No kernel that may still run writes any argument but the first two.

    Args:
        attended: float32, float16 or bfloat16 [T, A].
        hidden_states: float32, float16 or bfloat16 [T, H].
        output_weight: int8, float32, float16, bfloat16 or float8_e4m3fn [P0, Q0].
        mlp_norm_weight: float32, float16 or bfloat16 [H].
        up_gate_weight: int8, float32, float16, bfloat16 or float8_e4m3fn [P1, Q1].
        down_weight: int8, float32, float16, bfloat16 or float8_e4m3fn [P2, Q2].
        qkv_norm_weight: float32, float16 or bfloat16 [H], or None, by keyword.
        qkv_weight: int8, float32, float16, bfloat16 or float8_e4m3fn [P3, Q3], or None, by keyword.
        epsilon: float, by keyword.
        weight_format: str, one of `columns`, `int8`, `int4`, `fp8`, by keyword.
        output_scale: float32, float16 or bfloat16 [G0?, S0], or None, by keyword.
        output_zero_points: uint8 [G0?, S0], or None, by keyword.
        output_bias: float32, float16 or bfloat16 [H], or None, by keyword.
        up_gate_scale: float32, float16 or bfloat16 [G1?, S1], or None, by keyword.
        up_gate_zero_points: uint8 [G1?, S1], or None, by keyword.
        up_gate_bias: float32, float16 or bfloat16 [W1], or None, by keyword.
        down_scale: float32, float16 or bfloat16 [G2?, S2], or None, by keyword.
        down_zero_points: uint8 [G2?, S2], or None, by keyword.
        down_bias: float32, float16 or bfloat16 [H], or None, by keyword.
        qkv_scale: float32, float16 or bfloat16 [G3?, S3], or None, by keyword.
        qkv_zero_points: uint8 [G3?, S3], or None, by keyword.
        qkv_bias: float32, float16 or bfloat16 [W3], or None, by keyword.

    Returns:
        out: float32, float16 or bfloat16 [T, H].
        qkv: float32, float16 or bfloat16 [T, N], None without `qkv_weight`.
    """
    return DenseBlockResult._make(entry_points().dense_block(
        attended, hidden_states, output_weight, mlp_norm_weight, up_gate_weight, down_weight, qkv_norm_weight,
        qkv_weight, epsilon, weight_format, output_scale, output_zero_points, output_bias, up_gate_scale,
        up_gate_zero_points, up_gate_bias, down_scale, down_zero_points, down_bias, qkv_scale,
        qkv_zero_points, qkv_bias,
    ))


@op
def dispatch_received_tokens(
    input: Tensor,
    topk_ids: Tensor,
    topk_weights: Tensor,
    token_nums_per_expert: Tensor,
    token_nums_this_rank: int,
) -> list[Tensor]:
    """The work of `ep_moe_expert_dispatch`, with its list of counts on the device.

    Args:
        input: float32, float16, bfloat16 or float8_e4m3fn [T, H].
        topk_ids: int64 [T, K].
        topk_weights: float32 [T, K].
        token_nums_per_expert: int32 [E].
        token_nums_this_rank: int.

    Returns:
        permute_input: float32, float16, bfloat16 or float8_e4m3fn [R, H].
        permute_indices_per_token: int32 [E, T].
        token_nums_per_expert_cumsum: int64 [E].
        dst_weights: float32 [R].
        dst_indices: int32 [T, E].
        cumsum_idx_gpu: int32 [E].
        expert_idx_per_token: int64 [R].
        dequant_scale: float32 [1].
    """
    return entry_points().dispatch_received_tokens(
        input, topk_ids, topk_weights, token_nums_per_expert, token_nums_this_rank,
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
def fit_weight(
    x: Tensor,
    weight_format: str,
    group_size: int,
) -> list[Tensor]:
    """Quantise and pack a checkpoint's weight, with the scales that lose least. They can be negative.

    Args:
        x: float32, float16 or bfloat16 [N, K].
        weight_format: str, one of `int8`, `int4`.
        group_size: int.

    Returns:
        out: int8 [P, K]. P is N for int8, and N / 2 for int4.
        scale: float32, float16 or bfloat16 [G, N]. Without groups, G is 1.
    """
    return entry_points().fit_weight(
        x, weight_format, group_size,
    )


@op
def gather_draft_tokens(
    history: Tensor,
    cu_seqlens_q: Tensor,
    columns: Tensor,
    offset: int,
    origins: Tensor,
    cache_lens: Tensor,
    rows: int,
    *,
    model_starts: Tensor | None = None,
    rejected: Tensor | None = None,
) -> list[Tensor]:
    """Pack a run of each slot's tokens for a draft, and say where they go in its cache.

    Args:
        history: int64 [>=B, P].
        cu_seqlens_q: int32 [B+1].
        columns: int64 [>=B].
        offset: int. A run starts this far from its entry of `columns`.
        origins: int64 [>=B]. The column of the first token in the cache.
        cache_lens: int32 [>=B, H], written in place. Gets the cached tokens before each run.
        rows: int T.
        model_starts: int32 [>=B], or None, by keyword. `cu_seqlens_q` of the model's pass.
        rejected: int64 [>=B], or None, by keyword. From `advance_slots`.

    Returns:
        tokens: int64 [T]. -1 in padding rows, and past a row's width.
        positions: int64 [T]. The columns, and 0 in padding rows.
        model_rows: int64 [T]. The row of the model's pass that gave the slot's newest token, and -1 in
            padding rows.
    """
    return entry_points().gather_draft_tokens(
        history, cu_seqlens_q, columns, offset, origins, cache_lens, rows, model_starts, rejected,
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
def layer_attention(
    qkv: Tensor,
    key_cache: Tensor,
    value_cache: Tensor,
    seq_lens_encoder: Tensor,
    seq_lens_decoder: Tensor,
    seq_lens_this_time: Tensor,
    batch_id_per_token: Tensor,
    cu_seqlens_q: Tensor,
    block_tables: Tensor,
    encoder_batch_ids: Tensor,
    encoder_tile_ids_per_batch: Tensor,
    encoder_num_blocks: Tensor,
    kv_batch_ids: Tensor,
    kv_tile_ids_per_batch: Tensor,
    kv_num_blocks: Tensor,
    decoder_batch_ids: Tensor,
    decoder_tile_ids_per_batch: Tensor,
    decoder_num_blocks: Tensor,
    set_max_lengths: Tensor,
    rotary_embs: Tensor | None,
    attn_mask: Tensor | None,
    qkv_bias: Tensor | None,
    qkv_out_scales: Tensor | None,
    cache_k_quant_scales: Tensor | None,
    cache_v_quant_scales: Tensor | None,
    cache_k_dequant_scales: Tensor | None,
    cache_v_dequant_scales: Tensor | None,
    cache_k_zp: Tensor | None,
    cache_v_zp: Tensor | None,
    out_linear_shifts: Tensor | None,
    out_linear_smooths: Tensor | None,
    mask_offset: Tensor | None,
    kv_signal_data: Tensor | None,
    q_norm_weight: Tensor | None,
    k_norm_weight: Tensor | None,
    sinks: Tensor | None,
    rms_norm_eps: float,
    compute_type: str,
    cache_quant_type: str,
    use_neox_rotary_style: bool,
    rope_3d: bool,
    max_input_length: int,
    quant_max_bound: float,
    quant_min_bound: float,
    out_linear_in_scale: float,
    encoder_block_shape_q: int,
    decoder_block_shape_q: int,
    max_partition_size: int,
    encoder_max_partition_size: int,
    speculate_max_draft_token_num: int,
    causal: bool,
    speculate_decoder: bool,
    sliding_window: int,
    sink_size: int,
    q_gains: Tensor | None,
    k_gains: Tensor | None,
    head_epsilon: float,
    starts_early: bool,
) -> Tensor:
    """`append_attention` in a fused layer, where each head can be normalised before its rotation.

    Args:
        qkv: float32, float16 or bfloat16 [T, C]. All query heads, then the H key heads, then the values. It
            is left unchanged.
        key_cache: uint8, float32, float16 or bfloat16 [N, H, S, E], written in place. N blocks of S tokens. E
            is the head size D, or D / 2 for 4-bit codes.
        value_cache: uint8, float32, float16 or bfloat16 [N, H, S, E], written in place.
        seq_lens_encoder: int32 [>=B]. Positive for a slot that prefills.
        seq_lens_decoder: int32 [>=B]. Each slot's cached tokens before this step.
        seq_lens_this_time: int32 [B]. Each slot's new tokens.
        batch_id_per_token: int32 [>=T]. Each row's slot, or -1 for padding.
        cu_seqlens_q: int32 [>=B]. Each slot's first row.
        block_tables: int32 [>=B, W].
        encoder_batch_ids: any tensor. Not read.
        encoder_tile_ids_per_batch: any tensor. Not read.
        encoder_num_blocks: any tensor. Not read.
        kv_batch_ids: any tensor. Not read.
        kv_tile_ids_per_batch: any tensor. Not read.
        kv_num_blocks: any tensor. Not read.
        decoder_batch_ids: any tensor. Not read.
        decoder_tile_ids_per_batch: any tensor. Not read.
        decoder_num_blocks: any tensor. Not read.
        set_max_lengths: any tensor. Not read.
        rotary_embs: float32 [M?, 2, 1, L, 1, R], or None. Cosines, then sines, for L positions. With R below
            D / 2, channels from 2 * R on are not rotated.
        attn_mask: bool [>=B, I, J], or None. For decoding slots: a true `[b, i, j]` hides new key j from
            token i, unless j is 0.
        qkv_bias: float32, float16 or bfloat16 [A], or None. Must be None.
        qkv_out_scales: float32 [A], or None. Must be None.
        cache_k_quant_scales: float32, float16 or bfloat16 [P?, Q?, X], or None, written in place. One for
            each KV head, or for each of its channels. For `block_wise_fp8` it is [N, H, S], and gets the
            inverse of each token's scale.
        cache_v_quant_scales: float32, float16 or bfloat16 [P?, Q?, X], or None, written in place.
        cache_k_dequant_scales: float32, float16 or bfloat16 [U?, Y], or None. The inverses of the scales.
        cache_v_dequant_scales: float32, float16 or bfloat16 [U?, Y], or None.
        cache_k_zp: float32, float16 or bfloat16 [V?, Z], or None. The zero points of `cache_int4_zp`.
        cache_v_zp: float32, float16 or bfloat16 [V?, Z], or None.
        out_linear_shifts: any tensor, or None. Not read.
        out_linear_smooths: any tensor, or None. Not read.
        mask_offset: int32 [K], or None. Two for each row: its first visible key, and the end of them. It
            replaces causality and the window.
        kv_signal_data: any tensor, or None. Not read.
        q_norm_weight: float32 [D], or None. With both weights, each head is RMS-normalised after its
            rotation.
        k_norm_weight: float32 [D], or None.
        sinks: float32, float16 or bfloat16 [G], or None. For each query head, a logit that joins the softmax
            and has no value.
        rms_norm_eps: float.
        compute_type: str. Not read.
        cache_quant_type: str, one of `none`, `cache_int8`, `cache_fp8`, `block_wise_fp8`, `cache_int4_zp`.
        use_neox_rotary_style: bool. A pair is channels j and j + R, and not 2j and 2j + 1.
        rope_3d: bool. Each slot has its own table in `rotary_embs`.
        max_input_length: int. Not read.
        quant_max_bound: float. Not read.
        quant_min_bound: float. Not read.
        out_linear_in_scale: float. Must not be positive.
        encoder_block_shape_q: int. Not read.
        decoder_block_shape_q: int. Not read.
        max_partition_size: int. Not read.
        encoder_max_partition_size: int. Not read.
        speculate_max_draft_token_num: int. With `speculate_decoder`, the most rows of a decoding slot. Such a
            slot may pass the end of the tables by twice as many.
        causal: bool. If false, each row sees all its slot's keys, whatever the window.
        speculate_decoder: bool. Decoding slots may have draft tokens.
        sliding_window: int. If positive, a row sees this many keys, its own included.
        sink_size: int. With `mask_offset` and a window, a row sees this many keys at the start of its range,
            and the window at its end.
        q_gains: float32, float16 or bfloat16 [D], or None. With both gains, `rms_norm_per_head` comes first.
        k_gains: float32, float16 or bfloat16 [D], or None.
        head_epsilon: float.
        starts_early: bool. The previous kernel is ours, and writes no argument but `qkv`.

    Returns:
        fmha_out: float32, float16 or bfloat16 [T, F]. F is the width of the queries.
    """
    return entry_points().layer_attention(
        qkv, key_cache, value_cache, seq_lens_encoder, seq_lens_decoder, seq_lens_this_time,
        batch_id_per_token, cu_seqlens_q, block_tables, encoder_batch_ids, encoder_tile_ids_per_batch,
        encoder_num_blocks, kv_batch_ids, kv_tile_ids_per_batch, kv_num_blocks, decoder_batch_ids,
        decoder_tile_ids_per_batch, decoder_num_blocks, set_max_lengths, rotary_embs, attn_mask, qkv_bias,
        qkv_out_scales, cache_k_quant_scales, cache_v_quant_scales, cache_k_dequant_scales,
        cache_v_dequant_scales, cache_k_zp, cache_v_zp, out_linear_shifts, out_linear_smooths, mask_offset,
        kv_signal_data, q_norm_weight, k_norm_weight, sinks, rms_norm_eps, compute_type, cache_quant_type,
        use_neox_rotary_style, rope_3d, max_input_length, quant_max_bound, quant_min_bound,
        out_linear_in_scale, encoder_block_shape_q, decoder_block_shape_q, max_partition_size,
        encoder_max_partition_size, speculate_max_draft_token_num, causal, speculate_decoder, sliding_window,
        sink_size, q_gains, k_gains, head_epsilon, starts_early,
    )


@op
def layer_linear(
    x: Tensor,
    weight: Tensor,
    *,
    bias: Tensor | None = None,
    norm_weight: Tensor | None = None,
    epsilon: float = 0.0,
    gated: bool = False,
    residual: Tensor | None = None,
    weight_format: str = "",
    weight_scale: Tensor | None = None,
    zero_points: Tensor | None = None,
    next_weight: Tensor | None = None,
    settled_weight: bool = False,
) -> Tensor:
    """`fused_linear` in a fused layer, which knows more about its weights.

    Args:
        x: float32, float16 or bfloat16 [T, K].
        weight: int8, float32, float16, bfloat16 or float8_e4m3fn [P, Q]. By default it is [W, K], with a row
            for each of W outputs, as Hugging Face checkpoints store it.
        bias: float32, float16 or bfloat16 [W], or None, by keyword.
        norm_weight: float32, float16 or bfloat16 [K], or None, by keyword. With it, `x` goes through
            `rms_norm` first.
        epsilon: float, by keyword.
        gated: bool, by keyword. Apply `gated_silu`. The first half of the outputs are then the gates.
        residual: float32, float16 or bfloat16 [T, R], or None, by keyword. R is N.
        weight_format: str, one of `columns`, `int8`, `int4`, `fp8`, by keyword. `columns` is an unquantised
            [K, W], as Paddle stores it. The others are quantised. With `fp8`, the op quantises a 16-bit `x`.
        weight_scale: float32, float16 or bfloat16 [G?, S], or None, by keyword. A quantised weight's scales.
            Their shape gives the groups.
        zero_points: uint8 [G?, S], or None, by keyword. Those of an int8 or int4 weight.
        next_weight: int8, float32, float16, bfloat16 or float8_e4m3fn [A, B], or None, by keyword. A later op
            reads it. It changes no result.
        settled_weight: bool, by keyword. No kernel that may still run writes the weight, its scales and zero
            points, or `norm_weight`.

    Returns:
        out: float32, float16 or bfloat16 [T, N]. N is W, or W / 2 if it is gated.
    """
    return entry_points().layer_linear(
        x, weight, bias, norm_weight, epsilon, gated, residual, weight_format, weight_scale, zero_points,
        next_weight, settled_weight,
    )


@op
def list_cached_tiles(
    seq_lens_encoder: Tensor,
    seq_lens_decoder: Tensor,
    seq_lens_this_time: Tensor,
    max_dec_len: int,
    block_size: int,
) -> list[Tensor]:
    """The work of `pre_cache_len_concat`, with its two totals on the device.

    Args:
        seq_lens_encoder: int32 [>=B].
        seq_lens_decoder: int32 [>=B].
        seq_lens_this_time: int32 [B].
        max_dec_len: int.
        block_size: int.

    Returns:
        cu_seqlens_k: int32 [B+1].
        batch_ids: int32 [N].
        tile_ids: int32 [N].
        totals: int32 [2]. The tiles, and the keys.
    """
    return entry_points().list_cached_tiles(
        seq_lens_encoder, seq_lens_decoder, seq_lens_this_time, max_dec_len, block_size,
    )


@op
def moe_block(
    hidden_states: Tensor,
    norm_weight: Tensor | None,
    epsilon: float,
    router_weight: Tensor,
    bias: Tensor | None,
    top_k: int,
    up_gate_proj_weight: Tensor,
    down_proj_weight: Tensor,
    *,
    weight_format: str = "",
    up_gate_proj_scale: Tensor | None = None,
    down_proj_scale: Tensor | None = None,
    shared_format: str = "",
    shared_up_gate_weight: Tensor | None = None,
    shared_down_weight: Tensor | None = None,
    shared_up_gate_scale: Tensor | None = None,
    shared_down_scale: Tensor | None = None,
) -> Tensor:
    """Compute `fused_moe_layer` with the router's product before it, and add a shared MLP's results.

    The logits are rounded to the router's dtype. With `norm_weight`, the tokens go through `rms_norm` first,
    and are added to the result as they came. No kernel that may still run writes the router or the norm's
    weight.

    Args:
        hidden_states: float32, float16 or bfloat16 [T, H].
        norm_weight: float32, float16 or bfloat16 [H], or None.
        epsilon: float.
        router_weight: float32, float16 or bfloat16 [H, E]. It is float32, or has the tokens' dtype.
        bias: float32 [1?, E], or None. As in `moe_topk_select`.
        top_k: int.
        up_gate_proj_weight: int8, float32, float16, bfloat16 or float8_e4m3fn [E, A, B]. [E, H, 2 I] if it is
            not quantised. The gates are the first I outputs.
        down_proj_weight: int8, float32, float16, bfloat16 or float8_e4m3fn [E, C, D]. [E, I, H] if it is not
            quantised.
        weight_format: str, one of `int8`, `int4`, `fp8`, by keyword.
        up_gate_proj_scale: float32, float16 or bfloat16 [F?, G?, J], or None, by keyword. Each expert's
            scales, if the weights are quantised.
        down_proj_scale: float32, float16 or bfloat16 [L?, M?, N], or None, by keyword.
        shared_format: str, one of `columns`, `int8`, `int4`, `fp8`, by keyword. The shared weights are as
            `fused_linear` takes them.
        shared_up_gate_weight: int8, float32, float16, bfloat16 or float8_e4m3fn [P, Q], or None, by keyword.
        shared_down_weight: int8, float32, float16, bfloat16 or float8_e4m3fn [R, S], or None, by keyword.
        shared_up_gate_scale: float32, float16 or bfloat16 [U?, V], or None, by keyword.
        shared_down_scale: float32, float16 or bfloat16 [W?, X], or None, by keyword.

    Returns:
        out: float32, float16 or bfloat16 [T, H].
    """
    return entry_points().moe_block(
        hidden_states, norm_weight, epsilon, router_weight, bias, top_k, up_gate_proj_weight,
        down_proj_weight, weight_format, up_gate_proj_scale, down_proj_scale, shared_format,
        shared_up_gate_weight, shared_down_weight, shared_up_gate_scale, shared_down_scale,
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
def pack_blocks(
    cache: Tensor,
    blocks: Tensor,
    cache_quant_type: str,
    is_value: bool,
    codes: Tensor,
) -> None:
    """Write codes like those of `unpack_blocks` to distinct blocks. A missing block is skipped.

    Args:
        cache: uint8 [N, H, 64, E], written in place. FastDeploy's quantised keys or values.
        blocks: int32 [B].
        cache_quant_type: str, one of `cache_int8`, `cache_fp8`, `block_wise_fp8`, `cache_int4_zp`.
        is_value: bool.
        codes: float32, float16 or bfloat16 [A, 64, 128].
    """
    return entry_points().pack_blocks(
        cache, blocks, cache_quant_type, is_value, codes,
    )


@op
def pack_logprobs(
    tokens: Tensor,
    logprob: Tensor,
    top_ids: Tensor | None,
    top_logprobs: Tensor | None,
    rank: Tensor,
    counts: Tensor | None,
    offsets: Tensor | None,
    rows: int,
) -> list[Tensor]:
    """Put each drawn token before the likeliest, and the slots' tokens end to end. -inf becomes the least
    float.

    Args:
        tokens: int64 [B?, D].
        logprob: float32 [B?, D].
        top_ids: int64 [B?, D, N], or None.
        top_logprobs: float32 [B?, D, N], or None.
        rank: int64 [B?, D].
        counts: int32 [S], or None. Each slot's tokens. None makes each token a slot.
        offsets: int32 [>=S+1], or None, written in place. It gets each slot's first row, and the end of the
            last.
        rows: int R.

    Returns:
        ids: int64 [R, C].
        values: float32 [R, C].
        ranks: int64 [R].
    """
    return entry_points().pack_logprobs(
        tokens, logprob, top_ids, top_logprobs, rank, counts, offsets, rows,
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
def settle_guesses(
    counters: Tensor,
    unsettled: Tensor,
    rejected: Tensor,
) -> Tensor:
    """Correct the counts of a host that has taken all of the last step's guesses for accepted.

    Args:
        counters: int64 [N, B], written in place. Each slot's column loses its surplus.
        unsettled: int64 [B]. The guesses whose fate the host does not know.
        rejected: int64 [B]. From `advance_slots`.

    Returns:
        surplus: int64 [B]. `rejected`, clamped to 0 and `unsettled`.
    """
    return entry_points().settle_guesses(
        counters, unsettled, rejected,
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
def unpack_blocks(
    cache: Tensor,
    blocks: Tensor,
    cache_quant_type: str,
    is_value: bool,
    scales: Tensor,
    zero_points: Tensor | None = None,
) -> list[Tensor]:
    """Copy blocks of a quantised cache into pools with a row for each token. A missing block gives zeros.

    Args:
        cache: uint8 [N, H, 64, E]. FastDeploy's quantised keys or values.
        blocks: int32 [B].
        cache_quant_type: str, one of `cache_int8`, `cache_fp8`, `block_wise_fp8`, `cache_int4_zp`.
        is_value: bool.
        scales: float32, float16 or bfloat16 [P?, Q?, X]. Those that `append_attention` restores by.
        zero_points: float32, float16 or bfloat16 [V?, Z], or None.

    Returns:
        numbers: float32, float16 or bfloat16 [A, 64, 128]. A is B * H.
        codes: float32, float16 or bfloat16 [A, 64, 128]. Each code's bits, as a whole number.
    """
    return entry_points().unpack_blocks(
        cache, blocks, cache_quant_type, is_value, scales, zero_points,
    )


@op
def unpack_weight(
    out: Tensor,
    weight: Tensor,
    weight_format: str,
    weight_scale: Tensor,
    zero_points: Tensor | None = None,
) -> None:
    """Write the numbers that a quantised weight of `fused_linear` stands for.

    Args:
        out: float32, float16 or bfloat16 [K, N], written in place.
        weight: int8, float32, float16, bfloat16 or float8_e4m3fn [P, K].
        weight_format: str, one of `int8`, `int4`, `fp8`.
        weight_scale: float32, float16 or bfloat16 [G?, S].
        zero_points: uint8 [G?, S], or None.
    """
    return entry_points().unpack_weight(
        out, weight, weight_format, weight_scale, zero_points,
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


@op
def widen_logits(
    logits: Tensor,
    vocab_size: int,
) -> Tensor:
    """Copy logits to float32. The columns that only pad the vocabulary get minus infinity.

    Args:
        logits: float32, float16 or bfloat16 [T, V].
        vocab_size: int.

    Returns:
        out: float32 [T, V].
    """
    return entry_points().widen_logits(
        logits, vocab_size,
    )
