// Strided tensors, and the copy that makes one contiguous.
#pragma once

#include "runtime/device.h"

namespace fd {

// A tensor's layout, in elements.
struct Strided {
  int rank;
  int64_t sizes[kMaxRank];
  int64_t strides[kMaxRank];

  // Axis 0 is the last. Axes before the first have size 1.
  int64_t SizeFromEnd(int axis) const { return axis < rank ? sizes[rank - 1 - axis] : 1; }

  int64_t Elements() const {
    int64_t count = 1;
    for (int axis = 0; axis < rank; ++axis) count *= sizes[axis];
    return count;
  }

  // Whether the axes from `first_axis` on are laid out without gaps.
  bool IsContiguous(int first_axis = 0) const {
    int64_t stride = 1;
    for (int axis = rank - 1; axis >= first_axis; --axis) {
      if (sizes[axis] > 1 && strides[axis] != stride) return false;
      stride *= sizes[axis];
    }
    return true;
  }

  void SetContiguousStrides() {
    int64_t stride = 1;
    for (int axis = rank - 1; axis >= 0; --axis) {
      strides[axis] = stride;
      stride *= sizes[axis];
    }
  }
};

// Returns a contiguous copy in the call's scratch memory.
void* ContiguousCopy(const Device& device, const void* data, const Strided& layout, DType dtype);

}  // namespace fd
