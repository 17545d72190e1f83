// Loops that run one body on either device.
#pragma once

#include "runtime/device.h"
#include "runtime/host.h"
#include "runtime/team.h"
#include "runtime/tuning.h"

namespace fd {

#ifdef __CUDACC__
namespace detail {

// A body can ask for this many threads on a multiprocessor. Otherwise the compiler is free with registers.
template <typename Body, typename = void>
constexpr int kResidentThreadsOf = kItemBlockThreads;
template <typename Body>
constexpr int kResidentThreadsOf<Body, std::void_t<decltype(Body::kResidentThreads)>> =
    Body::kResidentThreads;

template <typename Body>
struct ThreadPerItem {
  static constexpr int kThreads = kItemBlockThreads, kBlocksPerSm = kResidentThreadsOf<Body> / kThreads;
  Body body;
  int64_t count;
  FD_DEVICE void Run() const {
    const int64_t item = int64_t{blockIdx.x} * kThreads + threadIdx.x;
    if (item < count) body(item);
  }
};

template <typename Team, typename Body>
struct LanesPerItem {
  static constexpr int kThreads = kItemBlockThreads, kBlocksPerSm = kResidentThreadsOf<Body> / kThreads;
  Body body;
  int64_t count;
  FD_DEVICE void Run() const {
    const int64_t item = (int64_t{blockIdx.x} * kThreads + threadIdx.x) / Team::kSize;
    if (item < count) body(Team{}, item);
  }
};

template <int kTeam, typename Body>
struct BlockPerItem {
  static constexpr int kThreads = kTeam, kBlocksPerSm = Max(kResidentThreadsOf<Body> / kTeam, 1);
  Body body;
  FD_DEVICE void Run() const { body(BlockTeam<kThreads>{}, int64_t{blockIdx.x}); }
};

}  // namespace detail
#endif

// Calls `body(item)` for each item below `count`, in any order.
template <typename Body>
void ForEach(const Device& device, int64_t count, const Body& body) {
#ifdef __CUDACC__
  using Threads = detail::ThreadPerItem<Body>;
  if (device.is_gpu()) return Launch(device, {CeilDiv(count, Threads::kThreads)}, Threads{body, count});
#endif
  ParallelFor(count, 16, body);
}

// Calls `body(team, item)` for each item below `count`, in any order. A GPU team has kTeam threads.
template <int kTeam, typename Body>
void ForEachInTeams(const Device& device, int64_t count, int64_t bytes_per_item, const Body& body) {
#ifdef __CUDACC__
  if (device.is_gpu()) {
    if constexpr (kTeam <= kWarp) {
      using Lanes = detail::LanesPerItem<std::conditional_t<kTeam == kWarp, WarpTeam, LaneTeam<kTeam>>, Body>;
      return Launch(device, {CeilDiv(count * kTeam, Lanes::kThreads)}, Lanes{body, count});
    } else {
      return Launch(device, {count}, detail::BlockPerItem<kTeam, Body>{body});
    }
  }
#endif
  ParallelFor(count, bytes_per_item, [&](int64_t item) { body(SoloTeam{}, item); });
}

// Like ForEachInTeams, for items that each read about `row_bytes`. It picks the size of the team.
template <typename Body>
void ForEachRow(const Device& device, int64_t count, int64_t row_bytes, const Body& body) {
  if (row_bytes <= kMostWarpRowBytes) return ForEachInTeams<32>(device, count, row_bytes, body);
  ForEachInTeams<kLongRowThreads>(device, count, row_bytes, body);
}

// A body that runs `op.Apply<T, kWidth...>(team, item)`.
template <typename Op, typename T, int... kWidth>
struct Typed {
  Op op;
  template <typename Team>
  FD_HD void operator()(const Team& team, int64_t item) const {
    op.template Apply<T, kWidth...>(team, item);
  }
};

}  // namespace fd
