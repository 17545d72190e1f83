// Constants that affect only the speed of the GEMM.
#pragma once

namespace fd {

// Clusters of eight fit a GPU's groups of multiprocessors badly.
constexpr int kMostGemmSplits = 6, kLeastStagesOfSplit = 2;
// Taller tiles gain little from a split, and its code would make their kernels wait for instructions.
constexpr int kMostSplitRows = 128;
// This many thread blocks with tall tiles share each copy of their rows, which spares L2. With few waves,
// their waiting for each other costs more.
constexpr int kRowSharers = 2, kLeastWavesToShareRows = 4;
// Without Hopper's loop, K is split until there are this many thread blocks for every ten multiprocessors.
constexpr int kBlocksPerTenSms = 17;

// Hopper's stages share a multiprocessor's memory. A longer ring gains nothing.
constexpr int kHopperSharedBytes = 228 << 10, kMostGemmStages = 8;
// One warp copies the rows of Hopper's tiles up to this height, from anywhere.
constexpr int kMostGatheredRowsSm90 = 32;
// With more rows, a kernel for the norm costs less than every thread block's working it out.
constexpr int kMostNormRows = 64;
// The rows that get the scales of an fp8 block at once, and those that an epilogue has in flight.
constexpr int kScaledPartRows = 64, kMostEpilogueRows = 64;
// On other GPUs, two thread blocks with this much fit an A100, and one fits any card.
constexpr int kGemmStagesBytesPerBlock = 78 << 10;

// What a GEMM has L2 fetch while the previous kernel runs. More delays that kernel, and most so in a fused
// layer, where it is often a short one.
constexpr int kGemmPrefetchBytes = 4 << 20, kLayerPrefetchBytes = 2 << 20;
// As it ends, a GEMM of few rows has L2 fetch this much of the next weight. If its own is larger, it also
// asks for up to as much as it starts. One request is for a run of bytes.
constexpr int kNextWeightBytes = 8 << 20, kNextWeightRunBytes = 8 << 10;
constexpr int kMostBytesToStartBeforeNorm = 16 << 20;

// A chain's multiplying warps hold this much of K in their registers.
constexpr int kChainWarps = 16, kChainHeldK = 4096;
constexpr int kChainStageBytes = 16 << 10;
// More stages on their way would only make the memory's queues longer, and so each barrier and load of x.
// Those count for less beside 16-bit weights, and a lone job has no barrier.
constexpr int kChainStagesInFlight = 2, kPlainChainStagesInFlight = 3, kLoneJobStagesInFlight = 4;
// A job that reads its rows bit by bit starts without the results of this many last batches of tiles.
constexpr int kChainLateBatches = 2;
// Its thread blocks wait for those that have not started for this many reads of L2, or some 40 microseconds.
constexpr int kRollCallPolls = 64;

// Neighbouring thread blocks take the tiles of up to this many rows before the next along N. Those that run
// together then share both operands in L2.
constexpr int kBandRows = 2048;

// Experts' rows vary around their average. One that overflows a short tile has its weights read again, while
// a tall tile is bound by its products, and wastes those of its empty rows.
constexpr int MostAverageRowsOfTile(int tile_rows) {
  if (tile_rows <= 16) return tile_rows == 8 ? 1 : 4;
  return tile_rows <= 64 ? tile_rows * 3 / 4 : tile_rows * 5 / 2;
}
constexpr int kBatchInvariantTileRows = 64;

// On an unquantised weight [N, K], a CPU task has this many rows, which stay in the L2 cache, and pairs.
constexpr int kCpuRowsRows = 96, kCpuRowsPairs = 24;
// Up to this many rows read a bfloat16 weight where it lies, and each tile of them widens it again.
constexpr int kCpuRowsInPlace = 16;
// On one [K, N], a CPU task has this many rows, and widens this much of K at once.
constexpr int kCpuColumnsRows = 64, kCpuColumnsK = 8;
// On a quantised weight, a CPU task has this many rows, which stay in the L2 cache, and one operand's outputs
// at a time.
constexpr int kCpuGemmRows = 16;
// Runs of lines are too short for the hardware to follow, so the CPU asks for those this far ahead.
constexpr int kCpuGemmPrefetchBytes = 1024, kCpuGemmPrefetchScales = 32, kCpuColumnsPrefetchK = 16;

}  // namespace fd
