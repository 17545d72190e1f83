// The kernels for attention over ragged keys. All slots go to a prefill kernel.
#ifdef __CUDACC__

#include "attention/launch.cuh"
#include "attention/merge_splits.cuh"
#include "attention/padded_chunk.cuh"
#include "attention/prefill_sm90.cuh"
#include "runtime/lazy_kernels.h"

namespace fd {
namespace {

// `start` launches a kernel that has kValueSize channels of results.
template <typename T, int kValueSize, typename Start>
void PrefillAndMerge(const Device& device, const AttentionJob& job, const Start& start) {
  PrefillSchedule schedule{kPrefillTileRows, device.traits().multiprocessors};
  const int parts = schedule.most_split_items();
  const SplitWorkspace workspace(device, parts * kPrefillTileRows, kValueSize, parts, job.slots() + 2);
  schedule.UseCounters(workspace.counters);
  schedule.splits = workspace.splits.data;
  schedule.partials = workspace.partials;
  schedule.has_all_slots = true;
  start(device, job, schedule);
  MergeSplits<T, kValueSize>::Start(device, job, workspace.splits.As<const SplitTile>(), workspace.partials);
}

// Returns false if the heads are larger.
template <typename T, int kKeySize, int kValueSize>
bool AttendAtSize(const Device& device, const AttentionJob& job) {
  if (job.head_size() > kKeySize || job.value_size > kValueSize) return false;
  using OnHopper = PrefillSm90<T, kKeySize, kValueSize, true>;
  if (OnHopper::Suits(device.traits(), job)) {
    PrefillAndMerge<T, kValueSize>(device, job, OnHopper::Start);
    return true;
  }
  // The other kernel takes channels in groups of 64.
  constexpr int kKeys = CeilDiv(kKeySize, 64) * 64, kValues = CeilDiv(kValueSize, 64) * 64;
  PrefillAndMerge<T, kValues>(device, job,
                              LaunchPrefill<PrefillSm80<T, kKeys, PaddedChunk<T, kKeys, kValues>, kValues>>);
  return true;
}

void AttendToRaggedKeys(const Device& device, const AttentionJob& job) {
  DispatchHalf(job.q.dtype, [&](auto zero) {
    using T = decltype(zero);
    if (AttendAtSize<T, 64, 64>(device, job)) return;
    if (AttendAtSize<T, 80, 80>(device, job)) return;
    if (AttendAtSize<T, 128, 128>(device, job)) return;
    AttendAtSize<T, kMostRaggedKeySize, kMostRaggedValueSize>(device, job);
  });
}

const LazyKernels kernels("attention/ragged", AttendToRaggedKeys);

}  // namespace
}  // namespace fd

#endif
