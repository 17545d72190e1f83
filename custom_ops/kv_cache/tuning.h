// Constants that affect only the speed of the cache's ops.
#pragma once

#include <cstdint>

namespace fd {

// The host does not know the heads' lengths, so quantisation launches enough warps to fill any GPU.
constexpr int64_t kQuantizeWarps = 4096;
// A warp quantises this many tokens at once, with heads of 128, so more warps than that would have no work.
constexpr int64_t kTokensPerQuantizeWarp = 8;

// Eight lanes rotate a head of 128 channels with two 16-byte loads each.
constexpr int kLanesPerRotatedHead = 8;

// The lanes that look for missing blocks in one head's table.
constexpr int kLanesPerCheckedHead = 8;
// `append_attention` has enough lanes for each to check this many of a table's blocks, in one round of loads.
constexpr int kCheckedBlocksInFlight = 4;

}  // namespace fd
