// The one way that kernels are launched.
#pragma once
#ifdef __CUDACC__

#include <cuda_runtime.h>

#include <atomic>

#include "runtime/device.h"

namespace fd {

constexpr int kWarp = 32;
constexpr unsigned kAllLanes = 0xffffffffu;
constexpr int kMaxGpus = 64;

void CheckCuda(cudaError_t status);
[[noreturn]] void RefuseLaunch(const char* resource, int needed, int available);

// Programmatic dependent launch (PDL) starts a kernel while the stream's previous one is still running. So no
// memory may be touched before this wait.
FD_DEVICE void AwaitPreviousKernel() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.wait;" ::: "memory");
#endif
}

// The base of a Body that calls AwaitPreviousKernel itself, since it knows what that kernel writes.
struct StartsEarly {};

// A Body has `kThreads`, `kBlocksPerSm` and a device method `Run()`.
template <typename Body>
__global__ void __launch_bounds__(Body::kThreads, Body::kBlocksPerSm)
    Kernel(const __grid_constant__ Body body) {
  if constexpr (!std::is_base_of_v<StartsEarly, Body>) AwaitPreviousKernel();
  body.Run();
}

// Lets PDL schedule the stream's next kernel now, which hides its launch latency. That kernel still waits for
// this one to finish before it touches memory.
FD_DEVICE void TriggerDependentLaunch() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.launch_dependents;");
#endif
}

struct Grid {
  int64_t blocks;
  int cluster = 1;
  int shared_bytes = 0;
};

// Returns the kernel's static shared memory. The first call on each GPU also lifts the default limit of 48
// KiB on its dynamic shared memory.
template <typename Body>
int PrepareSharedMemory() {
  static std::atomic<int> known[kMaxGpus];  // One more than the bytes, or 0 before the first call.
  int gpu, limit;
  CheckCuda(cudaGetDevice(&gpu));
  if (const int entry = known[gpu]; entry > 0) return entry - 1;
  cudaFuncAttributes kernel;
  CheckCuda(cudaFuncGetAttributes(&kernel, Kernel<Body>));
  const int static_bytes = kernel.sharedSizeBytes;
  CheckCuda(cudaDeviceGetAttribute(&limit, cudaDevAttrMaxSharedMemoryPerBlockOptin, gpu));
  CheckCuda(
      cudaFuncSetAttribute(Kernel<Body>, cudaFuncAttributeMaxDynamicSharedMemorySize, limit - static_bytes));
  known[gpu] = static_bytes + 1;
  return static_bytes;
}

// Refuses a grid that is past the device's traits.
template <typename Body>
void Launch(const Device& device, Grid grid, const Body& body) {
  if (grid.blocks == 0) return;
  const GpuTraits traits = device.traits();
  if (grid.blocks > INT32_MAX) CheckCuda(cudaErrorInvalidConfiguration);
  if (grid.cluster > 1 && !traits.has_clusters) RefuseLaunch("thread blocks in a cluster", grid.cluster, 1);
  // Static shared memory alone is at most 48 KiB, which every GPU has.
  const int shared_bytes = grid.shared_bytes > 0 ? grid.shared_bytes + PrepareSharedMemory<Body>() : 0;
  if (shared_bytes > traits.shared_bytes_per_block)
    RefuseLaunch("bytes of shared memory", shared_bytes, traits.shared_bytes_per_block);

  cudaLaunchAttribute attributes[2] = {};
  attributes[0].id = cudaLaunchAttributeProgrammaticStreamSerialization;
  attributes[0].val.programmaticStreamSerializationAllowed = 1;
  attributes[1].id = cudaLaunchAttributeClusterDimension;
  attributes[1].val.clusterDim = {static_cast<unsigned>(grid.cluster), 1, 1};

  cudaLaunchConfig_t config = {};
  config.gridDim = static_cast<unsigned>(grid.blocks);
  config.blockDim = Body::kThreads;
  config.dynamicSmemBytes = grid.shared_bytes;
  config.stream = static_cast<cudaStream_t>(device.stream());
  config.attrs = attributes;
  config.numAttrs = traits.has_clusters ? 1 + (grid.cluster > 1) : 0;
  CheckCuda(cudaLaunchKernelEx(&config, Kernel<Body>, body));
}

}  // namespace fd

#endif
