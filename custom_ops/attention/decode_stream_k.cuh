// Stream-K flash-decoding, for slots with few query rows, where reading the cache is the whole cost.
//
// The steps of all query tiles of all heads are laid end to end, and each thread block takes an equal share.
// So ragged lengths cost no more than even ones. A tile that spans several shares leaves a partial result in
// each, which a second kernel merges. A share has at most two such tiles: one at each end.
#pragma once

#include "attention/merge_splits.cuh"
#include "attention/query_tile.cuh"
#include "runtime/team.h"

namespace fd {

// A tile that began in an earlier share. It spans `parts` shares, and this one is number `part` of them.
struct alignas(32) SplitTile {
  int64_t first_token;
  int head, first_row, rows, part, parts;
};

struct StreamKPlan {
  int most_rows;
  Divisor heads;
  uint32_t items, items_per_thread;  // An item is a (slot, KV head).
  SplitTile* splits;                 // One for each share. Its `rows` is 0 if the share continues no tile.
  Partials partials;

  static FD_HD int PartialOf(int share, bool starts_in_share, int row) {
    return (2 * share + starts_in_share) * kTileRows + row;
  }
};

template <typename T, int kSize>
struct DecodeStreamK {
  static constexpr int kWarps = kDecodeWarps, kThreads = kWarps * kWarp, kBlocksPerSm = kDecodeBlocksPerSm;
  static constexpr int kWarpBytes = kDecodeBytesPerWarp, kSharedBytes = kWarps * kWarpBytes;
  AttentionJob job;
  StreamKPlan plan;

  struct WarpResult {
    float outputs[kTileRows][kSize + 8], largest[kTileRows], sums[kTileRows];
  };
  static_assert(sizeof(WarpResult) <= kWarpBytes);
  static FD_DEVICE char* SharedOf(int warp) { return DynamicShared() + warp * kWarpBytes; }
  static FD_DEVICE WarpResult& ResultOf(int warp) { return *reinterpret_cast<WarpResult*>(SharedOf(warp)); }

  FD_DEVICE HeadWork WorkOf(uint32_t item) const {
    return job.WorkOf(job.RunOf(plan.heads.Quotient(item)), plan.heads.Remainder(item));
  }
  static FD_DEVICE int StepsOfTile(const HeadWork& work) {
    return Max(StepsFor(work.int4_part.length, kInt4ChunksPerStep) + StepsFor(work.LimitOf(work.rows), 1), 1);
  }
  FD_DEVICE int64_t StepsOf(uint32_t item) const {
    const HeadWork work = WorkOf(item);
    const uint32_t tiles = work.rows <= plan.most_rows ? (work.rows + kTileRows - 1u) / kTileRows : 0;
    return int64_t{tiles} * (StepsOfTile(work) + kTileStartSteps);
  }

  FD_DEVICE void Run() const {
    TriggerDependentLaunch();
    // Each thread counts the steps of a few heads, and later finds the head that holds a given step.
    const uint32_t own_first = threadIdx.x * plan.items_per_thread;
    const uint32_t own_end = Min(own_first + plan.items_per_thread, plan.items);
    int64_t own_steps = 0;
#pragma unroll 1
    for (uint32_t item = own_first; item < own_end; ++item) own_steps += StepsOf(item);
    const Prefix<int64_t> steps = BlockTeam<kThreads>().Scan(own_steps);
    const int64_t share = Max(CeilDiv(steps.total, gridDim.x), int{kLeastShareSteps});
    if (threadIdx.x == kThreads - 1) plan.splits[blockIdx.x] = {};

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
      step += AttendPiece(WorkOf(found_item), found_step, end - step, share);
    }
  }

  // Works on the tile that holds the head's step `step`, for at most `allowed` steps. Returns how many.
  FD_DEVICE int AttendPiece(const HeadWork& work, int64_t step, int64_t allowed, int64_t share) const {
    const int busy_steps = StepsOfTile(work), tile_steps = busy_steps + kTileStartSteps;
    const int earlier_tiles = step < tile_steps ? 0 : step / tile_steps;
    const int first = step - int64_t{earlier_tiles} * tile_steps, first_row = earlier_tiles * kTileRows;
    const int count = Min(tile_steps - first, allowed), warp = threadIdx.x / kWarp;
    if (first >= busy_steps) {
      __syncthreads();
      return count;
    }
    QueryTile<T, kSize> tile(job, work, first_row);
    tile.template Attend<kInt4ChunksPerStep, 1, kWarp, kWarpBytes>(work.rows, first, first + count, warp,
                                                                   kWarps, SharedOf(warp));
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
      plan.splits[blockIdx.x] = {work.first_token, static_cast<int>(work.head), first_row, rows, part, parts};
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
      output = Scaled(output, InverseOfSum(sum));
      if (first == 0 && count >= busy_steps) {
        StoreResult<T, kSize>(job, job.OutputOf(work, first_row + row), channel, output);
      } else {
        const int partial = plan.PartialOf(blockIdx.x, first == 0, row);
        *reinterpret_cast<float4*>(plan.partials.averages + partial * kSize + channel) = output;
        if (channel == 0) plan.partials.log_sums[partial] = largest + __log2f(sum);
      }
    }
    return count;
  }
};

// The blocks of a tile's later shares merge it together. Padding tokens get their zeros here too.
template <typename T, int kSize>
struct MergeStreamK {
  static constexpr int kThreads = 256, kBlocksPerSm = 2;
  AttentionJob job;
  StreamKPlan plan;

  FD_DEVICE void ZeroTokens(int64_t first, int64_t end) const {
    const int64_t last = end * job.out.width;
#pragma unroll 1
    for (int64_t i = first * job.out.width + 4 * (blockIdx.x * kThreads + threadIdx.x); i < last;
         i += 4 * gridDim.x * kThreads) {
      StoreResult<T, kSize>(job, i / kSize, i % kSize, {});
    }
  }

  FD_DEVICE void Run() const {
    const SplitTile tile = plan.splits[blockIdx.x];
    const int first_token = job.starts[0], end_token = job.starts[job.slots()];
    const HeadWork work{{}, {}, tile.first_token, tile.head, 0, job.group};
#pragma unroll 1
    for (int i = (tile.part - 1) * kThreads + threadIdx.x; tile.rows > 0; i += (tile.parts - 1) * kThreads) {
      const int element = 4 * (i >> MergeShift(tile.parts)), row = element / kSize;
      if (row >= tile.rows) break;
      MergeParts<T, kSize>(
          job, plan.partials, job.OutputOf(work, tile.first_row + row), element % kSize, tile.parts,
          [&](int part) { return plan.PartialOf(blockIdx.x - tile.part + part, part == 0, row); });
    }
    ZeroTokens(0, Min(first_token, job.q.count));
    ZeroTokens(Max(end_token, 0), job.q.count);
  }
};

}  // namespace fd
