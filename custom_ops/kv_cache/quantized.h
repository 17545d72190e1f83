// FastDeploy's quantised caches: their codes, and where each lies in the tile of one block and KV head.
#pragma once

#include <algorithm>
#include <cmath>
#include <string_view>

#include "primitives/float8.h"
#include "runtime/errors.h"
#include "runtime/views.h"

namespace fd {

enum class CacheFormat : uint8_t { kPlain, kInt8, kFp8, kBlockwiseFp8, kInt4 };

constexpr char kFormatList[] = "none, cache_int8, cache_fp8, block_wise_fp8, cache_int4_zp";
constexpr const char* kQuantizedFormatList = kFormatList + sizeof("none,");

inline CacheFormat CacheFormatNamed(std::string_view name) {
  constexpr std::string_view kNames[] = {"none", "cache_int8", "cache_fp8", "block_wise_fp8",
                                         "cache_int4_zp"};
  return static_cast<CacheFormat>(std::find(std::begin(kNames), std::end(kNames), name) - kNames);
}

// A quantised tile exists in this size only.
constexpr int kTileTokens = 64, kTileChannels = 128;

// The index of a code in its pool, in units of codes. Of two 4-bit codes in a byte, the low one comes first.
// `row` is the token's row in the pool, as if that were not permuted. Keys are shuffled so that `ldmatrix`
// gives tensor-core operands, and values are transposed and then shuffled in the same way.
template <int kBits>
FD_HD int64_t CodeIndex(bool is_value, int64_t row, int channel) {
  const int token = row & (kTileTokens - 1);
  const uint32_t u = is_value ? channel : token, v = is_value ? token : channel;
  const int width = is_value ? kTileTokens : kTileChannels;
  const int in_piece = v % 8 / 2 * 4 + v / 8 % 2 * 2 + v % 2;
  const int line = u / 16 * 16 + u % 8 + 8 * (v / (kBits == 8 ? 16 : 32) % 2);
  const int in_line = kBits == 8 ? v / 32 * 32 + u / 8 % 2 * 16 + in_piece
                                 : 2 * (v / 64 * 32 + v / 16 % 2 * 16 + in_piece) + u / 8 % 2;
  return (row - token) * kTileChannels + line * width + in_line;
}

FD_HD uint8_t LoadCode(CacheFormat format, const uint8_t* pool, bool is_value, int64_t row, int channel) {
  if (format != CacheFormat::kInt4) return pool[CodeIndex<8>(is_value, row, channel)];
  const int64_t index = CodeIndex<4>(is_value, row, channel);
  return pool[index / 2] >> index % 2 * 4 & 15;
}

// Two tokens share each byte of a 4-bit key, so that write is atomic.
FD_HD void StoreCode(CacheFormat format, uint8_t* pool, bool is_value, int64_t row, int channel,
                     uint32_t code) {
  if (format != CacheFormat::kInt4) {
    pool[CodeIndex<8>(is_value, row, channel)] = code;
    return;
  }
  const int64_t index = CodeIndex<4>(is_value, row, channel);
  uint8_t* const byte = pool + (index >> 1);
  const int shift = (index & 1) * 4;
#ifdef __CUDA_ARCH__
  const int offset = reinterpret_cast<uintptr_t>(byte) % 4;
  uint32_t* const word = reinterpret_cast<uint32_t*>(byte - offset);
  atomicAnd(word, ~(15u << (8 * offset + shift)));
  atomicOr(word, code << (8 * offset + shift));
#else
  __atomic_fetch_and(byte, ~(15u << shift), __ATOMIC_RELAXED);
  __atomic_fetch_or(byte, code << shift, __ATOMIC_RELAXED);
#endif
}

// The nearest whole number in the range, and 0 for NaN.
FD_HD float RoundInto(float value, float low, float high) {
  return value == value ? rintf(Max(Min(value, high), low)) : 0;
}

// A number of the model's dtype for each KV head, or for each of its channels.
struct HeadScales {
  const void* data = nullptr;
  int head_step = 0, channel_step = 0;

  template <typename T>
  static HeadScales From(const char* argument, const Span<T>& scales, int64_t heads) {
    if (scales.size == heads) return {scales.data, 1, 0};
    if (scales.size == heads * kTileChannels) return {scales.data, kTileChannels, 1};
    throw ArgumentError(argument, "H = " + std::to_string(heads) + " or H * D entries",
                        std::to_string(scales.size));
  }

  template <typename T>
  FD_HD const T* Of(int head) const {
    return static_cast<const T*>(data) + head * head_step;
  }
  template <typename T>
  FD_HD float At(int head, int channel) const {
    return ToFloat(Of<T>(head)[channel * channel_step]);
  }
};

inline void CheckTokenScales(const char* argument, int64_t count, int64_t tiles) {
  if (count == tiles * kTileTokens) return;
  throw ArgumentError(argument, "N * H * S = " + std::to_string(tiles * kTileTokens) + " entries",
                      std::to_string(count));
}

// What turns the codes of the keys, or of the values, back into numbers.
struct Dequantization {
  HeadScales scales, zero_points;
  void* token_scales = nullptr;  // For kBlockwiseFp8, in place of the others: one for each row of the pool.
};

}  // namespace fd
