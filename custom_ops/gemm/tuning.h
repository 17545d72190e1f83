// Constants that affect only the speed of the GEMM.
#pragma once

namespace fd {

// Clusters of eight fit a GPU's groups of multiprocessors badly.
constexpr int kMostGemmSplits = 6, kLeastStagesOfSplit = 2;
// This many thread blocks with tall tiles share each copy of their rows, which spares L2.
constexpr int kRowSharers = 2;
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

// Hopper's stages share a multiprocessor's memory. A longer ring gains nothing.
constexpr int kHopperSharedBytes = 228 << 10, kMostGemmStages = 5;
// One warp copies the rows of Hopper's tiles up to this height, from anywhere.
constexpr int kMostGatheredRowsSm90 = 32;
// With more rows, a kernel for the norm costs less than every thread block's working it out.
constexpr int kMostNormRows = 128;
// The rows of one fragment's spare accumulators, and those that an epilogue has in flight.
constexpr int kMostSpareRows = 128, kEpilogueRows = 64;
// On other GPUs, two thread blocks with this much fit an A100, and one fits any card.
constexpr int kGemmStagesBytesPerBlock = 78 << 10;

// What a GEMM has L2 fetch while the previous kernel runs. More delays that kernel.
constexpr int kGemmPrefetchBytes = 4 << 20;

// Neighbouring thread blocks take the tiles of up to this many rows before the next along N. Those that run
// together then share both operands in L2.
constexpr int kBandRows = 2048;

// Experts' rows vary around their average, and one that overflows its tile has its weights read again.
constexpr int MostAverageRowsOfTile(int tile_rows) {
  return tile_rows <= 16 ? tile_rows / 4 : tile_rows * 5 / 8;
}
constexpr int kBatchInvariantTileRows = 64;

// On an unquantised weight [N, K], a CPU task has this many rows, which stay in the L2 cache, and pairs.
constexpr int kCpuRowsRows = 96, kCpuRowsPairs = 24;
// On one [K, N], a CPU task has this many rows, and widens this much of K at once.
constexpr int kCpuColumnsRows = 64, kCpuColumnsK = 8;
// On a quantised weight, a CPU task has this many rows, which stay in the L2 cache, and one operand's outputs
// at a time.
constexpr int kCpuGemmRows = 16;
// Runs of lines are too short for the hardware to follow, so the CPU asks for those this far ahead.
constexpr int kCpuGemmPrefetchLineRows = 4;

}  // namespace fd
