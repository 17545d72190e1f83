// Bulk copies that fill the same stage of each thread block in a cluster, and the release of such a stage.
#pragma once

#include "primitives/tma.cuh"

namespace fd {

// The box lands at the same offset in each of the first `blocks` thread blocks, and completes on its barrier.
FD_DEVICE void MulticastBox(char* to, const CUtensorMap& map, int x, int y, int z, Barrier& barrier,
                            int blocks) {
  asm volatile(
      "cp.async.bulk.tensor.3d.shared::cluster.global.mbarrier::complete_tx::bytes.multicast::cluster "
      "[%0], [%1, {%2, %3, %4}], [%5], %6;" ::"r"(SharedAddress(to)),
      "l"(&map), "r"(x), "r"(y), "r"(z), "r"(barrier.address()), "h"(static_cast<uint16_t>((1 << blocks) - 1))
      : "memory");
}

// The address of a shared variable's twin in the thread block of that rank.
FD_DEVICE uint32_t AddressIn(int rank, const void* variable) {
  uint32_t twin;
  asm("mapa.shared::cluster.u32 %0, %1, %2;" : "=r"(twin) : "r"(SharedAddress(variable)), "r"(rank));
  return twin;
}

FD_DEVICE void ArriveIn(int rank, Barrier& barrier) {
  asm volatile("mbarrier.arrive.shared::cluster.b64 _, [%0];" ::"r"(AddressIn(rank, &barrier)) : "memory");
}

// Each of these stores to a variable's twin, and completes its bytes on the barrier's.
FD_DEVICE void SendTo(int rank, float4& to, const float* four, Barrier& barrier) {
  asm volatile(
      "st.async.weak.shared::cluster.mbarrier::complete_tx::bytes.v4.f32 [%0], {%1, %2, %3, %4}, [%5];" ::"r"(
          AddressIn(rank, &to)),
      "f"(four[0]), "f"(four[1]), "f"(four[2]), "f"(four[3]), "r"(AddressIn(rank, &barrier))
      : "memory");
}
FD_DEVICE void SendTo(int rank, float& to, float number, Barrier& barrier) {
  asm volatile("st.async.weak.shared::cluster.mbarrier::complete_tx::bytes.f32 [%0], %1, [%2];" ::"r"(
                   AddressIn(rank, &to)),
               "f"(number), "r"(AddressIn(rank, &barrier))
               : "memory");
}

}  // namespace fd
