// Radix select for a row that fits a cluster's registers. With 9-bit digits and one cluster barrier a pass,
// it is about twice as fast as radix_select.cuh.
#pragma once
#ifdef __CUDACC__

#include "primitives/cluster.cuh"
#include "primitives/order.h"
#include "runtime/collectives.h"

namespace fd {

constexpr int kEntriesPerThread = 8, kEntriesPerBlock = kRowThreads * kEntriesPerThread;

// The index of the thread's first entry. Its others follow in steps of a warp.
FD_DEVICE int FirstInRegisters(Cluster cluster) {
  return cluster.rank() * kEntriesPerBlock + threadIdx.x / kWarp * (kWarp * kEntriesPerThread) +
         threadIdx.x % kWarp;
}

// Returns a bit for each of the thread's entries that is among the row's `count` largest. The lower index
// wins a tie. An order of 0 stands for no entry, and the row has at least `count` others, which is 1 or more.
// The caller must call `cluster.AwaitReaders()` before it exits.
FD_DEVICE uint32_t RegisterTopK(Cluster cluster, const Order (&orders)[kEntriesPerThread], int count) {
  constexpr int kBits = 9, kPasses = 4;
  static_assert(1 << kBits == kRowThreads);
  struct Bin {
    int index, missing, entries, in_earlier_blocks;
  };
  __shared__ int bins[kPasses][kRowThreads];
  __shared__ Bin found;
  const BlockTeam<kRowThreads> team;
  FD_UNROLL
  for (int pass = 0; pass < kPasses; ++pass) bins[pass][threadIdx.x] = 0;
  team.Sync();

  Order high = ~Order{0};  // The last entry that is taken is less than 2^shift below this.
  Bin last{0, count, -1};
  int shift = 32;
#pragma unroll 1
  for (int pass = 0; pass < kPasses && last.missing != last.entries; ++pass) {
    const uint32_t used = 1 << min(shift, kBits);
    shift = max(shift - kBits, 0);
    FD_UNROLL
    for (int own = 0; own < kEntriesPerThread; ++own) {
      const uint32_t bin = (high - orders[own]) >> shift;
      if (bin < used) atomicAdd(&bins[pass][bin], 1);
    }
    cluster.Sync();
    Bin own{static_cast<int>(threadIdx.x)};
    FD_UNROLL
    for (int block = 0; block < kMaxCluster; ++block) {
      const int theirs = cluster.In(min(block, cluster.size - 1), bins[pass][threadIdx.x]);
      own.entries += block < cluster.size ? theirs : 0;
      own.in_earlier_blocks += block < cluster.rank() ? theirs : 0;
    }
    own.missing = last.missing - team.Scan(own.entries).before;
    if (0 < own.missing && own.missing <= own.entries) found = own;
    team.Sync();
    last = found;
    high -= static_cast<Order>(last.index) << shift;
  }
  cluster.DoneReading();

  const Order low = high >> shift << shift;
  uint32_t taken = 0, tied = 0;
  FD_UNROLL
  for (int own = 0; own < kEntriesPerThread; ++own) {
    taken |= uint32_t{orders[own] >= low} << own;
    tied |= uint32_t{orders[own] == low} << own;
  }
  if (last.missing == last.entries) return taken;

  int left =
      last.missing - last.in_earlier_blocks - __shfl_sync(kAllLanes, team.Scan(__popc(tied)).before, 0);
  FD_UNROLL
  for (int own = 0; own < kEntriesPerThread; ++own) {
    const unsigned lanes = __ballot_sync(kAllLanes, tied >> own & 1);
    if (__popc(lanes & ((1u << threadIdx.x % kWarp) - 1)) < left) tied &= ~(1u << own);
    left -= __popc(lanes);
  }
  return taken & ~tied;
}

}  // namespace fd

#endif
