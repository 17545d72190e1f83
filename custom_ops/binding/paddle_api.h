// The part of Paddle that the binding uses. Paddle 2.6 and 3.x share all of it.
#pragma once

#include <Python.h>

#include "paddle/common/ddim.h"
#include "paddle/phi/api/ext/op_meta_info.h"
#include "paddle/phi/api/include/api.h"

#include "runtime/dtype_names.h"
#include "runtime/dtype_set.h"

namespace fd {

#if __has_include("paddle/phi/common/float8_e4m3fn.h")
constexpr paddle::DataType kPaddleFloat8 = paddle::DataType::FLOAT8_E4M3FN;
#else
constexpr paddle::DataType kPaddleFloat8 = paddle::DataType::UINT8;
#endif

inline paddle::DataType ToPaddle(DType dtype) {
  using Type = paddle::DataType;
  static constexpr Type kTypes[kDTypeCount] = {Type::BOOL,    Type::INT8,     Type::UINT8,
                                               Type::INT32,   Type::INT64,    Type::FLOAT32,
                                               Type::FLOAT16, Type::BFLOAT16, kPaddleFloat8};
  return kTypes[static_cast<int>(dtype)];
}

inline std::optional<DType> FromPaddle(paddle::DataType given, DTypeSet allowed) {
  return allowed.FirstThat([&](DType dtype) { return ToPaddle(dtype) == given; });
}

// Joins names as in "a, b or c".
inline std::string Alternatives(const std::vector<std::string>& names) {
  std::string text;
  for (size_t i = 0; i < names.size(); ++i)
    text += (i == 0 ? "" : i + 1 == names.size() ? " or " : ", ") + names[i];
  return text;
}

inline std::string NameOf(DTypeSet dtypes) {
  std::vector<std::string> names;
  for (int i = 0; i < kDTypeCount; ++i) {
    if (const auto dtype = static_cast<DType>(i); dtypes.Has(dtype)) names.push_back(NameOf(dtype));
  }
  return Alternatives(names);
}

}  // namespace fd
