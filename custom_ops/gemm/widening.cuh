// From codes to pairs of 16-bit floats, exactly.
#pragma once

#include "gemm/formats.h"
#include "primitives/mma.cuh"

namespace fd {

constexpr uint32_t kBothHalves = 0x10001;

// A code is put in the low bits of a power of two, which is then subtracted along with the zero point.
template <typename T, typename Format, bool kHasZeroPoint>
class Widener {
 public:
  FD_DEVICE explicit Widener(uint32_t zero_point = Format::kZeroCode) {
    if constexpr (kCodeFits) {
      addend_ = (kPower + zero_point * kBothHalves) | kSignBits;
    } else {
      addend_ = FromFloat<T>(Format::kZeroCode - static_cast<int>(zero_point)).bits * kBothHalves;
    }
  }

  FD_DEVICE uint32_t operator()(uint32_t word, int pair) const {
    const uint32_t codes = word >> pair * Format::kBits;
    if constexpr (kCodeFits) {
      return Add(MaskAndSet(codes, ((1 << Format::kBits) - 1) * kBothHalves, kPower), addend_);
    } else {
      // The eighth bit chooses whether 256 or 128 is subtracted.
      constexpr uint32_t kMinus256 = (kPower + 128 * kBothHalves) | kSignBits;
      uint32_t addend;
      asm("lop3.b32 %0, %1, %2, %3, 0x6a;"
          : "=r"(addend)
          : "r"(codes), "r"(0x80 * kBothHalves), "r"(kMinus256));
      const uint32_t values = Add(MaskAndSet(codes, 0x7f * kBothHalves, kPower), addend);
      return kHasZeroPoint ? Add(values, addend_) : values;
    }
  }

 private:
  // Only seven bits fit in bfloat16.
  static constexpr bool kCodeFits = Format::kBits < 8 || std::is_same_v<T, Half>;
  static constexpr uint32_t kPower = (std::is_same_v<T, Half> ? 0x6400 : 0x4300) * kBothHalves;
  static FD_DEVICE uint32_t Add(uint32_t a, uint32_t b) { return FmaPairs<T>(a, kPairOfOnes<T>, b); }
  uint32_t addend_;
};

// Gives a pair of a word's codes as the subnormal numbers that have their bits, with no arithmetic. That is
// linear up to 255 in both dtypes, and Hopper's tensor cores keep such numbers. Int4's odd pairs stay in the
// upper half of a byte.
template <typename Format>
FD_DEVICE uint32_t RawCodes(uint32_t word, int pair) {
  if constexpr (std::is_same_v<Format, Int4>)
    return word >> pair / 2 * 8 & (0xf << pair % 2 * 4) * kBothHalves;
  return pair == 0 ? word & 0xff * kBothHalves : __byte_perm(word, 0, 0x4341);
}
template <typename Format>
constexpr float kUnitOfOddPairs = std::is_same_v<Format, Int4> ? 1.0f / 16 : 1;

// Gives two neighbouring fp8 codes as float16. It needs sm_89.
FD_DEVICE uint32_t WidenFp8Pair(uint16_t codes) {
  uint32_t pair;
  asm("cvt.rn.f16x2.e4m3x2 %0, %1;" : "=r"(pair) : "h"(codes));
  return pair;
}

// Gives a word's even or odd fp8 codes as float16.
FD_DEVICE uint32_t WidenFp8(uint32_t word, bool takes_odd) {
  constexpr uint32_t kPairOf256 = 0x5c00 * kBothHalves;
  // The code of NaN carries into the bit that makes it a NaN of float16.
  uint32_t magnitudes = word & 0x7f7f7f7f;
  magnitudes |= (magnitudes + 0x01010101) & 0x80808080;
  const uint32_t fields = takes_odd ? magnitudes >> 1 & 0x7f807f80 : magnitudes << 7 & 0x7f807f80;
  // The two exponents' biases differ by 8.
  return MultiplyPairs<Half>(fields | (takes_odd ? word : word << 8) & kSignBits, kPairOf256);
}

}  // namespace fd
