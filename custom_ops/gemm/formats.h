// Paddle's packed layouts of int8 and int4 weights.
//
// A line of 128 bytes has a block of 64 values of K, for each of a few neighbouring outputs. The lines of
// those outputs follow each other along K. Each 32-bit word is one thread's part of a tensor-core operand:
// its two halves hold the codes of an even and the next odd k.
#pragma once

#include "runtime/types.h"

namespace fd {

constexpr int kBlockK = 64, kLineBytes = 128, kLineWords = kLineBytes / 4;

template <int kCodeBits>
struct PackedFormat {
  static constexpr int kBits = kCodeBits;
  // A code is its value plus this.
  static constexpr int kZeroCode = 1 << (kBits - 1), kLargestValue = kZeroCode - 1;
  static constexpr int kWordCodes = 32 / kBits, kWordPairs = kWordCodes / 2;
  static constexpr int kRowWords = kBlockK / kWordCodes, kLineRows = kLineWords / kRowWords;

  // Where in its block the code at `place` of a line's word belongs. Place 0 is the lowest bits.
  static FD_HD constexpr int KOf(int word, int place) {
    return word % kRowWords / 4 * 4 * kWordCodes + place % kWordPairs * 8 + word % 4 * 2 + place / kWordPairs;
  }
  // Which of its line's outputs the word belongs to.
  static FD_HD constexpr int RowOf(int word) { return word / kRowWords; }
  static FD_HD constexpr int ValueOf(uint32_t word, int place) {
    return static_cast<int>(word >> place * kBits & (1 << kBits) - 1) - kZeroCode;
  }
};

using Int4 = PackedFormat<4>;
using Int8 = PackedFormat<8>;

// Calls `visit` with a value of the format's type.
template <typename Visit>
void DispatchFormat(int bits, const Visit& visit) {
  bits == Int4::kBits ? visit(Int4{}) : visit(Int8{});
}

// The same for a 16-bit dtype.
template <typename Visit>
void DispatchHalf(DType dtype, const Visit& visit) {
  dtype == DType::kFloat16 ? visit(Half{}) : visit(BFloat16{});
}

}  // namespace fd
