// FlashAttention-2 with `mma.sync`, for slots with many query rows, where the matrix products are the cost. A
// thread block's eight warps take a tile of 128 rows of one head, and share each step of 64 keys.
//
// The host does not know the slots' lengths. So the ragged batch's rows are cut into windows of 128, and a
// thread block takes the tiles that start in its window. If there are too few windows to fill the GPU, the
// keys are split too (split-K), and a second kernel merges the parts.
#pragma once

#include "attention/merge_splits.cuh"
#include "attention/query_tile.cuh"

namespace fd {

struct PrefillPlan {
  int windows, splits;
  Partials partials;

  FD_DEVICE int64_t PartialOf(int64_t output, int split) const { return output * splits + split; }
};

template <typename T, int kSize>
struct PrefillSm80 {
  static constexpr int kThreads = kPrefillTileRows / kTileRows * kWarp, kBlocksPerSm = 1;
  static constexpr int kChunks = kPrefillChunksPerStep, kSharedBytes = kPrefillSharedBytes;
  AttentionJob job;
  PrefillPlan plan;

  FD_DEVICE void Run() const {
    const uint32_t heads = job.heads(), split = blockIdx.x % plan.splits,
                   head_window = blockIdx.x / plan.splits;
    // Late rows cost the most, so they start first.
    const int window = (plan.windows - 1 - head_window / heads) * kPrefillTileRows;
    int64_t previous_slot = -1;
    // A prefill slot has more than kMostDecodeRows rows, so these probes find every one in the window.
    for (int probe = 0; probe <= kPrefillTileRows; probe += kMostDecodeRows) {
      const TokenRun run = job.RunWith(job.group.Quotient(window + Min(probe, kPrefillTileRows - 1)));
      if (run.count * job.group <= kMostDecodeRows || run.slot == previous_slot) continue;
      previous_slot = run.slot;
      const int first_row =
          CeilDiv(Max(window - run.first * job.group, 0), kPrefillTileRows) * kPrefillTileRows;
      if (first_row < run.count * job.group)
        AttendRows(job.WorkOf(run, head_window % heads), first_row, split);
    }
  }

  FD_DEVICE void AttendRows(const HeadWork& work, int first_row, int split) const {
    const int last_row = first_row + kPrefillTileRows - 1;
    const int steps = StepsFor(work.int4_part.length, kChunks) + StepsFor(work.LimitOf(last_row), kChunks);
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
struct MergeSplitK {
  static constexpr int kThreads = kSize / 4 * kMostSplits / kPartsInFlight, kBlocksPerSm = 1;
  AttentionJob job;
  PrefillPlan plan;

  FD_DEVICE void Run() const {
    const int64_t output = blockIdx.x;
    const int channel = 4 * (threadIdx.x >> MergeShift(plan.splits));
    const TokenRun run = job.RunWith(output / (job.heads() * job.group));
    if (channel >= kSize || run.count * job.group <= kMostDecodeRows) return;
    MergeParts<T, kSize>(job, plan.partials, output, channel, plan.splits,
                         [&](int split) { return plan.PartialOf(output, split); });
  }
};

}  // namespace fd
