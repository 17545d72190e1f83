// The attention kernels for FastDeploy's fp8 caches.
#ifdef __CUDACC__

#include "attention/launch.cuh"
#include "attention/quantized_chunk.cuh"
#include "runtime/lazy_kernels.h"

namespace fd {
namespace {

void AttendToFp8Cache(const Device& device, const AttentionJob& job) {
  DispatchHalf(job.q.dtype, [&](auto zero) {
    using T = decltype(zero);
    if (job.format == CacheFormat::kFp8)
      return LaunchAttention<T, kTileChannels, QuantizedChunk<T, CacheFormat::kFp8>>(device, job);
    LaunchAttention<T, kTileChannels, QuantizedChunk<T, CacheFormat::kBlockwiseFp8>>(device, job);
  });
}

const LazyKernels kernels("attention/fp8_cache", AttendToFp8Cache);

}  // namespace
}  // namespace fd

#endif
