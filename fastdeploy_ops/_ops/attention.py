"""The ops of custom_ops/attention. scripts/generate_api.py writes this file from their declarations."""

# fmt: off
from typing import Any, overload

from paddle import Tensor

from fastdeploy_ops._dispatch import entry_points, op
from fastdeploy_ops._forms import call_form, shown_as


@overload
def append_attention(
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
) -> Tensor:
    ...
@overload
def append_attention(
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
) -> Tensor:
    ...
@op
@shown_as("""
    qkv key_cache value_cache seq_lens_encoder seq_lens_decoder seq_lens_this_time batch_id_per_token
    cu_seqlens_q block_tables encoder_batch_ids encoder_tile_ids_per_batch encoder_num_blocks kv_batch_ids
    kv_tile_ids_per_batch kv_num_blocks decoder_batch_ids decoder_tile_ids_per_batch decoder_num_blocks
    set_max_lengths rotary_embs attn_mask qkv_bias qkv_out_scales cache_k_quant_scales cache_v_quant_scales
    cache_k_dequant_scales cache_v_dequant_scales cache_k_zp cache_v_zp out_linear_shifts out_linear_smooths
    mask_offset kv_signal_data q_norm_weight k_norm_weight sinks rms_norm_eps compute_type cache_quant_type
    use_neox_rotary_style rope_3d max_input_length quant_max_bound quant_min_bound out_linear_in_scale
    encoder_block_shape_q decoder_block_shape_q max_partition_size encoder_max_partition_size
    speculate_max_draft_token_num causal speculate_decoder sliding_window
""")
def append_attention(*arguments: Any, **keywords: Any) -> Any:
    """Rotate a packed batch's queries and keys, append the keys and values to the cache, and attend.

    A slot takes part if its `seq_lens_encoder` or `seq_lens_decoder` is positive. Its token i has the
    position `seq_lens_decoder + i`, and sees the cached keys up to there, with scores scaled by 1 / sqrt(D).
    Other rows get zeros. A row of `block_tables` that ends in -2^30 - n says that a press has evicted n of
    the slot's cached tokens. On a GPU, the dtype must be float16 or bfloat16, and D 64 or 128. A quantised
    cache is uint8, in FastDeploy's layout, with S = 64 and D = 128. int32 input, quantised output and the
    signal of disaggregated serving are refused.

    A slot that needs a missing block, or a position past `block_tables` or `rotary_embs`, raises
    RuntimeError: at once on the CPU, and on a GPU in the first call of any op after the kernel has run. With
    `FD_DETERMINISTIC_MODE=1`, a token's result has the same bits in any batch, and whether it is prefilled or
    decoded.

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

    Returns:
        fmha_out: float32, float16 or bfloat16 [T, F]. F is the width of the queries.

    The form `sink_size`, of FastDeploy 2.5, 2.6, takes `(qkv, key_cache, value_cache, seq_lens_encoder,
    seq_lens_decoder, seq_lens_this_time, batch_id_per_token, cu_seqlens_q, block_tables, encoder_batch_ids,
    encoder_tile_ids_per_batch, encoder_num_blocks, kv_batch_ids, kv_tile_ids_per_batch, kv_num_blocks,
    decoder_batch_ids, decoder_tile_ids_per_batch, decoder_num_blocks, set_max_lengths, rotary_embs,
    attn_mask, qkv_bias, qkv_out_scales, cache_k_quant_scales, cache_v_quant_scales, cache_k_dequant_scales,
    cache_v_dequant_scales, cache_k_zp, cache_v_zp, out_linear_shifts, out_linear_smooths, mask_offset,
    kv_signal_data, q_norm_weight, k_norm_weight, sinks, rms_norm_eps, compute_type, cache_quant_type,
    use_neox_rotary_style, rope_3d, max_input_length, quant_max_bound, quant_min_bound, out_linear_in_scale,
    encoder_block_shape_q, decoder_block_shape_q, max_partition_size, encoder_max_partition_size,
    speculate_max_draft_token_num, causal, speculate_decoder, sliding_window, sink_size)`. Rotate a packed
    batch's queries and keys, append the keys and values to the cache, and attend. A slot takes part if its
    `seq_lens_encoder` or `seq_lens_decoder` is positive. Its token i has the position `seq_lens_decoder + i`,
    and sees the cached keys up to there, with scores scaled by 1 / sqrt(D). Other rows get zeros. A row of
    `block_tables` that ends in -2^30 - n says that a press has evicted n of the slot's cached tokens. On a
    GPU, the dtype must be float16 or bfloat16, and D 64 or 128. A quantised cache is uint8, in FastDeploy's
    layout, with S = 64 and D = 128. int32 input, quantised output and the signal of disaggregated serving are
    refused. A slot that needs a missing block, or a position past `block_tables` or `rotary_embs`, raises
    RuntimeError: at once on the CPU, and on a GPU in the first call of any op after the kernel has run. With
    `FD_DETERMINISTIC_MODE=1`, a token's result has the same bits in any batch, and whether it is prefilled or
    decoded.
        sink_size: int. With `mask_offset` and a window, a row sees this many keys at the start of its range,
            and the window at its end.
    """
    return call_form("append_attention", arguments, keywords)


@overload
def append_attention_with_output(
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
    fmha_out: Tensor,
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
) -> Tensor:
    ...
@overload
def append_attention_with_output(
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
    fmha_out: Tensor,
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
) -> Tensor:
    ...
@op
@shown_as("""
    qkv key_cache value_cache seq_lens_encoder seq_lens_decoder seq_lens_this_time batch_id_per_token
    cu_seqlens_q block_tables encoder_batch_ids encoder_tile_ids_per_batch encoder_num_blocks kv_batch_ids
    kv_tile_ids_per_batch kv_num_blocks decoder_batch_ids decoder_tile_ids_per_batch decoder_num_blocks
    set_max_lengths fmha_out rotary_embs attn_mask qkv_bias qkv_out_scales cache_k_quant_scales
    cache_v_quant_scales cache_k_dequant_scales cache_v_dequant_scales cache_k_zp cache_v_zp out_linear_shifts
    out_linear_smooths mask_offset kv_signal_data q_norm_weight k_norm_weight sinks rms_norm_eps compute_type
    cache_quant_type use_neox_rotary_style rope_3d max_input_length quant_max_bound quant_min_bound
    out_linear_in_scale encoder_block_shape_q decoder_block_shape_q max_partition_size
    encoder_max_partition_size speculate_max_draft_token_num causal speculate_decoder sliding_window
""")
def append_attention_with_output(*arguments: Any, **keywords: Any) -> Any:
    """`append_attention` into a given tensor, which it returns. Rows of no slot are left as they are.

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
        fmha_out: float32, float16 or bfloat16 [T, F], written in place, returned. F is the width of the
            queries.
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

    The form `sink_size`, of FastDeploy 2.5, 2.6, takes `(qkv, key_cache, value_cache, seq_lens_encoder,
    seq_lens_decoder, seq_lens_this_time, batch_id_per_token, cu_seqlens_q, block_tables, encoder_batch_ids,
    encoder_tile_ids_per_batch, encoder_num_blocks, kv_batch_ids, kv_tile_ids_per_batch, kv_num_blocks,
    decoder_batch_ids, decoder_tile_ids_per_batch, decoder_num_blocks, set_max_lengths, fmha_out, rotary_embs,
    attn_mask, qkv_bias, qkv_out_scales, cache_k_quant_scales, cache_v_quant_scales, cache_k_dequant_scales,
    cache_v_dequant_scales, cache_k_zp, cache_v_zp, out_linear_shifts, out_linear_smooths, mask_offset,
    kv_signal_data, q_norm_weight, k_norm_weight, sinks, rms_norm_eps, compute_type, cache_quant_type,
    use_neox_rotary_style, rope_3d, max_input_length, quant_max_bound, quant_min_bound, out_linear_in_scale,
    encoder_block_shape_q, decoder_block_shape_q, max_partition_size, encoder_max_partition_size,
    speculate_max_draft_token_num, causal, speculate_decoder, sliding_window, sink_size)`. `append_attention`
    into a given tensor, which it returns. Rows of no slot are left as they are.
        sink_size: int. With `mask_offset` and a window, a row sees this many keys at the start of its range,
            and the window at its end.
    """
    return call_form("append_attention_with_output", arguments, keywords)


@op
def config_for_attention(
    seq_lens_encoder: Tensor,
    seq_lens_decoder: Tensor,
    seq_lens_this_time: Tensor,
    block_indices: Tensor,
    num_blocks: Tensor,
    chunk_size: Tensor,
    max_len_tensor_cpu: Tensor,
    cache_quant_type: str,
    group_size: int,
    kv_num_heads: int,
    max_tokens_per_batch: int,
) -> None:
    """Plan FastDeploy's own unified decode kernel, with each slot's keys as one chunk. Ours does not read the
    plan.

    It never waits for the GPU. `get_block_shape_and_split_kv_block`, which FastDeploy calls first, gives the
    maxima.

    Args:
        seq_lens_encoder: int32 [>=B].
        seq_lens_decoder: int32 [>=B].
        seq_lens_this_time: int32 [B].
        block_indices: int32 [X?, Y], written in place. It gets a slot, a KV head, a 0 and a number for each
            tile of 16 decoding rows, and then zeros.
        num_blocks: int32 [>=1], written in place. It gets the number of tiles that fit.
        chunk_size: int32 [>=1], written in place. It gets 2^31 - 1.
        max_len_tensor_cpu: any tensor. Not read.
        cache_quant_type: str. Not read.
        group_size: int. A token's rows for each KV head.
        kv_num_heads: int.
        max_tokens_per_batch: int. Not read.
    """
    return entry_points().config_for_attention(
        seq_lens_encoder, seq_lens_decoder, seq_lens_this_time, block_indices, num_blocks, chunk_size,
        max_len_tensor_cpu, cache_quant_type, group_size, kv_num_heads, max_tokens_per_batch,
    )


@op
def decode_unified_attention(
    qkv: Tensor,
    key_cache: Tensor,
    value_cache: Tensor,
    tmp_workspace: Tensor,
    tmp_m: Tensor,
    tmp_d: Tensor,
    seq_lens_encoder: Tensor,
    seq_lens_decoder: Tensor,
    seq_lens_this_time: Tensor,
    batch_id_per_token: Tensor,
    cu_seqlens_q: Tensor,
    block_tables: Tensor,
    block_indices: Tensor,
    num_blocks: Tensor,
    chunk_size: Tensor,
    set_max_lengths: Tensor,
    attn_mask: Tensor | None,
    cache_k_quant_scales: Tensor | None,
    cache_v_quant_scales: Tensor | None,
    cache_k_dequant_scales: Tensor | None,
    cache_v_dequant_scales: Tensor | None,
    cache_k_zp: Tensor | None,
    cache_v_zp: Tensor | None,
    mask_offset: Tensor | None,
    sinks: Tensor | None,
    fmha_out: Tensor,
    cache_quant_type: str,
    max_input_length: int,
    quant_max_bound: float,
    quant_min_bound: float,
    max_tokens_per_batch: int,
    causal: bool,
    sliding_window: int,
) -> Tensor:
    """Attend for the decoding slots, after `decoder_write_cache_with_rope`.

    The arguments are those of `append_attention`. Other rows of `fmha_out` are left as they are.

    Args:
        qkv: float32, float16 or bfloat16 [T, C]. All query heads, then the H key heads, then the values. It
            is left unchanged.
        key_cache: uint8, float32, float16 or bfloat16 [N, H, S, E], written in place. N blocks of S tokens. E
            is the head size D, or D / 2 for 4-bit codes.
        value_cache: uint8, float32, float16 or bfloat16 [N, H, S, E], written in place.
        tmp_workspace: any tensor. Not read.
        tmp_m: any tensor. Not read.
        tmp_d: any tensor. Not read.
        seq_lens_encoder: int32 [>=B]. Positive for a slot that prefills.
        seq_lens_decoder: int32 [>=B]. Each slot's cached tokens before this step.
        seq_lens_this_time: int32 [B]. Each slot's new tokens.
        batch_id_per_token: int32 [>=T]. Each row's slot, or -1 for padding.
        cu_seqlens_q: int32 [>=B]. Each slot's first row.
        block_tables: int32 [>=B, W].
        block_indices: any tensor. Not read.
        num_blocks: any tensor. Not read.
        chunk_size: any tensor. Not read.
        set_max_lengths: any tensor. Not read.
        attn_mask: bool [>=B, I, J], or None. For decoding slots: a true `[b, i, j]` hides new key j from
            token i, unless j is 0.
        cache_k_quant_scales: float32, float16 or bfloat16 [P?, Q?, X], or None, written in place. One for
            each KV head, or for each of its channels. For `block_wise_fp8` it is [N, H, S], and gets the
            inverse of each token's scale.
        cache_v_quant_scales: float32, float16 or bfloat16 [P?, Q?, X], or None, written in place.
        cache_k_dequant_scales: float32, float16 or bfloat16 [U?, Y], or None. The inverses of the scales.
        cache_v_dequant_scales: float32, float16 or bfloat16 [U?, Y], or None.
        cache_k_zp: float32, float16 or bfloat16 [V?, Z], or None. The zero points of `cache_int4_zp`.
        cache_v_zp: float32, float16 or bfloat16 [V?, Z], or None.
        mask_offset: int32 [K], or None. Two for each row: its first visible key, and the end of them. It
            replaces causality and the window.
        sinks: float32, float16 or bfloat16 [G], or None. For each query head, a logit that joins the softmax
            and has no value.
        fmha_out: float32, float16 or bfloat16 [T, F], written in place, returned. F is the width of the
            queries.
        cache_quant_type: str, one of `none`, `cache_int8`, `cache_fp8`, `block_wise_fp8`, `cache_int4_zp`.
        max_input_length: int. Not read.
        quant_max_bound: float. Not read.
        quant_min_bound: float. Not read.
        max_tokens_per_batch: int. Not read.
        causal: bool. If false, each row sees all its slot's keys, whatever the window.
        sliding_window: int. If positive, a row sees this many keys, its own included.
    """
    return entry_points().decode_unified_attention(
        qkv, key_cache, value_cache, tmp_workspace, tmp_m, tmp_d, seq_lens_encoder, seq_lens_decoder,
        seq_lens_this_time, batch_id_per_token, cu_seqlens_q, block_tables, block_indices, num_blocks,
        chunk_size, set_max_lengths, attn_mask, cache_k_quant_scales, cache_v_quant_scales,
        cache_k_dequant_scales, cache_v_dequant_scales, cache_k_zp, cache_v_zp, mask_offset, sinks, fmha_out,
        cache_quant_type, max_input_length, quant_max_bound, quant_min_bound, max_tokens_per_batch, causal,
        sliding_window,
    )


@op
def decoder_write_cache_with_rope(
    qkv: Tensor,
    key_cache: Tensor,
    value_cache: Tensor,
    seq_lens_encoder: Tensor,
    seq_lens_decoder: Tensor,
    seq_lens_this_time: Tensor,
    batch_id_per_token: Tensor,
    cu_seqlens_q: Tensor,
    block_tables: Tensor,
    set_max_lengths: Tensor,
    rotary_embs: Tensor | None,
    qkv_bias: Tensor | None,
    cache_k_quant_scales: Tensor | None,
    cache_v_quant_scales: Tensor | None,
    cache_k_dequant_scales: Tensor | None,
    cache_v_dequant_scales: Tensor | None,
    cache_k_zp: Tensor | None,
    cache_v_zp: Tensor | None,
    kv_signal_data: Tensor | None,
    q_norm_weight: Tensor | None,
    k_norm_weight: Tensor | None,
    rms_norm_eps: float,
    cache_quant_type_str: str,
    use_neox_rotary_style: bool,
    rope_3d: bool,
    max_input_length: int,
    quant_max_bound: float,
    quant_min_bound: float,
    speculate_decoder: bool,
) -> Tensor:
    """Rotate the queries of the decoding slots in place, and append their keys and values to the cache.

    The arguments are those of `append_attention`.

    Args:
        qkv: float32, float16 or bfloat16 [T, C], written in place, returned. All query heads, then the H key
            heads, then the values.
        key_cache: uint8, float32, float16 or bfloat16 [N, H, S, E], written in place. N blocks of S tokens. E
            is the head size D, or D / 2 for 4-bit codes.
        value_cache: uint8, float32, float16 or bfloat16 [N, H, S, E], written in place.
        seq_lens_encoder: int32 [>=B]. Positive for a slot that prefills.
        seq_lens_decoder: int32 [>=B]. Each slot's cached tokens before this step.
        seq_lens_this_time: int32 [B]. Each slot's new tokens.
        batch_id_per_token: int32 [>=T]. Each row's slot, or -1 for padding.
        cu_seqlens_q: int32 [>=B]. Each slot's first row.
        block_tables: int32 [>=B, W].
        set_max_lengths: any tensor. Not read.
        rotary_embs: float32 [M?, 2, 1, L, 1, R], or None. Cosines, then sines, for L positions. With R below
            D / 2, channels from 2 * R on are not rotated.
        qkv_bias: float32, float16 or bfloat16 [A], or None. Must be None.
        cache_k_quant_scales: float32, float16 or bfloat16 [P?, Q?, X], or None, written in place. One for
            each KV head, or for each of its channels. For `block_wise_fp8` it is [N, H, S], and gets the
            inverse of each token's scale.
        cache_v_quant_scales: float32, float16 or bfloat16 [P?, Q?, X], or None, written in place.
        cache_k_dequant_scales: float32, float16 or bfloat16 [U?, Y], or None. The inverses of the scales.
        cache_v_dequant_scales: float32, float16 or bfloat16 [U?, Y], or None.
        cache_k_zp: float32, float16 or bfloat16 [V?, Z], or None. The zero points of `cache_int4_zp`.
        cache_v_zp: float32, float16 or bfloat16 [V?, Z], or None.
        kv_signal_data: any tensor, or None. Not read.
        q_norm_weight: float32 [D], or None. With both weights, each head is RMS-normalised after its
            rotation.
        k_norm_weight: float32 [D], or None.
        rms_norm_eps: float.
        cache_quant_type_str: str, one of `none`, `cache_int8`, `cache_fp8`, `block_wise_fp8`,
            `cache_int4_zp`.
        use_neox_rotary_style: bool. A pair is channels j and j + R, and not 2j and 2j + 1.
        rope_3d: bool. Each slot has its own table in `rotary_embs`.
        max_input_length: int. Not read.
        quant_max_bound: float. Not read.
        quant_min_bound: float. Not read.
        speculate_decoder: bool. Guesses past the end of the tables are dropped.
    """
    return entry_points().decoder_write_cache_with_rope(
        qkv, key_cache, value_cache, seq_lens_encoder, seq_lens_decoder, seq_lens_this_time,
        batch_id_per_token, cu_seqlens_q, block_tables, set_max_lengths, rotary_embs, qkv_bias,
        cache_k_quant_scales, cache_v_quant_scales, cache_k_dequant_scales, cache_v_dequant_scales,
        cache_k_zp, cache_v_zp, kv_signal_data, q_norm_weight, k_norm_weight, rms_norm_eps,
        cache_quant_type_str, use_neox_rotary_style, rope_3d, max_input_length, quant_max_bound,
        quant_min_bound, speculate_decoder,
    )


@overload
def get_block_shape_and_split_kv_block(
    seq_lens_encoder: Tensor,
    seq_lens_decoder: Tensor,
    seq_lens_this_time: Tensor,
    decoder_batch_ids: Tensor,
    decoder_tile_ids_per_batch: Tensor,
    decoder_num_blocks_cpu: Tensor,
    decoder_num_blocks_device: Tensor,
    decoder_chunk_size_device: Tensor,
    max_len_tensor_cpu: Tensor,
    encoder_batch_ids: Tensor,
    encoder_tile_ids_per_batch: Tensor,
    encoder_num_blocks_x_cpu: Tensor,
    kv_batch_ids: Tensor,
    kv_tile_ids_per_batch: Tensor,
    kv_num_blocks_x_cpu: Tensor,
    encoder_block_shape_q: int,
    decoder_block_shape_q: int,
    group_size: int,
    block_size: int,
) -> None:
    ...
@overload
def get_block_shape_and_split_kv_block(
    seq_lens_encoder: Tensor,
    seq_lens_decoder: Tensor,
    seq_lens_this_time: Tensor,
    decoder_batch_ids: Tensor,
    decoder_tile_ids_per_batch: Tensor,
    decoder_num_blocks_cpu: Tensor,
    decoder_num_blocks_device: Tensor,
    decoder_chunk_size_device: Tensor,
    max_len_tensor_cpu: Tensor,
    encoder_batch_ids: Tensor,
    encoder_tile_ids_per_batch: Tensor,
    encoder_num_blocks_x_cpu: Tensor,
    kv_batch_ids: Tensor,
    kv_tile_ids_per_batch: Tensor,
    kv_num_blocks_x_cpu: Tensor,
    encoder_block_shape_q: int,
    decoder_block_shape_q: int,
    group_size: int,
    block_size: int,
    decoder_step_token_num: int,
) -> None:
    ...
@op
@shown_as("""
    seq_lens_encoder seq_lens_decoder seq_lens_this_time decoder_batch_ids decoder_tile_ids_per_batch
    decoder_num_blocks_cpu decoder_num_blocks_device decoder_chunk_size_device max_len_tensor_cpu
    encoder_batch_ids encoder_tile_ids_per_batch encoder_num_blocks_x_cpu kv_batch_ids kv_tile_ids_per_batch
    kv_num_blocks_x_cpu encoder_block_shape_q decoder_block_shape_q group_size block_size
""")
def get_block_shape_and_split_kv_block(*arguments: Any, **keywords: Any) -> Any:
    """Plan the launches of FastDeploy's own attention kernels. Our `append_attention` does not read the plan.

    Each of three lists gets a (slot, tile number) for every tile, and then zeros. The decoder's list and
    count are rewritten only if some slot has cached tokens, and the other two only if some slot prefills. On
    a GPU the call waits for one copy to the host. In a CUDA graph it skips that, and tensors on the CPU keep
    their values. If a list is too short, nothing is written, and outside a graph the call raises.

    With FD_ATTENTION_BACKEND=MLA_ATTN, the decoder's list has chunks of each decoding slot's keys, and
    `decoder_chunk_size_device` gets their size. The other lists and the decoder's count on the CPU are then
    left as they are.

    Args:
        seq_lens_encoder: int32 [>=B].
        seq_lens_decoder: int32 [>=B].
        seq_lens_this_time: int32 [B].
        decoder_batch_ids: int32 [X], written in place. Tiles of the query rows of slots that do not prefill.
        decoder_tile_ids_per_batch: int32 [>=X], written in place.
        decoder_num_blocks_cpu: int32 [1], on the CPU or GPU, written in place.
        decoder_num_blocks_device: int32 [1], on the CPU or GPU, written in place.
        decoder_chunk_size_device: int32 [>=1], written in place. Only for MLA.
        max_len_tensor_cpu: int32 [>=6], on the CPU or GPU, written in place. With `this`, `enc` and `dec` for
            the lengths, it gets the maxima of: this; enc; dec; dec + this where this is positive; dec of
            decoding slots; dec + this where both are positive.
        encoder_batch_ids: int32 [Y], written in place. Tiles of the query rows of slots that prefill.
        encoder_tile_ids_per_batch: int32 [>=Y], written in place.
        encoder_num_blocks_x_cpu: int32 [1], on the CPU or GPU, written in place.
        kv_batch_ids: int32 [Z], written in place. The blocks that those slots write.
        kv_tile_ids_per_batch: int32 [>=Z], written in place.
        kv_num_blocks_x_cpu: int32 [1], on the CPU or GPU, written in place.
        encoder_block_shape_q: int. The rows of a tile. A token has `group_size` rows.
        decoder_block_shape_q: int.
        group_size: int.
        block_size: int.

    The form `step_tokens`, of FastDeploy 2.3, takes `(seq_lens_encoder, seq_lens_decoder, seq_lens_this_time,
    decoder_batch_ids, decoder_tile_ids_per_batch, decoder_num_blocks_cpu, decoder_num_blocks_device,
    decoder_chunk_size_device, max_len_tensor_cpu, encoder_batch_ids, encoder_tile_ids_per_batch,
    encoder_num_blocks_x_cpu, kv_batch_ids, kv_tile_ids_per_batch, kv_num_blocks_x_cpu, encoder_block_shape_q,
    decoder_block_shape_q, group_size, block_size, decoder_step_token_num)`. If no slot has cached tokens, the
    decoder's count becomes 0.
        max_len_tensor_cpu: int32 [>=6], on the CPU or GPU, written in place. The last of the maxima is at
            index 8, after three zeros. What does not fit is left out.
        decoder_step_token_num: int. Not read.

    The form `marked_padding`, of FastDeploy 2.5, 2.6, takes the same arguments. Past the decoder's tiles,
    `decoder_batch_ids` gets -1, and the tile numbers keep their values.
    """
    return call_form("get_block_shape_and_split_kv_block", arguments, keywords)


@op
def gqa_rope_write_cache(
    qkv: Tensor,
    key_cache: Tensor,
    value_cache: Tensor,
    cu_seqlens_q: Tensor,
    cu_seqlens_k: Tensor,
    rotary_embs: Tensor | None,
    seq_lens_this_time: Tensor,
    seq_lens_encoder: Tensor,
    seq_lens_decoder: Tensor,
    batch_id_per_token: Tensor,
    block_tables: Tensor,
    kv_batch_ids: Tensor,
    kv_tile_ids: Tensor,
    kv_num_blocks: Tensor,
    cache_batch_ids: Tensor,
    cache_tile_ids: Tensor,
    cache_num_blocks: Tensor,
    q_norm_weight: Tensor | None,
    k_norm_weight: Tensor | None,
    cache_k_quant_scales: Tensor | None,
    cache_v_quant_scales: Tensor | None,
    cache_k_dequant_scales: Tensor | None,
    cache_v_dequant_scales: Tensor | None,
    cache_k_zp: Tensor | None,
    cache_v_zp: Tensor | None,
    kv_signal_data: Tensor | None,
    kv_token_num: int,
    max_seq_len: int,
    rms_norm_eps: float,
    use_neox_rotary_style: bool,
    cache_quant_type: str,
    rope_3d: bool,
) -> list[Tensor]:
    """Rotate and cache the tokens of the slots that prefill, and give their queries, keys and values apart.

    The arguments are those of `append_attention`. In `k` and `v`, a slot's cached tokens come before its new
    ones, which are not quantised. The rows of other slots get zeros.

    Args:
        qkv: float32, float16 or bfloat16 [T, C]. All query heads, then the H key heads, then the values. It
            is left unchanged.
        key_cache: uint8, float32, float16 or bfloat16 [N, H, S, E], written in place. N blocks of S tokens. E
            is the head size D, or D / 2 for 4-bit codes.
        value_cache: uint8, float32, float16 or bfloat16 [N, H, S, E], written in place.
        cu_seqlens_q: int32 [>=B]. Each slot's first row.
        cu_seqlens_k: int32 [>=B+1]. From `pre_cache_len_concat`.
        rotary_embs: float32 [M?, 2, 1, L, 1, R], or None. Cosines, then sines, for L positions. With R below
            D / 2, channels from 2 * R on are not rotated.
        seq_lens_this_time: int32 [B]. Each slot's new tokens.
        seq_lens_encoder: int32 [>=B]. Positive for a slot that prefills.
        seq_lens_decoder: int32 [>=B]. Each slot's cached tokens before this step.
        batch_id_per_token: int32 [>=T]. Each row's slot, or -1 for padding.
        block_tables: int32 [>=B, W].
        kv_batch_ids: any tensor. Not read.
        kv_tile_ids: any tensor. Not read.
        kv_num_blocks: any tensor. Not read.
        cache_batch_ids: any tensor. Not read.
        cache_tile_ids: any tensor. Not read.
        cache_num_blocks: any tensor. Not read.
        q_norm_weight: float32 [D], or None. With both weights, each head is RMS-normalised after its
            rotation.
        k_norm_weight: float32 [D], or None.
        cache_k_quant_scales: float32, float16 or bfloat16 [P?, Q?, X], or None, written in place. One for
            each KV head, or for each of its channels. For `block_wise_fp8` it is [N, H, S], and gets the
            inverse of each token's scale.
        cache_v_quant_scales: float32, float16 or bfloat16 [P?, Q?, X], or None, written in place.
        cache_k_dequant_scales: float32, float16 or bfloat16 [U?, Y], or None. The inverses of the scales.
        cache_v_dequant_scales: float32, float16 or bfloat16 [U?, Y], or None.
        cache_k_zp: float32, float16 or bfloat16 [V?, Z], or None. The zero points of `cache_int4_zp`.
        cache_v_zp: float32, float16 or bfloat16 [V?, Z], or None.
        kv_signal_data: any tensor, or None. Not read.
        kv_token_num: int L2. The rows of `k` and `v`.
        max_seq_len: int. Not read.
        rms_norm_eps: float.
        use_neox_rotary_style: bool. A pair is channels j and j + R, and not 2j and 2j + 1.
        cache_quant_type: str, one of `none`, `cache_int8`, `cache_fp8`, `block_wise_fp8`, `cache_int4_zp`.
        rope_3d: bool. Each slot has its own table in `rotary_embs`.

    Returns:
        q: float32, float16 or bfloat16 [T, G2, D2]. G2 heads of D.
        k: float32, float16 or bfloat16 [L2, H, D2].
        v: float32, float16 or bfloat16 [L2, H, D2].
        qkv_out: float32, float16 or bfloat16 [T, C]. `qkv` after the rotation and the norms.
    """
    return entry_points().gqa_rope_write_cache(
        qkv, key_cache, value_cache, cu_seqlens_q, cu_seqlens_k, rotary_embs, seq_lens_this_time,
        seq_lens_encoder, seq_lens_decoder, batch_id_per_token, block_tables, kv_batch_ids, kv_tile_ids,
        kv_num_blocks, cache_batch_ids, cache_tile_ids, cache_num_blocks, q_norm_weight, k_norm_weight,
        cache_k_quant_scales, cache_v_quant_scales, cache_k_dequant_scales, cache_v_dequant_scales,
        cache_k_zp, cache_v_zp, kv_signal_data, kv_token_num, max_seq_len, rms_norm_eps,
        use_neox_rotary_style, cache_quant_type, rope_3d,
    )


@op
def merge_prefill_decode_output(
    encoder_res: Tensor,
    decoder_res: Tensor,
    seq_lens_encoder: Tensor,
    seq_lens_decoder: Tensor,
    seq_lens_this_time: Tensor,
    cu_seq_q: Tensor,
    head_num: int,
    head_dim: int,
    max_token: int,
) -> None:
    """Copy the rows of the slots that have cached tokens and do not prefill from `decoder_res` to
    `encoder_res`.

    Args:
        encoder_res: float32, float16 or bfloat16 [T, C], written in place.
        decoder_res: float32, float16 or bfloat16 [T, C].
        seq_lens_encoder: int32 [>=B].
        seq_lens_decoder: int32 [>=B].
        seq_lens_this_time: int32 [B].
        cu_seq_q: int32 [>=B]. Each slot's first row.
        head_num: int.
        head_dim: int.
        max_token: int. A slot's usual rows. A wrong number only costs time.
    """
    return entry_points().merge_prefill_decode_output(
        encoder_res, decoder_res, seq_lens_encoder, seq_lens_decoder, seq_lens_this_time, cu_seq_q, head_num,
        head_dim, max_token,
    )


@op
def multi_head_latent_attention(
    query: Tensor,
    key_cache: Tensor,
    value_cache: Tensor,
    seq_lens_decoder: Tensor,
    seq_lens_this_time: Tensor,
    cu_seqlens_q: Tensor,
    batch_id_per_token: Tensor,
    block_tables: Tensor,
    kv_batch_ids: Tensor,
    kv_tile_ids_per_batch: Tensor,
    kv_num_blocks: Tensor,
    decoder_batch_ids: Tensor,
    decoder_tile_ids_per_batch: Tensor,
    decoder_num_blocks_device: Tensor,
    decoder_chunk_size_device: Tensor,
    max_dec_len_this_time: Tensor,
    max_len_kv: Tensor,
    attn_mask: Tensor | None,
    query_bias: Tensor | None,
    query_out_scales: Tensor | None,
    cache_k_quant_scales: Tensor | None,
    cache_v_quant_scales: Tensor | None,
    cache_k_dequant_scales: Tensor | None,
    cache_v_dequant_scales: Tensor | None,
    cache_k_zp: Tensor | None,
    cache_v_zp: Tensor | None,
    out_linear_shifts: Tensor | None,
    out_linear_smooths: Tensor | None,
    compute_dtype: str,
    cache_quant_type_str: str,
    nope_size: int,
    max_input_length: int,
    softmax_scale: float,
    quant_max_bound: float,
    quant_min_bound: float,
    out_linear_in_scale: float,
    speculate_max_draft_token_num: int,
    causal: bool,
    speculate_decoder: bool,
) -> Tensor:
    """Causal attention of all query heads over one head of latent vectors, which are keys and values at once.

    Write the step's tokens to the cache first. Each slot that has cached tokens takes part, even a prompt's
    later chunk. Its token i sees `seq_lens_decoder + i + 1` vectors. Other rows get zeros, and a block
    outside the pool reads as zeros. On a GPU, the dtype must be float16 or bfloat16, and D and `nope_size`
    multiples of 8, up to 576 and 512.

    Args:
        query: float32, float16 or bfloat16 [T, C]. The heads side by side, each of D numbers.
        key_cache: float32, float16 or bfloat16 [N, 1, S, D]. N blocks of S tokens.
        value_cache: any tensor. Not read.
        seq_lens_decoder: int32 [>=B]. Each slot's cached tokens before this step.
        seq_lens_this_time: int32 [B]. Each slot's new tokens.
        cu_seqlens_q: int32 [>=B]. Each slot's first row.
        batch_id_per_token: int32 [>=T]. Each row's slot, or -1 for padding.
        block_tables: int32 [>=B, W].
        kv_batch_ids: any tensor. Not read.
        kv_tile_ids_per_batch: any tensor. Not read.
        kv_num_blocks: any tensor. Not read.
        decoder_batch_ids: any tensor. Not read.
        decoder_tile_ids_per_batch: any tensor. Not read.
        decoder_num_blocks_device: any tensor. Not read.
        decoder_chunk_size_device: any tensor. Not read.
        max_dec_len_this_time: any tensor. Not read.
        max_len_kv: any tensor. Not read.
        attn_mask: bool [X, Y, Z], or None. Must be None.
        query_bias: any tensor, or None. Not read.
        query_out_scales: any tensor, or None. Not read.
        cache_k_quant_scales: any tensor, or None. Not read.
        cache_v_quant_scales: any tensor, or None. Not read.
        cache_k_dequant_scales: any tensor, or None. Not read.
        cache_v_dequant_scales: any tensor, or None. Not read.
        cache_k_zp: any tensor, or None. Not read.
        cache_v_zp: any tensor, or None. Not read.
        out_linear_shifts: any tensor, or None. Not read.
        out_linear_smooths: any tensor, or None. Not read.
        compute_dtype: str. Not read.
        cache_quant_type_str: str, one of `none`.
        nope_size: int. A vector's first so many numbers are its value.
        max_input_length: int. Not read.
        softmax_scale: float. It multiplies the scores.
        quant_max_bound: float. Not read.
        quant_min_bound: float. Not read.
        out_linear_in_scale: float. Must not be positive.
        speculate_max_draft_token_num: int. With `speculate_decoder`, a slot's usual guesses. A wrong number
            only costs time.
        causal: bool. Not read, as in FastDeploy.
        speculate_decoder: bool.

    Returns:
        fmha_out: float32, float16 or bfloat16 [T, F]. Each head has `nope_size` numbers.
    """
    return entry_points().multi_head_latent_attention(
        query, key_cache, value_cache, seq_lens_decoder, seq_lens_this_time, cu_seqlens_q, batch_id_per_token,
        block_tables, kv_batch_ids, kv_tile_ids_per_batch, kv_num_blocks, decoder_batch_ids,
        decoder_tile_ids_per_batch, decoder_num_blocks_device, decoder_chunk_size_device,
        max_dec_len_this_time, max_len_kv, attn_mask, query_bias, query_out_scales, cache_k_quant_scales,
        cache_v_quant_scales, cache_k_dequant_scales, cache_v_dequant_scales, cache_k_zp, cache_v_zp,
        out_linear_shifts, out_linear_smooths, compute_dtype, cache_quant_type_str, nope_size,
        max_input_length, softmax_scale, quant_max_bound, quant_min_bound, out_linear_in_scale,
        speculate_max_draft_token_num, causal, speculate_decoder,
    )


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
    starts_early: bool = False,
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
        starts_early: bool, by keyword. Lets Hopper read the positions, offsets, tables and lengths while
            earlier ops still run. It is a promise that they were written before the latest op that was called
            without it.

    Returns:
        out: float32, float16 or bfloat16 [T, C].
    """
    return entry_points().paged_attention(
        q, cu_seqlens_q, key_cache, value_cache, block_tables, cache_lens, packed_codes, packed_ranges,
        packed_tables, packed_lens, max_query_len, starts_early,
    )


@op
def ragged_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    cu_seqlens_q: Tensor,
    cu_seqlens_k: Tensor,
    *,
    causal: bool = False,
    scale: float = 0.0,
    key_ranges: Tensor | None = None,
) -> Tensor:
    """Attention for a packed batch without a cache, as in a vision encoder or a prefill of MLA.

    Each sequence's queries see its keys. Padding tokens get zeros, and so do queries that see no key. On a
    GPU, the dtype must be float16 or bfloat16, and the head sizes multiples of 8: D up to 192, and E up to
    128.

    Args:
        q: float32, float16 or bfloat16 [T, G, D]. Each of the H KV heads serves an equal run of the G query
            heads.
        k: float32, float16 or bfloat16 [U, H, D].
        v: float32, float16 or bfloat16 [U, H, E].
        cu_seqlens_q: int32 [B+1]. Each slot's first token, then the end of the last. Later tokens are
            padding.
        cu_seqlens_k: int32 [B+1]. The same for the keys.
        causal: bool, by keyword. A sequence's last query sees all its keys, and each earlier one a key less.
        scale: float, by keyword. It multiplies the scores. 0 stands for 1 / sqrt(D).
        key_ranges: int32 [K], or None, by keyword. Two for each query: the first of its sequence's keys that
            it sees, and the end of them. It replaces `causal`.

    Returns:
        out: float32, float16 or bfloat16 [T, G, E].
    """
    return entry_points().ragged_attention(
        q, k, v, cu_seqlens_q, cu_seqlens_k, causal, scale, key_ranges,
    )
