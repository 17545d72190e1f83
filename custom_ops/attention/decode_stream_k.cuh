// Stream-K flash-decoding, for slots with few query rows, where reading the cache is the whole cost.
//
// A team is a thread block. With many 4-bit heads it is a warp, since each then starts fewer tiles.
#pragma once

#include "attention/stream_k.cuh"
#include "primitives/l2.cuh"

namespace fd {

template <typename T, int kSize, typename Chunk>
struct DecodeStreamK : StartsEarly {
  static constexpr int kWarps = kDecodeWarps, kThreads = kWarps * kWarp, kBlocksPerSm = kDecodeBlocksPerSm;
  static constexpr int kWarpBytes = kDecodeStages * Max(Chunk::kBytes, kLeastDecodeStageBytes);
  static constexpr int kSharedBytes = kWarps * kWarpBytes;
  using Tile = QueryTile<T, kSize, Chunk>;
  AttentionJob job;
  StreamKPlan plan;
  bool has_warp_teams;
  // The previous kernel is ours and writes no lengths, so the shares can be found while it runs.
  bool starts_early;
  int prefetched_chunks;

  struct WarpResult {
    float outputs[kTileRows][kSize + 8], largest[kTileRows], sums[kTileRows];
  };
  static_assert(sizeof(WarpResult) <= kWarpBytes);
  static FD_DEVICE char* SharedOf(int warp) { return DynamicShared() + warp * kWarpBytes; }
  static FD_DEVICE WarpResult& ResultOf(int warp) { return *reinterpret_cast<WarpResult*>(SharedOf(warp)); }

  static FD_DEVICE constexpr int tile_rows() { return kTileRows; }
  FD_DEVICE int shares() const { return gridDim.x * kWarps / team_warps(); }
  FD_DEVICE int start_steps() const { return kTileStartSteps * team_warps(); }
  FD_DEVICE int least_share() const { return kLeastShareSteps * team_warps(); }
  FD_DEVICE Steps StepsOfTile(const HeadWork& work) const {
    const Steps steps =
        StepsOver(work, job.visibility.KeysOf(work), kInt4ChunksPerStep * kChunkTokens, Chunk::kTokens);
    return {steps.first, Max(steps.end, steps.first + 1), 1};
  }

  // The shuffle tells the compiler that a warp's lanes stay together in the branches that depend on it.
  static FD_DEVICE int warp() { return __shfl_sync(kAllLanes, threadIdx.x / kWarp, 0); }
  FD_DEVICE bool teams_are_warps() const { return Chunk::kFollowsPacked && has_warp_teams; }
  FD_DEVICE int team_warps() const { return teams_are_warps() ? 1 : kWarps; }
  FD_DEVICE int rank() const { return teams_are_warps() ? threadIdx.x % kWarp : threadIdx.x; }
  FD_DEVICE int first_warp() const { return teams_are_warps() ? warp() : 0; }
  FD_DEVICE int own_share() const {
    return teams_are_warps() ? blockIdx.x * kWarps + first_warp() : blockIdx.x;
  }
  FD_DEVICE void SyncTeam() const { teams_are_warps() ? __syncwarp() : __syncthreads(); }

  FD_DEVICE void Run() const {
    if (!starts_early) AwaitPreviousKernel();
    TriggerDependentLaunch();
    StreamK schedule(*this, own_share());
    bool has_begun = false;
    for (TilePiece piece; schedule.Next(piece); has_begun = true) {
      if (!has_begun) {
        Prefetch(piece);
        Begin();
      }
      AttendTo(piece, schedule);
    }
    // The next kernel relies on this wait, even if there was no work.
    if (!has_begun) Begin();
  }

  // Until then, an earlier kernel can still use the memory that is now the workspace.
  FD_DEVICE void Begin() const {
    AwaitPreviousKernel();
    const int share = own_share();
    if (rank() == 0) plan.splits[share].rows = 0;
  }

  // Has L2 fetch the first of a share's keys and values, while the previous kernel runs.
  FD_DEVICE void Prefetch(const TilePiece& piece) const {
    if constexpr (Chunk::kFollowsPacked) {
      const int chunk = threadIdx.x % kWarp * kWarps + threadIdx.x / kWarp, step = piece.steps.first + chunk;
      if (chunk >= prefetched_chunks || step >= piece.steps.end) return;
      if (const int64_t row = piece.work.paged.RowOf(step * kChunkTokens); row >= 0) {
        PrefetchToL2(job.keys.Flat<const T>()[row].data, Chunk::kBytes / 2);
        PrefetchToL2(job.values.Flat<const T>()[row].data, Chunk::kBytes / 2);
      }
    }
  }

  FD_DEVICE void AttendTo(const TilePiece& piece, const StreamK<DecodeStreamK>& schedule) const {
    const HeadWork& work = piece.work;
    const int first_row = piece.first_row;
    Tile tile(job, work, first_row);
    tile.template Attend<kInt4ChunksPerStep, 1, kWarp, kWarpBytes>(
        job.visibility.KeysOf(work), {piece.steps.first, piece.steps.end, team_warps()},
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
    if (piece.part > 0 && rank() == 0) plan.splits[own] = schedule.SplitOf(piece, 0, rows);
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
      const Normalization norm(largest, sum,
                               piece.part == 0 ? job.SinkOf<T>(work, first_row + row) : -INFINITY);
      const auto average = [&](int j, float weighted) {
        return Tile::AverageOfValues(job, work.head, channel + j, weighted * norm.factor, norm.key_share);
      };
      output = {average(0, output.x), average(1, output.y), average(2, output.z), average(3, output.w)};
      if (piece.is_whole) {
        StoreResult<T>(job, job.OutputOf(work, first_row + row), channel, output);
      } else {
        const int partial = schedule.PartialOf(piece) + row;
        *reinterpret_cast<float4*>(plan.partials.averages + partial * kSize + channel) = output;
        if (channel == 0) plan.partials.log_sums[partial] = norm.log_sum;
      }
    }
    // The results' memory is the next tile's stages.
    SyncTeam();
  }
};

}  // namespace fd
