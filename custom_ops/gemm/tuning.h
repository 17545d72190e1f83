// Constants that affect only the speed of the GEMM.
#pragma once

namespace fd {

// Split-K adds thread blocks until there are this many for every ten multiprocessors. With more, clusters no
// longer fit the GPU's groups of multiprocessors.
constexpr int kSplitBlocksPerTenSms = 17;
// Each split costs a pass over the tile's sums, so tall tiles have fewer.
constexpr int kMostSplitsOfShortTile = 8, kMostSplitsOfTallTile = 6, kShortTileRows = 32;
constexpr int kLeastStagesOfSplit = 2;

// Hopper's stages share this much of a multiprocessor's memory. A longer ring gains nothing.
constexpr int kGemmStagesBytesPerSm = 216 << 10, kMostGemmStages = 5;
// On other GPUs, two thread blocks with this much fit an A100, and one fits any card.
constexpr int kGemmStagesBytesPerBlock = 78 << 10;

// What a GEMM has L2 fetch while the previous kernel runs. More delays that kernel.
constexpr int kGemmPrefetchBytes = 4 << 20;

// Neighbouring thread blocks take up to this many tiles along M before the next along N. Those that run
// together then share both operands in L2.
constexpr int kBandTiles = 16;

// A CPU task has this many rows, which stay in the L2 cache, and one operand's outputs at a time.
constexpr int kCpuGemmRows = 16;
// Runs of lines are too short for the hardware to follow, so the CPU asks for those this far ahead.
constexpr int kCpuGemmPrefetchLineRows = 4;

}  // namespace fd
