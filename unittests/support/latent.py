"""This module makes batches on MLA's cache."""

import numpy as np

from fastdeploy_ops._library import declarations
from unittests.support import paged
from unittests.support.places import i32, offsets

_UNREAD = {"int": 0, "float": 0.0, "bool": False, "str": "", "ignored": i32([0])}


def unread_arguments(op):
    params = declarations()[op.__name__]["params"]
    return {param["name"]: None if param["optional"] else _UNREAD.get(param["kind"]) for param in params}


def latent_batch(rng, counts, cached, size, dtype, block_size=64, padding=0):
    """The cache is full of NaN, as stale memory may be."""
    counts, cached = i32(counts), i32(cached)
    tables, blocks = paged.random_tables(rng, counts + cached, block_size)
    return {
        "kv_cache": np.full((blocks, 1, block_size, size), np.nan, dtype),
        "seq_lens_decoder": cached,
        "seq_lens_this_time": counts,
        "batch_id_per_token": i32([*np.repeat(np.arange(len(counts)), counts), *[-1] * padding]),
        "cu_seqlens_q": offsets(counts),
        "block_tables": tables,
    }
