// Paddle's names of the dtypes, for messages.
#pragma once

#include <string>

#include "runtime/types.h"

namespace fd {

inline std::string NameOf(DType dtype) {
  constexpr const char* kNames[] = {"bool",    "int8",    "uint8",    "int32",        "int64",
                                    "float32", "float16", "bfloat16", "float8_e4m3fn"};
  static_assert(std::size(kNames) == kDTypeCount);
  return kNames[static_cast<int>(dtype)];
}

}  // namespace fd
