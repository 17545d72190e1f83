"""This module moves a cache's blocks between a device and the host."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray
from paddle import Tensor

from fastdeploy_ops._checks import checked_integer, refuse
from fastdeploy_ops._library import library

_NAME = "swap_cache_all_layers"


def swap_cache_all_layers(
    cache_gpu_tensors: Sequence[Tensor],
    cache_cpu_ptrs: Sequence[int],
    max_block_num_cpu: int,
    swap_block_ids_gpu: Sequence[int],
    swap_block_ids_cpu: Sequence[int],
    rank: int,
    mode: int,
) -> list[Tensor]:
    """Copy whole blocks of each layer's cache to or from the host, and wait until they have arrived.

    It returns the caches. With pinned memory it is one launch, however scattered the blocks are. It runs
    only eagerly.

    Args:
        cache_gpu_tensors: Contiguous, of any dtype and in one place. The first axis counts blocks.
        cache_cpu_ptrs: For each of them, the address of `max_block_num_cpu` such blocks on the host.
        swap_block_ids_gpu: The blocks of the tensors.
        swap_block_ids_cpu: Their partners on the host. Of two copies to one block, the later stays.
        rank: Not used, since the tensors have their device.
        mode: 0 copies to the host, and any other number from it.
    """
    caches = _checked_caches(cache_gpu_tensors)
    addresses = _integers("cache_cpu_ptrs", cache_cpu_ptrs, 1, 2**63, len(caches))
    host_blocks = checked_integer(_NAME, "max_block_num_cpu", max_block_num_cpu, 0)
    blocks = min((cache.shape[0] for cache in caches), default=2**63)
    on_device = _integers("swap_block_ids_gpu", swap_block_ids_gpu, 0, blocks)
    on_host = _integers("swap_block_ids_cpu", swap_block_ids_cpu, 0, host_blocks, len(on_device))
    checked_integer(_NAME, "rank", rank, -(2**31))
    to_host = checked_integer(_NAME, "mode", mode, -(2**31)) == 0

    _, latest = np.unique((on_host if to_host else on_device)[::-1], return_index=True)
    pairs = np.stack([on_device, on_host], 1)[::-1][latest]
    filled = [i for i, cache in enumerate(caches) if 0 not in cache.shape]
    if filled and len(pairs):
        library().swap_blocks(
            [caches[i] for i in filled], addresses[filled].tolist(), pairs.tobytes(), to_host
        )
    return list(caches)


def _checked_caches(caches: Sequence[Tensor]) -> Sequence[Tensor]:
    name = "cache_gpu_tensors"
    if not isinstance(caches, list | tuple) or not all(isinstance(cache, Tensor) for cache in caches):
        refuse(_NAME, name, "a list of tensors", caches, TypeError)
    for cache in caches:
        if not cache.shape or not cache.is_contiguous():
            got = f"shape {cache.shape} with strides {cache.strides}"
            refuse(_NAME, name, "contiguous tensors with an axis of blocks", got)
    places = {str(cache.place) for cache in caches if 0 not in cache.shape}
    if len(places) > 1:
        refuse(_NAME, name, "tensors in one place", sorted(places))
    return caches


def _integers(
    name: str, given: Sequence[int], lowest: int, end: int, count: int | None = None
) -> NDArray[np.int64]:
    array = np.asarray(given)
    if array.ndim != 1 or (array.size and array.dtype.kind not in "iu"):
        refuse(_NAME, name, "a list of integers", given, TypeError)
    if count not in (None, len(array)):
        refuse(_NAME, name, f"{count} entries", len(array))
    for extreme in (int(array.min()), int(array.max())) if array.size else ():
        if not lowest <= extreme < end:
            refuse(_NAME, name, f"numbers from {lowest} to {end - 1}", extreme)
    return array.astype(np.int64)
