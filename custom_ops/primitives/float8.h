// Conversion to float8_e4m3fn: to the nearest code, ties to even, saturating at 448.
#pragma once

#include "primitives/pieces.h"

namespace fd {

constexpr float kLargestFp8 = 448;

FD_HD Float8 ToFloat8(float value) {
  const float magnitude = Min(fabsf(value), float{kLargestFp8});
  const uint32_t bits = BitCast<uint32_t>(magnitude), sign = BitCast<uint32_t>(value) >> 24 & 0x80;
  const uint32_t normal = ((bits + 0x7ffffu + (bits >> 20 & 1)) >> 20) - (120 << 3);
  // Adding 2^14 leaves a subnormal's bits, rounded, at the low end of the sum.
  const uint32_t subnormal = BitCast<uint32_t>(magnitude + 0x1p14f) & 0xf;
  return {static_cast<uint8_t>(value != value ? 0x7f : sign | (magnitude < 0x1p-6f ? subnormal : normal))};
}

#ifdef __CUDACC__
// It needs sm_89.
FD_DEVICE uint16_t ToFloat8Pair(float low, float high) {
  uint16_t codes;
  asm("cvt.rn.satfinite.e4m3x2.f32 %0, %1, %2;" : "=h"(codes) : "f"(high), "f"(low));
  return codes;
}
#endif

template <int kWidth>
FD_HD void StoreFloat8(Float8* to, const Piece<float, kWidth>& numbers) {
#if __CUDA_ARCH__ >= 890
  if constexpr (kWidth % 2 == 0) {
    Piece<uint16_t, kWidth / 2> pairs;
    FD_UNROLL
    for (int j = 0; j < kWidth; j += 2) pairs.at[j / 2] = ToFloat8Pair(numbers.at[j], numbers.at[j + 1]);
    StorePiece(reinterpret_cast<uint16_t*>(to), pairs);
  } else
#endif
  {
    Piece<Float8, kWidth> codes;
    FD_UNROLL
    for (int j = 0; j < kWidth; ++j) codes.at[j] = ToFloat8(numbers.at[j]);
    StorePiece(to, codes);
  }
}

// A piece of this many codes is one 16-byte store.
constexpr int kCodePiece = 16;

// `a` may be NaN, and is then passed over.
FD_HD float LargerNumber(float a, float b) {
#ifdef __CUDA_ARCH__
  return fmaxf(a, b);
#else
  return a > b ? a : b;
#endif
}

template <int kWidth>
FD_HD float LargestMagnitude(const Piece<float, kWidth>& numbers, float largest = 0) {
  FD_UNROLL
  for (const float number : numbers.at) largest = LargerNumber(fabsf(number), largest);
  return largest;
}

}  // namespace fd
