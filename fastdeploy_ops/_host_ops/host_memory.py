"""These ops manage the memory of the host cache, which FastDeploy holds by its address."""

import numpy as np
from numpy.typing import NDArray

from fastdeploy_ops._checks import checked_integer, refuse
from fastdeploy_ops._library import library

_ALL_CUDA_FLAGS = 7
# By address: the array that has the memory, or None if CUDA has it.
_allocations: dict[int, NDArray[np.uint8] | None] = {}


def cuda_host_alloc(size: int, flags: int = 0) -> int:
    """Return the address of `size` bytes on the host, or 0 for none. With a GPU, they are pinned.

    Args:
        flags: Those of `cudaHostAlloc`. They have no effect without a GPU.
    """
    size = checked_integer("cuda_host_alloc", "size", size, 0, 2**63 - 1)
    flags = checked_integer("cuda_host_alloc", "flags", flags, 0, _ALL_CUDA_FLAGS)
    if size == 0:
        return 0
    try:
        address: int = library().allocate_pinned(size, flags)
        array = None if address else np.zeros(size, np.uint8)
    except (MemoryError, RuntimeError) as error:
        raise MemoryError(f"cuda_host_alloc: argument 'size': cannot get {size:,} bytes: {error}") from None
    if array is not None:
        address = array.ctypes.data
    _allocations[address] = array
    return address


def cuda_host_free(ptr: int) -> None:
    """Free what `cuda_host_alloc` has returned."""
    address = checked_integer("cuda_host_free", "ptr", ptr, 0, 2**64 - 1)
    if address == 0:
        return
    if address not in _allocations:
        refuse("cuda_host_free", "ptr", "an address from cuda_host_alloc that has not been freed", ptr)
    if _allocations.pop(address) is None:
        library().free_pinned(address)
