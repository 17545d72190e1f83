// Constants that affect only the speed of attention.
#pragma once

#include <cstdint>

namespace fd {

// A slot with at most this many query rows for each KV head is bound by reading the cache, and goes to the
// decode kernel. Other slots go to the prefill kernel.
constexpr int kMostDecodeRows = 32;

// Each decoding warp has its own pipeline. These sizes keep enough bytes in flight to saturate memory, and
// one thread block still fits the smallest supported GPU.
constexpr int kDecodeWarps = 4;
constexpr int kDecodeBytesPerWarp = 24 << 10;
constexpr int kDecodeBlocksPerSm = 2;
// A step over this many 4-bit chunks takes about as long as one over a single 16-bit chunk.
constexpr int kInt4ChunksPerStep = 4;
// A share of fewer steps is not worth its part in the merge.
constexpr int kLeastShareSteps = 2 * kDecodeWarps;
// Starting a tile costs about this many steps, which the stream-K schedule adds to each tile.
constexpr int kTileStartSteps = 2 * kDecodeWarps;
// Launch up to 5% fewer thread blocks if their shares of the work then line up with the heads.
constexpr double kLeastAlignedGridShare = 0.95;

// A prefill's thread block has eight warps of 16 query rows. They share steps of 64 keys, in three stages for
// heads of 128.
constexpr int kPrefillTileRows = 128;
constexpr int kPrefillChunksPerStep = 4;
constexpr int kPrefillSharedBytes = 96 << 10;
// A short prefill splits its keys (split-K) until there are this many thread blocks for each multiprocessor.
constexpr int kPrefillWaves = 2;
// Smaller or more splits than these cost more in the merge than they save.
constexpr int kLeastSplitTokens = 512;
constexpr int kMostSplits = 32;

// A deeper pipeline hides no more latency.
constexpr int kMostPipelineStages = 8;
// The partial results that each lane of a merge loads at once.
constexpr int kPartsInFlight = 4;

// The query rows of one CPU task. It is a multiple of the tile of every instruction set.
constexpr int kCpuTaskRows = 192;

}  // namespace fd
