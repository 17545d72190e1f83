#include "gemm/heuristics.h"

#include <cmath>

#include "runtime/environment.h"

namespace fd {
namespace {

// These stand for a multiprocessor's nanoseconds. They are fitted to make whole layers fast, not to predict
// times, and benchmarks/results/h100-gemm-tiles.csv.gz has the layers that were tried.
constexpr struct {
  float product = 0.0055f;        // For one block of K of one result.
  float scaled_product = 0.032f;  // The same with the scales of fp8 blocks.
  float widening = 0.69f;         // For one block of K of one packed output.
  float grouping = 0.21f;         // More, if the output has groups.
  float stall = 51;               // What a lone warpgroup waits in each block of K.
  float latency = 1200;           // For the fill of a stage.
  float result = 0.022f, wave = 1500;
  float split = 320, split_result = 0.31f;  // For a cluster to add up its sums.
  float crowding = 470;                     // If the next kernel finds no room to start early.
  // Thread blocks start where the previous kernel has left room. Some multiprocessors thus fill this share of
  // their spare places.
  float unevenness = 0.32f;
  // The weights take this share of their time at the memory's peak, and more for each further thread block
  // that reads some, or if their clusters are large.
  float memory = 0.39f, memory_stream = 0.075f, large_cluster = 0.04f;
} kCost;

int64_t TilesOf(const GemmJob& job, const TileTraits& tile) {
  return job.RowTileCount(tile.m) * CeilDiv(job.weight.n, tile.n);
}

bool KeepsOrderOfSums(const GemmJob& job) { return job.tiles.given() && IsBatchInvariant(); }

int MostSplits(const GemmJob& job, const TileTraits& tile) {
  if (KeepsOrderOfSums(job) || tile.m > kMostSplitRows) return 1;
  return Clamp(CeilDiv(job.weight.blocks(), tile.stage_blocks), 1, kMostGemmSplits);
}

int64_t UsefulSplits(const GemmJob& job, const TileTraits& tile, const GpuTraits& traits) {
  const int64_t tiles = TilesOf(job, tile);
  // Experts gain nothing from a split once each multiprocessor has a tile.
  if (job.tiles.given() && tiles >= traits.multiprocessors) return 1;
  // Almost half of the multiprocessors keep the memory busy, unless they must widen int4. More thread blocks
  // would leave the next kernel less room, and it would then be spread unevenly.
  const bool awaits_memory = tile.m <= 32 && job.weight.format != WeightFormat::kInt4;
  if (awaits_memory && tile.blocks_per_sm > 1) return CeilDiv(traits.multiprocessors * 15 / 32, tiles);
  return kMostGemmSplits;
}

float CostOfBlock(const GemmWeight& weight, const TileTraits& tile) {
  if (weight.format == WeightFormat::kFp8 && weight.has_groups) return tile.n * tile.m * kCost.scaled_product;
  const bool is_packed = weight.is_quantized() && weight.format != WeightFormat::kFp8;
  const float widening = is_packed ? kCost.widening + weight.has_groups * kCost.grouping : 0;
  return tile.n * (tile.m * kCost.product + widening);
}

}  // namespace

bool RunsHopperLoop(const GpuTraits& traits) {
  return traits.has_wgmma && traits.shared_bytes_per_sm >= kHopperSharedBytes;
}

bool IsBatchInvariant() { return StartsWithOne("FD_DETERMINISTIC_MODE"); }

// The thread blocks of a large GEMM would then be spread unevenly, for longer than they gain.
bool NormLetsGemmStart(const GemmJob& job) { return job.weight.bytes() <= kMostBytesToStartBeforeNorm; }

// A grouped GEMM's tiles are given. A dense one's are neither half empty, nor so short that many rows would
// widen each weight often.
bool Suits(const GemmJob& job, const TileTraits& tile) {
  if (KeepsOrderOfSums(job) && tile.partitions > 1) return false;
  if (job.tiles.given()) return tile.m == job.tiles.tile_rows;
  const int64_t rows = job.out.count;
  // The widest tile spares a wave where one tile has all the rows. For more, the tallest is faster.
  if (tile.n > 128 && rows > tile.m) return false;
  return tile.m >= Clamp(rows / 4 + 1, Min(rows, 32), 128) && tile.m < Max(2 * rows, 16);
}

int SplitsByOccupancy(const GemmJob& job, const TileTraits& tile, const GpuTraits& traits) {
  const int most = Min(MostSplits(job, tile), job.weight.blocks() / tile.stage_blocks / kLeastStagesOfSplit);
  return Clamp(traits.multiprocessors * kBlocksPerTenSms / 10 / TilesOf(job, tile), 1, Max(most, 1));
}

// The busiest multiprocessor and the memory each bound the main loop. They overlap, but not perfectly.
GemmPlan PlanByCost(const GemmJob& job, const TileTraits& tile, const GpuTraits& traits) {
  const int64_t tiles = TilesOf(job, tile);
  const float matrices = job.tiles.given() ? Min(job.RowTileCount(tile.m), job.weight.experts) : 1;
  const float bytes =
      matrices * job.weight.blocks() * CeilDiv(job.weight.n, tile.n) * tile.lines * kLineBytes;
  const float of_stage = tile.stage_blocks * CostOfBlock(job.weight, tile);
  const float waits = kCost.stall * tile.stage_blocks / tile.partitions + kCost.latency / tile.stages;

  const int most_splits = Min(MostSplits(job, tile), UsefulSplits(job, tile, traits));
  GemmPlan best{};
  for (int splits = 1; splits <= most_splits; ++splits) {
    // Clusters of five fit a GPU's groups of multiprocessors worst, and all above two leave some idle.
    if (splits == 5) continue;
    const int usable = splits <= 2 ? traits.multiprocessors : CeilDiv(traits.multiprocessors * 7, 8);
    const int64_t items = CeilDiv(tiles * splits, usable), waves = CeilDiv(items, tile.blocks_per_sm);
    // Clusters are not persistent, and the costs were not fitted to more waves of them.
    if (splits > 1 && waves > (tile.m > 32 ? 2 : 1)) break;
    const int64_t spare =
        2 * tiles * splits > traits.multiprocessors ? Max(tile.blocks_per_sm - items, 0) : 0;
    const float turns = CeilDiv(job.weight.blocks(), splits * tile.stage_blocks);
    const float busiest = turns * ((items + kCost.unevenness * spare) * of_stage + waves * waits);
    const float streams =
        Min(static_cast<float>(tiles * splits) / traits.multiprocessors, tile.blocks_per_sm);
    const float memory =
        bytes / traits.bytes_per_nanosecond *
        (kCost.memory + streams * kCost.memory_stream + (splits > 2 ? kCost.large_cluster : 0));
    float nanoseconds = std::cbrt(busiest * busiest * busiest + memory * memory * memory);
    nanoseconds += items * tile.m * tile.n * kCost.result + waves * kCost.wave;
    if (splits > 1) nanoseconds += waves * (kCost.split + tile.m * tile.n * kCost.split_result);
    if (2 * items > tile.blocks_per_sm) nanoseconds += kCost.crowding;
    if (splits > 1 && nanoseconds >= best.nanoseconds) continue;
    const bool shares_rows = splits == 1 && tile.m >= 128 && waves >= kLeastWavesToShareRows;
    best = {splits, shares_rows, nanoseconds};
  }
  return best;
}

}  // namespace fd
