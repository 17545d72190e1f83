// What an op sees of its tensors. A const element type marks an argument as read-only.
#pragma once

#include "runtime/types.h"

namespace fd {

// A vector, given as [n] or [n, 1].
template <typename T>
struct Span {
  using Element = T;
  T* data = nullptr;
  int64_t size = 0;
  DType dtype = {};

  FD_HD T& operator[](int64_t index) const { return data[index]; }
  // For indices that come from tensor contents: reads outside give `otherwise`, writes are dropped.
  template <typename U>
  FD_HD auto Get(int64_t index, U otherwise) const {
    return InRange(index, size) ? data[index] : static_cast<std::remove_const_t<T>>(otherwise);
  }
  template <typename U>
  FD_HD void Set(int64_t index, U value) const {
    if (InRange(index, size)) data[index] = static_cast<T>(value);
  }
  template <typename U>
  FD_HD Span<U> As() const {
    return {reinterpret_cast<U*>(data), size, dtype};
  }
};

// A matrix whose rows are contiguous. Only a read-only one can have `stride != width`.
template <typename T>
struct Rows {
  using Element = T;
  T* data = nullptr;
  int64_t count = 0;
  int64_t width = 0;
  int64_t stride = 0;
  DType dtype = {};

  FD_HD Span<T> operator[](int64_t row) const { return {data + row * stride, width, dtype}; }
  template <typename U>
  FD_HD Rows<U> As() const {
    return {reinterpret_cast<U*>(data), count, width, stride, dtype};
  }
};

// One element that may be on the host although the op runs on a GPU. See Device::Read.
template <typename T>
struct Cell {
  using Element = T;
  T* data = nullptr;
  bool on_gpu = false;
};

}  // namespace fd
