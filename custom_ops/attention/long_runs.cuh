// Slots with many query rows, as in a prefill, where the products are the cost. A block's eight warps take
// 128 rows of one head, and share each step of 64 tokens.
//
// The host does not know the slots' lengths. So the packed rows are cut into windows of 128, and a block
// takes the tiles that start in its window. If there are too few windows to fill the GPU, the keys are split.
#pragma once

#include "attention/merge.cuh"
#include "attention/query_tile.cuh"

namespace fd {

constexpr int kMostShortRows = 32, kWindowRows = 128, kMostSplits = 32;

struct LongRunPlan {
  int windows, splits;
  Partials partials;

  FD_DEVICE int64_t PartialOf(int64_t output, int split) const { return output * splits + split; }
};

template <typename T, int kSize>
struct AttendLongRuns {
  static constexpr int kThreads = kWindowRows / kTileRows * kWarp, kBlocksPerSm = 1;
  static constexpr int kChunks = 4, kSharedBytes = 96 << 10;
  AttentionJob job;
  LongRunPlan plan;

  FD_DEVICE void Run() const {
    const uint32_t heads = job.heads(), split = blockIdx.x % plan.splits,
                   head_window = blockIdx.x / plan.splits;
    // Late rows cost the most, so they start first.
    const int window = (plan.windows - 1 - head_window / heads) * kWindowRows;
    int64_t previous_slot = -1;
    // A long slot that reaches into the window holds one of these rows.
    for (int probe = 0; probe <= kWindowRows; probe += kMostShortRows) {
      const TokenRun run = job.RunWith(job.group.Quotient(window + Min(probe, kWindowRows - 1)));
      if (run.count * job.group <= kMostShortRows || run.slot == previous_slot) continue;
      previous_slot = run.slot;
      const int first_row = CeilDiv(Max(window - run.first * job.group, 0), kWindowRows) * kWindowRows;
      if (first_row < run.count * job.group)
        AttendRows(job.WorkOf(run, head_window % heads), first_row, split);
    }
  }

  FD_DEVICE void AttendRows(const HeadWork& work, int first_row, int split) const {
    const int last_row = first_row + kWindowRows - 1;
    const int steps = StepsFor(work.packed.length, kChunks) + StepsFor(work.LimitOf(last_row), kChunks);
    const int share = CeilDiv(steps, plan.splits);
    QueryTile<T, kSize> tile(job, work, first_row + threadIdx.x / kWarp * kTileRows);
    tile.template Attend<kChunks, kChunks, kThreads, kSharedBytes>(
        last_row, split * share, (split + 1) * share, 0, 1, DynamicShared());
    tile.Finish([&](int row, float largest, float sum) {
      const int64_t output = job.OutputOf(work, row), partial = plan.PartialOf(output, split);
      if (plan.splits > 1 && threadIdx.x % 4 == 0) plan.partials.log_sums[partial] = largest + log2f(sum);
      return [this, output, partial, inverse = InverseOfSum(sum)](int channel, float x, float y) {
        if (plan.splits > 1) {
          *reinterpret_cast<float2*>(plan.partials.averages + partial * kSize + channel) = {x * inverse,
                                                                                            y * inverse};
        } else {
          *reinterpret_cast<uint32_t*>(job.out.template As<T>().data + output * kSize + channel) =
              PackPair<T>(x * inverse, y * inverse);
        }
      };
    });
  }
};

template <typename T, int kSize>
struct MergeLongRuns {
  static constexpr int kThreads = kSize / 4 * kMostSplits / kPartsInFlight, kBlocksPerSm = 1;
  AttentionJob job;
  LongRunPlan plan;

  FD_DEVICE void Run() const {
    const int64_t output = blockIdx.x;
    const int channel = 4 * (threadIdx.x >> MergeShift(plan.splits));
    const TokenRun run = job.RunWith(output / (job.heads() * job.group));
    if (channel >= kSize || run.count * job.group <= kMostShortRows) return;
    MergeParts<T, kSize>(job, plan.partials, output, channel, plan.splits,
                         [&](int split) { return plan.PartialOf(output, split); });
  }
};

}  // namespace fd
