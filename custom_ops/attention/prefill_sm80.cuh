// FlashAttention-2 with `mma.sync`, for slots with many query rows, where the matrix products are the cost. A
// thread block's eight warps take a tile of 128 rows of one head, and share each step of 64 keys.
#pragma once

#include "attention/prefill_schedule.cuh"

namespace fd {

template <typename T, int kSize, typename Chunk, int kValueSize = kSize>
struct PrefillSm80 {
  static constexpr int kThreads = kPrefillTileRows / kTileRows * kWarp, kBlocksPerSm = 1;
  static constexpr int kSharedBytes = kPrefillSharedBytes;
  using Rows = QueryTile<T, kSize, Chunk, kValueSize>;
  AttentionJob job;
  PrefillSchedule schedule;

  FD_DEVICE void Run() const {
    TriggerDependentLaunch();
    __shared__ int64_t next;
    const int64_t items = schedule.CountItems(job);
    for (int64_t item = blockIdx.x; item < items; item = next) {
      if (PrefillTile tile; schedule.Find<kPrefillStepTokens>(job, item, tile)) AttendTo(tile);
      __syncthreads();
      if (threadIdx.x == 0) next = schedule.TakeItem();
      __syncthreads();
    }
  }

  FD_DEVICE void AttendTo(const PrefillTile& tile) const {
    Rows rows(job, tile.work, tile.first_row + threadIdx.x / kWarp * kTileRows);
    rows.template Attend<kPrefillStepTokens / kChunkTokens, kPrefillStepTokens / Chunk::kTokens, kThreads,
                         kSharedBytes>(tile.reach.any, tile.steps, 0, DynamicShared());
    const int partial =
        tile.partial < 0 ? -1 : tile.partial + static_cast<int>(threadIdx.x / kWarp) * kTileRows;
    rows.Store(tile.has_sink, schedule.partials, partial);
  }
};

}  // namespace fd
