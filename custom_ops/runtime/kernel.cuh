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

// A Body has `kThreads`, `kBlocksPerSm` and a device method `Run()`.
template <typename Body>
__global__ void __launch_bounds__(Body::kThreads, Body::kBlocksPerSm)
    Kernel(const __grid_constant__ Body body) {
#if __CUDA_ARCH__ >= 900
  // The launch overlaps the end of the stream's previous kernel. No memory is touched before this wait.
  asm volatile("griddepcontrol.wait;" ::: "memory");
#endif
  body.Run();
}

// Lets the stream's next kernel take its place on the GPU now. It still waits for this one to end.
FD_DEVICE void LetNextKernelLaunch() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.launch_dependents;");
#endif
}

struct Grid {
  int64_t blocks;
  int cluster = 1;
  int shared_bytes = 0;
};

// Lifts the default limit on shared memory, once for each kernel and GPU.
template <typename Body>
void AllowAllSharedMemory() {
  static std::atomic<bool> allowed[kMaxGpus];
  int gpu, shared_limit;
  CheckCuda(cudaGetDevice(&gpu));
  if (allowed[gpu]) return;
  cudaFuncAttributes kernel;
  CheckCuda(cudaFuncGetAttributes(&kernel, Kernel<Body>));
  CheckCuda(cudaDeviceGetAttribute(&shared_limit, cudaDevAttrMaxSharedMemoryPerBlockOptin, gpu));
  CheckCuda(cudaFuncSetAttribute(Kernel<Body>, cudaFuncAttributeMaxDynamicSharedMemorySize,
                                 shared_limit - static_cast<int>(kernel.sharedSizeBytes)));
  allowed[gpu] = true;
}

template <typename Body>
void Launch(const Device& device, Grid grid, const Body& body) {
  if (grid.blocks == 0) return;
  if (grid.blocks > INT32_MAX) CheckCuda(cudaErrorInvalidConfiguration);
  if (grid.shared_bytes > 0) AllowAllSharedMemory<Body>();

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
  config.numAttrs = device.traits().has_clusters ? 1 + (grid.cluster > 1) : 0;
  CheckCuda(cudaLaunchKernelEx(&config, Kernel<Body>, body));
}

}  // namespace fd

#endif
