// Bulk copies that fill the same stage of each thread block in a cluster, and the release of such a stage.
#pragma once

#include "primitives/tma.cuh"

namespace fd {

// The box lands at the same offset in each of the first `blocks` thread blocks, and completes on its barrier.
FD_DEVICE void MulticastBox(char* to, const CUtensorMap& map, int x, int y, Barrier& barrier, int blocks) {
  asm volatile(
      "cp.async.bulk.tensor.2d.shared::cluster.global.mbarrier::complete_tx::bytes.multicast::cluster [%0], "
      "[%1, "
      "{%2, %3}], [%4], %5;" ::"r"(SharedAddress(to)),
      "l"(&map), "r"(x), "r"(y), "r"(barrier.address()), "h"(static_cast<uint16_t>((1 << blocks) - 1))
      : "memory");
}

// Arrives at the barrier's twin in the thread block of that rank.
FD_DEVICE void ArriveIn(int rank, Barrier& barrier) {
  asm volatile(
      "{ .reg .b32 twin; mapa.shared::cluster.u32 twin, %0, %1; mbarrier.arrive.shared::cluster.b64 _, "
      "[twin]; }" ::"r"(barrier.address()),
      "r"(rank)
      : "memory");
}

}  // namespace fd
