#include "runtime/transfers.h"

#include <cstring>

#include "runtime/for_each.h"

namespace fd {

#ifdef __CUDACC__

namespace {

// A kernel spares the stream two hand-overs to the copy engine.
struct CopyWord {
  uint32_t* to;
  const uint32_t* from;
  FD_HD void operator()(int64_t i) const { to[i] = from[i]; }
};

}  // namespace

size_t FreeGpuBytes(const Device&) {
  size_t free, total;
  CheckCuda(cudaMemGetInfo(&free, &total));
  return free;
}

Download::~Download() {
  if (!arrival_) return;
  // Python may collect it while this thread captures a graph, which otherwise forbids these calls.
  cudaStreamCaptureMode mode = cudaStreamCaptureModeRelaxed;
  cudaThreadExchangeStreamCaptureMode(&mode);
  cudaEventSynchronize(static_cast<cudaEvent_t>(arrival_));
  cudaEventDestroy(static_cast<cudaEvent_t>(arrival_));
  cudaFreeHost(pinned_.data);
  cudaThreadExchangeStreamCaptureMode(&mode);
}

void Download::Reserve(int64_t count) {
  if (!arrival_)
    CheckCuda(cudaEventCreateWithFlags(reinterpret_cast<cudaEvent_t*>(&arrival_), cudaEventDisableTiming));
  if (count <= pinned_.size) return;
  CheckCuda(cudaFreeHost(pinned_.data));
  pinned_ = {};
  const int64_t size = Max(2 * count, 4096);
  CheckCuda(cudaHostAlloc(&pinned_.data, size * sizeof(uint32_t), cudaHostAllocPortable));
  pinned_.size = size;
}

#else

size_t FreeGpuBytes(const Device&) { return 0; }
Download::~Download() = default;

#endif

void Upload([[maybe_unused]] const Device& device, void* to, const void* from, size_t bytes) {
#ifdef __CUDACC__
  if (device.is_gpu()) {
    const auto stream = static_cast<cudaStream_t>(device.stream());
    return CheckCuda(cudaMemcpyAsync(to, from, bytes, cudaMemcpyHostToDevice, stream));
  }
#endif
  std::memcpy(to, from, bytes);
}

void Download::Start([[maybe_unused]] const Device& device, const uint32_t* from, int64_t count) {
#ifdef __CUDACC__
  if (device.is_gpu()) {
    Reserve(count);
    words_ = {pinned_.data, count};
    ForEach(device, count, CopyWord{words_.data, from});
    return CheckCuda(
        cudaEventRecord(static_cast<cudaEvent_t>(arrival_), static_cast<cudaStream_t>(device.stream())));
  }
#endif
  unpinned_.assign(from, from + count);
  words_ = {unpinned_.data(), count};
}

Span<const uint32_t> Download::Wait() const {
#ifdef __CUDACC__
  if (arrival_) {
    const ReleasedInterpreter released;
    CheckCuda(cudaEventSynchronize(static_cast<cudaEvent_t>(arrival_)));
  }
#endif
  return {words_.data, words_.size};
}

}  // namespace fd
