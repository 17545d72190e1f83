// An exponential in plain arithmetic, for a float or one of the compiler's vectors of them.
#pragma once

#include <cmath>

#include "runtime/types.h"

namespace fd {

template <int kLanes>
struct Lanes {
  typedef float Floats __attribute__((vector_size(4 * kLanes)));
  typedef int32_t Ints __attribute__((vector_size(4 * kLanes)));
  typedef uint32_t Bits __attribute__((vector_size(4 * kLanes)));
};

// Raises 2 to x, which is not positive. Tiny results become 0, since subnormal numbers are slow.
template <typename Bits, typename Floats>
FD_HD void RaiseTwoTo(Floats& x) {
  // Adding this leaves the biased exponent of the nearest whole power in the low bits.
  constexpr float kRounder = 0x1.8p23f + 127;
  const Floats shifted = x + kRounder, y = (x - (shifted - kRounder)) * static_cast<float>(M_LN2);
  const Floats tail = ((y * (1.0f / 720) + 1.0f / 120) * y + 1.0f / 24) * y + 1.0f / 6;
  Bits bits;
  Floats whole;
  memcpy(&bits, &shifted, sizeof(bits));
  bits <<= 23;
  memcpy(&whole, &bits, sizeof(bits));
  x = x < -64 ? Floats{} : (((tail * y + 0.5f) * y + 1) * y + 1) * whole;
}

#ifdef __CUDACC__
// The hardware's approximation of 2^exponent.
FD_DEVICE float PowerOfTwo(float exponent) {
  asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(exponent));
  return exponent;
}
#endif

}  // namespace fd
