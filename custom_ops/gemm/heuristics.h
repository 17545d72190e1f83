// How far a GEMM splits K, and what a choice of tile is expected to cost.
#pragma once

#include <cmath>

#include "gemm/job.h"
#include "gemm/tuning.h"
#include "runtime/environment.h"

namespace fd {

struct GemmPlan {
  int splits;
  bool shares_rows;
  float nanoseconds;
};

inline bool RunsHopperLoop(const GpuTraits& traits) {
  return traits.has_wgmma && traits.shared_bytes_per_sm >= kHopperSharedBytes;
}

// In this mode of FastDeploy's, a row's bits must not depend on the batch. So the experts' tiles have one
// height, and K is not split.
inline bool IsBatchInvariant() { return StartsWithOne("FD_DETERMINISTIC_MODE"); }

// A grouped GEMM's tiles are given. A dense one's are neither half empty, nor so short that many rows would
// widen each weight often.
inline bool SuitsHeight(const GemmJob& job, int tile_rows) {
  if (job.tiles.given()) return tile_rows == job.tiles.tile_rows;
  const int64_t rows = job.out.count;
  return tile_rows >= Clamp(rows / 4 + 1, Min(rows, 32), 128) && tile_rows < Max(2 * rows, 16);
}

template <typename Shape>
int64_t TilesOf(const GemmJob& job) {
  return job.RowTileCount(Shape::kM) * CeilDiv(job.weight.n, Shape::kN);
}

template <typename Shape>
int MostSplits(const GemmJob& job) {
  if (job.tiles.given() && IsBatchInvariant()) return 1;
  return Clamp(job.weight.blocks() / Shape::kStageBlocks / kLeastStagesOfSplit, 1, kMostGemmSplits);
}

// Without Hopper's loop, K is split until enough thread blocks are in flight.
template <typename Shape>
int SplitsByOccupancy(const GemmJob& job, const GpuTraits& traits) {
  return Clamp(traits.multiprocessors * kBlocksPerTenSms / 10 / TilesOf<Shape>(job), 1,
               MostSplits<Shape>(job));
}

// The busiest multiprocessor, the memory and L2 each bound the main loop. They overlap, but not perfectly.
template <typename Tile>
GemmPlan PlanByCost(const GemmJob& job, const GpuTraits& traits, int stages) {
  using Format = typename Tile::Format;
  const float blocks = job.weight.blocks(), n_tiles = CeilDiv(job.weight.n, Tile::kN);
  const float m_tiles = job.RowTileCount(Tile::kM), weight_lines = blocks * n_tiles * Tile::kLines;
  const float matrices = job.tiles.given() ? Min(m_tiles, job.weight.experts) : 1;
  const float memory = kCost.memory_line * matrices * weight_lines / traits.multiprocessors;
  const float l2 =
      kCost.l2_line * (m_tiles * weight_lines + blocks * n_tiles * job.out.count) / traits.multiprocessors;
  const float widening = kIsPacked<Format> ? kCost.widening + Tile::kHasGroups * kCost.grouping : 0;
  const float product = Tile::kScalesProducts ? kCost.scaled_product : kCost.product;
  const float of_block = Tile::kN * (Tile::kM * product + widening);

  // Experts gain nothing from a split once each multiprocessor has a tile.
  const bool stays_whole = job.tiles.given() && TilesOf<Tile>(job) >= traits.multiprocessors;
  const int most_splits = stays_whole ? 1 : MostSplits<Tile>(job);
  GemmPlan best{};
  for (int splits = 1; splits <= most_splits; ++splits) {
    // Clusters of more than two leave some of each group of multiprocessors idle.
    const int usable = splits <= 2 ? traits.multiprocessors : CeilDiv(traits.multiprocessors * 7, 8);
    const int64_t items = CeilDiv(TilesOf<Tile>(job) * splits, usable);
    const int64_t waves = CeilDiv(items, Tile::kBlocksPerSm);
    // Clusters are not persistent, and the costs were not fitted to more waves of them.
    if (splits > 1 && waves > (Tile::kM > 32 ? 2 : 1)) break;
    const float turns = CeilDiv(job.weight.blocks(), splits * Tile::kStageBlocks);
    const float busiest = turns * (items * Tile::kStageBlocks * of_block + waves * kCost.latency / stages);
    float nanoseconds = std::sqrt(busiest * busiest + memory * memory + l2 * l2);
    nanoseconds += items * Tile::kM * Tile::kN * kCost.result;
    if (splits > 1) nanoseconds += waves * kCost.split;
    if (2 * items > Tile::kBlocksPerSm) nanoseconds += kCost.crowding;
    if (splits > 1 && nanoseconds >= best.nanoseconds) continue;
    const bool shares_rows = splits == 1 && Tile::kM >= 128 && waves >= kLeastWavesToShareRows;
    best = {splits, shares_rows, nanoseconds};
  }
  return best;
}

}  // namespace fd
