// The attention kernels for FastDeploy's fp8 caches.
#ifdef __CUDACC__

#include "attention/launch.cuh"
#include "attention/quantized_chunk.cuh"

namespace fd {

void AttendToFp8Cache(const Device& device, const AttentionJob& job) {
  DispatchHalf(job.q.dtype, [&](auto zero) {
    using T = decltype(zero);
    if (job.format == CacheFormat::kFp8)
      return LaunchAttention<T, kTileChannels, QuantizedChunk<T, CacheFormat::kFp8>>(device, job);
    LaunchAttention<T, kTileChannels, QuantizedChunk<T, CacheFormat::kBlockwiseFp8>>(device, job);
  });
}

}  // namespace fd

#endif
