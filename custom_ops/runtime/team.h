// A team is the threads that work on one item together: a warp or a block on the GPU, one thread on the
// CPU. Code written against a team runs in both places. Every member must reach every collective call.
// Code that makes one includes collectives.h.
#pragma once

#include "runtime/launch.cuh"
#include "runtime/types.h"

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
  template <typename T, typename Combine = Plus>
  FD_DEVICE T Reduce(T value, Combine combine = {}) const;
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
  FD_DEVICE Prefix<T> Scan(T value) const;
};

template <int kThreads>
struct BlockTeam {
  static constexpr int kSize = kThreads;
  FD_DEVICE int rank() const { return threadIdx.x; }
  FD_DEVICE void Sync() const { __syncthreads(); }
  template <typename T, typename Combine = Plus>
  FD_DEVICE T Reduce(T value, Combine combine = {}) const;
  template <typename T>
  FD_DEVICE Prefix<T> Scan(T value) const;
};

#endif

}  // namespace fd
