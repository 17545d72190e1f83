// The kernels of one call: a prefill if the shapes allow one, a decode, and the merge of what they split.
#pragma once

#include "attention/decode_stream_k.cuh"
#include "attention/prefill_sm80.cuh"

namespace fd {

// These have files of their own, which compile in parallel.
bool CanPrefillOnHopper(const GpuTraits& traits, const AttentionJob& job);
void PrefillOnHopper(const Device& device, const AttentionJob& job, const PrefillSchedule& schedule);
void Merge(const Device& device, const AttentionJob& job, Span<const SplitTile> tiles,
           const Partials& partials);

// Calls `visit` with a value of the dtype's C++ type, and the head size as a constant.
template <typename Visit>
void DispatchHeads(const AttentionJob& job, const Visit& visit) {
  DispatchHalf(job.q.dtype, [&](auto zero) {
    if (job.head_size() == 128) return visit(zero, std::integral_constant<int, 128>{});
    visit(zero, std::integral_constant<int, 64>{});
  });
}

// One allocation, whose size depends on the GPU and the slots, and not on the tokens. The prefill's entries
// follow the decode's.
struct SplitWorkspace {
  Partials partials;
  Span<SplitTile> splits;
  int64_t* counters;

  SplitWorkspace(const Device& device, int64_t partial_rows, int64_t head_size, int64_t split_tiles,
                 int64_t counter_count) {
    const int64_t floats = partial_rows * (head_size + 1);
    const int64_t bytes =
        floats * sizeof(float) + split_tiles * sizeof(SplitTile) + counter_count * sizeof(int64_t);
    float* const averages = reinterpret_cast<float*>(device.Scratch<char>(bytes).data);
    partials = {averages, averages + partial_rows * head_size};
    splits = {reinterpret_cast<SplitTile*>(averages + floats), split_tiles};
    counters = reinterpret_cast<int64_t*>(splits.data + split_tiles);
  }
};

template <typename Prefill>
void LaunchPrefill(const Device& device, const AttentionJob& job, const PrefillSchedule& schedule) {
  Launch(device, {1}, CountPrefillTiles{job, schedule});
  Launch(device, {schedule.workers, 1, Prefill::kSharedBytes}, Prefill{job, schedule});
}

// In the `mma.sync` prefill, each row takes its keys in steps that start at multiples of 64, and a step that
// it cannot see changes nothing. Hopper's kernel will not do, since the rows of a warp choose together when
// to rescale.
template <typename Prefill>
void LaunchBatchInvariant(const Device& device, const AttentionJob& job) {
  int64_t* const counters = device.Scratch<int64_t>(job.slots() + 2).data;
  PrefillSchedule schedule{kPrefillTileRows, device.traits().multiprocessors};
  schedule.UseCounters(counters);
  schedule.has_all_slots = schedule.is_batch_invariant = true;
  LaunchPrefill<Prefill>(device, job, schedule);
}

template <typename T, int kSize, typename Chunk>
void LaunchAttention(const Device& device, const AttentionJob& job) {
  using Decode = DecodeStreamK<T, kSize, Chunk>;
  using Prefill = PrefillSm80<T, kSize, Chunk>;
  if (job.is_batch_invariant) return LaunchBatchInvariant<Prefill>(device, job);
  const GpuTraits traits = device.traits();
  const uint32_t items = job.slots() * job.heads();
  const int blocks = traits.ResidentBlocks(Decode::kSharedBytes, Decode::kBlocksPerSm);
  // Dequantising packed tokens is bound by arithmetic, so it gives up no thread block for alignment.
  const int used_blocks = job.codes.given || items == 0 ? blocks : SharesFor(blocks, items);
  const int64_t busy_items = Min(job.slots(), job.q.count) * job.heads();
  const bool teams_are_warps = job.codes.given && busy_items >= kLeastHeadsForWarpShares * blocks;
  const int shares = teams_are_warps ? used_blocks * Decode::kWarps : used_blocks;
  const int decode_partials = 2 * shares * kTileRows;

  PrefillSchedule prefill{kPrefillTileRows, job.expects_prefill ? traits.multiprocessors : 0,
                          decode_partials};
  const SplitWorkspace workspace(device, decode_partials + prefill.most_split_items() * kPrefillTileRows,
                                 kSize, shares + prefill.most_split_items(), job.slots() + 2);
  if (job.expects_prefill) {
    prefill.UseCounters(workspace.counters);
    prefill.splits = workspace.splits.data + shares;
    prefill.partials = workspace.partials;
    if (CanPrefillOnHopper(traits, job)) {
      PrefillOnHopper(device, job, prefill);
    } else {
      LaunchPrefill<Prefill>(device, job, prefill);
    }
  }

  const StreamKPlan plan(job, job.expects_prefill ? kMostDecodeRows : INT32_MAX, workspace.splits.data,
                         workspace.partials);
  const bool starts_early =
      (job.is_served() && !job.follows_any_kernel) || job.expects_prefill || job.starts_early;
  const bool prefetches = job.starts_early && job.has_aligned_pools && !job.codes.given;
  Launch(device, {used_blocks, 1, Decode::kSharedBytes},
         Decode{{},
                job,
                plan,
                teams_are_warps,
                starts_early,
                prefetches ? kPrefetchedCacheBytes / Chunk::kBytes : 0});
  Merge(device, job, workspace.splits.As<const SplitTile>(), workspace.partials);
}

}  // namespace fd
