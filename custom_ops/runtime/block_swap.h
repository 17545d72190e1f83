// Copies of a cache's blocks between a device and memory that the caller holds on the host.
#pragma once

#include "runtime/device.h"

namespace fd {

struct SwappedCache {
  char *on_device, *on_host;
  int64_t block_bytes;
};

struct BlockPair {
  int64_t on_device, on_host;
};

// The caller has checked the blocks' numbers. It returns when the copies are done.
void SwapBlocks(const Device& device, std::vector<SwappedCache> caches, Span<const BlockPair> blocks,
                bool to_host);

}  // namespace fd
