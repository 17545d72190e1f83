// The arguments that describe a packed weight, and their checks.
#pragma once

#include "gemm/job.h"
#include "runtime/declaration.h"

namespace fd {

// Tiles count rows, outputs and K in 32 bits.
constexpr int64_t kMaxGemmSize = 1 << 30;

inline void CheckMultiple(const char* argument, const char* axis, int64_t size, int multiple) {
  if (size > 0 && size % multiple == 0 && size <= kMaxGemmSize) return;
  throw ArgumentError(argument,
                      std::string(axis) + " to be a multiple of " + std::to_string(multiple) + " from " +
                          std::to_string(multiple) + " to 2^30",
                      std::to_string(size));
}

struct FormatArguments {
  std::string_view format;  // Such as "int4" or "weight_only_int8".
  int64_t group_size;

  int bits() const { return format.back() == '4' ? Int4::kBits : Int8::kBits; }

  PackedLayout CheckedLayout(const char* argument, int64_t n, int64_t k) const {
    if (group_size != -1 && group_size != kBlockK && group_size != 2 * kBlockK)
      throw ArgumentError("group_size", "-1, 64 or 128", std::to_string(group_size));
    CheckMultiple(argument, "K", k, kBlockK);
    CheckMultiple(argument, "N", n, kOutputMultiple);
    return {bits(), n, k, group_size > 0, group_size > kBlockK};
  }
};

struct WeightArguments : FormatArguments {
  Array<const int8_t> codes;
  Array<const AnyHalf> scales;

  PackedWeight CheckedWeight(const char* codes_name, const char* scales_name) const {
    const PackedLayout layout = CheckedLayout(codes_name, codes.sizes[0] * 8 / bits(), codes.sizes[1]);
    if (scales.sizes[0] != layout.groups() || scales.sizes[1] != layout.n) {
      const auto shape = [](bool has_groups, int64_t groups, int64_t n) {
        return "[" + (has_groups ? std::to_string(groups) + ", " : "") + std::to_string(n) + "]";
      };
      throw ArgumentError(scales_name,
                          "shape " + shape(layout.has_groups, layout.groups(), layout.n) + " for this " +
                              std::string(format) + " weight and a group_size of " +
                              std::to_string(group_size),
                          shape(scales.omitted_axes == 0, scales.sizes[0], scales.sizes[1]));
    }
    return {
        layout,
        reinterpret_cast<const char*>(codes.data),
        {reinterpret_cast<const AnyFloat*>(scales.data), layout.groups(), layout.n, layout.n, scales.dtype}};
  }
};

}  // namespace fd
