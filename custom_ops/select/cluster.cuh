// The blocks that share one row. The hardware runs a cluster's blocks together, so they can wait for each
// other. Before Hopper a cluster is a single block.
#pragma once
#ifdef __CUDACC__

#include "runtime/kernel.cuh"

namespace fd {

constexpr int kRowThreads = 512;
constexpr int kRowWarps = kRowThreads / kWarp;
constexpr int kRowBlocksPerSm = 2;
constexpr int kMaxCluster = 16;

// Splits rows while the GPU has idle room and each thread still gets a few loads.
inline int ClusterSizeFor(const Device& device, int64_t rows, int64_t row_bytes) {
  if (!device.traits().has_clusters) return 1;
  if (Tune("T_C", 0)) return Tune("T_C", 0);
  const int64_t room = device.traits().multiprocessors * kRowBlocksPerSm;
  int size = 1;
  while (size < kMaxCluster && 2 * size * rows <= room && 2 * size * kRowThreads * 32 <= row_bytes) size *= 2;
  return size;
}

struct Cluster {
  int size;  // A power of two.

  FD_DEVICE int rank() const { return blockIdx.x & (size - 1); }
  FD_DEVICE int64_t index() const { return blockIdx.x >> (__ffs(size) - 1); }

  // Makes each block's shared memory visible to the others.
  FD_DEVICE void Sync() const {
#if __CUDA_ARCH__ >= 900
    if (size > 1) {
#if CUDART_VERSION >= 12080
      // Releases shared memory alone. The default also waits for global writes, at several times the cost.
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
  FD_DEVICE const T& In(int block, const T& variable) const {
#if __CUDA_ARCH__ >= 900
    if (size > 1) return *static_cast<const T*>(__cluster_map_shared_rank(&variable, block));
#endif
    return variable;
  }
};

}  // namespace fd

#endif
