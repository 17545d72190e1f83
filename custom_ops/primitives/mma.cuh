// The tensor-core instructions of sm_80 and later: `ldmatrix`, `mma.sync`, and arithmetic on 16-bit pairs.
// In a fragment, lane 4g + t holds columns 2t and 2t + 1 of row g of an 8 x 8 matrix.
#pragma once

#include "primitives/async_copy.cuh"

namespace fd {

// Lanes 8i to 8i + 7 point at the rows of matrix i.
template <bool kTransposed>
FD_DEVICE void LoadMatrices(const char* row, uint32_t* to) {
  if constexpr (kTransposed) {
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0, %1, %2, %3}, [%4];"
                 : "=r"(to[0]), "=r"(to[1]), "=r"(to[2]), "=r"(to[3])
                 : "r"(SharedAddress(row))
                 : "memory");
  } else {
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
                 : "=r"(to[0]), "=r"(to[1]), "=r"(to[2]), "=r"(to[3])
                 : "r"(SharedAddress(row))
                 : "memory");
  }
}

// Adds the product of a 16 x 16 and a 16 x 8 matrix to `sum`. With fp8, which needs sm_89 and CUDA 12.4, they
// are 16 x 32 and 32 x 8.
template <typename T>
FD_DEVICE void MmaAccumulate(float (&sum)[4], const uint32_t (&a)[4], uint32_t b0, uint32_t b1) {
#define FD_MMA(k, type)                                                      \
  asm("mma.sync.aligned.m16n8k" k ".row.col.f32." type "." type              \
      ".f32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};" \
      : "+f"(sum[0]), "+f"(sum[1]), "+f"(sum[2]), "+f"(sum[3])               \
      : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b0), "r"(b1))
  if constexpr (std::is_same_v<T, Half>) {
    FD_MMA("16", "f16");
  } else if constexpr (std::is_same_v<T, BFloat16>) {
    FD_MMA("16", "bf16");
  } else {
    FD_MMA("32", "e4m3");
  }
#undef FD_MMA
}

// The same for 16 x 8 and 8 x 8 numbers, of which the tensor cores read the first 19 bits.
FD_DEVICE void MmaAccumulateTf32(float (&sum)[4], const float (&a)[4], float b0, float b1) {
  const auto bits = [](float number) { return BitCast<uint32_t>(number); };
  asm("mma.sync.aligned.m16n8k8.row.col.f32.tf32.tf32.f32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, "
      "{%0, %1, %2, %3};"
      : "+f"(sum[0]), "+f"(sum[1]), "+f"(sum[2]), "+f"(sum[3])
      : "r"(bits(a[0])), "r"(bits(a[1])), "r"(bits(a[2])), "r"(bits(a[3])), "r"(bits(b0)), "r"(bits(b1)));
}

template <typename T>
FD_DEVICE uint32_t PackPair(float low, float high) {
  if constexpr (std::is_same_v<T, Half>) return BitCast<uint32_t>(__floats2half2_rn(low, high));
  return BitCast<uint32_t>(__floats2bfloat162_rn(low, high));
}

// Computes a * b + c for both 16-bit halves of the words.
template <typename T>
FD_DEVICE uint32_t FmaPairs(uint32_t a, uint32_t b, uint32_t c) {
  if constexpr (std::is_same_v<T, Half>) {
    asm("fma.rn.f16x2 %0, %0, %1, %2;" : "+r"(a) : "r"(b), "r"(c));
  } else {
    asm("fma.rn.bf16x2 %0, %0, %1, %2;" : "+r"(a) : "r"(b), "r"(c));
  }
  return a;
}

constexpr uint32_t kSignBits = 0x80008000;
template <typename T>
constexpr uint32_t kPairOfOnes = std::is_same_v<T, Half> ? 0x3c003c00 : 0x3f803f80;

template <typename T>
FD_DEVICE uint32_t MultiplyPairs(uint32_t a, uint32_t b) {
  return FmaPairs<T>(a, b, kSignBits);
}

// Over the four lanes that share a row of a fragment.
FD_DEVICE float SumOfQuad(float value) {
  value += __shfl_xor_sync(kAllLanes, value, 1);
  return value + __shfl_xor_sync(kAllLanes, value, 2);
}
FD_DEVICE float LargestOfQuad(float value) {
  value = fmaxf(value, __shfl_xor_sync(kAllLanes, value, 1));
  return fmaxf(value, __shfl_xor_sync(kAllLanes, value, 2));
}

// (bits & mask) | set, in one instruction. Given two constants, the compiler would use two.
FD_DEVICE uint32_t MaskAndSet(uint32_t bits, uint32_t mask, uint32_t set) {
  asm("lop3.b32 %0, %0, %1, %2, 0xea;" : "+r"(bits) : "r"(mask), "r"(set));
  return bits;
}

}  // namespace fd
