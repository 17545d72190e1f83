// The sum of a CPU vector's lanes, in a fixed order.
#pragma once

#include "primitives/exponential.h"

namespace fd {

template <int kWidth>
FD_HD float SumOf(const typename Lanes<kWidth>::Floats& vector) {
  if constexpr (kWidth == 4) {
    return (vector[0] + vector[2]) + (vector[1] + vector[3]);
  } else {
    typename Lanes<kWidth / 2>::Floats halves[2];
    memcpy(halves, &vector, sizeof(vector));
    return SumOf<kWidth / 2>(halves[0] + halves[1]);
  }
}

}  // namespace fd
