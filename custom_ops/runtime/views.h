// What an op sees of its tensors. A const element type marks an argument as read-only.
#pragma once

#include "runtime/types.h"

namespace fd {

// A vector, given as [n] or [n, 1].
template <typename T>
struct Span {
  T* data = nullptr;
  int64_t size = 0;
  DType dtype = {};
  bool given = false;    // False for None, and for an argument that this form of the op lacks.
  bool on_host = false;  // An argument's data is in the CPU's memory.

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
  // Starts to load an entry on the GPU, so that a later read of it waits less.
  FD_HD void Prefetch([[maybe_unused]] int64_t index) const {
#ifdef __CUDA_ARCH__
    if (InRange(index, size)) asm volatile("prefetch.global.L1 [%0];" ::"l"(data + index));
#endif
  }
  // The part of [first, first + count) that exists.
  FD_HD Span Part(int64_t first, int64_t count = INT64_MAX) const {
    if (!InRange(first, size)) return {data, 0, dtype};
    return {data + first, Clamp(count, 0, size - first), dtype};
  }
  template <typename U>
  FD_HD Span<U> As() const {
    return {reinterpret_cast<U*>(data), size, dtype};
  }
};

// A setting given as a vector with an entry for each row, or as one number. For None, `number` keeps its
// initial value.
template <typename T>
struct PerRow {
  Span<const T> values;
  T number;

  constexpr PerRow(T when_none = {}) : number(when_none) {}
  FD_HD T operator[](int64_t row) const { return values.given ? values[row] : number; }
};

// A matrix whose rows are contiguous. Only a read-only one can have `stride != width`.
template <typename T>
struct Rows {
  T* data = nullptr;
  int64_t count = 0;
  int64_t width = 0;
  int64_t stride = 0;
  DType dtype = {};
  bool given = false;

  FD_HD Span<T> operator[](int64_t row) const { return {data + row * stride, width, dtype}; }
  template <typename U>
  FD_HD Rows<U> As() const {
    return {reinterpret_cast<U*>(data), count, width, stride, dtype};
  }
};

// A contiguous stack of matrices.
template <typename T>
struct Cube {
  T* data = nullptr;
  int64_t count = 0;
  int64_t rows = 0;
  int64_t width = 0;

  FD_HD Rows<T> operator[](int64_t index) const { return {data + index * rows * width, rows, width, width}; }
};

// A Cube whose dtype the call chooses, or that can be None.
template <typename T>
struct TypedCube : Cube<T> {
  DType dtype = {};
  bool given = false;

  // The rows of all the matrices, as one.
  template <typename U = T>
  FD_HD Rows<U> Flat() const {
    return {reinterpret_cast<U*>(this->data), this->count * this->rows, this->width, this->width, dtype};
  }
};

constexpr int kMaxRank = 6;

// A contiguous tensor with any number of axes. `sizes` has an entry for each declared one.
template <typename T>
struct Array {
  T* data = nullptr;
  int64_t sizes[kMaxRank] = {};
  DType dtype = {};
  bool given = false;
  uint8_t omitted_axes = 0;
};

// The slot's entry of a tensor that has one for each slot, or a single one for all.
template <typename View>
FD_HD auto OwnOrShared(const View& view, int64_t slot) {
  return view[view.count == 1 ? 0 : slot];
}

// Copies as many entries as both have. Each batch is loaded before it is stored: the views might overlap, so
// the compiler would otherwise wait for each store before the next load.
template <typename T, typename From>
FD_HD void CopyFitting(Span<T> to, Span<From> from) {
  constexpr int kInFlight = 4;
  const int64_t count = Min(to.size, from.size);
  for (int64_t first = 0; first < count; first += kInFlight) {
    T values[kInFlight];
    FD_UNROLL
    for (int j = 0; j < kInFlight; ++j) values[j] = first + j < count ? from[first + j] : T{};
    FD_UNROLL
    for (int j = 0; j < kInFlight; ++j) {
      if (first + j < count) to[first + j] = values[j];
    }
  }
}

// Copies `from` to the entries of `to` from `first` on, and drops what falls outside on either side.
template <typename T, typename From>
FD_HD void CopyAt(Span<T> to, int64_t first, Span<From> from) {
  CopyFitting(to.Part(Max(first, 0)), from.Part(Max(-first, 0)));
}

template <typename T>
FD_HD void Fill(Span<T> to, int value) {
  for (int64_t i = 0; i < to.size; ++i) to[i] = value;
}

// One element that may be on the host although the op runs on a GPU. See Device::Read.
template <typename T>
struct Cell {
  T* data = nullptr;
  bool on_gpu = false;
};

}  // namespace fd
