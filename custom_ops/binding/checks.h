// Checks one call's arguments against the op's declaration. Nothing here reads or writes tensor contents.
#pragma once

#include <array>
#include <bitset>

#include "binding/paddle_api.h"
#include "runtime/contiguous.h"
#include "runtime/declaration.h"

namespace fd {

// A tensor, null for None, or the value of an attribute.
struct Argument {
  const paddle::Tensor* tensor = nullptr;
  int64_t integer = 0;
  float real = 0;
  std::string_view text;
};
using Arguments = std::array<Argument, kMaxParams>;

bool IsRequested(const Param& result, const Arguments& arguments);

struct CheckedTensor {
  void* data;  // Null if the tensor is empty or absent.
  bool on_gpu;
  DType dtype;
  // It has the declared rank, so a vector given as [n, 1] has the one size n.
  Strided layout;
  uint8_t omitted_axes;
};

// What a call's tensors have made of each DTypeVariable.
using DTypeVariables = std::array<std::optional<DType>, kMaxDTypeVariables>;

// No memory bounds the axes of an empty tensor, so a kernel could spin on one, or overflow.
constexpr int64_t kLongestEmptyAxis = 1 << 24;

struct CheckedCall {
  phi::Place place;
  DTypeVariables dtypes;
  std::array<int64_t, kMaxSymbols> symbols;
  std::bitset<kMaxSymbols> omitted;  // The symbols of axes that the call left out.
  std::array<CheckedTensor, kMaxParams> tensors;
  // The position of an empty tensor with an axis past kLongestEmptyAxis.
  std::optional<int> oversized;

  int64_t SizeOf(const Axis& axis) const {
    return axis.offset + (axis.symbol < 0 ? 0 : symbols[axis.symbol]);
  }
};

[[noreturn]] void RefuseOversized(const Declaration& op, const Arguments& arguments, int position);

// Throws ArgumentError.
CheckedCall Check(const Declaration& op, const Arguments& arguments);

}  // namespace fd
