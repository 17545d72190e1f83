// Each head's sums of x and of x x^T.
#pragma once

#include "compression/head_vectors.h"

namespace fd {

struct MomentsJob {
  HeadVectors vectors;   // [H, T, D]
  Array<float> squares;  // [parts, H, D, D]
  Array<float> totals;   // [parts, H, D]

  FD_HD int64_t parts() const { return totals.sizes[0]; }
};

void MomentsOnTensorCores(const Device& device, const MomentsJob& job);

}  // namespace fd
