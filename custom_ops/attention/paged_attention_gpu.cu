// Attention on the GPU: the choice of kernels, and those for a 16-bit cache.
#ifdef __CUDACC__

#include "attention/launch.cuh"
#include "attention/merge_splits.cuh"
#include "runtime/lazy_kernels.h"

namespace fd {

void Merge(const Device& device, const AttentionJob& job, Span<const SplitTile> tiles,
           const Partials& partials) {
  DispatchHeads(job, [&](auto zero, auto size) {
    MergeSplits<decltype(zero), size()>::Start(device, job, tiles, partials);
  });
}

void AttendOnGpu(const Device& device, const AttentionJob& job) {
  if (job.is_ragged()) return RunLazyKernels("attention/ragged", device, job);
  if (job.is_latent) return RunLazyKernels("attention/latent", device, job);
  if (job.format == CacheFormat::kInt8 || job.format == CacheFormat::kInt4)
    return RunLazyKernels("attention/integer_cache", device, job);
  if (job.format != CacheFormat::kPlain) return RunLazyKernels("attention/fp8_cache", device, job);
  DispatchHeads(job, [&](auto zero, auto size) {
    using T = decltype(zero);
    LaunchAttention<T, size(), PlainChunk<T, size()>>(device, job);
  });
}

}  // namespace fd

#endif
