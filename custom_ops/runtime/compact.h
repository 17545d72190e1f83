#pragma once

#include "runtime/device.h"

namespace fd {

constexpr int kMaxRank = 3;

// A tensor's layout, in elements, padded in front with axes of size 1.
struct Strided {
  int64_t sizes[kMaxRank];
  int64_t strides[kMaxRank];
};

// Returns a contiguous copy in the call's scratch memory.
void* Compact(const Device& device, const void* data, const Strided& layout, DType dtype);

}  // namespace fd
