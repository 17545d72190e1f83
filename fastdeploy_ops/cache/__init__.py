"""A paged KV cache with blocks and a length for each (slot, layer, KV head)."""

from fastdeploy_ops.cache._blocks import OutOfBlocksError
from fastdeploy_ops.cache._paged import PagedCache

__all__ = ["OutOfBlocksError", "PagedCache"]
