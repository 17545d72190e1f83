// Loads, stores and products of a few neighbouring numbers at once.
#pragma once

#include <cmath>

#include "runtime/views.h"

namespace fd {

constexpr int kWidePiece = 8;

template <typename T, int kWidth>
struct Piece {
  T at[kWidth];
};

// On a GPU, a piece of 16 bytes or more must be aligned to 16.
template <int kWidth, typename T>
FD_HD Piece<T, kWidth> LoadPiece(const T* from) {
#ifdef __CUDA_ARCH__
  if constexpr (constexpr int kWords = kWidth * sizeof(T) / 16; kWords > 0) {
    return BitCast<Piece<T, kWidth>>(
        Piece<uint4, kWords>(*reinterpret_cast<const Piece<uint4, kWords>*>(from)));
  }
#endif
  return *reinterpret_cast<const Piece<T, kWidth>*>(from);
}

template <int kWidth, typename T>
FD_HD void StorePiece(T* to, const Piece<T, kWidth>& piece) {
#ifdef __CUDA_ARCH__
  if constexpr (constexpr int kWords = kWidth * sizeof(T) / 16; kWords > 0) {
    const auto words = BitCast<Piece<uint4, kWords>>(piece);
    FD_UNROLL
    for (int i = 0; i < kWords; ++i) __stwb(reinterpret_cast<uint4*>(to) + i, words.at[i]);
    return;
  }
#endif
  *reinterpret_cast<Piece<T, kWidth>*>(to) = piece;
}

template <int kWidth, typename T>
FD_HD Piece<float, kWidth> ToFloats(const Piece<T, kWidth>& piece) {
  Piece<float, kWidth> numbers;
  FD_UNROLL
  for (int j = 0; j < kWidth; ++j) numbers.at[j] = ToFloat(piece.at[j]);
  return numbers;
}

// A GPU rounds two numbers to 16 bits in less time than one.
template <typename T, int kWidth>
FD_HD Piece<T, kWidth> FromFloats(const Piece<float, kWidth>& numbers) {
  Piece<T, kWidth> piece;
#ifdef __CUDA_ARCH__
  if constexpr (sizeof(T) == 2 && kWidth % 2 == 0) {
    Piece<uint32_t, kWidth / 2> pairs;
    FD_UNROLL
    for (int j = 0; j < kWidth; j += 2) {
      const float low = numbers.at[j], high = numbers.at[j + 1];
      pairs.at[j / 2] = std::is_same_v<T, Half> ? BitCast<uint32_t>(__floats2half2_rn(low, high))
                                                : BitCast<uint32_t>(__floats2bfloat162_rn(low, high));
    }
    piece = BitCast<Piece<T, kWidth>>(pairs);
  } else
#endif
  {
    FD_UNROLL
    for (int j = 0; j < kWidth; ++j) piece.at[j] = FromFloat<T>(numbers.at[j]);
  }
  return piece;
}

template <int kWidth, typename T>
FD_HD Piece<float, kWidth> LoadFloats(const T* from) {
  return ToFloats(LoadPiece<kWidth>(from));
}
template <int kWidth, typename T>
FD_HD void StoreFloats(T* to, const Piece<float, kWidth>& numbers) {
  StorePiece(to, FromFloats<T>(numbers));
}

// The GPU fuses the multiplications and additions, so its last bits differ from the CPU's.
FD_HD float MultiplyAdd(float a, float b, float c) {
#ifdef __CUDA_ARCH__
  return fmaf(a, b, c);
#else
  return a * b + c;
#endif
}

FD_HD float InverseRoot(float value) {
#ifdef __CUDA_ARCH__
  return rsqrtf(value);
#else
  return 1 / sqrtf(value);
#endif
}

template <int kWidth>
FD_HD float Dot(const Piece<float, kWidth>& a, const Piece<float, kWidth>& b) {
  float sum = a.at[0] * b.at[0];
  FD_UNROLL
  for (int j = 1; j < kWidth; ++j) sum = MultiplyAdd(a.at[j], b.at[j], sum);
  return sum;
}

template <int kWidth>
FD_HD void AddScaledTo(Piece<float, kWidth>& sum, const Piece<float, kWidth>& a, float factor) {
  FD_UNROLL
  for (int j = 0; j < kWidth; ++j) sum.at[j] = MultiplyAdd(a.at[j], factor, sum.at[j]);
}

inline bool StartsAligned(const void* data) { return reinterpret_cast<uintptr_t>(data) % 16 == 0; }

// Whether every row is made of aligned wide pieces.
template <typename... T>
bool HaveWidePieces(const Rows<T>&... matrices) {
  return ((StartsAligned(matrices.data) && matrices.width % kWidePiece == 0 &&
           matrices.stride % kWidePiece == 0) &&
          ...);
}

// Calls `visit` with a value of the dtype's C++ type, and the width of a piece as a constant.
template <int kWide = kWidePiece, typename Visit>
void DispatchPieces(DType dtype, bool are_wide, const Visit& visit) {
  DispatchFloat(dtype, [&](auto zero) {
    if (are_wide) return visit(zero, std::integral_constant<int, kWide>{});
    visit(zero, std::integral_constant<int, 1>{});
  });
}

}  // namespace fd
