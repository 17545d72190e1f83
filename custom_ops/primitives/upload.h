// Short vectors that a caller keeps on the CPU, made readable by a GPU's kernels without a wait.
#pragma once

#include <algorithm>

#include "runtime/errors.h"
#include "runtime/for_each.h"

namespace fd {
namespace detail {

// The values travel as the kernel's arguments. A copy from pageable memory could wait for the stream, and one
// from pinned memory would race with the caller's next write.
template <typename T>
struct UploadPiece {
  static constexpr int kSize = 2048 / sizeof(T);
  T* to;
  T values[kSize];

  FD_HD void operator()(int64_t i) const { to[i] = values[i]; }
};

}  // namespace detail

// The first `count` entries of an argument that is declared OrOnHost, in the call's place.
template <typename T>
Span<const T> Uploaded(const Device& device, const char* argument, Span<const T> values, int64_t count) {
  if (!device.is_gpu() || !values.on_host) return values;
  if (device.IsCapturing())
    throw ArgumentError(argument, "a GPU tensor, since a CUDA graph is being captured", "a CPU tensor");
  const Span<T> copy = device.Scratch<T>(count);
  detail::UploadPiece<T> piece{};
  for (int64_t first = 0; first < count; first += piece.kSize) {
    const int64_t size = Min(count - first, piece.kSize);
    piece.to = copy.data + first;
    std::copy_n(values.data + first, size, piece.values);
    ForEach(device, size, piece);
  }
  return copy.template As<const T>();
}

}  // namespace fd
