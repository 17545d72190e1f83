// From fp8 codes to float32, exactly.
#pragma once

#include "runtime/types.h"

namespace fd {

// Works on one code, or on a vector of words with a code in the low byte of each.
template <typename Bits, typename Floats>
FD_HD void ValuesOfFp8(const Bits& codes, Floats& values) {
  const Bits magnitudes = codes & 0x7f, as_normal = (magnitudes << 20) + (120u << 23);
  memcpy(&values, &as_normal, sizeof(values));
  // Subnormal floats are slow, so a subnormal code comes from the normal number with its fields.
  values = magnitudes < 8 ? 2 * values - 0x1p-6f : values;
  Bits bits;
  memcpy(&bits, &values, sizeof(bits));
  bits = (magnitudes == 0x7f ? bits | 0x7f800000 : bits) | (codes & 0x80) << 24;
  memcpy(&values, &bits, sizeof(values));
}

FD_HD float ValueOf(Float8 code) {
  float value;
  ValuesOfFp8<uint32_t>(code.bits, value);
  return value;
}

}  // namespace fd
