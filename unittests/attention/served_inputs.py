"""This module makes random arguments for `append_attention`."""

import numpy as np

from fastdeploy_ops._library import declarations
from unittests.support import paged, served
from unittests.support.places import BFLOAT16, i32, offsets

ON_HOST = "decoder_num_blocks_cpu", "encoder_num_blocks_x_cpu", "kv_num_blocks_x_cpu", "max_len_tensor_cpu"
_ATTRIBUTES = {
    "rms_norm_eps": 1e-6,
    "compute_type": "bf16",
    "use_neox_rotary_style": False,
    "rope_3d": False,
    "quant_max_bound": 0.0,
    "quant_min_bound": 0.0,
    "out_linear_in_scale": -1.0,
    "encoder_block_shape_q": 64,
    "decoder_block_shape_q": 16,
    "max_partition_size": 1024,
    "encoder_max_partition_size": 32768,
    "speculate_max_draft_token_num": 1,
    "causal": True,
    "speculate_decoder": False,
    "sliding_window": 0,
    "sink_size": 0,
}


def _scales(rng, kind, heads, dtype, per_channel):
    shape = heads * (128 if per_channel or kind == "cache_int4_zp" else 1)
    largest_code = {"cache_int8": 127, "cache_fp8": 448, "cache_int4_zp": 7}[kind]
    # Some numbers lie past the calibrated range.
    scale = (largest_code / rng.uniform(2.5, 5, shape)).astype(dtype)
    zero = rng.uniform(-2, 2, shape).astype(dtype) if kind == "cache_int4_zp" else None
    return {"quant_scales": scale, "dequant_scales": (1 / scale.astype(float)).astype(dtype), "zp": zero}


def _stale_caches(rng, shape, kind, dtype, per_channel):
    """Put NaN in every place, as stale memory may hold. That is 0xff in fp8."""
    if kind == "none":
        return {name: np.full(shape, np.nan, dtype) for name in ("key_cache", "value_cache")}
    width = shape[3] // (2 if kind == "cache_int4_zp" else 1)
    caches = {name: np.full((*shape[:3], width), 255, np.uint8) for name in ("key_cache", "value_cache")}
    for side in "kv":
        if kind == "block_wise_fp8":
            scales = {"quant_scales": np.full(shape[:3], np.nan, dtype)}
        else:
            scales = _scales(rng, kind, shape[1], dtype, per_channel)
        caches |= {f"cache_{side}_{name}": value for name, value in scales.items()}
    return caches


def served_batch(
    rng,
    counts,
    cached,
    *,
    prefills=None,
    group=4,
    heads=2,
    size=128,
    dtype=BFLOAT16,
    kind="none",
    per_channel=False,
    block_size=64,
    padding=0,
    **options,
):
    """Return every form's arguments. A slot prefills if it has no cached tokens or more than 8 new ones."""
    counts, cached = i32(counts), i32(cached)
    prefills = (cached == 0) | (counts > 8) if prefills is None else np.array(prefills)
    tables, blocks = paged.random_tables(rng, counts + cached, block_size)
    tokens, length = counts.sum() + padding, tables.shape[1] * block_size
    qkv = rng.standard_normal((tokens, (group + 2) * heads * size), np.float32)
    # Large queries make the weights uneven, so that a wrong token shows.
    qkv[:, : group * heads * size] *= 3
    params = declarations()["append_attention"]["params"]
    arguments = {param["name"]: None if param["optional"] else i32([0]) for param in params}
    arguments |= _ATTRIBUTES | _stale_caches(rng, (blocks, heads, block_size, size), kind, dtype, per_channel)
    arguments |= {
        "qkv": qkv.astype(dtype),
        "seq_lens_encoder": i32(counts * prefills),
        "seq_lens_decoder": cached,
        "seq_lens_this_time": counts,
        "batch_id_per_token": i32([*np.repeat(np.arange(len(counts)), counts), *[-1] * padding]),
        "cu_seqlens_q": offsets(counts),
        "block_tables": tables,
        "fmha_out": rng.standard_normal((tokens, group * heads * size), np.float32).astype(dtype),
        "rotary_embs": served.rotary_table(length, size // 2),
        "cache_quant_type": kind,
        "max_input_length": length,
    }
    for side in "kv":
        for head in range(heads):
            pool = served.Pool(arguments, side, head)
            for table, count in zip(tables, cached, strict=True):
                pool.write(table, 0, rng.standard_normal((count, size), np.float32).astype(dtype))
    return arguments | options


def pressed(arguments, evicted):
    """Return the same batch, as if each slot had been given so many more tokens before a press."""
    entries = np.where(evicted, paged.NONE_EVICTED - np.array(evicted), -1)
    length = arguments["max_input_length"] + max(evicted)
    return arguments | {
        "seq_lens_decoder": i32(arguments["seq_lens_decoder"] + evicted),
        "block_tables": i32(np.c_[arguments["block_tables"], entries]),
        "rotary_embs": served.rotary_table(length, arguments["rotary_embs"].shape[-1]),
    }


def positions_of(arguments):
    slots = arguments["batch_id_per_token"]
    return arguments["seq_lens_decoder"][slots] + np.arange(len(slots)) - arguments["cu_seqlens_q"][slots]


def random_ranges(rng, arguments):
    """Return ranges for `mask_offset`. Some are empty, and some end past the slot's keys."""
    positions = np.maximum(positions_of(arguments), 0)
    return i32(
        np.c_[rng.integers(-2, positions + 2), positions + rng.integers(0, 90, len(positions))].ravel()
    )


def rotary_options(arguments, style):
    length = arguments["max_input_length"]
    size = arguments["key_cache"].shape[3] * (2 if arguments["cache_quant_type"] == "cache_int4_zp" else 1)
    pairs, width = {"neox": (size // 2, size), "partial": (size // 4, None)}.get(
        style.split()[0], (size // 2, None)
    )
    slots = len(arguments["seq_lens_this_time"]) if style.endswith("per slot") else 0
    tables = [served.rotary_table(length, pairs, width, first=7 * slot) for slot in range(max(slots, 1))]
    return {
        "rotary_embs": np.stack(tables) if slots else tables[0],
        "rope_3d": slots > 0,
        "use_neox_rotary_style": not style.startswith("interleaved"),
    }


def norm_weights(rng, size):
    return {name: rng.uniform(0.5, 2, size).astype(np.float32) for name in ("q_norm_weight", "k_norm_weight")}


def tile_lists(rng, enc, dec, this, room=100, group=4):
    """Return the arguments of the plan op, with stale contents."""

    def stale(size):
        return i32(rng.integers(1, 99, size))

    arguments = {
        "seq_lens_encoder": i32(enc),
        "seq_lens_decoder": i32(dec),
        "seq_lens_this_time": i32(this),
    }
    for name in ("decoder", "encoder", "kv"):
        arguments |= {f"{name}_batch_ids": stale(room), f"{name}_tile_ids_per_batch": stale(room)}
    arguments |= {name: stale(9 if name.startswith("max") else 1) for name in ON_HOST}
    arguments |= {"decoder_num_blocks_device": stale(1), "decoder_chunk_size_device": stale(1)}
    sizes = {
        "encoder_block_shape_q": 64,
        "decoder_block_shape_q": 16,
        "group_size": group,
        "block_size": 64,
    }
    return arguments | sizes | {"decoder_step_token_num": 1}
