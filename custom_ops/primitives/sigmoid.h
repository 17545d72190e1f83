// The gate of SwiGLU and its relatives.
#pragma once

#include <cmath>

#include "runtime/types.h"

namespace fd {

// x * sigmoid(logit). A GPU's approximations are within 1e-6 of it where the result is not tiny.
FD_HD float TimesSigmoid(float x, float logit) {
#ifdef __CUDA_ARCH__
  return x * __fdividef(1, 1 + __expf(-logit));
#else
  return x / (1 + expf(-logit));
#endif
}

}  // namespace fd
