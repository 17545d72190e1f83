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
constexpr int kDecodeStages = 3;
constexpr int kLeastDecodeStageBytes = 8 << 10;
constexpr int kDecodeBlocksPerSm = 2;
// A step over this many 4-bit chunks takes about as long as one over a single 16-bit chunk.
constexpr int kInt4ChunksPerStep = 4;
// A share of fewer steps for each warp is not worth its part in the merge.
constexpr int kLeastShareSteps = 2;
// Starting a tile costs each warp about this many steps, which the stream-K schedule adds to each tile.
constexpr int kTileStartSteps = 2;
// With this many 4-bit heads for each thread block, each warp takes a share. Other heads gain nothing by
// that.
constexpr float kLeastHeadsForWarpShares = 1.5f;
// Launch up to 5% fewer thread blocks if their shares of the work then line up with the heads.
constexpr double kLeastAlignedGridShare = 0.95;

// A prefill's thread block has eight warps of 16 query rows.
constexpr int kPrefillTileRows = 128;
// With `mma.sync` they share steps of 64 keys, in three stages for heads of 128.
constexpr int kPrefillStepTokens = 64;
constexpr int kPrefillSharedBytes = 96 << 10;
// With `wgmma` a step has 128 keys. The keys and the values each have this many stages.
constexpr int kWgmmaStages = 2;
// The next tile is taken this many steps before the loads of the current one end. That hides the latency of
// finding it, and is late enough to balance the work.
constexpr int kLookaheadSteps = 3;
// Its three warpgroups share a multiprocessor's 512 registers for each lane.
constexpr int kProducerRegisters = 40, kConsumerRegisters = 232;
// Outputs are rescaled only when a row's largest weight would pass 2 to this power.
constexpr float kMostWeightExponent = 8;
// Heads whose keys and values fit in this part of the L2 cache are worked on together.
constexpr int64_t kHeadGroupBytes = 24 << 20;
// A short prefill splits its keys (split-K) into one wave of work if that keeps this share of the GPU busy,
// and else into this many waves.
constexpr float kLeastWaveShare = 0.8f;
constexpr int kMostSplitWaves = 2;
// A smaller split costs more in the merge than it saves.
constexpr int kLeastSplitTokens = 512;

// Without `wgmma`, the warps of a thread block share this much memory for stages of MLA's cache.
constexpr int kLatentSharedBytes = 90 << 10;
// A tile of MLA takes this many tokens' time to start. A share has at least this many for each 64 query rows,
// since its partial result is larger than that part of the cache.
constexpr int kLatentStartTokens = 128, kLeastLatentShareTokens = 64;
// At most this many thread blocks read the same keys at once, each for rows of its own.
constexpr int kMostLatentSiblings = 8;
// Each part of MLA's results has a merging thread block for so many rows.
constexpr int kLatentRowsOfMergeBlock = 16;

// A deeper pipeline hides no more latency.
constexpr int kMostPipelineStages = 8;
// The partial results that each lane of a merge loads at once.
constexpr int kPartsInFlight = 4;

// A team writes this many entries of one of FastDeploy's lists of tiles.
constexpr int kTileListSlice = 8192, kTileListThreads = 256;

// The query rows of one CPU task. It is a multiple of the tile of every instruction set.
constexpr int kCpuTaskRows = 192;

// What each thread block of a decode has L2 fetch, while the previous kernel runs.
constexpr int kPrefetchedCacheBytes = 32 << 10;

}  // namespace fd
