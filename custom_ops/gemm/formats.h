// How a weight's numbers lie in memory.
//
// All main loops take K in blocks: 128 bytes of each row of x. A line is 128 bytes of the weight.
#pragma once

#include "runtime/types.h"

namespace fd {

constexpr int kLineBytes = 128, kLineWords = kLineBytes / 4;

enum class WeightFormat : uint8_t { kInt4, kInt8, kFp8, kRows, kColumns };

FD_HD bool IsQuantized(WeightFormat format) {
  return format != WeightFormat::kRows && format != WeightFormat::kColumns;
}

// Paddle's layouts of int8 and int4 weights. A line has a block of K for each of a few neighbouring outputs,
// and the lines of those outputs follow each other along K. Each 32-bit word is one thread's part of a
// tensor-core operand: its two halves hold the codes of an even and the next odd k.
template <int kCodeBits>
struct PackedFormat {
  static constexpr int kBits = kCodeBits, kBlockK = 64;
  // A code is its value plus a zero point, which is kZeroCode unless the weight has its own.
  static constexpr int kZeroCode = 1 << (kBits - 1), kLargestValue = kZeroCode - 1,
                       kLargestZeroPoint = 1 << kBits;
  static constexpr int kWordCodes = 32 / kBits, kWordPairs = kWordCodes / 2;
  static constexpr int kRowWords = kBlockK / kWordCodes, kLineRows = kLineWords / kRowWords;

  // Where in its block the code at `place` of a line's word belongs. Place 0 is the lowest bits.
  static FD_HD constexpr int KOf(int word, int place) {
    return word % kRowWords / 4 * 4 * kWordCodes + place % kWordPairs * 8 + word % 4 * 2 + place / kWordPairs;
  }
  // Which of its line's outputs the word belongs to.
  static FD_HD constexpr int RowOf(int word) { return word / kRowWords; }
  static FD_HD constexpr int CodeOf(uint32_t word, int place) {
    return word >> place * kBits & (1 << kBits) - 1;
  }
};

using Int4 = PackedFormat<4>;
using Int8 = PackedFormat<8>;

// Codes of float8_e4m3fn as [N, K]. The rows of x are such codes too.
struct Fp8 {
  static constexpr int kBits = 8, kBlockK = 128, kWordCodes = 4, kRowWords = kLineWords, kLineRows = 1;

  static FD_HD constexpr int KOf(int word, int place) { return word * kWordCodes + place; }
  static FD_HD constexpr int RowOf(int) { return 0; }
};

// Unquantised numbers as [N, K].
struct Rows16 {
  static constexpr int kBits = 16, kBlockK = 64, kLineRows = 1;
};

// Unquantised numbers as [K, N]. A line has a panel of neighbouring outputs, for one k.
struct Columns16 {
  static constexpr int kBits = 16, kBlockK = 64, kLineRows = 1, kPanelOutputs = 64;
};

template <typename Format>
constexpr bool kIsPacked = std::is_same_v<Format, Int4> || std::is_same_v<Format, Int8>;

template <typename Format>
constexpr bool kIsQuantized = Format::kBits < 16;

// Each of these calls `visit` with a value of the format's type.
template <typename Visit>
void DispatchPacked(WeightFormat format, const Visit& visit) {
  format == WeightFormat::kInt4 ? visit(Int4{}) : visit(Int8{});
}
template <typename Visit>
void DispatchQuantized(WeightFormat format, const Visit& visit) {
  format == WeightFormat::kFp8 ? visit(Fp8{}) : DispatchPacked(format, visit);
}

}  // namespace fd
