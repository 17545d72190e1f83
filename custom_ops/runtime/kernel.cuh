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
constexpr int kMaxPortableCluster = 8;

void CheckCuda(cudaError_t status);

// A Body has `kThreads`, `kBlocksPerSm` and a device method `Run()`.
template <typename Body>
__global__ void __launch_bounds__(Body::kThreads, Body::kBlocksPerSm)
    Kernel(const __grid_constant__ Body body, int trigger) {
#if __CUDA_ARCH__ >= 900
  // The launch overlaps the end of the stream's previous kernel. No memory is touched before this wait.
  asm volatile("griddepcontrol.wait;" ::: "memory");
  if (trigger) asm volatile("griddepcontrol.launch_dependents;");
#endif
  body.Run();
}

struct Grid {
  int64_t blocks;
  int cluster = 1;
  int shared_bytes = 0;
};

// Lifts the default limits on cluster size and shared memory, once for each kernel and GPU.
template <typename Body>
void AllowLargeBlocks(const Device& device) {
  static std::atomic<bool> allowed[kMaxGpus];
  int gpu, shared_limit;
  CheckCuda(cudaGetDevice(&gpu));
  if (allowed[gpu]) return;
  cudaFuncAttributes kernel;
  CheckCuda(cudaFuncGetAttributes(&kernel, Kernel<Body>));
  CheckCuda(cudaDeviceGetAttribute(&shared_limit, cudaDevAttrMaxSharedMemoryPerBlockOptin, gpu));
  CheckCuda(cudaFuncSetAttribute(Kernel<Body>, cudaFuncAttributeMaxDynamicSharedMemorySize,
                                 shared_limit - static_cast<int>(kernel.sharedSizeBytes)));
  if (device.traits().has_clusters) {
    CheckCuda(cudaFuncSetAttribute(Kernel<Body>, cudaFuncAttributeNonPortableClusterSizeAllowed, 1));
  }
  allowed[gpu] = true;
}

inline int Tune(const char* name, int otherwise) { const char* v = getenv(name); return v ? atoi(v) : otherwise; }

template <typename Body>
void Launch(const Device& device, Grid grid, const Body& body) {
  if (grid.blocks == 0) return;
  if (grid.blocks > INT32_MAX) CheckCuda(cudaErrorInvalidConfiguration);
  if (grid.cluster > kMaxPortableCluster || grid.shared_bytes > 0) AllowLargeBlocks<Body>(device);

  cudaLaunchAttribute attributes[2] = {};
  attributes[0].id = cudaLaunchAttributeProgrammaticStreamSerialization;
  attributes[0].val.programmaticStreamSerializationAllowed = Tune("T_PDL", 1);
  attributes[1].id = cudaLaunchAttributeClusterDimension;
  attributes[1].val.clusterDim = {static_cast<unsigned>(grid.cluster), 1, 1};

  cudaLaunchConfig_t config = {};
  config.gridDim = static_cast<unsigned>(grid.blocks);
  config.blockDim = Body::kThreads;
  config.dynamicSmemBytes = grid.shared_bytes;
  config.stream = static_cast<cudaStream_t>(device.stream());
  config.attrs = attributes;
  config.numAttrs = device.traits().has_clusters ? 1 + (grid.cluster > 1) : 0;
  CheckCuda(cudaLaunchKernelEx(&config, Kernel<Body>, body, Tune("T_TRIG", 0)));
}

}  // namespace fd

#endif
