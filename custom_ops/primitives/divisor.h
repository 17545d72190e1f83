// Division by a number that the host knows. On a GPU, `/` is a chain of about 25 instructions.
#pragma once

#include "runtime/types.h"

namespace fd {

// Both numbers must be from 0 to 2^31 - 1, and the divisor above 0.
class Divisor {
 public:
  Divisor() = default;
  explicit Divisor(int value) : value_(value) {
    while (int64_t{1} << shift_ < value) ++shift_;
    multiplier_ = (((uint64_t{1} << shift_) - value) << 32) / value + 1;
  }

  FD_HD operator int() const { return value_; }
  FD_HD int Quotient(uint32_t n) const {
    return (static_cast<uint32_t>(uint64_t{n} * multiplier_ >> 32) + n) >> shift_;
  }
  FD_HD int Remainder(int n) const { return n - Quotient(n) * value_; }

 private:
  int value_ = 1, shift_ = 0;
  uint32_t multiplier_ = 1;
};

}  // namespace fd
