// Radix select: finds where a row's largest entries reach a given count or weight, one digit a pass. The
// value takes up to three passes, and splitting a tie by position up to three more.
#pragma once
#ifdef __CUDACC__

#include "primitives/split_row.cuh"
#include "runtime/collectives.h"

namespace fd {

constexpr int kDigitBits = 11;

template <typename Sum>
struct RadixMemory {
  static constexpr int kBinsPerThread = (1 << kDigitBits) / kRowThreads;
  Pack<Sum, kBinsPerThread> bins[kRowThreads];
  int bin;
  Sum missing, in_bin;
};

enum class Ties : bool { kTogether, kByPosition };

namespace detail {

FD_DEVICE void AddToBin(uint32_t& bin, uint32_t count) { atomicAdd(&bin, count); }

// A 64-bit atomic in shared memory is a retry loop, which is very slow when a row's entries share a bin.
FD_DEVICE void AddToBin(uint64_t& bin, uint64_t weight) {
  uint32_t* const words = reinterpret_cast<uint32_t*>(&bin);
  const uint32_t high = (weight + atomicAdd(words, static_cast<uint32_t>(weight))) >> 32;
  if (high != 0) atomicAdd(words + 1, high);
}

}  // namespace detail

// Takes the keys above `bound`, largest first, until their `weigh(value)` sum to `target`. Returns a key just
// below those taken, or `bound` if the sum falls short. `target` must be positive, and `bound` exclude NaN.
template <typename Row, typename Sum, typename Weigh>
FD_DEVICE Key BoundReaching(const Row& row, Key bound, Sum target, const Weigh& weigh, Ties ties,
                            RadixMemory<Sum>& memory) {
  constexpr int kPerThread = RadixMemory<Sum>::kBinsPerThread;
  constexpr bool kCounts = std::is_same_v<Sum, uint32_t>;
  const Cluster cluster = row.cluster;
  Key low = 0, high = kNoCeiling;  // The last of those keys is in this range.
#pragma unroll 1
  for (int bits = 64; bits > 0;) {
    const int shift = max(bits - kDigitBits, bits > 32 ? 32 : 0);
    const Key least = max(low, bound + 1);
    const float lowest = ValueIn(least), highest = ValueIn(high);
    memory.bins[threadIdx.x] = {};
    __syncthreads();
    row.template StreamPacks<kHeavyPassLoads, Code::kSmall>([&](const typename Row::Stored& pack, int index) {
      const auto values = row.ValuesOf(pack, index);
      unsigned passing = 0;
      FD_UNROLL
      for (int j = 0; j < Row::kPackSize; ++j) {
        passing |= unsigned{values.at[j] >= lowest && !(values.at[j] > highest)} << j;
      }
      for (; passing != 0; passing &= passing - 1) {
        const Key key = KeyAt(values, index, __ffs(passing) - 1);
        // Larger keys get lower bins, so that a scan counts from the top.
        if (least <= key && key <= high) {
          detail::AddToBin(reinterpret_cast<Sum*>(memory.bins)[(high - key) >> shift], weigh(ValueIn(key)));
        }
      }
    });
    cluster.Sync();
    Pack<Sum, kPerThread> own = {};
    Sum own_total = 0;
    for (int block = 0; block < cluster.size; ++block) {
      const auto theirs = cluster.In(block, memory.bins[threadIdx.x]);
      FD_UNROLL
      for (int j = 0; j < kPerThread; ++j) {
        own.at[j] += theirs.at[j];
        own_total += theirs.at[j];
      }
    }
    Prefix<Sum> summed = BlockTeam<kRowThreads>{}.Scan(own_total);
    FD_UNROLL
    for (int j = 0; j < kPerThread; ++j) {
      if (summed.before < target && target <= summed.before + own.at[j]) {
        memory.bin = threadIdx.x * kPerThread + j;
        memory.missing = target - summed.before;
        memory.in_bin = own.at[j];
      }
      summed.before += own.at[j];
    }
    cluster.Sync();
    if (summed.total < target) return bound;
    high -= Key(memory.bin) << shift;
    low = high >> shift << shift;
    target = memory.missing;
    if ((kCounts && target == memory.in_bin) || (shift == 32 && ties == Ties::kTogether)) break;
    // All positions share their leading bits, which need no pass.
    bits = shift == 32 ? 32 - __clz(row.end_position()) : shift;
  }
  return max(low, bound + 1) - 1;
}

// Returns a key just below the `k` largest of those above `bound`.
template <typename Row>
FD_DEVICE Key BoundOfLargest(const Row& row, Key bound, uint32_t k, Ties ties,
                             RadixMemory<uint32_t>& memory) {
  return BoundReaching(row, bound, k, [](float) { return 1u; }, ties, memory);
}

}  // namespace fd

#endif
