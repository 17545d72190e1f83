// Checks one call's arguments against the op's declaration. Nothing here reads or writes tensor contents.
#pragma once

#include <array>

#include "binding/paddle_api.h"
#include "runtime/compact.h"
#include "runtime/declaration.h"

namespace fd {

// A tensor, null for None, or the value of a number or a flag.
struct Argument {
  const paddle::Tensor* tensor = nullptr;
  int64_t integer = 0;
  float real = 0;
};
using Arguments = std::array<Argument, kMaxParams>;

bool IsRequested(const Param& result, const Arguments& arguments);

struct CheckedTensor {
  void* data;  // Null if the tensor is empty or absent.
  bool on_gpu;
  // In the param's own rank, so a vector given as [n, 1] has the sizes {1, 1, n}.
  Strided layout;
};

struct CheckedCall {
  phi::Place place;
  DType float_dtype = DType::kFloat32;
  std::array<int64_t, kMaxSymbols> symbols;
  std::array<CheckedTensor, kMaxParams> tensors;

  int64_t SizeOf(const Axis& axis) const {
    return axis.offset + (axis.symbol < 0 ? 0 : symbols[axis.symbol]);
  }
};

// Throws ArgumentError.
CheckedCall Check(const Declaration& op, const Arguments& arguments);

// Whether the axes from `first_axis` on are laid out without gaps.
bool IsDense(const Strided& layout, int first_axis = 0);

}  // namespace fd
