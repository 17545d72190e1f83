// A thread-block cluster, whose blocks share one row. The hardware schedules them together, so they can wait
// for each other and read each other's shared memory (DSMEM). Before Hopper a cluster is a single block.
#pragma once
#ifdef __CUDACC__

#include "primitives/tuning.h"
#include "runtime/collectives.h"

namespace fd {

constexpr int kRowWarps = kRowThreads / kWarp;
constexpr int kMaxCluster = 8;  // CUDA's limit for portable clusters.

struct Cluster {
  int size;

  FD_DEVICE int rank() const {
#if __CUDA_ARCH__ >= 900
    return __clusterRelativeBlockRank();
#else
    return 0;
#endif
  }
  FD_DEVICE int64_t index() const {
#if __CUDA_ARCH__ >= 900
    return __clusterIdx().x;
#else
    return blockIdx.x;
#endif
  }

  // Makes each block's shared memory visible to the others.
  FD_DEVICE void Sync() const {
#if __CUDA_ARCH__ >= 900
    if (size > 1) {
#if CUDART_VERSION >= 12080
      // Releases shared memory alone, where the default would also wait for global writes.
      asm volatile("fence.release.sync_restrict::shared::cta.cluster;" ::: "memory");
      __cluster_barrier_arrive_relaxed();
#else
      __cluster_barrier_arrive();
#endif
      __cluster_barrier_wait();
      return;
    }
#endif
    __syncthreads();
  }

  // Like Sync, and also makes visible what the blocks wrote to each other's shared memory.
  FD_DEVICE void SyncRemoteWrites() const {
#if __CUDA_ARCH__ >= 900
    if (size > 1) {
      __cluster_barrier_arrive();
      __cluster_barrier_wait();
      return;
    }
#endif
    __syncthreads();
  }

  // A block may neither exit nor reuse shared memory that others still read. Each thread calls
  // DoneReading once it holds the values, and AwaitReaders as late as it can.
  FD_DEVICE void DoneReading() const {
#if __CUDA_ARCH__ >= 900
    if (size > 1) __cluster_barrier_arrive_relaxed();
#endif
  }
  FD_DEVICE void AwaitReaders() const {
#if __CUDA_ARCH__ >= 900
    if (size > 1) __cluster_barrier_wait();
#endif
  }

  // Maps a shared variable to its twin in the block of rank `block`.
  template <typename T>
  FD_DEVICE T& In(int block, T& variable) const {
#if __CUDA_ARCH__ >= 900
    if (size > 1) return *static_cast<T*>(__cluster_map_shared_rank(&variable, block));
#endif
    return variable;
  }

  // Combines the shared array `of_warp` of all blocks, in a fixed order. One whole warp must call it.
  template <typename T, typename Combine>
  FD_DEVICE T CombineWarps(T (&of_warp)[kRowWarps], Combine combine) const {
    const int lane = threadIdx.x % kWarp;
    T value{};
    FD_UNROLL
    for (int first = 0; first < kMaxCluster; first += kWarp / kRowWarps) {
      const int block = first + lane / kRowWarps;
      const T theirs = In(min(block, size - 1), of_warp[lane % kRowWarps]);
      value = combine(value, block < size ? theirs : T{});
    }
    return WarpTeam{}.Reduce(value, combine);
  }

  // An all-reduce of each value over the cluster, in a fixed order. Zero must be neutral for `combine`.
  template <typename T, int kCount, typename Combine = Plus>
  FD_DEVICE void ReduceEach(T (&values)[kCount], Combine combine = {}) const {
    __shared__ T of_warp[kCount][kRowWarps], of_cluster[kCount];
    const int lane = threadIdx.x % kWarp, warp = threadIdx.x / kWarp;
    FD_UNROLL
    for (int i = 0; i < kCount; ++i) {
      const T value = WarpTeam{}.Reduce(values[i], combine);
      if (lane == 0) of_warp[i][warp] = value;
    }
    Sync();
    if (warp < kCount) {
      const T value = CombineWarps(of_warp[warp], combine);
      if (lane == 0) of_cluster[warp] = value;
    }
    DoneReading();
    __syncthreads();
    FD_UNROLL
    for (int i = 0; i < kCount; ++i) values[i] = of_cluster[i];
    AwaitReaders();
  }

  template <typename T, typename Combine = Plus>
  FD_DEVICE T Reduce(T value, Combine combine = {}) const {
    T values[] = {value};
    ReduceEach(values, combine);
    return values[0];
  }
};

}  // namespace fd

#endif
