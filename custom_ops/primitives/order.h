// One total order for the entries of a row: by value, with NaN last and the two zeros equal, then lowest
// position first. Comparing keys as integers gives that order.
#pragma once

#include "runtime/errors.h"
#include "runtime/types.h"

namespace fd {

using Order = uint32_t;  // Grows with the value. No value has order 0.
using Key = uint64_t;    // The order, then the inverted position.

constexpr Order kNanOrder = 1;
constexpr Order kZeroOrder = 0x80000000u;
constexpr Key kLowestKey = Key{kNanOrder} << 32;
constexpr Key kNoCeiling = ~Key{0};
// Leaves room to step past the end of a row in 32 bits.
constexpr int64_t kMaxRowWidth = 2'000'000'000;

// The most keys that top_k.cuh selects in one pass.
constexpr int kMaxSelected = 256;

template <typename T>
struct FloatFormat;
template <>
struct FloatFormat<float> {
  using Bits = int32_t;
  static constexpr Bits kMagnitude = 0x7fffffff, kInfinity = 0x7f800000;
};
template <>
struct FloatFormat<Half> {
  using Bits = int16_t;
  static constexpr Bits kMagnitude = 0x7fff, kInfinity = 0x7c00;
};
template <>
struct FloatFormat<BFloat16> {
  using Bits = int16_t;
  static constexpr Bits kMagnitude = 0x7fff, kInfinity = 0x7f80;
};

template <typename T>
FD_HD Order OrderOf(T value) {
  using Format = FloatFormat<T>;
  const int32_t bits = BitCast<typename Format::Bits>(value), magnitude = bits & Format::kMagnitude;
  return magnitude > Format::kInfinity ? kNanOrder : kZeroOrder + (bits < 0 ? -magnitude : magnitude);
}

// The float32 that has this order.
FD_HD float ValueOf(Order order) {
  return BitCast<float>(order >= kZeroOrder ? order - kZeroOrder : kZeroOrder | (kZeroOrder - order));
}

FD_HD constexpr Key MakeKey(Order order, uint32_t position) { return Key{order} << 32 | ~position; }
// The keys above this one are usable: neither -inf nor NaN.
constexpr Key kUnusable = MakeKey(kZeroOrder - FloatFormat<float>::kInfinity, 0);

FD_HD Order OrderIn(Key key) { return key >> 32; }
FD_HD float ValueIn(Key key) { return ValueOf(OrderIn(key)); }
FD_HD uint32_t PositionIn(Key key) { return ~static_cast<uint32_t>(key); }

// The float32 before a positive one: `x > Before(y)` means `x >= y`.
FD_HD float Before(float positive) { return BitCast<float>(BitCast<uint32_t>(positive) - 1); }

inline void CheckRowWidth(const char* argument, int64_t width) {
  if (width <= kMaxRowWidth) return;
  throw ArgumentError(argument, "at most " + std::to_string(kMaxRowWidth) + " columns",
                      std::to_string(width));
}

}  // namespace fd
