// Asynchronous copies from global to shared memory (`cp.async`, sm_80 and later).
#pragma once

#include "runtime/launch.cuh"

namespace fd {

FD_DEVICE char* DynamicShared() {
  extern __shared__ __align__(128) char dynamic_shared[];
  return dynamic_shared;
}

FD_DEVICE uint32_t SharedAddress(const void* pointer) { return __cvta_generic_to_shared(pointer); }

// Starts to copy the first `bytes` of an aligned 16-byte piece. The rest of the piece becomes zeros.
FD_DEVICE void CopyAsync(char* to, const char* from, int bytes) {
  asm volatile("cp.async.cg.shared.global.L2::128B [%0], [%1], 16, %2;" ::"r"(SharedAddress(to)), "l"(from),
               "r"(bytes)
               : "memory");
}
// Starts to copy four aligned bytes.
FD_DEVICE void CopyWordAsync(void* to, const void* from) {
  asm volatile("cp.async.ca.shared.global [%0], [%1], 4;" ::"r"(SharedAddress(to)), "l"(from) : "memory");
}
FD_DEVICE void CommitCopies() { asm volatile("cp.async.commit_group;" ::: "memory"); }
template <int kPendingGroups>
FD_DEVICE void AwaitCopies() {
  asm volatile("cp.async.wait_group %0;" ::"n"(kPendingGroups) : "memory");
}

}  // namespace fd
