#include "runtime/shared_memory.h"

#include <sys/mman.h>

#include <cstring>
#include <system_error>

#include "runtime/launch.cuh"

#ifdef __CUDACC__
#include <cuda.h>
#endif

namespace fd {

std::shared_ptr<void> MapFile(int descriptor, size_t offset, size_t bytes) {
  void* const data = mmap(nullptr, bytes, PROT_READ | PROT_WRITE, MAP_SHARED, descriptor, offset);
  if (data == MAP_FAILED) throw std::system_error(errno, std::generic_category(), "cannot map shared memory");
  return {data, [bytes](void* start) { munmap(start, bytes); }};
}

#ifdef __CUDACC__

namespace {

// CUDA shares whole allocations, and Paddle cuts several tensors from one.
struct Exported {
  cudaIpcMemHandle_t allocation;
  size_t offset;
};

// The library links no driver, so that it loads on a machine without one.
char* StartOfAllocation(const void* data) {
  void* function;
#if CUDART_VERSION >= 12050
  CheckCuda(cudaGetDriverEntryPointByVersion("cuMemGetAddressRange", &function, 12000, cudaEnableDefault));
#else
  CheckCuda(cudaGetDriverEntryPoint("cuMemGetAddressRange", &function, cudaEnableDefault));
#endif
  CUdeviceptr start;
  const auto get_range = reinterpret_cast<decltype(&cuMemGetAddressRange)>(function);
  if (!get_range || get_range(&start, nullptr, reinterpret_cast<CUdeviceptr>(data)) != CUDA_SUCCESS)
    CheckCuda(cudaErrorInvalidDevicePointer);
  return reinterpret_cast<char*>(start);
}

}  // namespace

std::string ExportGpuMemory(const Device& device, const void* data) {
  CheckCuda(cudaStreamSynchronize(static_cast<cudaStream_t>(device.stream())));
  char* const start = StartOfAllocation(data);
  Exported exported{{}, static_cast<size_t>(static_cast<const char*>(data) - start)};
  CheckCuda(cudaIpcGetMemHandle(&exported.allocation, start));
  return {reinterpret_cast<const char*>(&exported), sizeof(exported)};
}

std::shared_ptr<void> ImportGpuMemory(const std::string& bytes) {
  Exported exported;
  if (bytes.size() != sizeof(exported)) CheckCuda(cudaErrorInvalidResourceHandle);
  std::memcpy(&exported, bytes.data(), sizeof(exported));
  void* start;
  int gpu;
  CheckCuda(cudaGetDevice(&gpu));
  CheckCuda(cudaIpcOpenMemHandle(&start, exported.allocation, cudaIpcMemLazyEnablePeerAccess));
  // Any thread may drop the last tensor, while kernels that use it are still queued.
  const auto close = [start, gpu](void*) {
    int current;
    if (cudaGetDevice(&current) != cudaSuccess) return;  // The process is ending.
    cudaSetDevice(gpu);
    cudaDeviceSynchronize();
    cudaIpcCloseMemHandle(start);
    if (current != gpu) cudaSetDevice(current);
    cudaGetLastError();
  };
  return {static_cast<char*>(start) + exported.offset, close};
}

void* AllocatePinned(size_t bytes, unsigned flags) {
  int gpus = 0;
  if (cudaGetDeviceCount(&gpus) != cudaSuccess) cudaGetLastError();
  void* data = nullptr;
  if (gpus > 0) CheckCuda(cudaHostAlloc(&data, bytes, flags));
  return data;
}

void FreePinned(void* data) { CheckCuda(cudaFreeHost(data)); }

#else

// No Device is a GPU in this build, so only AllocatePinned is ever called.
std::string ExportGpuMemory(const Device&, const void*) { return {}; }
std::shared_ptr<void> ImportGpuMemory(const std::string&) { return {}; }
void* AllocatePinned(size_t, unsigned) { return nullptr; }
void FreePinned(void*) {}

#endif

}  // namespace fd
