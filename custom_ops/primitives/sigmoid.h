// The gate of SwiGLU and its relatives.
#pragma once

#include <cmath>

#include "runtime/types.h"

namespace fd {

// x * sigmoid(logit). A GPU's approximations are within 1e-6 of it where the result is not tiny.
FD_HD float TimesSigmoid(float x, float logit) {
#ifdef __CUDA_ARCH__
  // Tiny powers vanish beside 1, so they need none of the care that `__expf` takes.
  float power;
  asm("ex2.approx.ftz.f32 %0, %1;" : "=f"(power) : "f"(logit * -static_cast<float>(M_LOG2E)));
  return x * __fdividef(1, 1 + power);
#else
  return x / (1 + expf(-logit));
#endif
}

}  // namespace fd
