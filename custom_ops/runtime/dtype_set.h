// The dtypes that an argument or a result may have, derived from the element type of its view.
#pragma once

#include <optional>
#include <tuple>

#include "runtime/types.h"

namespace fd {

constexpr int kMaxDTypeVariables = 8;

struct DTypeSet {
  uint32_t members = 0;  // A bit for each DType.
  int variable = -1;     // The index of its DTypeVariable, or -1 for a fixed dtype.

  bool Has(DType dtype) const { return members >> static_cast<int>(dtype) & 1; }
  DType First() const { return static_cast<DType>(__builtin_ctz(members)); }

  template <typename Holds>
  std::optional<DType> FirstThat(const Holds& holds) const {
    for (uint32_t left = members; left != 0; left &= left - 1) {
      if (const DType dtype = DTypeSet{left}.First(); holds(dtype)) return dtype;
    }
    return std::nullopt;
  }
};

namespace detail {

// In the order of DType.
using ElementTypes = std::tuple<bool, int8_t, uint8_t, int32_t, int64_t, float, Half, BFloat16, Float8>;
static_assert(std::tuple_size_v<ElementTypes> == kDTypeCount);

template <typename T, int kFrom = 0>
constexpr uint32_t BitOf() {
  static_assert(kFrom < kDTypeCount, "not an element type that arguments can have");
  if constexpr (std::is_same_v<T, std::tuple_element_t<kFrom, ElementTypes>>) {
    return 1u << kFrom;
  } else {
    return BitOf<T, kFrom + 1>();
  }
}

}  // namespace detail

template <typename T>
struct DTypesOf {
  static constexpr DTypeSet kSet{detail::BitOf<T>()};
};

template <int kIndex, typename... Allowed>
struct DTypesOf<DTypeVariable<kIndex, Allowed...>> {
  static_assert(0 <= kIndex && kIndex < kMaxDTypeVariables);
  static constexpr DTypeSet kSet{(detail::BitOf<Allowed>() | ...), kIndex};
};

}  // namespace fd
