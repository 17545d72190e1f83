// An argument that is read where it lies, such as a slice of heads or tokens, or a transposed view.
#pragma once

#include "runtime/contiguous.h"

namespace fd {

// Its last axis is contiguous unless it is declared `WithAnyStrides`, and the others have any strides.
template <typename T>
struct StridedView : Strided {
  static_assert(std::is_const_v<T>, "a tensor that is written must be contiguous");
  T* data = nullptr;
  DType dtype = {};
  bool given = false;
  uint8_t omitted_axes = 0;

  template <typename U>
  FD_HD const U* As() const {
    return reinterpret_cast<const U*>(data);
  }

  // Whether its last axis is made of aligned 16-byte pieces.
  bool HasAlignedRows() const {
    int64_t offsets = reinterpret_cast<uintptr_t>(data) | SizeFromEnd(0) * SizeOf(dtype);
    for (int axis = 0; axis < rank - 1; ++axis) {
      if (sizes[axis] > 1) offsets |= strides[axis] * SizeOf(dtype);
    }
    return offsets % 16 == 0;
  }
};

}  // namespace fd
