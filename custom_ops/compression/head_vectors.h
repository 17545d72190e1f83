// Queries, keys or values as the presses hold them: [heads..., tokens, channels], in any order in memory.
#pragma once

#include "compression/limits.h"
#include "runtime/strided_view.h"

namespace fd {

using HeadVectors = StridedView<const AnyFloat>;

inline void CheckVectors(const char* argument, const HeadVectors& vectors) {
  CheckAxis(argument, "channels", vectors.SizeFromEnd(0), 1, kMaxChannels);
  CheckAxis(argument, "tokens", vectors.SizeFromEnd(1), 0, kMaxHeadTokens);
}

inline bool SuitsTensorCores(const HeadVectors& vectors) {
  const int64_t size = vectors.SizeFromEnd(0);
  return vectors.dtype != DType::kFloat32 && (size == 64 || size == 128);
}

// The tensor-core kernels load 16 bytes at a time, so vectors off that boundary cost a copy.
inline HeadVectors Aligned(const Device& device, HeadVectors vectors) {
  if (!vectors.data || vectors.HasAlignedRows()) return vectors;
  vectors.data = static_cast<const AnyFloat*>(ContiguousCopy(device, vectors.data, vectors, vectors.dtype));
  vectors.SetContiguousStrides();
  return vectors;
}

}  // namespace fd
