#include "primitives/random.h"

#include "runtime/launch.cuh"

namespace fd {

#ifdef __CUDACC__
namespace {

// A graph freezes its kernels' arguments, so what changes between replays has to live on the GPU.
// Ranks that replay the same graphs count alike.
__device__ unsigned long long replays;

struct CountReplay {
  static constexpr int kThreads = 1, kBlocksPerSm = 1;
  uint64_t* replay;
  FD_DEVICE void Run() const { *replay = atomicAdd(&replays, 1) + 1; }
};

}  // namespace
#endif

RandomSource FreshInEachReplay(const Device& device, Seed seed) {
#ifdef __CUDACC__
  if (device.IsCapturing()) {
    uint64_t* replay = device.Scratch<uint64_t>(1).data;
    Launch(device, {1}, CountReplay{replay});
    return {seed, replay};
  }
#endif
  return {seed};
}

}  // namespace fd
