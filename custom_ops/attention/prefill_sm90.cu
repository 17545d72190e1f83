// The launch of Hopper's prefill kernel.
#ifdef __CUDACC__

#include "attention/launch.cuh"
#include "attention/prefill_sm90.cuh"

namespace fd {

bool CanPrefillOnHopper(const GpuTraits& traits, const AttentionJob& job) {
  return job.format == CacheFormat::kPlain && !job.codes.given && PrefillSm90<Half, 128>::Suits(traits, job);
}

void PrefillOnHopper(const Device& device, const AttentionJob& job, const PrefillSchedule& schedule) {
  DispatchHeads(
      job, [&](auto zero, auto size) { PrefillSm90<decltype(zero), size()>::Start(device, job, schedule); });
}

}  // namespace fd

#endif
