#include "runtime/block_swap.h"

#include <algorithm>

#include "runtime/for_each.h"
#include "runtime/transfers.h"

namespace fd {
namespace {

struct BlockCopy {
  char* to;
  const char* from;
  int64_t bytes;
};

struct Swap {
  const SwappedCache* caches;
  Span<const BlockPair> blocks;
  bool to_host;

  FD_HD BlockCopy CopyOf(int64_t item) const {
    const SwappedCache cache = caches[item / blocks.size];
    const BlockPair pair = blocks[item % blocks.size];
    char* const on_device = cache.on_device + pair.on_device * cache.block_bytes;
    char* const on_host = cache.on_host + pair.on_host * cache.block_bytes;
    return {to_host ? on_host : on_device, to_host ? on_device : on_host, cache.block_bytes};
  }
};

#ifdef __CUDACC__

// A thread block moves one block of one cache, straight across the bus.
struct SwapPinned : Swap {
  static constexpr int kThreads = 256, kBlocksPerSm = 1, kLoadsInFlight = 4;

  template <typename Word>
  static FD_DEVICE void CopyAs(const BlockCopy& copy) {
    const int64_t words = copy.bytes / sizeof(Word);
    for (int64_t first = threadIdx.x; first < words; first += kLoadsInFlight * kThreads) {
      Word loaded[kLoadsInFlight] = {};
      FD_UNROLL
      for (int i = 0; i < kLoadsInFlight; ++i) {
        if (first + i * kThreads < words)
          loaded[i] = reinterpret_cast<const Word*>(copy.from)[first + i * kThreads];
      }
      FD_UNROLL
      for (int i = 0; i < kLoadsInFlight; ++i) {
        if (first + i * kThreads < words) reinterpret_cast<Word*>(copy.to)[first + i * kThreads] = loaded[i];
      }
    }
  }

  FD_DEVICE void Run() const {
    const BlockCopy copy = CopyOf(blockIdx.x);
    const uintptr_t offsets = reinterpret_cast<uintptr_t>(copy.to) | reinterpret_cast<uintptr_t>(copy.from);
    (offsets | copy.bytes) % sizeof(uint4) == 0 ? CopyAs<uint4>(copy) : CopyAs<char>(copy);
  }
};

// Whether a kernel can use this address of the host as it is.
bool IsMapped(const char* address) {
  cudaPointerAttributes attributes;
  CheckCuda(cudaPointerGetAttributes(&attributes, address));
  return attributes.type == cudaMemoryTypeHost && attributes.devicePointer == address;
}

template <typename T>
const T* Staged(const Device& device, const T* values, int64_t count) {
  T* const copy = device.Scratch<T>(count).data;
  Upload(device, copy, values, count * sizeof(T));
  return copy;
}

void SwapOnGpu(const Device& device, Swap swap, int64_t caches) {
  device.CheckCanWait("cache_gpu_tensors");
  const auto stream = static_cast<cudaStream_t>(device.stream());
  int64_t last_block = 0;
  for (int64_t i = 0; i < swap.blocks.size; ++i) last_block = Max(last_block, swap.blocks[i].on_host);
  const bool is_pinned = std::all_of(swap.caches, swap.caches + caches, [&](const SwappedCache& cache) {
    return IsMapped(cache.on_host) && IsMapped(cache.on_host + (last_block + 1) * cache.block_bytes - 1);
  });
  if (is_pinned) {
    swap.caches = Staged(device, swap.caches, caches);
    swap.blocks.data = Staged(device, swap.blocks.data, swap.blocks.size);
    Launch(device, {caches * swap.blocks.size}, SwapPinned{swap});
  }
  const ReleasedInterpreter released;
  for (int64_t item = 0; !is_pinned && item < caches * swap.blocks.size; ++item) {
    const BlockCopy copy = swap.CopyOf(item);
    CheckCuda(cudaMemcpyAsync(copy.to, copy.from, copy.bytes, cudaMemcpyDefault, stream));
  }
  CheckCuda(cudaStreamSynchronize(stream));
}

#endif

}  // namespace

void SwapBlocks([[maybe_unused]] const Device& device, std::vector<SwappedCache> caches,
                Span<const BlockPair> blocks, bool to_host) {
  const Swap swap{caches.data(), blocks, to_host};
#ifdef __CUDACC__
  if (device.is_gpu()) return SwapOnGpu(device, swap, caches.size());
#endif
  ParallelFor(caches.size() * blocks.size, 2 * caches[0].block_bytes, [&](int64_t item) {
    const BlockCopy copy = swap.CopyOf(item);
    std::memcpy(copy.to, copy.from, copy.bytes);
  });
}

}  // namespace fd
