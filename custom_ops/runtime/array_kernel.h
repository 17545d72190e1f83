// Kernels for the package's own Python classes, on strided views. Unlike ops they are not public, so the
// binding checks only that each view lies inside its tensor, and a kernel only what keeps it inside its
// views.
#pragma once

#include <algorithm>
#include <map>
#include <stdexcept>
#include <string>
#include <vector>

#include "runtime/contiguous.h"

namespace fd {

// Without a tensor, an element's value is `constant` plus its offset. That gives numbers and ranges.
struct View : Strided {
  char* data = nullptr;
  DType dtype = DType::kFloat32;
  float constant = 0;
  bool given = false;  // False for None.

  template <typename T>
  FD_HD T* As() const {
    return reinterpret_cast<T*>(data);
  }

  bool HasShape(std::initializer_list<int64_t> shape) const {
    return data && std::equal(shape.begin(), shape.end(), sizes, sizes + rank);
  }
  bool IsDense(DType wanted, std::initializer_list<int64_t> shape) const {
    return HasShape(shape) && dtype == wanted && IsContiguous();
  }
  // Whether its last axis is made of aligned 16-byte pieces.
  bool HasAlignedRows() const {
    int64_t offsets = reinterpret_cast<uintptr_t>(data) | SizeFromEnd(0) * SizeOf(dtype);
    for (int axis = 0; axis < rank - 1; ++axis) offsets |= strides[axis] * SizeOf(dtype);
    return offsets % 16 == 0 && IsContiguous(rank - 1);
  }
};

// The first view is the result. It is not empty, and it decides the device.
struct ArrayCall {
  static constexpr int kMostViews = 6, kMostNumbers = 6;
  View views[kMostViews] = {};
  double numbers[kMostNumbers] = {};
};

using ArrayKernel = void (*)(const Device&, const ArrayCall&);

inline std::map<std::string, ArrayKernel>& ArrayKernels() {
  static std::map<std::string, ArrayKernel> kernels;
  return kernels;
}

}  // namespace fd

#define FD_ARRAY_KERNEL(name, function) \
  [[maybe_unused]] const auto declared_##name = ::fd::ArrayKernels().emplace(#name, function)

#define FD_EXPECT(condition) \
  ((condition) ? void() : throw std::logic_error(std::string(__func__) + ": expected " #condition))
