// Hints to the L2 cache. They change no result.
#pragma once

#include "runtime/launch.cuh"

namespace fd {

// For data that is read once. It leaves first, so small tensors and the kernels' code stay. Do not
// give it to `cp.async`: ptxas 13.0 then emits an illegal instruction.
FD_DEVICE uint64_t EvictFirst() {
  uint64_t policy;
  asm("createpolicy.fractional.L2::evict_first.b64 %0;" : "=l"(policy));
  return policy;
}

FD_DEVICE uint64_t EvictNormally() {
  uint64_t policy;
  asm("createpolicy.fractional.L2::evict_normal.b64 %0;" : "=l"(policy));
  return policy;
}

// A load under one of those policies, which is also the first to leave L1.
FD_DEVICE uint4 LoadUnderPolicy(const uint4* from, uint64_t policy) {
  uint4 words;
  asm volatile("ld.global.L1::evict_first.L2::cache_hint.v4.u32 {%0, %1, %2, %3}, [%4], %5;"
               : "=r"(words.x), "=r"(words.y), "=r"(words.z), "=r"(words.w)
               : "l"(from), "l"(policy));
  return words;
}

// Both must be multiples of 16. A warp's lanes issue theirs one after the other, so warps should share them
// out.
FD_DEVICE void PrefetchToL2([[maybe_unused]] const void* from, [[maybe_unused]] int bytes) {
#if __CUDA_ARCH__ >= 900
  asm volatile("cp.async.bulk.prefetch.L2.global [%0], %1;" ::"l"(from), "r"(bytes));
#endif
}

}  // namespace fd
