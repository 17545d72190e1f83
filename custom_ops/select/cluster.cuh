// The blocks that share one row. The hardware runs a cluster's blocks together, so they can wait for each
// other. Before Hopper a cluster is a single block.
#pragma once
#ifdef __CUDACC__

#include "runtime/team.h"

namespace fd {

constexpr int kRowThreads = 512;
constexpr int kRowWarps = kRowThreads / kWarp;
constexpr int kRowBlocksPerSm = 2;
constexpr int kMaxCluster = 8;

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

  // The same, for what the blocks wrote to each other's shared memory.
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

  // The same shared variable in the block of rank `block`.
  template <typename T>
  FD_DEVICE T& In(int block, T& variable) const {
#if __CUDA_ARCH__ >= 900
    if (size > 1) return *static_cast<T*>(__cluster_map_shared_rank(&variable, block));
#endif
    return variable;
  }

  // Combines one value from each thread, in a fixed order, for every thread.
  template <typename T, typename Combine = Plus>
  FD_DEVICE T Reduce(T value, Combine combine = {}) const {
    __shared__ T of_block;
    value = BlockTeam<kRowThreads>{}.Reduce(value, combine);
    if (size == 1) return value;
    if (threadIdx.x == 0) of_block = value;
    Sync();
    __shared__ T of_cluster;
    if (threadIdx.x == 0) {
      T values[kMaxCluster];
      FD_UNROLL
      for (int block = 0; block < kMaxCluster; ++block) values[block] = In(min(block, size - 1), of_block);
      FD_UNROLL
      for (int block = 1; block < kMaxCluster; ++block) {
        if (block < size) values[0] = combine(values[0], values[block]);
      }
      of_cluster = values[0];
    }
    Sync();
    return of_cluster;
  }
};

}  // namespace fd

#endif
