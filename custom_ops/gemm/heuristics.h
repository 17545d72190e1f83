// How far a GEMM splits K, and what a choice of tile is expected to cost.
#pragma once

#include "gemm/job.h"
#include "gemm/tuning.h"
#include "runtime/environment.h"

namespace fd {

struct GemmPlan {
  int splits;
  // The next kernel may start while the last stage loads.
  bool triggers_next;
  bool shares_rows = false;
  int64_t nanoseconds = 0;
};

inline bool RunsHopperLoop(const GpuTraits& traits) {
  return traits.has_wgmma && traits.shared_bytes_per_sm >= kHopperSharedBytes;
}

// In this mode of FastDeploy's, a row's bits must not depend on the batch. So the experts' tiles have one
// height, and K is not split.
inline bool IsBatchInvariant() { return StartsWithOne("FD_DETERMINISTIC_MODE"); }

// The most rows that a tile could need.
inline int64_t HeightOf(const GemmJob& job) {
  return job.tiles.given() ? job.tiles.tile_rows : job.out.count;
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

// With few rows, K is split until enough thread blocks are in flight. If widening takes longer than reading,
// more of them hide its latency.
template <typename Shape>
GemmPlan PlanByOccupancy(const GemmJob& job, const GpuTraits& traits, bool is_bound_by_memory) {
  const int per_ten_sms = is_bound_by_memory ? kReadingBlocksPerTenSms : kWideningBlocksPerTenSms;
  const int splits =
      Clamp(traits.multiprocessors * per_ten_sms / 10 / TilesOf<Shape>(job), 1, MostSplits<Shape>(job));
  return {splits, splits > 1 || !is_bound_by_memory};
}

// With many rows, the busiest multiprocessor sets the time.
template <typename Shape>
GemmPlan PlanByCost(const GemmJob& job, const GpuTraits& traits, const TileCost& cost) {
  GemmPlan best{1, false, false, INT64_MAX};
  for (int splits = 1; splits <= MostSplits<Shape>(job); ++splits) {
    // Clusters of more than two leave some of each group of multiprocessors idle.
    const int usable = splits <= 2 ? traits.multiprocessors : CeilDiv(traits.multiprocessors * 7, 8);
    const int64_t thread_blocks = CeilDiv(TilesOf<Shape>(job) * splits, usable);
    const int64_t waves = CeilDiv(thread_blocks, Shape::kBlocksPerSm);
    const int64_t of_each_block = thread_blocks * cost.block + waves * cost.block_of_wave;
    const int64_t nanoseconds = CeilDiv(job.weight.blocks(), splits) * of_each_block +
                                thread_blocks * (cost.tile + (splits > 1 ? cost.split : 0));
    if (nanoseconds < best.nanoseconds)
      best = {splits, splits > 1 || Shape::kBlocksPerSm == 1, splits == 1 && Shape::kM == 256, nanoseconds};
  }
  return best;
}

}  // namespace fd
