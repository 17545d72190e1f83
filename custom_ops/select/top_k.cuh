// The largest entries of a row, on the GPU, in one pass over memory.
//
// The pass keeps only each thread's best pack and a bound on its other packs, so its cost does not depend
// on the values. The k-th best of those packs is then a floor that at least k entries reach and few
// others do, and only threads that reach it look at their packs again.
#pragma once
#ifdef __CUDACC__

#include <cub/block/block_merge_sort.cuh>

#include "runtime/team.h"
#include "select/split_row.cuh"

namespace fd {

constexpr int kMaxSelected = 256;
constexpr int kKeyCapacity = 1024;

struct SelectionMemory {
  using Sorter = cub::BlockMergeSort<Key, kRowThreads, kKeyCapacity / kRowThreads>;
  Key sorted[kKeyCapacity];
  union {
    Key unsorted[kKeyCapacity];
    Sorter::TempStorage sorter;
  };
  // Read by the other blocks of the cluster.
  Key group_best[kRowThreads];
  Key found[kKeyCapacity];
  int found_count;
};

// What one thread remembers of its packs.
struct PackSummary {
  Order best = 0, second = 0;
  int best_index = 0;

  FD_DEVICE void Add(Order order, int index) {
    second = max(second, min(order, best));
    if (order > best) best_index = index;
    best = max(best, order);
  }
};

template <typename T>
FD_DEVICE Key KeyAt(const Pack<T>& pack, int index, int element) {
  return MakeKey(OrderOf(pack.at[element]), index * Pack<T>::kSize + element);
}

// Summarises the entries whose keys are below `ceiling`.
template <typename T>
FD_DEVICE PackSummary Summarize(const SplitRow<T>& row, Key ceiling = kNoCeiling) {
  PackSummary summary;
  if (ceiling == kNoCeiling) {
    row.ForEachPack([&](const Pack<T>& pack, int index) { summary.Add(OrderOf(Largest(pack)), index); });
    return summary;
  }
  row.template ForEachPack<2>([&](const Pack<T>& pack, int index) {
    Order best = 0;
    FD_UNROLL
    for (int j = 0; j < Pack<T>::kSize; ++j) {
      const Key key = KeyAt(pack, index, j);
      if (key < ceiling && row.Holds(PositionIn(key))) best = max(best, OrderIn(key));
    }
    summary.Add(best, index);
  });
  return summary;
}

namespace detail {

// Combines over runs of `lanes` neighbouring threads.
template <typename T, typename Combine>
FD_DEVICE T AcrossLanes(T value, int lanes, const Combine& combine) {
  for (int step = 1; step < lanes; step *= 2) value = combine(value, __shfl_xor_sync(kAllLanes, value, step));
  return value;
}

FD_DEVICE int Log2Ceil(int value) { return 32 - __clz(value - 1); }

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

// Moves `count` distinct keys from `unsorted` to `sorted`, largest first.
FD_DEVICE void SortKeys(SelectionMemory& memory, int count) {
  __syncthreads();
  if (count > kMaxSelected) {
    MergeSort(memory, count);
  } else {
    // For a short list, counting each key's betters takes one step where a merge sort takes nine.
    const int lane_bits = Log2Ceil(kRowThreads) - Log2Ceil(max(count, kWarp)), lanes = 1 << lane_bits;
    const int i = threadIdx.x >> lane_bits, lane = threadIdx.x & (lanes - 1);
    const Key key = i < count ? memory.unsorted[i] : 0;
    int betters = 0;
    if (i < count) {
#pragma unroll 4
      for (int j = lane; j < count; j += lanes) betters += memory.unsorted[j] > key;
    }
    betters = AcrossLanes(betters, lanes, Plus{});
    if (i < count && lane == 0) memory.sorted[betters] = key;
  }
  __syncthreads();
}

// A key that at least `k` of the threads' keys reach. Threads are merged into about 2k groups first.
// Neighbours go to different groups, which keeps the floor tight on sorted rows.
FD_DEVICE Key FloorFrom(Key own, int k, Cluster cluster, SelectionMemory& memory) {
  const auto larger = [](Key a, Key b) { return max(a, b); };
  const int group_bits = Log2Ceil(max(2 * k, kWarp)), lane_bits = Log2Ceil(kRowThreads) - group_bits;
  const int lanes = 1 << lane_bits, group = threadIdx.x >> lane_bits, lane = threadIdx.x & (lanes - 1);
  memory.sorted[threadIdx.x] = own;
  __syncthreads();
  Key best = AcrossLanes(memory.sorted[group + (lane << group_bits)], lanes, larger);
  if (cluster.size > 1) {
    if (lane == 0) memory.group_best[group] = best;
    cluster.Sync();
#pragma unroll 4
    for (int block = lane; block < cluster.size; block += lanes) {
      best = max(best, cluster.In(block, memory.group_best[group]));
    }
    best = AcrossLanes(best, lanes, larger);
  }
  if (lane == 0) memory.unsorted[group] = best;
  SortKeys(memory, 1 << group_bits);
  return memory.sorted[k - 1];
}

// Appends this block's keys in [floor, ceiling) to `found`. The count goes on past the capacity.
template <typename T>
FD_DEVICE void Find(const SplitRow<T>& row, PackSummary summary, Key floor, Key ceiling,
                    SelectionMemory& memory) {
  constexpr int kSize = Pack<T>::kSize;
  const auto append = [&](const Pack<T>& pack, int index) {
    if (OrderOf(Largest(pack)) < OrderIn(floor)) return;
    FD_UNROLL
    for (int j = 0; j < kSize; ++j) {
      const Key key = KeyAt(pack, index, j);
      if (key < floor || key >= ceiling || !row.Holds(PositionIn(key))) continue;
      if (const int i = atomicAdd(&memory.found_count, 1); i < kKeyCapacity) memory.found[i] = key;
    }
  };
  // A pack that ties with the best one comes after it, which spares flat rows a second look.
  const int earliest_second = summary.second == summary.best ? summary.best_index + row.threads : 0;
  const bool several = MakeKey(summary.second, earliest_second * kSize) >= floor;
  if (!several && MakeKey(summary.best, summary.best_index * kSize) >= floor) {
    append(row.Load(summary.best_index), summary.best_index);
  }
  row.RevisitTogether(several, append);
}

// Sorts what the cluster has found, as much as fits, in every block. Returns how many were found.
FD_DEVICE int MergeFound(Cluster cluster, SelectionMemory& memory) {
  static_assert(kRowWarps >= kMaxCluster, "a warp fetches one block's keys");
  const int lane = threadIdx.x % kWarp, block = threadIdx.x / kWarp;
  cluster.Sync();
  const int found = lane < cluster.size ? cluster.In(lane, memory.found_count) : 0;
  const Prefix<int> prefix = WarpTeam{}.Scan(found);
  const int start = __shfl_sync(kAllLanes, prefix.before, block);
  const int count = min(__shfl_sync(kAllLanes, found, block), kKeyCapacity - start);
  for (int i = lane; i < count; i += kWarp) memory.unsorted[start + i] = cluster.In(block, memory.found[i]);
  cluster.DoneReading();
  SortKeys(memory, min(prefix.total, kKeyCapacity));
  cluster.AwaitReaders();
  return prefix.total;
}

}  // namespace detail

// Leaves the keys below `ceiling` in every block's `memory.sorted`, largest first, and returns their
// number: at least `k`, if the row has as many. `k` is at most kMaxSelected.
template <typename T>
FD_DEVICE int SelectLargest(const SplitRow<T>& row, PackSummary summary, int k, Key ceiling,
                            SelectionMemory& memory) {
  // The pack's last position makes this a lower bound. A thread without entries needs a distinct key too.
  const Key own = summary.best ? MakeKey(summary.best, (summary.best_index + 1) * Pack<T>::kSize - 1)
                               : Key{threadIdx.x};
  if (threadIdx.x == 0) memory.found_count = 0;
  Key floor = max(detail::FloorFrom(own, k, row.cluster, memory), kLowestKey);
  while (true) {
    detail::Find(row, summary, floor, ceiling, memory);
    const int count = detail::MergeFound(row.cluster, memory);
    if (count <= kKeyCapacity) return count;
    // The large entries crowd into a few groups. Those that fitted give a higher floor.
    floor = memory.sorted[k - 1];
    if (threadIdx.x == 0) memory.found_count = 0;
    __syncthreads();
  }
}

}  // namespace fd

#endif
