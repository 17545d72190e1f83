"""These ops of FastDeploy are one of our kernels, with arguments or results in another form."""

from collections.abc import Sequence

import numpy as np
from paddle import Tensor

from fastdeploy_ops._checks import checked_integer, refuse
from fastdeploy_ops._library import library_with
from fastdeploy_ops._transfers import uploaded


def pre_cache_len_concat(
    seq_lens_encoder: Tensor,
    seq_lens_decoder: Tensor,
    seq_lens_this_time: Tensor,
    max_dec_len: int | Tensor,
    block_size: int,
) -> list[Tensor]:
    """Lay out the keys of `gqa_rope_write_cache`. A slot that prefills has its cached tokens too.

    It waits for the device, and so cannot be captured.

    Args:
        max_dec_len: The most tokens that a slot has cached. It sets the length of the lists.

    Returns:
        Where each slot's keys start, and the end of the last. The slot and the number of each cached block.
        On the CPU, the number of those blocks, and that of all keys.
    """
    longest = max_dec_len.item() if isinstance(max_dec_len, Tensor) else max_dec_len
    try:
        *lists, totals = library_with("list_cached_tiles").list_cached_tiles(
            seq_lens_encoder, seq_lens_decoder, seq_lens_this_time, longest, block_size
        )
    except (TypeError, ValueError) as error:
        raise _renamed(error, "pre_cache_len_concat") from None
    on_host = totals.cpu()
    return [*lists, on_host[:1], on_host[1:]]


def ep_moe_expert_dispatch(
    input: Tensor,
    topk_ids: Tensor,
    topk_weights: Tensor,
    up_gate_proj_in_scale: Tensor | None,
    token_nums_per_expert: Sequence[int],
    token_nums_this_rank: int,
    moe_quant_type: str,
) -> list[Tensor]:
    """Like `ep_moe_expert_dispatch_fp8`, for tokens without scales, and without padding.

    Args:
        up_gate_proj_in_scale: Not read.
        token_nums_this_rank: The rows of the result.
        moe_quant_type: Anything but "w4a8" and "w4afp8".

    Returns:
        `permute_input`, `permute_indices_per_token`, `token_nums_per_expert_cumsum`, `dst_weights`,
        `dst_indices`, `cumsum_idx_gpu`, each row's expert as int64, and a scale of 1.
    """
    op = "ep_moe_expert_dispatch"
    if moe_quant_type in ("w4a8", "w4afp8"):
        refuse(op, "moe_quant_type", "a type with tokens of 16 bits", moe_quant_type)
    if not isinstance(input, Tensor):
        refuse(op, "input", "a tensor", input, TypeError)
    if not isinstance(token_nums_per_expert, list | tuple):
        refuse(op, "token_nums_per_expert", "a list of integers", token_nums_per_expert, TypeError)
    counts = [checked_integer(op, "token_nums_per_expert", count, 0) for count in token_nums_per_expert]
    on_device = uploaded(np.array(counts, np.int32), input.place)
    dispatch = library_with("dispatch_received_tokens").dispatch_received_tokens
    try:
        return list(dispatch(input, topk_ids, topk_weights, on_device, token_nums_this_rank))
    except (TypeError, ValueError) as error:
        raise _renamed(error, op) from None


def flash_mask_attention(
    q_input: Tensor,
    k_input: Tensor,
    v_input: Tensor,
    cu_seq_q: Tensor,
    cu_seq_k: Tensor,
    seq_len_encoder: Tensor,
    attn_out: Tensor,
    mask: Tensor | None,
    head_num: int,
    kv_head_num: int,
    head_dim: int,
) -> None:
    """Write `ragged_attention` to all rows of `attn_out`. It is causal, unless `mask` gives `key_ranges`."""
    queries = q_input.reshape([-1, head_num, head_dim])
    keys, values = (rows.reshape([-1, kv_head_num, head_dim]) for rows in (k_input, v_input))
    if attn_out.dtype != queries.dtype or attn_out.size != queries.size:
        refuse("flash_mask_attention", "attn_out", "the dtype and size of 'q_input'", attn_out)
    attend = library_with("ragged_attention").ragged_attention
    out = attend(queries, keys, values, cu_seq_q, cu_seq_k, True, 0.0, mask)
    attn_out.copy_(out.reshape(attn_out.shape), False)  # type: ignore[call-arg]


def _renamed(error: Exception, op: str) -> Exception:
    """The caller does not know the internal op."""
    return type(error)(f"{op}:{str(error).partition(':')[2]}")
