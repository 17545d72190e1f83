// Element types and small helpers that host and device code share.
#pragma once

#include <cstdint>
#include <cstring>
#include <type_traits>

#ifdef __CUDACC__
#include <cuda_bf16.h>
#include <cuda_fp16.h>
#define FD_HD __host__ __device__ __forceinline__
#define FD_DEVICE __device__ __forceinline__
#else
#define FD_HD inline __attribute__((always_inline))
#endif

#ifdef __CUDA_ARCH__
#define FD_UNROLL _Pragma("unroll")
#else
#define FD_UNROLL
#endif

namespace fd {

enum class DType : uint8_t { kBool, kInt8, kUInt8, kInt32, kInt64, kFloat32, kFloat16, kBFloat16, kFloat8 };
constexpr int kDTypeCount = static_cast<int>(DType::kFloat8) + 1;

struct Half {
  uint16_t bits;
};
struct BFloat16 {
  uint16_t bits;
};
// float8_e4m3fn. Paddle 2.6 has no such dtype, so there the codes are uint8 with the same bits.
struct Float8 {
  uint8_t bits;
};

// An element type that each call chooses among `Allowed`. All of a call's tensors that have the same `kIndex`
// must share one dtype.
template <int kIndex, typename... Allowed>
struct DTypeVariable;
using AnyFloat = DTypeVariable<0, float, Half, BFloat16>;
using AnyHalf = DTypeVariable<0, Half, BFloat16>;

FD_HD constexpr int SizeOf(DType dtype) {
  if (dtype == DType::kInt64) return 8;
  if (dtype == DType::kInt32 || dtype == DType::kFloat32) return 4;
  return dtype == DType::kFloat16 || dtype == DType::kBFloat16 ? 2 : 1;
}

// Calls `visit` with a value of the C++ type behind a floating-point dtype.
template <typename Visit>
void DispatchFloat(DType dtype, const Visit& visit) {
  if (dtype == DType::kFloat16) return visit(Half{});
  if (dtype == DType::kBFloat16) return visit(BFloat16{});
  visit(float{});
}

// The same for a 16-bit dtype.
template <typename Visit>
void DispatchHalf(DType dtype, const Visit& visit) {
  dtype == DType::kFloat16 ? visit(Half{}) : visit(BFloat16{});
}

template <typename To, typename From>
FD_HD To BitCast(const From& from) {
  static_assert(sizeof(To) == sizeof(From));
  To to;
  memcpy(&to, &from, sizeof(To));
  return to;
}

FD_HD float ToFloat(float value) { return value; }
FD_HD float ToFloat(BFloat16 value) { return BitCast<float>(uint32_t{value.bits} << 16); }
FD_HD float ToFloat(Half value) {
#ifdef __CUDA_ARCH__
  return __half2float(__ushort_as_half(value.bits));
#else
  const uint32_t sign = uint32_t{value.bits & 0x8000u} << 16, magnitude = value.bits & 0x7fffu;
  const uint32_t normal = (magnitude << 13) + ((magnitude >= 0x7c00u ? 224u : 112u) << 23);
  const uint32_t subnormal = BitCast<uint32_t>(static_cast<float>(magnitude) * 0x1p-24f);
  return BitCast<float>(sign | (magnitude < 0x400u ? subnormal : normal));
#endif
}

// Rounds to the nearest value, ties to even.
template <typename T>
FD_HD T FromFloat(float value) {
  if constexpr (std::is_same_v<T, float>) {
    return value;
  } else {
#ifdef __CUDA_ARCH__
    if constexpr (std::is_same_v<T, Half>) return {__half_as_ushort(__float2half_rn(value))};
    return {__bfloat16_as_ushort(__float2bfloat16_rn(value))};
#else
    const uint32_t bits = BitCast<uint32_t>(value), magnitude = bits & 0x7fffffffu;
    uint32_t rounded = (magnitude + 0x7fffu + (magnitude >> 16 & 1)) >> 16;
    if constexpr (std::is_same_v<T, Half>) {
      const uint32_t normal = (magnitude - (112u << 23) + 0xfffu + (magnitude >> 13 & 1)) >> 13;
      // Adding 0.5 leaves a subnormal's bits, rounded, at the low end of the sum.
      const uint32_t subnormal = BitCast<uint32_t>(BitCast<float>(magnitude) + 0.5f) - (126u << 23);
      rounded = magnitude < (113u << 23) ? subnormal : (normal < 0x7c00u ? normal : 0x7c00u);
    }
    return {static_cast<uint16_t>(magnitude > 0x7f800000u ? 0x7fffu : (bits >> 16 & 0x8000u) | rounded)};
#endif
  }
}

template <typename T>
FD_HD float RoundedTo(float value) {
  return ToFloat(FromFloat<T>(value));
}

template <typename A, typename B>
FD_HD constexpr std::common_type_t<A, B> Min(A a, B b) {
  return b < a ? b : a;
}
template <typename A, typename B>
FD_HD constexpr std::common_type_t<A, B> Max(A a, B b) {
  return a < b ? b : a;
}
// `low` wins if the bounds cross.
FD_HD constexpr int64_t Clamp(int64_t value, int64_t low, int64_t high) { return Max(Min(value, high), low); }
FD_HD constexpr int64_t CeilDiv(int64_t a, int64_t b) { return (a + b - 1) / b; }
FD_HD constexpr bool InRange(int64_t index, int64_t size) { return 0 <= index && index < size; }
// Limits a counter from tensor contents, so that sums of a few of them cannot overflow.
FD_HD constexpr int64_t Bounded(int64_t value) { return Clamp(value, -(int64_t{1} << 60), int64_t{1} << 60); }
FD_HD constexpr int32_t SaturateToInt32(int64_t value) {
  return static_cast<int32_t>(Clamp(value, INT32_MIN, INT32_MAX));
}

}  // namespace fd
