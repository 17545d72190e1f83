// Constants that affect only the speed of the speculative ops.
#pragma once

#include <cstdint>

namespace fd {

// Up to this batch size, each thread block of a gather sums the earlier slots itself, which saves a launch.
constexpr int64_t kMostSelfPlannedSlots = 1024;

// The n-gram search is bound by latency, so it wants many threads with many loads in flight.
constexpr int kNgramThreads = 256;
constexpr int kNgramBlocksPerSm = 4;
constexpr int kNgramLoads = 8;
// One thread later reads the best match of each part of a row, so the parts must stay few.
constexpr int kMostNgramParts = 16;
// The CPU counts hits in vectorised chunks of this many tokens, and searches only the chunks that have some.
constexpr int64_t kNgramChunkTokens = 64;

}  // namespace fd
