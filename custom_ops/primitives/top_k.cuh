// The largest entries of a row, on the GPU, in one pass over memory.
//
// The pass keeps only each thread's best pack and a bound on its other packs, so its cost does not depend
// on the values. The k-th best of those packs is then a floor that at least k entries reach and few
// others do, and only threads that reach it look at their packs again.
#pragma once
#ifdef __CUDACC__

#include <cub/block/block_merge_sort.cuh>

#include "primitives/split_row.cuh"
#include "runtime/collectives.h"

namespace fd {

constexpr int kKeyCapacity = 1024;

struct alignas(16) SelectionMemory {
  using Sorter = cub::BlockMergeSort<Key, kRowThreads, kKeyCapacity / kRowThreads>;
  Key sorted[kKeyCapacity];
  union {
    Key unsorted[kKeyCapacity];
    Sorter::TempStorage sorter;
  };
  Key warp_floors[kRowWarps];
  // Read by the other blocks of the cluster.
  Key group_best[kRowThreads];
  Key found[kKeyCapacity];
  int found_count;
};

struct Selection {
  int count;
  Key floor;
};

// What one thread remembers of its packs: the first best one, and the largest entry in the others.
template <typename Row>
struct PackSummary {
  typename Row::Stored best_pack = {};
  int best_index = 0;
  Order best = 0, second = 0;
};

// Summarises the entries whose keys are below `ceiling`.
template <typename Row>
FD_DEVICE PackSummary<Row> SummarizeBelow(const Row& row, Key ceiling) {
  PackSummary<Row> summary;
  row.ForEachPack([&](const typename Row::Stored& pack, int index) {
    const auto values = row.ValuesOf(pack, index);
    Order order = 0;
    FD_UNROLL
    for (int j = 0; j < Row::kPackSize; ++j) {
      const Key key = KeyAt(values, index, j);
      if (key < ceiling && row.Holds(PositionIn(key))) order = max(order, OrderIn(key));
    }
    summary.second = max(summary.second, min(order, summary.best));
    if (order > summary.best) summary = {pack, index, order, summary.second};
  });
  return summary;
}

// Summarises the entries above `lowest`, and shows each pack to `visit`. This loop limits the kernel's
// speed, so it compares floats, which is cheaper than making keys.
template <int kInFlight, Code kCode = Code::kFast, typename Row, typename Visit>
FD_DEVICE PackSummary<Row> SummarizeAbove(const Row& row, float lowest, const Visit& visit) {
  PackSummary<Row> summary;
  float best = lowest, second = lowest;
  row.template StreamPacks<kInFlight, kCode>([&](const typename Row::Stored& pack, int index) {
    const float largest = row.LargestOf(pack, index);
    const bool better = largest > best;
    second = fmaxf(second, better ? best : largest);
    if (better) {
      best = largest;
      summary.best_pack = pack;
      summary.best_index = index;
    }
    visit(pack, index);
  });
  summary.best = best > lowest ? OrderOf(best) : 0;
  summary.second = best > lowest ? OrderOf(second) : 0;
  return summary;
}

template <typename Row>
FD_DEVICE PackSummary<Row> SummarizeAbove(const Row& row, float lowest) {
  return SummarizeAbove<Row::kMostInFlight>(row, lowest, [](const typename Row::Stored&, int) {});
}

// Summarises all entries, NaN and -inf included.
template <typename Row>
FD_DEVICE PackSummary<Row> Summarize(const Row& row) {
  const PackSummary<Row> summary = SummarizeAbove(row, -INFINITY);
  return summary.best ? summary : SummarizeBelow(row, kNoCeiling);
}

// The steps below are short, so what counts is how many instructions the multiprocessor must issue.
// Warps that a step does not need go straight to the next barrier.
namespace detail {

FD_DEVICE int CountLarger(const Key* keys, int pair, Key key) {
  const ulonglong2 both = reinterpret_cast<const ulonglong2*>(keys)[pair];
  return (both.x > key) + (both.y > key);
}

// Sorts a short list by counting the larger keys for each key. That takes one step, and a merge sort nine.
FD_DEVICE void RankSort(SelectionMemory& memory, int count) {
  const int lane_bits = count <= kRowThreads / 16 ? 4 : count <= kRowThreads / 4 ? 2 : 1;
  const int lanes = 1 << lane_bits, i = threadIdx.x >> lane_bits, lane = threadIdx.x & (lanes - 1);
  if ((threadIdx.x / kWarp * kWarp) >> lane_bits >= count) return;
  const Key key = memory.unsorted[min(i, count - 1)];
  int larger = 0;
#pragma unroll 4
  for (int pair = lane; 2 * pair < count; pair += lanes) larger += CountLarger(memory.unsorted, pair, key);
  for (int step = 1; step < lanes; step *= 2) larger += __shfl_xor_sync(kAllLanes, larger, step);
  if (i < count && lane == 0) memory.sorted[larger] = key;
}

static __device__ __noinline__ void MergeSort(SelectionMemory& memory, int count) {
  constexpr int kPerThread = kKeyCapacity / kRowThreads;
  Key keys[kPerThread];
  FD_UNROLL
  for (int j = 0; j < kPerThread; ++j) {
    const int i = threadIdx.x * kPerThread + j;
    keys[j] = i < count ? memory.unsorted[i] : 0;
  }
  __syncthreads();
  SelectionMemory::Sorter(memory.sorter).Sort(keys, [](Key a, Key b) { return a > b; });
  FD_UNROLL
  for (int j = 0; j < kPerThread; ++j) memory.sorted[threadIdx.x * kPerThread + j] = keys[j];
}

// Returns a key that at least `k` of the threads' keys reach. The cluster's threads are merged into 2k groups
// or more, and each warp finds the floor of its share of k among 32 of those. Neighbouring threads go to
// different groups and warps, which keeps the floor tight on sorted rows.
FD_DEVICE Key FloorFrom(Key own, int k, Cluster cluster, SelectionMemory& memory) {
  const int warp_bits = 32 - __clz((k - 1) / (kWarp / 2)), warps = 1 << warp_bits, groups = warps * kWarp;
  const int lane = threadIdx.x % kWarp, warp = threadIdx.x / kWarp;
  memory.sorted[threadIdx.x] = own;
  __syncthreads();
  Key best = 0;
  if (warp < warps) {
#pragma unroll 4
    for (int thread = lane * warps + warp; thread < kRowThreads; thread += groups) {
      best = max(best, memory.sorted[thread]);
    }
    memory.group_best[threadIdx.x] = best;
  }
  if (cluster.size > 1) cluster.Sync();
  if (warp < warps) {
    if (cluster.size > 1) {
      FD_UNROLL
      for (int block = 0; block < kMaxCluster; ++block) {
        best = max(best, cluster.In(min(block, cluster.size - 1), memory.group_best[threadIdx.x]));
      }
    }
    memory.unsorted[threadIdx.x] = best;
    __syncwarp();
    int larger[4] = {};  // Four sums shorten the dependency chain.
    FD_UNROLL
    for (int pair = 0; pair < kWarp / 2; ++pair)
      larger[pair % 4] += CountLarger(memory.unsorted + warp * kWarp, pair, best);
    if (larger[0] + larger[1] + larger[2] + larger[3] == (k - 1) >> warp_bits)
      memory.warp_floors[warp] = best;
  }
  __syncthreads();
  Key floor = memory.warp_floors[0];
#pragma unroll 1
  for (int other = 1; other < warps; ++other) floor = min(floor, memory.warp_floors[other]);
  return floor;
}

// Appends this block's keys in [floor, ceiling) to `found`. The count goes on past the capacity.
template <typename Row>
FD_DEVICE void Find(const Row& row, const PackSummary<Row>& summary, Key floor, Key ceiling,
                    SelectionMemory& memory) {
  constexpr int kSize = Row::kPackSize;
  const auto append = [&](const typename Row::Stored& pack, int index) {
    const auto values = row.ValuesOf(pack, index);
    // A comparison of floats rules out most entries before a key is made. NaN passes it.
    const float lowest = ValueIn(floor);
    unsigned passing = 0;
    FD_UNROLL
    for (int j = 0; j < kSize; ++j) passing |= unsigned{!(values.at[j] < lowest)} << j;
    for (; passing != 0; passing &= passing - 1) {
      const Key key = KeyAt(values, index, __ffs(passing) - 1);
      if (key < floor || key >= ceiling || !row.Holds(PositionIn(key))) continue;
      if (const int i = atomicAdd(&memory.found_count, 1); i < kKeyCapacity) memory.found[i] = key;
    }
  };
  // A pack that ties with the best one lies later in the row. Using that saves tied rows a second read.
  const int earliest_second = summary.second == summary.best ? summary.best_index + kRowThreads : 0;
  const bool several = MakeKey(summary.second, earliest_second * kSize) >= floor;
  if (!several && MakeKey(summary.best, summary.best_index * kSize) >= floor) {
    append(summary.best_pack, summary.best_index);
  }
  row.RevisitTogether(several, append);
}

// Every block gathers and sorts the cluster's found keys, up to the capacity. Returns how many were found.
FD_DEVICE int MergeFound(Cluster cluster, SelectionMemory& memory) {
  __shared__ int total;
  const int lane = threadIdx.x % kWarp, block = threadIdx.x / kWarp;
  cluster.Sync();
  if (block < cluster.size) {
    const int found = lane < cluster.size ? cluster.In(lane, memory.found_count) : 0;
    const Key first = cluster.In(block, memory.found[lane]);
    const int start = __reduce_add_sync(kAllLanes, lane < block ? found : 0);
    const int end = start + __shfl_sync(kAllLanes, found, block), fitting = min(end, kKeyCapacity) - start;
    if (lane < fitting) memory.unsorted[start + lane] = first;
#pragma unroll 1
    for (int i = lane + kWarp; i < fitting; i += kWarp) {
      memory.unsorted[start + i] = cluster.In(block, memory.found[i]);
    }
    if (block == cluster.size - 1 && lane == 0) {
      total = end;
      if (end < kKeyCapacity) memory.unsorted[end] = 0;  // CountLarger reads pairs.
    }
  }
  __syncthreads();
  cluster.DoneReading();

  const int count = total;
  if (count > kMaxSelected) {
    MergeSort(memory, min(count, kKeyCapacity));
  } else {
    RankSort(memory, count);
  }
  cluster.AwaitReaders();
  __syncthreads();
  return count;
}

// Sorts the keys in [floor, ceiling), where `adjust` turns a key that `k` entries reach into the floor.
template <typename Row, typename Adjust, typename Midway>
FD_DEVICE Selection Select(const Row& row, const PackSummary<Row>& summary, int k, Key ceiling,
                           SelectionMemory& memory, const Adjust& adjust, const Midway& midway) {
  // The pack's last position makes this a lower bound. A thread without entries needs a distinct key too.
  const Key own =
      summary.best ? MakeKey(summary.best, (summary.best_index + 1) * Row::kPackSize - 1) : Key{threadIdx.x};
  if (threadIdx.x == 0) memory.found_count = 0;
  Key floor = adjust(FloorFrom(own, k, row.cluster, memory));
  midway();
  while (true) {
    Find(row, summary, floor, ceiling, memory);
    const int count = MergeFound(row.cluster, memory);
    if (count <= kKeyCapacity) return {count, floor};
    // Too many keys reached the floor. Try again with a higher one, taken from those that fitted.
    floor = adjust(memory.sorted[k - 1]);
    if (threadIdx.x == 0) memory.found_count = 0;
    __syncthreads();
  }
}

}  // namespace detail

// Leaves the largest `k` keys in [lowest, ceiling), or all if there are fewer, at the start of every block's
// `memory.sorted`, and returns their number. `k` is from 1 to kMaxSelected. It calls `midway()` between two
// barriers of the cluster.
template <typename Row, typename Midway>
FD_DEVICE int SelectLargest(const Row& row, const PackSummary<Row>& summary, int k, Key lowest, Key ceiling,
                            SelectionMemory& memory, const Midway& midway) {
  const auto not_below = [&](Key key) { return max(key, lowest); };
  return min(k, detail::Select(row, summary, k, ceiling, memory, not_below, midway).count);
}

template <typename Row>
FD_DEVICE int SelectLargest(const Row& row, const PackSummary<Row>& summary, int k, Key lowest, Key ceiling,
                            SelectionMemory& memory) {
  return SelectLargest(row, summary, k, lowest, ceiling, memory, [] {});
}

// Every entry above `bound`, which is not negative, is among the first `count` of `memory.sorted`.
struct EntriesAbove {
  int count;
  float bound;
};

// Selects positive entries without splitting ties. If fewer than `k` are found, the k-th largest entry
// equals the bound, or the bound is 0. `k` is from 1 to kMaxSelected - 1.
FD_DEVICE EntriesAbove SelectAbove(const SplitRow<float>& row, const PackSummary<SplitRow<float>>& summary,
                                   int k, SelectionMemory& memory) {
  const auto next_order = [](Key key) { return Key{max(OrderIn(key), kZeroOrder) + 1} << 32; };
  const Selection selection = detail::Select(row, summary, k + 1, kNoCeiling, memory, next_order, [] {});
  return {selection.count, ValueOf(OrderIn(selection.floor) - 1)};
}

}  // namespace fd

#endif
