// Constants that affect only the speed of scoring and compaction.
#pragma once

#include <cstdint>

namespace fd {

// Lanes for each key when norms or products are taken. Each lane then has four 16-byte loads in flight.
constexpr int kLanesPerKey = 4;
// Lanes for each run of keys when KeyDiff sums them. A lane keeps one 16-byte piece of the sum.
constexpr int kLanesPerKeyRun = 16;
// The threads that update a piece of KeyDiff's mean between rounds. With BlockPress's default block, each
// reads one key that enters or leaves.
constexpr int kMeanUpdateThreads = 256;
// A rival's key is found by a chain of three loads, so many threads must be resident while they score.
constexpr int kResidentRivalThreads = 1280;
// The neighbouring rivals that a thread lists at once. More need fewer scans, but spread a warp's stores.
constexpr int kRivalsPerThread = 4;

// The pipelines of window attention's two passes. Two thread blocks of each share a multiprocessor on Hopper,
// and one fits every supported GPU.
constexpr int kDenominatorSharedBytes = 96 << 10;
constexpr int kWeightSumSharedBytes = 64 << 10;
// In a large batch a head is still split after this many steps, which evens out the heads' lengths.
constexpr int kMostWindowSteps = 32;
// The tokens whose scores one team smooths, and its threads on a GPU. Each has four loads in flight.
constexpr int kSmoothTileTokens = 512;
constexpr int kSmoothThreads = 128;

// On tensor cores, `moments` runs about this many thread blocks, two for each of an H100's multiprocessors.
// Each has enough tokens to pay for writing its matrix.
constexpr int kMomentBlocks = 264;
constexpr int kLeastMomentTokens = 256;
// Without them, a part has this many tokens, which stay in a core's L2 cache while all its tiles are
// computed.
constexpr int kMomentTileTokens = 512;

// A kernel of tile products keeps this many threads on a multiprocessor, which leaves each 128 registers.
constexpr int kTileResidentThreads = 512;

// The shared memory of one compacting warp. It is small so that many warps share a multiprocessor.
constexpr int kCompactionStageBytes = 8 << 10;
constexpr int kCompactionWarpsPerSm = 16;

}  // namespace fd
