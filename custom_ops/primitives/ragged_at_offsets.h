// A loop over a ragged batch whose caller says where each slot starts. Slots may leave gaps, or overlap.
#pragma once

#include "primitives/tuning.h"
#include "runtime/for_each.h"

namespace fd {

#ifdef __CUDACC__
namespace detail {

// Each block finds the owners of one window of positions.
template <typename Layout>
struct OffsetsWindow {
  static constexpr int kThreads = kRaggedThreads, kBlocksPerSm = 1;
  Layout layout;
  int64_t slots, positions;

  FD_DEVICE void Run() const {
    __shared__ int owners[kThreads];
    const int64_t begin = int64_t{blockIdx.x} * kThreads, position = begin + threadIdx.x;
    owners[threadIdx.x] = -1;
    __syncthreads();
    for (int64_t first = 0; first < slots; first += kThreads) {
      const int slot = first + threadIdx.x;
      int low = 0, high = 0;
      if (slot < slots) {
        const int64_t start = layout.Start(slot), length = layout.Length(slot);
        low = Clamp(start - begin, 0, kThreads);
        high = Clamp(start + length - begin, 0, kThreads);
        if (blockIdx.x == 0) layout.OnSlot(slot, start, length);
      }
      // A thread claims a short run alone, and its warp helps with a long one.
      const bool is_long = high - low > kMostSoloPositions;
      for (int i = low; i < high && !is_long; ++i) atomicMax(owners + i, slot);
      for (unsigned lanes = __ballot_sync(kAllLanes, is_long); lanes; lanes &= lanes - 1) {
        const auto theirs = [&](int value) { return __shfl_sync(kAllLanes, value, __ffs(lanes) - 1); };
        const int from = theirs(low), to = theirs(high), owner = theirs(slot);
        for (int i = from + threadIdx.x % kWarp; i < to; i += kWarp) atomicMax(owners + i, owner);
      }
    }
    if (position == 0) layout.OnTotal(layout.Start(slots));
    __syncthreads();
    if (position >= positions) return;
    const int owner = owners[threadIdx.x];
    if (owner < 0) return layout.OnUnowned(position);
    layout.OnPosition(position, owner, position - layout.Start(owner));
  }
};

}  // namespace detail
#endif

// Like ForEachRagged, for a Layout that also has `int64_t Start(slot)`. The total is `Start(slots)`.
// A position that several slots cover goes to the last of them.
template <typename Layout>
void ForEachRaggedAtOffsets(const Device& device, int64_t slots, int64_t positions, const Layout& layout) {
#ifdef __CUDACC__
  if (device.is_gpu()) {
    using Window = detail::OffsetsWindow<Layout>;
    return Launch(device, {Max(CeilDiv(positions, Window::kThreads), 1)}, Window{layout, slots, positions});
  }
#endif
  for (int64_t position = 0; position < positions; ++position) layout.OnUnowned(position);
  for (int64_t slot = 0; slot < slots; ++slot) {
    const int64_t start = layout.Start(slot), length = layout.Length(slot);
    layout.OnSlot(slot, start, length);
    for (int64_t position = Max(start, 0); position < Min(start + length, positions); ++position) {
      layout.OnPosition(position, slot, position - start);
    }
  }
  layout.OnTotal(layout.Start(slots));
}

}  // namespace fd
