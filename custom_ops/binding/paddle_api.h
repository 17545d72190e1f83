// The part of Paddle that the binding uses. Paddle 2.6 and 3.x share all of it.
#pragma once

#include <Python.h>

#include "paddle/common/ddim.h"
#include "paddle/phi/api/ext/op_meta_info.h"
#include "paddle/phi/api/include/api.h"

#include "runtime/types.h"

namespace fd {

constexpr paddle::DataType ToPaddle(DType dtype) {
  switch (dtype) {
    case DType::kBool:
      return paddle::DataType::BOOL;
    case DType::kInt32:
      return paddle::DataType::INT32;
    case DType::kInt64:
      return paddle::DataType::INT64;
    case DType::kFloat32:
      return paddle::DataType::FLOAT32;
    case DType::kFloat16:
      return paddle::DataType::FLOAT16;
    case DType::kBFloat16:
      return paddle::DataType::BFLOAT16;
    default:
      return paddle::DataType::UNDEFINED;
  }
}

inline std::string NameOf(DType dtype) {
  if (dtype == DType::kAnyHalf) return "float16 or bfloat16";
  return dtype == DType::kAnyFloat ? "float32, float16 or bfloat16" : phi::DataTypeToString(ToPaddle(dtype));
}

}  // namespace fd
