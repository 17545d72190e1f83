// Stream-K flash-decoding, for slots with few query rows, where reading the cache is the whole cost.
//
// The steps of all query tiles of all heads are laid end to end, and each thread block takes an equal share.
// So ragged lengths cost no more than even ones. A tile that spans several shares leaves a partial result in
// each, which a second kernel merges. A share has at most two such tiles: one at each end.
#pragma once

#include "attention/query_tile.cuh"
#include "attention/results.cuh"
#include "primitives/l2.cuh"
#include "runtime/collectives.h"

namespace fd {

struct StreamKPlan {
  int most_rows;
  Divisor heads;
  uint32_t items, items_per_thread;  // An item is a (slot, KV head).
  SplitTile* splits;                 // One for each share: the tile that it continues.
  Partials partials;
  // The previous kernel is ours and writes no lengths, so the shares can be found while it runs.
  bool starts_early;
  int prefetched_chunks;

  static FD_HD int PartialOf(int share, bool starts_in_share) {
    return (2 * share + starts_in_share) * kTileRows;
  }
};

template <typename T, int kSize, typename Chunk>
struct DecodeStreamK : StartsEarly {
  static constexpr int kWarps = kDecodeWarps, kThreads = kWarps * kWarp, kBlocksPerSm = kDecodeBlocksPerSm;
  static constexpr int kWarpBytes = kDecodeStages * Max(Chunk::kBytes, kLeastDecodeStageBytes);
  static constexpr int kSharedBytes = kWarps * kWarpBytes;
  using Tile = QueryTile<T, kSize, Chunk>;
  AttentionJob job;
  StreamKPlan plan;

  struct WarpResult {
    float outputs[kTileRows][kSize + 8], largest[kTileRows], sums[kTileRows];
  };
  static_assert(sizeof(WarpResult) <= kWarpBytes);
  static FD_DEVICE char* SharedOf(int warp) { return DynamicShared() + warp * kWarpBytes; }
  static FD_DEVICE WarpResult& ResultOf(int warp) { return *reinterpret_cast<WarpResult*>(SharedOf(warp)); }

  FD_DEVICE HeadWork WorkOf(uint32_t item) const {
    return job.WorkOf(plan.heads.Quotient(item), plan.heads.Remainder(item));
  }
  FD_DEVICE Steps StepsOfTile(const HeadWork& work) const {
    const Steps steps =
        StepsOver(work, job.visibility.KeysOf(work), kInt4ChunksPerStep * kChunkTokens, Chunk::kTokens);
    return {steps.first, Max(steps.end, steps.first + 1), 1};
  }
  FD_DEVICE int64_t StepsOf(uint32_t item) const {
    const HeadWork work = WorkOf(item);
    const uint32_t tiles = work.rows <= plan.most_rows ? (work.rows + kTileRows - 1u) / kTileRows : 0;
    const Steps steps = StepsOfTile(work);
    return int64_t{tiles} * (steps.end - steps.first + kTileStartSteps);
  }

  FD_DEVICE void Run() const {
    if (!plan.starts_early) AwaitPreviousKernel();
    TriggerDependentLaunch();
    // Each thread counts the steps of a few heads, and later finds the head that holds a given step.
    const uint32_t own_first = threadIdx.x * plan.items_per_thread;
    const uint32_t own_end = Min(own_first + plan.items_per_thread, plan.items);
    int64_t own_steps = 0;
#pragma unroll 1
    for (uint32_t item = own_first; item < own_end; ++item) own_steps += StepsOf(item);
    const Prefix<int64_t> steps = BlockTeam<kThreads>().Scan(own_steps);
    const int64_t share = Max(CeilDiv(steps.total, gridDim.x), int{kLeastShareSteps});

    __shared__ uint32_t found_item;
    __shared__ int64_t found_step;
    const int64_t begin = blockIdx.x * share, end = Min(begin + share, steps.total);
    for (int64_t step = begin; step < end;) {
      if (InRange(step - steps.before, own_steps)) {
        uint32_t item = own_first;
        int64_t first = steps.before;
#pragma unroll 1
        for (int64_t count; item + 1 < own_end && first + (count = StepsOf(item)) <= step; ++item)
          first += count;
        found_item = item;
        found_step = step - first;
      }
      __syncthreads();
      const HeadWork work = WorkOf(found_item);
      if (step == begin) {
        Prefetch(work, found_step, end - step);
        Begin();
      }
      step += AttendPiece(work, found_step, end - step, share);
    }
    // The next kernel relies on this wait, even if there was no work.
    if (begin >= end) Begin();
  }

  // Until then, an earlier kernel can still use the memory that is now the workspace.
  FD_DEVICE void Begin() const {
    AwaitPreviousKernel();
    if (threadIdx.x == kThreads - 1) plan.splits[blockIdx.x].rows = 0;
  }

  // Has L2 fetch the first of a share's keys and values, while the previous kernel runs.
  FD_DEVICE void Prefetch(const HeadWork& work, int64_t step, int64_t allowed) const {
    if constexpr (Chunk::kFollowsPacked) {
      const int chunk = threadIdx.x % kWarp * kWarps + threadIdx.x / kWarp;
      const int64_t token = (step + chunk) * kChunkTokens;
      if (chunk >= Min(plan.prefetched_chunks, allowed) || token >= work.keys) return;
      if (const int64_t row = work.paged.RowOf(token); row >= 0) {
        PrefetchToL2(job.keys.Flat<const T>()[row].data, Chunk::kBytes / 2);
        PrefetchToL2(job.values.Flat<const T>()[row].data, Chunk::kBytes / 2);
      }
    }
  }

  // Works on the tile that holds the head's step `step`, for at most `allowed` steps. Returns how many.
  FD_DEVICE int AttendPiece(const HeadWork& work, int64_t step, int64_t allowed, int64_t share) const {
    const Steps all = StepsOfTile(work);
    const int busy_steps = all.end - all.first, tile_steps = busy_steps + kTileStartSteps;
    const int earlier_tiles = step < tile_steps ? 0 : step / tile_steps;
    const int first = step - int64_t{earlier_tiles} * tile_steps, first_row = earlier_tiles * kTileRows;
    const int count = Min(tile_steps - first, allowed), warp = threadIdx.x / kWarp;
    if (first >= busy_steps) {
      __syncthreads();
      return count;
    }
    Tile tile(job, work, first_row);
    tile.template Attend<kInt4ChunksPerStep, 1, kWarp, kWarpBytes>(
        job.visibility.KeysOf(work), {all.first + first, all.first + first + count, kWarps}, warp,
        SharedOf(warp));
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
    if (first > 0 && threadIdx.x == kThreads - 1) {
      const uint32_t size = Min(share, tile_steps);
      const int part = (first + size - 1) / size, parts = part + (busy_steps - first + size - 1) / size;
      plan.splits[blockIdx.x] = {work.first_token,
                                 work.head,
                                 first_row,
                                 static_cast<int16_t>(rows),
                                 static_cast<int16_t>(part),
                                 static_cast<int16_t>(parts),
                                 plan.PartialOf(blockIdx.x - part, true),
                                 plan.PartialOf(blockIdx.x, false),
                                 2 * kTileRows};
    }
#pragma unroll 1
    for (int i = 4 * threadIdx.x; i < rows * kSize; i += 4 * kThreads) {
      const int row = i / kSize, channel = i % kSize;
      float largest = kNoScore, sum = 0;
      float4 output = {};
      FD_UNROLL
      for (int other = 0; other < kWarps; ++other) {
        largest = fmaxf(largest, ResultOf(other).largest[row]);
      }
      FD_UNROLL
      for (int other = 0; other < kWarps; ++other) {
        const float weight = PowerOfTwo(ResultOf(other).largest[row] - largest);
        sum = fmaf(weight, ResultOf(other).sums[row], sum);
        output =
            AddScaled(output, *reinterpret_cast<float4*>(&ResultOf(other).outputs[row][channel]), weight);
      }
      const Normalization norm(largest, sum, first == 0 ? job.SinkOf<T>(work, first_row + row) : -INFINITY);
      const auto average = [&](int j, float weighted) {
        return Tile::AverageOfValues(job, work.head, channel + j, weighted * norm.factor, norm.key_share);
      };
      output = {average(0, output.x), average(1, output.y), average(2, output.z), average(3, output.w)};
      if (first == 0 && count >= busy_steps) {
        StoreResult<T, kSize>(job, job.OutputOf(work, first_row + row), channel, output);
      } else {
        const int partial = plan.PartialOf(blockIdx.x, first == 0) + row;
        *reinterpret_cast<float4*>(plan.partials.averages + partial * kSize + channel) = output;
        if (channel == 0) plan.partials.log_sums[partial] = norm.log_sum;
      }
    }
    return count;
  }
};

}  // namespace fd
