// Hopper's bulk tensor copies (TMA), and the barriers in shared memory that they complete on.
#pragma once

#include <cuda.h>

#include <stdexcept>
#include <string>

#include "primitives/async_copy.cuh"

namespace fd {

// A tile's rows are this wide in shared memory. Its 16-byte pieces are XOR-swizzled in groups of eight rows,
// which must start at a multiple of kSwizzleGroupBytes.
constexpr int kSwizzleRowBytes = 128, kSwizzleGroupBytes = 8 * kSwizzleRowBytes;

// Describes a tensor of 16-bit numbers, whose innermost axis comes first. `strides` are in bytes, for the
// other axes. A copy moves one `box`, and fills what lies outside the tensor with zeros.
template <int kRank>
CUtensorMap TensorMapOf(const void* data, const int64_t (&sizes)[kRank], const int64_t (&strides)[kRank - 1],
                        const int (&box)[kRank],
                        CUtensorMapL2promotion promotion = CU_TENSOR_MAP_L2_PROMOTION_L2_128B,
                        CUtensorMapSwizzle swizzle = CU_TENSOR_MAP_SWIZZLE_128B) {
  // The library does not link the driver, so that it loads on a machine without one.
  static const auto encode = [] {
    void* function = nullptr;
#if CUDART_VERSION >= 12050
    CheckCuda(
        cudaGetDriverEntryPointByVersion("cuTensorMapEncodeTiled", &function, 12000, cudaEnableDefault));
#else
    CheckCuda(cudaGetDriverEntryPoint("cuTensorMapEncodeTiled", &function, cudaEnableDefault));
#endif
    if (!function) throw std::runtime_error("the driver lacks cuTensorMapEncodeTiled");
    return reinterpret_cast<decltype(&cuTensorMapEncodeTiled)>(function);
  }();
  cuuint32_t steps[kRank];
  for (cuuint32_t& step : steps) step = 1;
  CUtensorMap map;
  const CUresult status =
      encode(&map, CU_TENSOR_MAP_DATA_TYPE_UINT16, kRank, const_cast<void*>(data),
             reinterpret_cast<const cuuint64_t*>(sizes), reinterpret_cast<const cuuint64_t*>(strides),
             reinterpret_cast<const cuuint32_t*>(box), steps, CU_TENSOR_MAP_INTERLEAVE_NONE, swizzle,
             promotion, CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE);
  if (status != CUDA_SUCCESS)
    throw std::runtime_error("cuTensorMapEncodeTiled failed with " + std::to_string(status));
  return map;
}

// An `mbarrier`. A phase ends when all its arrivals, and the bytes that they announced, have come.
class Barrier {
 public:
  FD_DEVICE void Init(int arrivals) {
    asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;" ::"r"(address()), "r"(arrivals) : "memory");
  }
  FD_DEVICE void Arrive() {
    asm volatile("mbarrier.arrive.shared::cta.b64 _, [%0];" ::"r"(address()) : "memory");
  }
  FD_DEVICE void Expect(int bytes) {
    asm volatile("mbarrier.expect_tx.relaxed.cta.shared::cta.b64 [%0], %1;" ::"r"(address()), "r"(bytes)
                 : "memory");
  }
  FD_DEVICE void ArriveExpecting(int bytes) {
    asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(address()), "r"(bytes)
                 : "memory");
  }
  // The arrival comes when all of this thread's `cp.async` so far have finished.
  FD_DEVICE void ArriveAfterCopies() {
    asm volatile("cp.async.mbarrier.arrive.noinc.shared::cta.b64 [%0];" ::"r"(address()) : "memory");
  }
  // Waits for the end of a phase, which must be the current one or the one before. Phase -1 has ended.
  FD_DEVICE void Await(uint32_t phase) {
    asm volatile(
        "{ .reg .pred done; AGAIN: mbarrier.try_wait.parity.shared::cta.b64 done, [%0], %1; @!done bra "
        "AGAIN; }" ::"r"(address()),
        "r"(phase % 2)
        : "memory");
  }
  FD_DEVICE uint32_t address() const { return SharedAddress(&state_); }

 private:
  uint64_t state_;
};

FD_DEVICE void CopyBox(char* to, const CUtensorMap& map, int x, int y, Barrier& barrier) {
  asm volatile(
      "cp.async.bulk.tensor.2d.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1, {%2, %3}], "
      "[%4];" ::"r"(SharedAddress(to)),
      "l"(&map), "r"(x), "r"(y), "r"(barrier.address())
      : "memory");
}

FD_DEVICE void CopyBox(char* to, const CUtensorMap& map, int x, int y, int z, Barrier& barrier) {
  asm volatile(
      "cp.async.bulk.tensor.3d.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1, {%2, %3, %4}], "
      "[%5];" ::"r"(SharedAddress(to)),
      "l"(&map), "r"(x), "r"(y), "r"(z), "r"(barrier.address())
      : "memory");
}

// `policy` is one that `createpolicy` has made for L2.
FD_DEVICE void CopyBoxWithPolicy(char* to, const CUtensorMap& map, int x, int y, Barrier& barrier,
                                 uint64_t policy) {
  asm volatile(
      "cp.async.bulk.tensor.2d.shared::cluster.global.mbarrier::complete_tx::bytes.L2::cache_hint [%0], [%1, "
      "{%2, %3}], [%4], %5;" ::"r"(SharedAddress(to)),
      "l"(&map), "r"(x), "r"(y), "r"(barrier.address()), "l"(policy)
      : "memory");
}

FD_DEVICE void CopyBoxWithPolicy(char* to, const CUtensorMap& map, int x, int y, int z, int w,
                                 Barrier& barrier, uint64_t policy) {
  asm volatile(
      "cp.async.bulk.tensor.4d.shared::cluster.global.mbarrier::complete_tx::bytes.L2::cache_hint [%0], [%1, "
      "{%2, %3, %4, %5}], [%6], %7;" ::"r"(SharedAddress(to)),
      "l"(&map), "r"(x), "r"(y), "r"(z), "r"(w), "r"(barrier.address()), "l"(policy)
      : "memory");
}

// Has L2 fetch a box.
FD_DEVICE void PrefetchBox(const CUtensorMap& map, int x, int y) {
  asm volatile("cp.async.bulk.prefetch.tensor.2d.L2.global [%0, {%1, %2}];" ::"l"(&map), "r"(x), "r"(y)
               : "memory");
}

FD_DEVICE void PrefetchBox(const CUtensorMap& map, int x, int y, int z, int w) {
  asm volatile("cp.async.bulk.prefetch.tensor.4d.L2.global [%0, {%1, %2, %3, %4}];" ::"l"(&map), "r"(x),
               "r"(y), "r"(z), "r"(w)
               : "memory");
}

// True in one lane of a converged warp. The compiler then knows that a copy's operands are uniform.
FD_DEVICE bool IsElected() {
  uint32_t is_elected;
  asm volatile("{ .reg .pred own; elect.sync _|own, 0xffffffff; selp.b32 %0, 1, 0, own; }"
               : "=r"(is_elected));
  return is_elected;
}

FD_DEVICE void PrefetchMap(const CUtensorMap& map) {
  asm volatile("prefetch.tensormap [%0];" ::"l"(&map) : "memory");
}

// Orders a thread's own accesses to shared memory before later bulk copies and `wgmma`.
FD_DEVICE void FenceForAsyncUnits() { asm volatile("fence.proxy.async.shared::cta;" ::: "memory"); }

// Guards the stages of a ring buffer that one producer fills for several consumers. A turn counts the
// fills from 0.
template <int kStages>
struct Ring {
  Barrier filled[kStages], emptied[kStages];

  static FD_DEVICE int StageOf(uint32_t turn) { return turn % kStages; }

  FD_DEVICE void Init(int releases, int fills = 1) {
    for (int stage = 0; stage < kStages; ++stage) {
      filled[stage].Init(fills);
      emptied[stage].Init(releases);
    }
  }
  // Returns the barrier that the fill must complete.
  FD_DEVICE Barrier& AwaitEmpty(uint32_t turn) {
    emptied[StageOf(turn)].Await(turn / kStages - 1);
    return filled[StageOf(turn)];
  }
  FD_DEVICE void AwaitFilled(uint32_t turn) { filled[StageOf(turn)].Await(turn / kStages); }
  FD_DEVICE void Release(uint32_t turn) { emptied[StageOf(turn)].Arrive(); }
  // One release for the whole warp, of a stage that only its finished products have read.
  FD_DEVICE void ReleaseForWarp(uint32_t turn) {
    if (threadIdx.x % kWarp == 0) Release(turn);
  }
};

}  // namespace fd
