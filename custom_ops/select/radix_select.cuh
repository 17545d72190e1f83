// The k-th largest entry of a row for any k, digit by digit. It takes three passes.
#pragma once
#ifdef __CUDACC__

#include "select/split_row.cuh"

namespace fd {

struct alignas(16) RadixMemory {
  static constexpr int kDigitBits = 11, kBinsPerThread = (1 << kDigitBits) / kRowThreads;
  Pack<int> bins[kRowThreads];
  static_assert(kBinsPerThread == Pack<int>::kSize);
  int digit, rank;
};

// Gives 0 if fewer than `k` entries are positive.
FD_DEVICE float KthLargestPositive(const SplitRow<float>& row, int k, RadixMemory& memory) {
  constexpr int kBins = 1 << RadixMemory::kDigitBits;
  const Cluster cluster = row.cluster;
  int* const bins = memory.bins[0].at;
  uint32_t prefix = 0;  // Positive floats order as their bits do.
#pragma unroll 1
  for (int shift = 22; shift >= 0; shift -= RadixMemory::kDigitBits) {
    memory.bins[threadIdx.x] = {};
    __syncthreads();
    row.StreamPacks<4>([&](const Pack<float>& pack, int) {
      FD_UNROLL
      for (const float value : pack.at) {
        const uint32_t digits = __float_as_uint(value) >> shift;
        // Larger digits get lower bins, so that a scan counts from the top.
        if (value > 0 && digits / kBins == prefix) atomicAdd(&bins[kBins - 1 - digits % kBins], 1);
      }
    });
    cluster.Sync();
    Pack<int> own = {};
    for (int block = 0; block < cluster.size; ++block) {
      const Pack<int> theirs = cluster.In(block, memory.bins[threadIdx.x]);
      FD_UNROLL
      for (int j = 0; j < Pack<int>::kSize; ++j) own.at[j] += theirs.at[j];
    }
    const Prefix<int> counted = BlockTeam<kRowThreads>{}.Scan(own.at[0] + own.at[1] + own.at[2] + own.at[3]);
    int rank = k - counted.before;
    FD_UNROLL
    for (int j = 0; j < Pack<int>::kSize; ++j) {
      if (0 < rank && rank <= own.at[j]) {
        memory.digit = kBins - 1 - (threadIdx.x * Pack<int>::kSize + j);
        memory.rank = rank;
      }
      rank -= own.at[j];
    }
    cluster.Sync();
    if (counted.total < k) return 0;
    prefix = prefix * kBins + memory.digit;
    k = memory.rank;
  }
  return __uint_as_float(prefix);
}

}  // namespace fd

#endif
