// FlashAttention-2 with `mma.sync`, for slots with many query rows, where the matrix products are the cost. A
// thread block's eight warps take a tile of 128 rows of one head, and share each step of 64 keys.
#pragma once

#include "attention/prefill_schedule.cuh"

namespace fd {

template <typename T, int kSize, typename Chunk>
struct PrefillSm80 {
  static constexpr int kThreads = kPrefillTileRows / kTileRows * kWarp, kBlocksPerSm = 1;
  static constexpr int kSharedBytes = kPrefillSharedBytes;
  using Rows = QueryTile<T, kSize, Chunk>;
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
    rows.Finish([&](int row, float largest, float sum) {
      const Normalization norm(largest, sum, tile.has_sink ? job.SinkOf<T>(tile.work, row) : -INFINITY);
      const int partial = tile.partial + row - tile.first_row;
      if (tile.partial >= 0 && threadIdx.x % 4 == 0) schedule.partials.log_sums[partial] = norm.log_sum;
      return
          [this, &tile, norm, partial, output = job.OutputOf(tile.work, row)](int channel, float x, float y) {
            x = Rows::AverageOfValues(job, tile.work.head, channel, x * norm.factor, norm.key_share);
            y = Rows::AverageOfValues(job, tile.work.head, channel + 1, y * norm.factor, norm.key_share);
            if (tile.partial < 0) return StorePair<T, kSize>(job, output, channel, x, y);
            *reinterpret_cast<float2*>(schedule.partials.averages + partial * kSize + channel) = {x, y};
          };
    });
  }
};

}  // namespace fd
