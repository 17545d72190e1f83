// The largest few thousand entries of a row, sorted, in one pass over memory.
//
// As in Floyd and Rivest's selection, an even sample of the row gives a floor that a little more than k
// entries are very likely to reach. The pass only notes which packs do. Those are read again, and a bucket
// sort over the sample's range orders their entries.
#pragma once
#ifdef __CUDACC__

#include "primitives/split_row.cuh"
#include "runtime/collectives.h"

namespace fd {

constexpr int kMaxSorted = 2048;

struct alignas(16) SortMemory {
  static constexpr int kBuckets = kRowThreads, kBucketBits = 9, kLargestBucket = 256;
  static constexpr int kListed = 2 * kMaxSorted, kSorted = kMaxSorted + kLargestBucket;
  static_assert(kBuckets == 1 << kBucketBits);

  // The stages overwrite each other. A block lists pack indices, and turns them into keys. The first block
  // then gets the cluster's keys by bucket, and sorts them.
  union {
    Key listed[kListed];
    struct {
      Key bucketed[kSorted], sorted[kSorted];
    };
    struct {
      Order of_groups[kRowThreads];
      Key unused[kListed - kRowThreads / 2];
      Order sampled[kRowThreads];  // Read by the other blocks.
      Order warp_offers[kRowWarps], warp_largest[kRowWarps], warp_smallest[kRowWarps];
    };
  };
  int sizes[kBuckets];  // Read by the other blocks.
  int cursors[kBuckets];
  int count, needed;
};

namespace detail {

// Larger values get lower buckets, and those outside the range its first or last.
struct Buckets {
  float offset;
  int top, shift;

  // Most floats are tiny, so a range that starts below 0 is moved clear of it.
  FD_DEVICE static Buckets Spanning(float low, float high) {
    const float offset = low < 0 ? -2 * low : 0;
    const int top = __float_as_int(high + offset), span = max(top - __float_as_int(low + offset), 0);
    return {offset, top, max(32 - __clz(span) - SortMemory::kBucketBits, 0)};
  }

  FD_DEVICE int Of(float value) const {
    return min(max(top - __float_as_int(fmaxf(value + offset, 0)), 0) >> shift, SortMemory::kBuckets - 1);
  }
};

struct Estimate {
  float floor;
  Buckets buckets;
};

FD_DEVICE int CountReaching(const Order* orders, int quad, Order order) {
  const uint4 four = reinterpret_cast<const uint4*>(orders)[quad];
  return (four.x >= order) + (four.y >= order) + (four.z >= order) + (four.w >= order);
}

// The largest entry of `loads` packs, spread evenly over the slice. Two lanes share a 32-byte sector.
template <typename Row>
FD_DEVICE Order SampleOf(const Row& row, int loads) {
  constexpr int kMostLoads = kSampledEntries / Row::kPackSize, kPairs = kRowThreads / 2;
  const int lane = threadIdx.x % kWarp, pair = lane / 2 * kRowWarps + threadIdx.x / kWarp;
  const float step = __fdividef(row.slice_end - row.slice_begin, kRowThreads * loads);
  float largest = -INFINITY;
#pragma unroll 1
  for (int first = 0; first < loads; first += kMostLoads) {
    typename Row::Stored packs[kMostLoads] = {};
    int indices[kMostLoads];
    FD_UNROLL
    for (int j = 0; j < kMostLoads; ++j) {
      const int index =
          row.slice_begin + 2 * static_cast<int>(((first + j) * kPairs + pair) * step) + lane % 2;
      indices[j] =
          first + j < loads && step > 0 && index < row.slice_end && row.IsWhole(index) ? index : Row::kNoPack;
      if (indices[j] != Row::kNoPack) packs[j] = row.LoadWhole(index);
    }
    FD_UNROLL
    for (int j = 0; j < kMostLoads; ++j) {
      if (indices[j] != Row::kNoPack) largest = fmaxf(largest, row.LargestOf(packs[j], indices[j]));
    }
  }
  return OrderOf(largest);
}

// The floor is `lowest` or more, and `k` entries are very likely to reach it.
template <typename Row>
FD_DEVICE Estimate EstimateFromSample(const Row& row, int k, float lowest, SortMemory& memory) {
  const Cluster cluster = row.cluster;
  const int lane = threadIdx.x % kWarp, warp = threadIdx.x / kWarp;
  // The threads of one number in all blocks are a group. A binomial share of the groups reach the k-th entry.
  // Half of the capacity is k itself at the most, so the largest k need a closer estimate.
  const int entries = k > kMaxSorted / 2 ? 2 * kSampledEntries : kSampledEntries;
  const int loads = ceilf(__fdividef(entries / Row::kPackSize - 0.5f, cluster.size));
  const float missing = fmaxf(1 - __fdividef(k, row.end_position()), 0);
  const float chance = 1 - __powf(missing, cluster.size * loads * Row::kPackSize),
              expected = kRowThreads * chance;
  const int wanted = expected + kSampleDeviations * __powf(fmaxf(expected * (1 - chance), 0), 0.5f) + 2;

  Order own = memory.sampled[threadIdx.x] = SampleOf(row, loads);
  if (cluster.size > 1) {
    cluster.Sync();
    FD_UNROLL
    for (int block = 0; block < kMaxCluster; ++block)
      own = max(own, cluster.In(min(block, cluster.size - 1), memory.sampled[threadIdx.x]));
  }
  memory.of_groups[threadIdx.x] = own;
  __syncthreads();

  // Each warp offers the floor of its share of the groups. The highest offer that enough groups reach wins.
  int reaching = 0;
  FD_UNROLL
  for (int quad = 0; quad < kWarp / 4; ++quad)
    reaching += CountReaching(memory.of_groups + warp * kWarp, quad, own);
  const Order offer = __reduce_max_sync(kAllLanes, reaching * kRowWarps >= wanted ? own : 0);
  reaching = 0;
  FD_UNROLL
  for (int i = 0; i < kRowWarps / 4; ++i)
    reaching += CountReaching(memory.of_groups, i * kWarp + lane, offer);
  const Order least = OrderOf(lowest);
  const bool is_enough = __reduce_add_sync(kAllLanes, reaching) >= wanted;
  const Order largest = __reduce_max_sync(kAllLanes, own),
              smallest = __reduce_min_sync(kAllLanes, own >= least ? own : ~0u);
  if (lane == 0) {
    memory.warp_offers[warp] = is_enough ? offer : 0;
    memory.warp_largest[warp] = largest;
    memory.warp_smallest[warp] = smallest;
  }
  __syncthreads();
  const Order floor = max(__reduce_max_sync(kAllLanes, memory.warp_offers[lane % kRowWarps]), least);
  const Order high = max(__reduce_max_sync(kAllLanes, memory.warp_largest[lane % kRowWarps]), floor);
  const Order low =
      min(max(__reduce_min_sync(kAllLanes, memory.warp_smallest[lane % kRowWarps]), floor), high);
  return {ValueOf(floor), Buckets::Spanning(ValueOf(low), ValueOf(high))};
}

// Lists the indices of the packs that reach `floor`. The count goes on past the capacity.
template <typename Row, typename Visit>
FD_DEVICE void ListPacks(const Row& row, float floor, SortMemory& memory, const Visit& visit) {
  // A thread notes its packs of one part of the slice in the bits of a word.
  constexpr int kPartPacks = 32 / Row::kMostInFlight * Row::kMostInFlight * kRowThreads;
#pragma unroll 1
  for (int first = row.slice_begin; first < row.slice_end; first += kPartPacks) {
    uint32_t reaching = 0;
    auto part = row.From(first);
    part.slice_end = min(first + kPartPacks, row.slice_end);
    part.template StreamPacks<Row::kMostInFlight>([&](const typename Row::Stored& pack, int index) {
      visit(pack, index);
      if (row.LargestOf(pack, index) >= floor)
        reaching |= 1u << static_cast<uint32_t>(index - first) / kRowThreads;
    });
    int i = reaching != 0 ? atomicAdd(&memory.count, __popc(reaching)) : 0;
#pragma unroll 1
    for (; reaching != 0 && i < SortMemory::kListed; reaching &= reaching - 1)
      memory.listed[i++] = first + (__ffs(reaching) - 1) * kRowThreads + threadIdx.x;
  }
}

// Replaces each of the `packs` listed indices by a key of that pack, appends its others, and counts the
// buckets.
template <typename Row>
FD_DEVICE void ListKeys(const Row& row, int packs, Estimate estimate, SortMemory& memory) {
  for (int i = threadIdx.x + kRowThreads; i < packs; i += kRowThreads) row.Prefetch(memory.listed[i]);
#pragma unroll 1
  for (int own = threadIdx.x; own < packs; own += kRowThreads) {
    const int index = memory.listed[own];
    const auto values = row.ValuesOf(row.Load(index), index);
    unsigned passing = 0;
    FD_UNROLL
    for (int j = 0; j < Row::kPackSize; ++j) passing |= unsigned{values.at[j] >= estimate.floor} << j;
    // Only a kernel that changes the row during the call could leave none.
    if (passing == 0) memory.count = SortMemory::kListed + 1;
#pragma unroll 1
    for (int i = own; passing != 0 && i < SortMemory::kListed;) {
      const int element = __ffs(passing) - 1;
      memory.listed[i] = KeyAt(values, index, element);
      atomicAdd(&memory.sizes[estimate.buckets.Of(values.Pick(element))], 1);
      passing &= passing - 1;
      if (passing != 0) i = atomicAdd(&memory.count, 1);
    }
  }
}

// Sorts the buckets that hold the cluster's first `k` keys into the first block. Returns their size, or -1 if
// a list or one of those buckets is too large.
FD_DEVICE int SortBuckets(Cluster cluster, int k, Buckets buckets, SortMemory& memory) {
  constexpr int kPerThread = SortMemory::kListed / kRowThreads;
  const int count = memory.count;
  Key keys[kPerThread];
  FD_UNROLL
  for (int j = 0; j < kPerThread; ++j) keys[j] = memory.listed[j * kRowThreads + threadIdx.x];
  if (threadIdx.x == 0 && count > SortMemory::kListed) memory.sizes[0] = SortMemory::kListed;
  cluster.Sync();
  int size = memory.sizes[threadIdx.x], in_earlier_blocks = 0;
  if (cluster.size > 1) {
    size = 0;
    FD_UNROLL
    for (int block = 0; block < kMaxCluster; ++block) {
      const int theirs = cluster.In(min(block, cluster.size - 1), memory.sizes[threadIdx.x]);
      size += block < cluster.size ? theirs : 0;
      in_earlier_blocks += block < cluster.rank() ? theirs : 0;
    }
  }
  const Prefix<int> summed = BlockTeam<kRowThreads>{}.Scan(size);
  const int start = summed.before;
  const bool is_needed = start < k;
  memory.cursors[threadIdx.x] = is_needed ? start + in_earlier_blocks : SortMemory::kSorted;
  if (is_needed && (start + size >= k || threadIdx.x == kRowThreads - 1)) memory.needed = start + size;
  const bool fits = !__syncthreads_or(is_needed && size > SortMemory::kLargestBucket);

  Key* const bucketed = &cluster.In(0, memory.bucketed[0]);
  FD_UNROLL
  for (int j = 0; j < kPerThread; ++j) {
    if (!fits || j * kRowThreads + threadIdx.x >= count) break;
    const int i = atomicAdd(&memory.cursors[buckets.Of(ValueIn(keys[j]))], 1);
    if (i < SortMemory::kSorted) bucketed[i] = keys[j];
  }
  cluster.SyncRemoteWrites();
  if (!fits) return -1;
  const int needed = memory.needed;
  if (cluster.rank() != 0) return needed;
  memory.cursors[threadIdx.x] = start;
  memory.sizes[threadIdx.x] = size;
  __syncthreads();

  // Neighbouring threads share a bucket, so their loads are broadcasts.
#pragma unroll 1
  for (int i = threadIdx.x; i < needed; i += kRowThreads) {
    const Key key = memory.bucketed[i];
    const int bucket = buckets.Of(ValueIn(key)), first = memory.cursors[bucket],
              end = first + memory.sizes[bucket];
    int place = first;
#pragma unroll 4
    for (int other = first; other < end; ++other) place += memory.bucketed[other] > key;
    memory.sorted[place] = key;
  }
  __syncthreads();
  return needed;
}

}  // namespace detail

// Leaves the largest entries from `lowest` on in the first block's `memory.sorted`, and gives every block
// their number. They are at least `k` with all ties, unless there are fewer. It gives -1 if the row has too
// many ties, or is unlike its sample. `k` is from 1 to kMaxSorted, and `lowest` is finite. The pass shows all
// packs to `visit`, and what that writes is ordered before later writes of the cluster.
template <typename Row, typename Visit>
FD_DEVICE int SortLargest(const Row& row, int k, float lowest, SortMemory& memory, const Visit& visit) {
  memory.sizes[threadIdx.x] = 0;
  if (threadIdx.x == 0) memory.count = 0;
  const detail::Estimate estimate = detail::EstimateFromSample(row, k, lowest, memory);
  detail::ListPacks(row, estimate.floor, memory, visit);
  __syncthreads();
  const int packs = memory.count;
  __syncthreads();
  if (packs <= SortMemory::kListed) detail::ListKeys(row, packs, estimate, memory);
  __syncthreads();
  const int count = detail::SortBuckets(row.cluster, k, estimate.buckets, memory);
  return count < k && estimate.floor > lowest ? -1 : count;
}

template <typename Row>
FD_DEVICE int SortLargest(const Row& row, int k, float lowest, SortMemory& memory) {
  return SortLargest(row, k, lowest, memory, [](const typename Row::Stored&, int) {});
}

}  // namespace fd

#endif
