// Updates of an integer that several threads share, on either device. Their order does not affect the
// outcome.
#pragma once

#include "runtime/types.h"

namespace fd {

FD_HD void AtomicIncrement(int32_t& counter) {
#ifdef __CUDA_ARCH__
  atomicAdd(&counter, 1);
#else
  __atomic_fetch_add(&counter, 1, __ATOMIC_RELAXED);
#endif
}

FD_HD void AtomicRaise(int32_t& largest, int32_t value) {
#ifdef __CUDA_ARCH__
  atomicMax(&largest, value);
#else
  int32_t seen = __atomic_load_n(&largest, __ATOMIC_RELAXED);
  while (seen < value &&
         !__atomic_compare_exchange_n(&largest, &seen, value, true, __ATOMIC_RELAXED, __ATOMIC_RELAXED)) {
  }
#endif
}

}  // namespace fd
