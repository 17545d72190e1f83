// Constants that affect only the speed of the GEMM.
#pragma once

namespace fd {

// Clusters of eight fit a GPU's groups of multiprocessors badly.
constexpr int kMostGemmSplits = 6, kLeastStagesOfSplit = 2;
// With few rows, K is split until there are this many thread blocks for every ten multiprocessors.
constexpr int kReadingBlocksPerTenSms = 17, kWideningBlocksPerTenSms = 28;

// A multiprocessor's time in nanoseconds.
struct TileCost {
  int block;          // For each block of K of each thread block.
  int block_of_wave;  // For each block of K of those that run together.
  int tile, split;    // For each thread block, and more if it has only a share of K.
};
// These are least-squares fits to an H100's times for 15 weights and 48 to 2,048 rows.
constexpr TileCost kCostOf64Rows{95, 270, 720, 780}, kCostOf128RowsInPairs{165, 380, 1300, 940};
constexpr TileCost kCostOf128Rows{360, 0, 1800, 1190}, kCostOf256Rows{615, 0, 2600, 1750};

// Hopper's stages share this much of a multiprocessor's memory. A longer ring gains nothing.
constexpr int kGemmStagesBytesPerSm = 216 << 10, kMostGemmStages = 5;
// On other GPUs, two thread blocks with this much fit an A100, and one fits any card.
constexpr int kGemmStagesBytesPerBlock = 78 << 10;

// What a GEMM has L2 fetch while the previous kernel runs. More delays that kernel.
constexpr int kGemmPrefetchBytes = 4 << 20;

// Neighbouring thread blocks take the tiles of up to this many rows before the next along N. Those that run
// together then share both operands in L2.
constexpr int kBandRows = 2048;

// A CPU task has this many rows, which stay in the L2 cache, and one operand's outputs at a time.
constexpr int kCpuGemmRows = 16;
// Runs of lines are too short for the hardware to follow, so the CPU asks for those this far ahead.
constexpr int kCpuGemmPrefetchLineRows = 4;

}  // namespace fd
