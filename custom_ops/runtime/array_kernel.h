// The call of `map_reduce`, the kernel under fastdeploy_ops/_arrays.py. The binding checks only that each
// view lies inside its tensor. Any other kernel is a declared op.
#pragma once

#include <stdexcept>
#include <string>

#include "runtime/contiguous.h"

namespace fd {

// Without a tensor, an element's value is `constant` plus its offset. That gives numbers and ranges.
struct View : Strided {
  char* data = nullptr;
  DType dtype = DType::kFloat32;
  float constant = 0;
  bool given = false;  // False for None.
};

// The first view is the result. It is not empty, and it decides the device.
struct ArrayCall {
  static constexpr int kMostViews = 4, kMostNumbers = 4;
  View views[kMostViews] = {};
  double numbers[kMostNumbers] = {};
};

}  // namespace fd

#define FD_EXPECT(condition) \
  ((condition) ? void() : throw std::logic_error(std::string(__func__) + ": expected " #condition))
