// The attention kernels for FastDeploy's int8 and int4 caches.
#ifdef __CUDACC__

#include "attention/launch.cuh"
#include "attention/quantized_chunk.cuh"
#include "runtime/lazy_kernels.h"

namespace fd {
namespace {

void AttendToIntegerCache(const Device& device, const AttentionJob& job) {
  DispatchHalf(job.q.dtype, [&](auto zero) {
    using T = decltype(zero);
    if (job.format == CacheFormat::kInt8)
      return LaunchAttention<T, kTileChannels, QuantizedChunk<T, CacheFormat::kInt8>>(device, job);
    LaunchAttention<T, kTileChannels, QuantizedChunk<T, CacheFormat::kInt4>>(device, job);
  });
}

const LazyKernels kernels("attention/integer_cache", AttendToIntegerCache);

}  // namespace
}  // namespace fd

#endif
