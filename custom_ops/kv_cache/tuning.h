// Constants that affect only the speed of the cache's ops.
#pragma once

#include <cstdint>

namespace fd {

// The host does not know the heads' lengths, so quantisation launches one wave of thread blocks. Each reads
// all the lengths, and more blocks would slow the many steps that pack nothing.
constexpr int kQuantizeThreads = 256, kQuantizeBlocksPerSm = 2;
// The CPU's threads share this many parts.
constexpr int64_t kCpuQuantizeShares = 32;

// Eight lanes rotate a head of 128 channels with two 16-byte loads each.
constexpr int kLanesPerRotatedHead = 8;

// The lanes that look for missing blocks in one head's table.
constexpr int kLanesPerCheckedHead = 8;
// `append_attention` has enough lanes for each to check this many of a table's blocks, in one round of loads.
constexpr int kCheckedBlocksInFlight = 4;

}  // namespace fd
