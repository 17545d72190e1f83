// A row read as packs, which are aligned 16-byte vectors. Each block of a cluster takes one slice, and its
// threads stride over the slice's packs. Positions count from the aligned address at or before the row, and
// those outside the row read as NaN.
#pragma once
#ifdef __CUDACC__

#include "primitives/cluster.cuh"
#include "primitives/l2.cuh"
#include "primitives/order.h"
#include "runtime/collectives.h"

namespace fd {

template <typename T, int kEntries = 16 / sizeof(T)>
struct alignas(16) Pack {
  static constexpr int kSize = kEntries;
  T at[kSize];

  // Returns `at[element]`. A run-time index would move the pack from registers to local memory.
  FD_DEVICE T Pick(int element) const {
    T picked = at[0];
    FD_UNROLL
    for (int j = 1; j < kSize; ++j) picked = j == element ? at[j] : picked;
    return picked;
  }
};

// The hardware's maximum ignores NaN, which agrees with OrderOf.
FD_DEVICE float Largest(const Pack<float>& pack) {
  return fmaxf(fmaxf(pack.at[0], pack.at[1]), fmaxf(pack.at[2], pack.at[3]));
}

FD_DEVICE float Largest(const Pack<float, 8>& pack) {
  return fmaxf(Largest(Pack<float>{pack.at[0], pack.at[1], pack.at[2], pack.at[3]}),
               Largest(Pack<float>{pack.at[4], pack.at[5], pack.at[6], pack.at[7]}));
}

template <typename T>
FD_DEVICE float Largest(const Pack<T, 8>& pack) {
  using Pair = std::conditional_t<std::is_same_v<T, Half>, __half2, __nv_bfloat162>;
  const uint4 words = BitCast<uint4>(pack);
  const auto pair = [](const uint32_t& word) { return *reinterpret_cast<const Pair*>(&word); };
  const Pair best = __hmax2(__hmax2(pair(words.x), pair(words.y)), __hmax2(pair(words.z), pair(words.w)));
  return ToFloat(BitCast<T>(__hmax(best.x, best.y)));
}

template <int kSize>
FD_DEVICE Key KeyAt(const Pack<float, kSize>& values, int index, int element) {
  return MakeKey(OrderOf(values.Pick(element)), index * kSize + element);
}

// How the rows of one launch are split.
struct RowSplit {
  Cluster cluster;
  int slice_packs;

  RowSplit(int blocks, int64_t row_bytes)
      : cluster{blocks},
        // A row off a 16-byte boundary touches one more pack.
        slice_packs(CeilDiv(CeilDiv(row_bytes, 16) + 1, blocks * kWarp) * kWarp) {}

  // Picks the largest cluster for which each thread block still gets a multiprocessor to itself.
  static RowSplit For(const Device& device, int64_t rows, int64_t row_bytes) {
    if (!device.traits().has_clusters) return {1, row_bytes};
    const int multiprocessors = device.traits().multiprocessors;
    for (const int blocks : {kMaxCluster, 4, 3, 2}) {
      const int room = blocks > 2 ? multiprocessors * kLargeClusterReachPercent / 100 : multiprocessors;
      if (rows * blocks <= room && row_bytes >= blocks * kRowThreads * kLeastBytesPerRowThread)
        return {blocks, row_bytes};
    }
    return {1, row_bytes};
  }

  Grid GridFor(int64_t rows) const { return {rows * cluster.size, cluster.size}; }
};

// A pass is fastest with a loop of its own for whole batches of loads. That doubles its code, and does not
// pay if the pass branches anyway.
enum class Code : bool { kFast, kSmall };

// Lets a function that is not inlined use the faster instructions for its references.
template <typename... T>
FD_DEVICE void AssumeShared(const T&... variables) {
  (__builtin_assume(__isShared(&variables)), ...);
}

// Functions that are not inlined take a row in shared memory, so that their callers keep no registers for it.
// The whole block must call this, once.
template <typename Row>
FD_DEVICE const Row& InShared(const Row& row) {
  __shared__ cub::Uninitialized<Row> shared;
  if (threadIdx.x == 0) memcpy(&shared, &row, sizeof(row));
  __syncthreads();
  return shared.Alias();
}

template <typename Row>
FD_DEVICE Row FromShared(const Row& shared) {
  AssumeShared(shared);
  const Row row = shared;
  __builtin_assume(__isGlobal(row.AddressOf(0)));
  return row;
}

template <typename T, int kEntries = Pack<T>::kSize>
class SplitRow {
 public:
  static constexpr int kPackSize = kEntries;
  static constexpr int kNoPack = -1;
  static constexpr int kMostInFlight = kLightPassLoads;
  static constexpr bool kIsAdjusted = false;
  using Raw = SplitRow;
  using Stored = Pack<T, kPackSize>;
  using Values = Pack<float, kPackSize>;

  FD_DEVICE SplitRow(Span<const T> row, RowSplit split) : SplitRow(row, split, split.cluster.rank()) {}

  FD_DEVICE SplitRow(Span<const T> row, RowSplit split, int slice)
      : cluster(split.cluster),
        begin_(reinterpret_cast<uintptr_t>(row.data) % 16 / sizeof(T)),
        end_(begin_ + row.size),
        origin_(row.data - begin_),
        slice_begin(slice * split.slice_packs),
        slice_end(min(slice_begin + split.slice_packs, (end_ + kPackSize - 1) / kPackSize)) {}

  // The same slice in packs of eight entries, which for float32 are two vectors.
  FD_DEVICE SplitRow<T, 8> InEights() const {
    constexpr int kJoined = 8 / kPackSize;
    return {cluster, begin_, end_, origin_, slice_begin / kJoined, (slice_end + kJoined - 1) / kJoined};
  }

  // The slice from its pack `index` on, which must be a multiple of kRowThreads packs into it.
  FD_DEVICE SplitRow From(int index) const {
    SplitRow rest = *this;
    rest.slice_begin = index;
    return rest;
  }

  // What the row's algorithms see of a pack. A derived row may change that.
  FD_DEVICE Values ValuesOf(const Stored& pack, int) const {
    Values values;
    FD_UNROLL
    for (int j = 0; j < kPackSize; ++j) values.at[j] = ToFloat(pack.at[j]);
    return values;
  }
  FD_DEVICE float LargestOf(const Stored& pack, int) const { return Largest(pack); }
  FD_DEVICE bool reads_as_stored() const { return true; }

  FD_DEVICE bool is_aligned() const { return begin_ == 0; }
  FD_DEVICE int end_position() const { return end_; }
  FD_DEVICE const void* AddressOf(int index) const { return origin_ + index * kPackSize; }
  FD_DEVICE int PositionOf(int token) const { return token + begin_; }
  FD_DEVICE bool InSlice(uint32_t position) const {
    return slice_begin <= position / kPackSize && position / kPackSize < slice_end;
  }
  FD_DEVICE bool Holds(uint32_t position) const { return begin_ <= position && position < end_; }
  FD_DEVICE int TokenAt(uint32_t position) const { return position - begin_; }
  FD_DEVICE bool IsWhole(int index) const {
    return index * kPackSize >= begin_ && (index + 1) * kPackSize <= end_;
  }

  FD_DEVICE Stored Load(int index) const { return IsWhole(index) ? LoadWhole(index) : LoadEdge(index); }
  FD_DEVICE Stored LoadWhole(int index) const {
    const Vectors vectors = reinterpret_cast<const Vectors*>(origin_)[index];
    return BitCast<Stored>(vectors);
  }

  FD_DEVICE void Prefetch(int index) const {
    asm volatile("prefetch.global.L2 [%0];" ::"l"(AddressOf(index)));
  }

  // Starts the slice's first 64 KiB on their way to L2, while the block waits for something else.
  FD_DEVICE void PrefetchStart() const {
    const int index = slice_begin + threadIdx.x * kPacksPerLine;
    if (index < slice_end) Prefetch(index);
  }

  // Writes a pack to the same tokens of `to`, another row of this width or this one.
  FD_DEVICE void Store(T* to, int index, const Pack<T>& pack) const {
    T* const first = to - begin_ + index * kPackSize;
    if (IsWhole(index) && reinterpret_cast<uintptr_t>(to - begin_) % 16 == 0) {
      // The compiler would split a plain assignment into words.
      __stwb(reinterpret_cast<uint4*>(first), BitCast<uint4>(pack));
    } else if (index != kNoPack) {
      FD_UNROLL
      for (int j = 0; j < kPackSize; ++j) {
        if (Holds(index * kPackSize + j)) first[j] = pack.at[j];
      }
    }
  }

  // Calls `visit(pack, index)` for this thread's packs, in ascending order.
  template <typename Visit>
  FD_DEVICE void ForEachPack(const Visit& visit) const {
#pragma unroll 1
    for (int index = slice_begin + threadIdx.x; index < slice_end; index += kRowThreads) {
      visit(Load(index), index);
    }
  }

  // Like ForEachPack, with kInFlight loads issued at once. It may also visit packs of NaN at index kNoPack,
  // which pad the last batch so that a light visitor needs no branch. A heavy visitor, which is one with
  // fewer loads in flight, skips that padding.
  template <int kInFlight = kMostInFlight, Code kCode = Code::kFast, typename Visit>
  FD_DEVICE void StreamPacks(const Visit& visit) const {
    constexpr bool kIsHeavy = kInFlight < kMostInFlight || kCode == Code::kSmall;
    const int whole_end = min(slice_end, end_ / kPackSize);
    int index = slice_begin + threadIdx.x;
    if (index == 0 && begin_ > 0) {
      visit(LoadEdge(0), 0);
      index += kRowThreads;
    }
    const bool owns_tail =
        whole_end < slice_end && whole_end >= index && (whole_end - index) % kRowThreads == 0;
    // Rows that overflow L2 must not evict the code that follows the pass.
    const bool overflows = static_cast<float>(gridDim.x) * end_ > cluster.size * (kL2RowBytes / sizeof(T));
    const uint64_t policy = overflows ? EvictFirst() : EvictNormally();
    const auto batch = [&](int left) {
      const Vectors* from = reinterpret_cast<const Vectors*>(origin_) + index;
      Vectors loaded[kInFlight];
      FD_UNROLL
      for (int j = 0; j < kInFlight; ++j) {
        FD_UNROLL
        for (int half = 0; half < Vectors::kSize; ++half)
          loaded[j].at[half] = j * kRowThreads < left
                                   ? LoadUnderPolicy(&from[j * kRowThreads].at[half], policy)
                                   : uint4{~0u, ~0u, ~0u, ~0u};
      }
      FD_UNROLL
      for (int j = 0; j < kInFlight; ++j) {
        if (kIsHeavy && j * kRowThreads >= left) break;
        visit(BitCast<Stored>(loaded[j]), j * kRowThreads < left ? index + j * kRowThreads : kNoPack);
      }
    };
    constexpr int kBatch = kInFlight * kRowThreads;
    const int lane = threadIdx.x % kWarp;  // The condition is the same for a whole warp.
    if constexpr (kCode == Code::kSmall) {
#pragma unroll 1
      for (; index < whole_end; index += kBatch) {
        // With few loads in flight, the warp has L2 fetch its next batch meanwhile.
        constexpr int kLines = kWarp / kPacksPerLine;
        const int ahead = index - lane + kBatch + lane / kLines * kRowThreads + lane % kLines * kPacksPerLine;
        if (kInFlight < kMostInFlight && lane < kInFlight * kLines && ahead < whole_end) Prefetch(ahead);
        batch(whole_end - index);
      }
    } else {
#pragma unroll 1
      for (; index - lane + kWarp + kBatch - kRowThreads <= whole_end; index += kBatch) batch(kBatch);
      if (index < whole_end) batch(whole_end - index);
    }
    if (owns_tail) visit(LoadEdge(whole_end), whole_end);
  }

  // Reads the packs of each thread that passes `wanted` again, and calls `visit(pack, index)` for them. A
  // whole warp loads the packs of one such thread, which is fast while they are few. The whole block must
  // call it.
  template <typename Visit>
  FD_DEVICE void RevisitTogether(bool wanted, const Visit& visit) const {
    __shared__ unsigned wanted_lanes[kRowWarps];
    const int lane = threadIdx.x % kWarp, warp = threadIdx.x / kWarp;
    const unsigned own_lanes = __ballot_sync(kAllLanes, wanted);
    if (lane == 0) wanted_lanes[warp] = own_lanes;
    const int owners = __syncthreads_count(wanted);
    if (warp >= owners) return;
    const unsigned lanes = lane < kRowWarps ? wanted_lanes[lane] : 0;
    const int before = WarpTeam{}.Scan(__popc(lanes)).before;
    for (int turn = warp; turn < owners; turn += kRowWarps) {
      const int owner_warp = __popc(__ballot_sync(kAllLanes, before <= turn)) - 1;
      const unsigned candidates = __shfl_sync(kAllLanes, lanes, owner_warp);
      const int skipped = turn - __shfl_sync(kAllLanes, before, owner_warp);
      const bool is_owner = (candidates >> lane & 1) && __popc(candidates & ((1u << lane) - 1)) == skipped;
      ForEachPackOf(owner_warp * kWarp + __ffs(__ballot_sync(kAllLanes, is_owner)) - 1, visit);
    }
  }

  // Visits the packs of the block's thread `owner`, spread over this warp's lanes.
  template <typename Visit>
  FD_DEVICE void ForEachPackOf(int owner, const Visit& visit) const {
    constexpr int kStep = kWarp * kRowThreads;
    int index = slice_begin + owner + threadIdx.x % kWarp * kRowThreads;
#pragma unroll 1
    for (; index < slice_end; index += kStep) {
      if (index + kStep < slice_end) Prefetch(index + kStep);
      if (index + 2 * kStep < slice_end) Prefetch(index + 2 * kStep);
      visit(Load(index), index);
    }
  }

  const Cluster cluster;

 private:
  template <typename, int>
  friend class SplitRow;
  using Vectors = Pack<uint4, sizeof(Stored) / 16>;
  static constexpr int kPacksPerLine = 128 / sizeof(Stored);

  FD_DEVICE SplitRow(Cluster cluster, int begin, int end, const T* origin, int slice_begin, int slice_end)
      : cluster(cluster),
        begin_(begin),
        end_(end),
        origin_(origin),
        slice_begin(slice_begin),
        slice_end(slice_end) {}

  FD_DEVICE Stored LoadEdge(int index) const {
    const T nan = BitCast<T>(typename FloatFormat<T>::Bits{FloatFormat<T>::kMagnitude});
    Stored pack;
    FD_UNROLL
    for (int j = 0; j < kPackSize; ++j) {
      pack.at[j] = Holds(index * kPackSize + j) ? origin_[index * kPackSize + j] : nan;
    }
    return pack;
  }

  const int begin_, end_;
  const T* const origin_;

 public:
  int slice_begin, slice_end;
};

}  // namespace fd

#endif
