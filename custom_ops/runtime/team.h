// A team is the threads that work on one item together: a warp or a block on the GPU, one thread on the
// CPU. Code written against a team runs in both places. Every member must reach every collective call.
#pragma once

#include "runtime/launch.cuh"
#include "runtime/types.h"

#ifdef __CUDACC__
#include <cub/block/block_reduce.cuh>
#include <cub/block/block_scan.cuh>
#include <cub/warp/warp_reduce.cuh>
#endif

namespace fd {

struct Plus {
  template <typename T>
  FD_HD T operator()(const T& a, const T& b) const {
    return a + b;
  }
};

struct Larger {
  template <typename T>
  FD_HD T operator()(const T& a, const T& b) const {
    return Max(a, b);
  }
};

struct Smaller {
  template <typename T>
  FD_HD T operator()(const T& a, const T& b) const {
    return Min(a, b);
  }
};

template <typename T>
struct Prefix {
  T before;  // Over the members of lower rank.
  T total;
};

struct SoloTeam {
  static constexpr int kSize = 1;
  FD_HD int rank() const { return 0; }
  FD_HD void Sync() const {}
  template <typename T, typename Combine = Plus>
  FD_HD T Reduce(T value, Combine = {}) const {
    return value;
  }
  template <typename T>
  FD_HD Prefix<T> Scan(T value) const {
    return {T{}, value};
  }
};

#ifdef __CUDACC__

// A few neighbouring lanes of a warp.
template <int kLanes>
struct LaneTeam {
  static constexpr int kSize = kLanes;
  FD_DEVICE int rank() const { return threadIdx.x % kLanes; }
  template <typename Combine = Plus>
  FD_DEVICE float Reduce(float value, Combine combine = {}) const {
    const unsigned members = ((1u << kLanes) - 1) << (threadIdx.x % kWarp - rank());
    FD_UNROLL
    for (int gap = 1; gap < kLanes; gap *= 2) value = combine(value, __shfl_xor_sync(members, value, gap));
    return value;
  }
};

struct WarpTeam {
  static constexpr int kSize = kWarp;
  FD_DEVICE int rank() const { return threadIdx.x % kWarp; }
  FD_DEVICE void Sync() const { __syncwarp(); }
  // A full warp works by shuffles, so CUB's storage is empty.
  template <typename T, typename Combine = Plus>
  FD_DEVICE T Reduce(T value, Combine combine = {}) const {
    typename cub::WarpReduce<T>::TempStorage storage;
    return cub::ShuffleIndex<kWarp>(cub::WarpReduce<T>(storage).Reduce(value, combine), 0, kAllLanes);
  }
  // The hardware reduces 32-bit integers in one instruction.
  FD_DEVICE uint64_t Reduce(uint64_t value, Plus) const {
    constexpr int kBits = 27;  // The sum of 32 such digits still fits 32 bits.
    const auto sum = [&](int shift) {
      return uint64_t{__reduce_add_sync(kAllLanes, static_cast<uint32_t>(value >> shift) % (1u << kBits))}
             << shift;
    };
    return sum(0) + sum(kBits) + sum(2 * kBits);
  }
  FD_DEVICE uint64_t Reduce(uint64_t value, Larger) const {
    const uint32_t own = value >> 32, high = __reduce_max_sync(kAllLanes, own);
    return uint64_t{high} << 32 |
           __reduce_max_sync(kAllLanes, own == high ? static_cast<uint32_t>(value) : 0);
  }
  template <typename T>
  FD_DEVICE Prefix<T> Scan(T value) const {
    typename cub::WarpScan<T>::TempStorage storage;
    Prefix<T> prefix;
    cub::WarpScan<T>(storage).ExclusiveScan(value, prefix.before, T{}, Plus{}, prefix.total);
    return prefix;
  }
};

template <int kThreads>
struct BlockTeam {
  static constexpr int kSize = kThreads;
  FD_DEVICE int rank() const { return threadIdx.x; }
  FD_DEVICE void Sync() const { __syncthreads(); }
  template <typename T, typename Combine = Plus>
  FD_DEVICE T Reduce(T value, Combine combine = {}) const {
    __shared__ typename cub::BlockReduce<T, kThreads>::TempStorage storage;
    __shared__ cub::Uninitialized<T> result;
    value = cub::BlockReduce<T, kThreads>(storage).Reduce(value, combine);
    if (rank() == 0) result.Alias() = value;
    Sync();
    return result.Alias();
  }
  template <typename T>
  FD_DEVICE Prefix<T> Scan(T value) const {
    using BlockScan = cub::BlockScan<T, kThreads, cub::BLOCK_SCAN_WARP_SCANS>;
    __shared__ typename BlockScan::TempStorage storage;
    Prefix<T> prefix;
    BlockScan(storage).ExclusiveScan(value, prefix.before, T{}, Plus{}, prefix.total);
    Sync();
    return prefix;
  }
};

#endif

// Calls `visit(i, sum of length(j) for j < i, length(i))` for each i below `count`. Returns the whole sum.
template <typename Team, typename Length, typename Visit>
FD_HD auto ScanEach(const Team& team, int64_t count, const Length& length, const Visit& visit)
    -> decltype(length(0)) {
  using T = decltype(length(int64_t{}));
  T total{};
  for (int64_t first = 0; first < count; first += Team::kSize) {
    const int64_t i = first + team.rank();
    const T own = i < count ? length(i) : T{};
    const Prefix<T> prefix = team.Scan(own);
    if (i < count) visit(i, total + prefix.before, own);
    total = total + prefix.total;
  }
  return total;
}

// The sum of `term(i)` for i below `count`, for every member.
template <typename Team, typename Term>
FD_HD auto SumEach(const Team& team, int64_t count, const Term& term) -> decltype(term(0)) {
  decltype(term(int64_t{})) sum{};
#ifdef __CUDA_ARCH__
#pragma unroll 4
#endif
  for (int64_t i = team.rank(); i < count; i += Team::kSize) sum = sum + term(i);
  return team.Reduce(sum);
}

// The lowest i below `count` for which `holds(i)`, or else `count`, for every member.
template <typename Team, typename Holds>
FD_HD int64_t FirstWhere(const Team& team, int64_t count, const Holds& holds) {
  int64_t i = team.rank();
  while (i < count && !holds(i)) i += Team::kSize;
  return team.Reduce(Min(i, count), Smaller{});
}

}  // namespace fd
