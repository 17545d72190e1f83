// Reductions and scans over a team. They are apart from team.h because CUB adds seconds to a file's
// compilation.
#pragma once

#include "runtime/team.h"

#ifdef __CUDACC__
#include <cub/block/block_reduce.cuh>
#include <cub/block/block_scan.cuh>
#include <cub/warp/warp_reduce.cuh>
#endif

namespace fd {

#ifdef __CUDACC__

// A full warp works by shuffles, so CUB's storage is empty.
template <typename T, typename Combine>
FD_DEVICE T WarpTeam::Reduce(T value, Combine combine) const {
  typename cub::WarpReduce<T>::TempStorage storage;
  return cub::ShuffleIndex<kWarp>(cub::WarpReduce<T>(storage).Reduce(value, combine), 0, kAllLanes);
}

template <typename T>
FD_DEVICE Prefix<T> WarpTeam::Scan(T value) const {
  typename cub::WarpScan<T>::TempStorage storage;
  Prefix<T> prefix;
  cub::WarpScan<T>(storage).ExclusiveScan(value, prefix.before, T{}, Plus{}, prefix.total);
  return prefix;
}

template <int kThreads>
template <typename T, typename Combine>
FD_DEVICE T BlockTeam<kThreads>::Reduce(T value, Combine combine) const {
  __shared__ typename cub::BlockReduce<T, kThreads>::TempStorage storage;
  __shared__ cub::Uninitialized<T> result;
  value = cub::BlockReduce<T, kThreads>(storage).Reduce(value, combine);
  if (rank() == 0) result.Alias() = value;
  Sync();
  return result.Alias();
}

template <int kThreads>
template <typename T>
FD_DEVICE Prefix<T> BlockTeam<kThreads>::Scan(T value) const {
  using BlockScan = cub::BlockScan<T, kThreads, cub::BLOCK_SCAN_WARP_SCANS>;
  __shared__ typename BlockScan::TempStorage storage;
  Prefix<T> prefix;
  BlockScan(storage).ExclusiveScan(value, prefix.before, T{}, Plus{}, prefix.total);
  Sync();
  return prefix;
}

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
