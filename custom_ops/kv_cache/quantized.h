// FastDeploy's quantised caches: their codes, and where each lies in the tile of one block and KV head.
#pragma once

#include <cmath>

#include "primitives/float8.h"
#include "runtime/views.h"

namespace fd {

enum class CacheFormat : uint8_t { kPlain, kInt8, kFp8, kBlockwiseFp8, kInt4 };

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

// The nearest whole number in the range, and 0 for NaN.
FD_HD float RoundInto(float value, float low, float high) {
  return value == value ? rintf(Max(Min(value, high), low)) : 0;
}

// A number of the model's dtype for each KV head, or for each of its channels.
struct HeadScales {
  const void* data = nullptr;
  int head_step = 0, channel_step = 0;

  template <typename T>
  FD_HD const T* Of(int head) const {
    return static_cast<const T*>(data) + head * head_step;
  }
  template <typename T>
  FD_HD float At(int head, int channel) const {
    return ToFloat(Of<T>(head)[channel * channel_step]);
  }
};

// What turns the codes of the keys, or of the values, back into numbers.
struct Dequantization {
  HeadScales scales, zero_points;
  void* token_scales = nullptr;  // For kBlockwiseFp8, in place of the others: one for each row of the pool.
};

}  // namespace fd
