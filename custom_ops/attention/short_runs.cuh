// Slots with few query rows, as in decoding, where reading the cache is the whole cost.
//
// The steps of all tiles of all heads, 16 tokens each, are laid end to end, and each block takes an equal
// share. So ragged lengths cost no more than even ones. A tile that spans several shares leaves a partial
// result in each, and a share has at most two such tiles: one at each end.
#pragma once

#include "attention/query_tile.cuh"
#include "runtime/team.h"

namespace fd {

struct ShortRunPlan {
  // Stands for a tile's fixed cost, and keeps a tile without tokens from having no steps.
  static constexpr int kExtraSteps = 4, kLeastShare = 8;
  int most_rows;
  // The first step of each (slot, KV head), then the size of a share. The kernel writes them for the merge.
  int64_t* first_steps;
  Partials partials;

  FD_DEVICE int TilesOf(const HeadWork& work) const {
    return work.rows <= most_rows ? CeilDiv(work.rows, kTileRows) : 0;
  }
  static FD_DEVICE int StepsOfTile(const HeadWork& work) {
    return CeilDiv(work.packed.length, kChunkTokens) + CeilDiv(work.LimitOf(work.rows), kChunkTokens) +
           kExtraSteps;
  }
  static FD_HD int64_t PartialOf(int64_t share, bool starts_in_share, int row) {
    return (2 * share + starts_in_share) * kTileRows + row % kTileRows;
  }
};

template <typename T, int kSize>
struct AttendShortRuns {
  static constexpr int kWarps = 4, kThreads = kWarps * kWarp, kBlocksPerSm = 2;
  static constexpr int kWarpBytes = 24 << 10, kSharedBytes = kWarps * kWarpBytes;
  AttentionJob job;
  ShortRunPlan plan;

  struct WarpResult {
    float outputs[kTileRows][kSize + 8], largest[kTileRows], sums[kTileRows];
  };
  static_assert(sizeof(WarpResult) <= kWarpBytes);
  static FD_DEVICE char* SharedOf(int warp) { return DynamicShared() + warp * kWarpBytes; }
  static FD_DEVICE WarpResult& ResultOf(int warp) { return *reinterpret_cast<WarpResult*>(SharedOf(warp)); }

  FD_DEVICE HeadWork WorkOf(uint32_t item) const {
    const uint32_t heads = job.heads();
    return job.WorkOf(job.RunOf(item / heads), item % heads);
  }
  FD_DEVICE int64_t StepsOf(uint32_t item) const {
    const HeadWork work = WorkOf(item);
    return int64_t{plan.TilesOf(work)} * plan.StepsOfTile(work);
  }

  FD_DEVICE void Run() const {
    // Each thread counts the steps of a few heads, and later finds the head that holds a given step.
    const uint32_t items = job.slots() * job.heads(), per_thread = CeilDiv(items, kThreads);
    const uint32_t own_first = Min(threadIdx.x * per_thread, items),
                   own_end = Min(own_first + per_thread, items);
    int64_t own_steps = 0;
#pragma unroll 4
    for (uint32_t item = own_first; item < own_end; ++item) own_steps += StepsOf(item);
    const Prefix<int64_t> steps = BlockTeam<kThreads>().Scan(own_steps);
    const int64_t share = Max(CeilDiv(steps.total, gridDim.x), int{ShortRunPlan::kLeastShare});
    if (blockIdx.x == 0 && threadIdx.x == 0) plan.first_steps[items] = share;

    __shared__ uint32_t found_item;
    __shared__ int64_t found_step;
    const int64_t begin = blockIdx.x * share, end = Min(begin + share, steps.total);
    for (int64_t step = begin; step < end;) {
      if (InRange(step - steps.before, own_steps)) {
        uint32_t item = own_first;
        int64_t first = steps.before;
        for (int64_t count; item + 1 < own_end && first + (count = StepsOf(item)) <= step; ++item)
          first += count;
        found_item = item;
        found_step = step - first;
        if (first == step) plan.first_steps[item] = first;
      }
      __syncthreads();
      step += AttendPiece(WorkOf(found_item), found_step, end - step);
      __syncthreads();
    }
  }

  // Works on the tile that holds the head's step `step`, for at most `allowed` steps. Returns how many.
  FD_DEVICE int AttendPiece(const HeadWork& work, int64_t step, int64_t allowed) const {
    const int tile_steps = plan.StepsOfTile(work), first = step % tile_steps,
              first_row = step / tile_steps * kTileRows;
    const int count = Min(tile_steps - first, allowed), warp = threadIdx.x / kWarp;
    QueryTile<T, kSize> tile(job, work, first_row);
    tile.template Attend<1, kWarp, kWarpBytes>(work.rows, first, first + count, warp, kWarps, SharedOf(warp));
    tile.Finish([&](int row, float largest, float sum) {
      WarpResult& result = ResultOf(warp);
      if (threadIdx.x % 4 == 0) {
        result.largest[row - first_row] = largest;
        result.sums[row - first_row] = sum;
      }
      return [to = result.outputs[row - first_row]](int channel, float x, float y) {
        *reinterpret_cast<float2*>(to + channel) = {x, y};
      };
    });
    __syncthreads();

    const int rows = Min(work.rows - first_row, int{kTileRows});
    for (int i = threadIdx.x; i < rows * kSize; i += kThreads) {
      const int row = i / kSize, channel = i % kSize;
      float largest = kNoScore, sum = 0, output = 0;
      FD_UNROLL
      for (int other = 0; other < kWarps; ++other) largest = fmaxf(largest, ResultOf(other).largest[row]);
      FD_UNROLL
      for (int other = 0; other < kWarps; ++other) {
        const float weight = PowerOfTwo(ResultOf(other).largest[row] - largest);
        sum = fmaf(weight, ResultOf(other).sums[row], sum);
        output = fmaf(weight, ResultOf(other).outputs[row][channel], output);
      }
      output *= InverseOfSum(sum);
      if (count == tile_steps) {
        job.out.template As<T>().data[job.OutputOf(work, first_row + row) * kSize + channel] =
            FromFloat<T>(output);
      } else {
        const int64_t partial = plan.PartialOf(blockIdx.x, first == 0, row);
        plan.partials.averages[partial * kSize + channel] = output;
        if (channel == 0) plan.partials.log_sums[partial] = largest + log2f(sum);
      }
    }
    return count;
  }
};

}  // namespace fd
