#include "runtime/device.h"

#include <mutex>

#include "runtime/errors.h"
#include "runtime/host.h"
#include "runtime/launch.cuh"

namespace fd {

namespace {
std::optional<GpuTraits> imposed_traits;
}

void ImposeGpuTraits(std::optional<GpuTraits> traits) { imposed_traits = traits; }

void Device::CheckCanWait(const char* argument) const {
  if (!IsCapturing()) return;
  throw ArgumentError(argument, "no transfer to the host while a CUDA graph is captured",
                      "a call that needs one");
}

#ifdef __CUDACC__

namespace {

__global__ void ArchitectureProbe() {}

}  // namespace

void CheckCuda(cudaError_t status) {
  if (status == cudaSuccess) return;
  cudaGetLastError();  // Keeps the next call from reporting the same failure.
  std::string message = std::string("CUDA error: ") + cudaGetErrorString(status);
  if (status == cudaErrorNoKernelImageForDevice || status == cudaErrorInvalidDeviceFunction) {
    message += ". Rebuild with this GPU's architecture in FD_BUILDING_ARCS.";
  }
  throw std::runtime_error(message);
}

void RefuseLaunch(const char* resource, int needed, int available) {
  throw std::runtime_error(std::string("a kernel needs ") + std::to_string(needed) + " " + resource +
                           ", and this GPU allows " + std::to_string(available));
}

void Device::SelectGpu(int gpu) {
  if (gpu >= kMaxGpus) throw std::runtime_error("GPU indices must be below " + std::to_string(kMaxGpus));
  CheckCuda(cudaGetDevice(&previous_gpu_));
  if (previous_gpu_ != gpu) CheckCuda(cudaSetDevice(gpu));
  gpu_ = gpu;
}

Device::~Device() {
  if (is_gpu() && previous_gpu_ != gpu_) cudaSetDevice(previous_gpu_);
}

GpuTraits Device::traits() const {
  static std::once_flag queried[kMaxGpus];
  static GpuTraits of_gpus[kMaxGpus];
  GpuTraits& real = of_gpus[gpu_];
  std::call_once(queried[gpu_], [&] {
    // A newer GPU can run older PTX, so the code's target decides, and not the card.
    cudaFuncAttributes probe;
    CheckCuda(cudaFuncGetAttributes(&probe, ArchitectureProbe));
    real.has_clusters = probe.ptxVersion >= 90;
    int major;
    CheckCuda(cudaDeviceGetAttribute(&major, cudaDevAttrComputeCapabilityMajor, gpu_));
    real.has_wgmma = major == 9 && probe.ptxVersion == 90;
    CheckCuda(cudaDeviceGetAttribute(&real.multiprocessors, cudaDevAttrMultiProcessorCount, gpu_));
    CheckCuda(
        cudaDeviceGetAttribute(&real.shared_bytes_per_block, cudaDevAttrMaxSharedMemoryPerBlockOptin, gpu_));
    CheckCuda(
        cudaDeviceGetAttribute(&real.shared_bytes_per_sm, cudaDevAttrMaxSharedMemoryPerMultiprocessor, gpu_));
    int kilohertz, bits;
    CheckCuda(cudaDeviceGetAttribute(&kilohertz, cudaDevAttrMemoryClockRate, gpu_));
    CheckCuda(cudaDeviceGetAttribute(&bits, cudaDevAttrGlobalMemoryBusWidth, gpu_));
    // The bus moves data on both edges of its clock.
    real.bytes_per_nanosecond = Max(2e-6f * kilohertz * bits / 8, 1.0f);
  });
  if (!imposed_traits) return real;
  return {imposed_traits->multiprocessors,
          Min(imposed_traits->shared_bytes_per_block, real.shared_bytes_per_block),
          Min(imposed_traits->shared_bytes_per_sm, real.shared_bytes_per_sm),
          imposed_traits->has_clusters && real.has_clusters,
          imposed_traits->has_clusters && real.has_wgmma,
          real.bytes_per_nanosecond};
}

bool Device::IsCapturing() const {
  cudaStreamCaptureStatus status = cudaStreamCaptureStatusNone;
  if (is_gpu()) CheckCuda(cudaStreamIsCapturing(static_cast<cudaStream_t>(stream_), &status));
  return status != cudaStreamCaptureStatusNone;
}

void Device::CopyToHost(const char* argument, void* to, const void* from, size_t bytes) const {
  CheckCanWait(argument);
  const ReleasedInterpreter released;
  CheckCuda(cudaMemcpyAsync(to, from, bytes, cudaMemcpyDefault, static_cast<cudaStream_t>(stream_)));
  CheckCuda(cudaStreamSynchronize(static_cast<cudaStream_t>(stream_)));
}

#else

namespace {

[[noreturn]] void RefuseGpu() {
  throw std::runtime_error(
      "got GPU tensors, but this library was built without CUDA. Rebuild it with this GPU's architecture in "
      "FD_BUILDING_ARCS.");
}

}  // namespace

Device::~Device() = default;
bool Device::IsCapturing() const { return false; }
void Device::SelectGpu(int) { RefuseGpu(); }
GpuTraits Device::traits() const { RefuseGpu(); }
void Device::CopyToHost(const char*, void*, const void*, size_t) const { RefuseGpu(); }

#endif

}  // namespace fd
