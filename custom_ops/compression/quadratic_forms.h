// x (M x + b), or the squared norm of M x, for each of a head's vectors and each of its matrices.
#pragma once

#include "compression/head_vectors.h"

namespace fd {

struct FormsJob {
  HeadVectors vectors;          // [H, T, D]
  Array<const float> matrices;  // [H, G, rows, D]
  Array<const float> offsets;   // [H, G, D]. Without them, the results are norms.
  Cube<float> results;          // [H, G, T]

  FD_HD int64_t group() const { return results.rows; }
  FD_HD int64_t forms() const { return results.count * group(); }
  FD_HD int64_t tokens() const { return results.width; }
  FD_HD int64_t matrix_rows() const { return matrices.sizes[2]; }
};

void FormsOnTensorCores(const Device& device, const FormsJob& job);

}  // namespace fd
