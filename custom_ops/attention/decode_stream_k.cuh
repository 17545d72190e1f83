// Stream-K flash-decoding, for slots with few query rows, where reading the cache is the whole cost.
//
// The steps of all query tiles of all heads are laid end to end, and each team takes an equal share. So
// ragged lengths cost no more than even ones. A tile that spans several shares leaves a partial result in
// each, which a second kernel merges. A share has at most two such tiles: one at each end.
//
// A team is a thread block. With many 4-bit heads it is a warp, since each then starts fewer tiles.
#pragma once

#include "attention/query_tile.cuh"
#include "attention/results.cuh"
#include "primitives/l2.cuh"
#include "runtime/collectives.h"

namespace fd {

struct StreamKPlan {
  int most_rows;
  bool teams_are_warps;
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
    return int64_t{tiles} * (steps.end - steps.first + kTileStartSteps * team_warps());
  }

  // The shuffle tells the compiler that a warp's lanes stay together in the branches that depend on it.
  static FD_DEVICE int warp() { return __shfl_sync(kAllLanes, threadIdx.x / kWarp, 0); }
  FD_DEVICE bool teams_are_warps() const { return Chunk::kFollowsPacked && plan.teams_are_warps; }
  FD_DEVICE int team_warps() const { return teams_are_warps() ? 1 : kWarps; }
  FD_DEVICE int rank() const { return teams_are_warps() ? threadIdx.x % kWarp : threadIdx.x; }
  FD_DEVICE int first_warp() const { return teams_are_warps() ? warp() : 0; }
  FD_DEVICE int own_share() const {
    return teams_are_warps() ? blockIdx.x * kWarps + first_warp() : blockIdx.x;
  }
  FD_DEVICE void SyncTeam() const { teams_are_warps() ? __syncwarp() : __syncthreads(); }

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
    __shared__ int64_t steps_before[kThreads];
    steps_before[threadIdx.x] = steps.before;
    __syncthreads();
    const int64_t share =
        Max(CeilDiv(steps.total, gridDim.x * kWarps / team_warps()), kLeastShareSteps * team_warps());

    const int64_t begin = own_share() * share, end = Min(begin + share, steps.total);
    for (int64_t step = begin; step < end;) {
      const Found found = Find(steps_before, step);
      const HeadWork work = WorkOf(found.item);
      if (step == begin) {
        Prefetch(work, found.step, end - step);
        Begin();
      }
      step += AttendPiece(work, found.step, end - step, share);
    }
    // The next kernel relies on this wait, even if there was no work.
    if (begin >= end) Begin();
  }

  struct Found {
    uint32_t item;
    int64_t step;  // Among the item's.
  };

  // A warp finds the thread that counted the step, and then looks at that thread's items side by side.
  FD_DEVICE Found Find(const int64_t (&steps_before)[kThreads], int64_t step) const {
    const int lane = threadIdx.x % kWarp;
    int counter = -1;
    FD_UNROLL
    for (int i = 0; i < kWarps; ++i)
      counter += __popc(__ballot_sync(kAllLanes, steps_before[i * kWarp + lane] <= step));
    Found found{counter * plan.items_per_thread, step - steps_before[counter]};
    if (plan.items_per_thread == 1) return found;
    const uint32_t last = Min(found.item + plan.items_per_thread, plan.items) - 1;
#pragma unroll 1
    while (true) {
      const int64_t own = found.item + lane < last ? StepsOf(found.item + lane) : found.step + 1;
      const Prefix<int64_t> steps = WarpTeam().Scan(own);
      if (const uint32_t past = __ballot_sync(kAllLanes, steps.before + own > found.step)) {
        const int holder = __ffs(past) - 1;
        return {found.item + holder, found.step - __shfl_sync(kAllLanes, steps.before, holder)};
      }
      found = {found.item + kWarp, found.step - steps.total};
    }
  }

  // Until then, an earlier kernel can still use the memory that is now the workspace.
  FD_DEVICE void Begin() const {
    AwaitPreviousKernel();
    const int share = own_share();
    if (rank() == 0) plan.splits[share].rows = 0;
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
    const int busy_steps = all.end - all.first, tile_steps = busy_steps + kTileStartSteps * team_warps();
    const int earlier_tiles = step < tile_steps ? 0 : step / tile_steps;
    const int first = step - int64_t{earlier_tiles} * tile_steps, first_row = earlier_tiles * kTileRows;
    const int count = Min(tile_steps - first, allowed);
    if (first >= busy_steps) return count;
    Tile tile(job, work, first_row);
    tile.template Attend<kInt4ChunksPerStep, 1, kWarp, kWarpBytes>(
        job.visibility.KeysOf(work), {all.first + first, all.first + first + count, team_warps()},
        warp() - first_warp(), SharedOf(warp()));
    WarpResult& result = ResultOf(warp());
    tile.Finish([&](int row, float largest, float sum) {
      if (threadIdx.x % 4 == 0) {
        result.largest[row - first_row] = largest;
        result.sums[row - first_row] = sum;
      }
      return [to = result.outputs[row - first_row]](int channel, float x, float y) {
        *reinterpret_cast<float2*>(to + channel) = {x, y};
      };
    });
    SyncTeam();

    const int own = own_share(), first_result = first_warp(),
              rows = Min(work.rows - first_row, int{kTileRows});
    if (first > 0 && rank() == 0) {
      const uint32_t size = Min(share, tile_steps);
      const int part = (first + size - 1) / size, parts = part + (busy_steps - first + size - 1) / size;
      plan.splits[own] = {work.first_token,
                          work.head,
                          first_row,
                          static_cast<int16_t>(rows),
                          static_cast<int16_t>(part),
                          static_cast<int16_t>(parts),
                          plan.PartialOf(own - part, true),
                          plan.PartialOf(own, false),
                          2 * kTileRows};
    }
#pragma unroll 1
    for (int i = 4 * rank(); i < rows * kSize; i += 4 * kWarp * team_warps()) {
      const int row = i / kSize, channel = i % kSize;
      float largest = kNoScore, sum = 0;
      float4 output = {};
      FD_UNROLL
      for (int other = 0; other < kWarps; ++other) {
        if (other < team_warps()) largest = fmaxf(largest, ResultOf(first_result + other).largest[row]);
      }
      FD_UNROLL
      for (int other = 0; other < kWarps; ++other) {
        if (other >= team_warps()) break;
        const WarpResult& theirs = ResultOf(first_result + other);
        const float weight = PowerOfTwo(theirs.largest[row] - largest);
        sum = fmaf(weight, theirs.sums[row], sum);
        output = AddScaled(output, *reinterpret_cast<const float4*>(&theirs.outputs[row][channel]), weight);
      }
      const Normalization norm(largest, sum, first == 0 ? job.SinkOf<T>(work, first_row + row) : -INFINITY);
      const auto average = [&](int j, float weighted) {
        return Tile::AverageOfValues(job, work.head, channel + j, weighted * norm.factor, norm.key_share);
      };
      output = {average(0, output.x), average(1, output.y), average(2, output.z), average(3, output.w)};
      if (first == 0 && count >= busy_steps) {
        StoreResult<T, kSize>(job, job.OutputOf(work, first_row + row), channel, output);
      } else {
        const int partial = plan.PartialOf(own, first == 0) + row;
        *reinterpret_cast<float4*>(plan.partials.averages + partial * kSize + channel) = output;
        if (channel == 0) plan.partials.log_sums[partial] = norm.log_sum;
      }
    }
    // The results' memory is the next tile's stages.
    SyncTeam();
    return count;
  }
};

}  // namespace fd
