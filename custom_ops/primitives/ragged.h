// A loop over a ragged batch, in which each slot owns the next `Length(slot)` positions.
#pragma once

#include "primitives/tuning.h"
#include "runtime/collectives.h"
#include "runtime/for_each.h"

namespace fd {

#ifdef __CUDACC__
namespace detail {

// Each block scans the lengths for itself and fills one window of positions, so one launch is enough
// and a long slot is shared among blocks.
template <typename Layout>
struct RaggedWindow {
  static constexpr int kThreads = kRaggedThreads, kBlocksPerSm = 1;
  Layout layout;
  int64_t slots, positions, window;

  FD_DEVICE void Run() const {
    __shared__ int64_t starts[kThreads];
    const BlockTeam<kThreads> team;
    const int64_t begin = blockIdx.x * window, end = Min(begin + window, positions);
    const bool reports_slots = blockIdx.x == 0;
    int64_t covered = 0;
    for (int64_t first = 0; first < slots && (reports_slots || covered < end); first += kThreads) {
      const int64_t slot = first + team.rank();
      const int64_t length = slot < slots ? layout.Length(slot) : 0;
      const Prefix<int64_t> prefix = team.Scan(length);
      const int64_t start = covered + prefix.before;
      if (reports_slots && slot < slots) layout.OnSlot(slot, start, length);
      starts[team.rank()] = start;
      team.Sync();
      const int64_t stop = Min(end, covered + prefix.total);
      for (int64_t position = Max(begin, covered) + team.rank(); position < stop; position += kThreads) {
        int owner = 0;
        FD_UNROLL
        for (int step = kThreads / 2; step > 0; step /= 2) {
          if (starts[owner + step] <= position) owner += step;
        }
        layout.OnPosition(position, first + owner, position - starts[owner]);
      }
      covered += prefix.total;
    }
    for (int64_t position = Max(begin, covered) + team.rank(); position < end; position += kThreads) {
      layout.OnUnowned(position);
    }
    if (reports_slots && team.rank() == 0) layout.OnTotal(covered);
  }
};

}  // namespace detail
#endif

// A Layout has these methods, which are called in any order:
//   int64_t Length(slot)                 not negative
//   OnSlot(slot, start, length)          once for each slot
//   OnPosition(position, slot, index)    for each owned position below `positions`
//   OnUnowned(position)                  for the other positions below `positions`
//   OnTotal(sum of the lengths)          once
template <typename Layout>
void ForEachRagged(const Device& device, int64_t slots, int64_t positions, const Layout& layout) {
#ifdef __CUDACC__
  if (device.is_gpu()) {
    using Window = detail::RaggedWindow<Layout>;
    // Windows grow once the GPU is full, which bounds the repeated scanning.
    const int64_t full_gpu = int64_t{kRaggedBlocksPerSm} * device.traits().multiprocessors * Window::kThreads;
    const int64_t window = Max(CeilDiv(positions, full_gpu), 1) * Window::kThreads;
    return Launch(device, {Max(CeilDiv(positions, window), 1)}, Window{layout, slots, positions, window});
  }
#endif
  int64_t covered = 0;
  for (int64_t slot = 0; slot < slots; ++slot) {
    const int64_t length = layout.Length(slot), fitting = Min(length, positions - covered);
    layout.OnSlot(slot, covered, length);
    for (int64_t index = 0; index < fitting; ++index) layout.OnPosition(covered + index, slot, index);
    covered += length;
  }
  for (int64_t position = covered; position < positions; ++position) layout.OnUnowned(position);
  layout.OnTotal(covered);
}

}  // namespace fd
