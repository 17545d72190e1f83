// How far a GEMM splits K, and what a choice of tile is expected to cost.
#pragma once

#include "gemm/job.h"
#include "gemm/tuning.h"

namespace fd {

// What a plan must know of a kernel. The names are those of `TileShape`.
struct TileTraits {
  int m, n, stage_blocks, blocks_per_sm, partitions;
  int lines, stages;

  template <typename Loop, typename Tile>
  static constexpr TileTraits Of() {
    return {Tile::kM,          Tile::kN,     Tile::kStageBlocks, Tile::kBlocksPerSm,
            Tile::kPartitions, Tile::kLines, Loop::kStages};
  }
};

struct GemmPlan {
  int splits;
  bool shares_rows;
  float nanoseconds;
};

bool RunsHopperLoop(const GpuTraits& traits);

// In this mode of FastDeploy's, a row's bits must not depend on the batch. So the experts' tiles have one
// height, and K is not split.
bool IsBatchInvariant();
// Whether the GEMM's thread blocks should start while the kernel before its norm still runs.
bool NormLetsGemmStart(const GemmJob& job);

// Whether Hopper's loop should consider a tile at all.
bool Suits(const GemmJob& job, const TileTraits& tile);

GemmPlan PlanByCost(const GemmJob& job, const TileTraits& tile, const GpuTraits& traits);

// Without Hopper's loop, K is split until enough thread blocks are in flight.
int SplitsByOccupancy(const GemmJob& job, const TileTraits& tile, const GpuTraits& traits);

}  // namespace fd
