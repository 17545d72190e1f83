// Reads FastDeploy's quantised caches, outside the tensor cores' pipeline.
#pragma once

#include <array>

#include "kv_cache/quantized.h"

namespace fd {

// The code of NaN, which no writer stores, reads as 480. So stale bytes are finite.
FD_HD float Fp8Value(uint8_t code) {
  return 256 * ToFloat(Half{static_cast<uint16_t>((code & 0x80) << 8 | (code & 0x7f) << 7)});
}

// What is subtracted from a code before it is scaled.
template <typename T>
FD_HD float ZeroOfCodes(CacheFormat format, const Dequantization& side, int head, int channel) {
  if (format == CacheFormat::kInt4) return 8 + side.zero_points.At<T>(head, channel);
  return format == CacheFormat::kInt8 ? 128 : 0;
}

template <typename T>
FD_HD float NumberOfCode(CacheFormat format, uint8_t code, const Dequantization& side, int head, int64_t row,
                         int channel) {
  if (format == CacheFormat::kBlockwiseFp8)
    return Fp8Value(code) * ToFloat(static_cast<const T*>(side.token_scales)[row]);
  const float number = format == CacheFormat::kFp8 ? Fp8Value(code) : code;
  return (number - ZeroOfCodes<T>(format, side, head, channel)) * side.scales.At<T>(head, channel);
}

// On the CPU, writes `count` rows of one tile to `to`. A negative `first_row` stands for a missing block of
// zero bytes.
template <typename T>
void RestoreTokens(CacheFormat format, const void* pool, const Dequantization& side, bool is_value, int head,
                   int64_t first_row, int count, float* to) {
  static const auto fp8_values = [] {
    std::array<float, 256> values;
    for (int code = 0; code < 256; ++code) values[code] = Fp8Value(code);
    return values;
  }();
  const bool is_int4 = format == CacheFormat::kInt4, is_blockwise = format == CacheFormat::kBlockwiseFp8;
  const auto index_of = is_int4 ? CodeIndex<4> : CodeIndex<8>;
  // A code's index is the sum of a term for its token and one for its channel.
  uint32_t offsets[kTileChannels];
  float scales[kTileChannels], zeros[kTileChannels];
  for (int channel = 0; channel < kTileChannels; ++channel) {
    offsets[channel] = index_of(is_value, 0, channel);
    scales[channel] = is_blockwise ? 1 : side.scales.At<T>(head, channel);
    zeros[channel] = ZeroOfCodes<T>(format, side, head, channel);
  }
  const uint8_t* const bytes = static_cast<const uint8_t*>(pool);
  for (int64_t row = first_row; row < first_row + count; ++row, to += kTileChannels) {
    const auto restore = [&](const auto& code_at) {
      const uint64_t first = index_of(is_value, Max(row, 0), 0);
      for (int i = 0; i < kTileChannels; ++i) to[i] = (code_at(first + offsets[i]) - zeros[i]) * scales[i];
    };
    if (first_row < 0) {
      restore([](uint64_t) { return 0; });
    } else if (is_int4) {
      restore([&](uint64_t index) { return bytes[index / 2] >> index % 2 * 4 & 15; });
    } else if (format == CacheFormat::kInt8) {
      restore([&](uint64_t index) { return bytes[index]; });
    } else {
      const float scale = is_blockwise ? ToFloat(static_cast<const T*>(side.token_scales)[row]) : 1;
      restore([&](uint64_t index) { return fp8_values[bytes[index]] * scale; });
    }
  }
}

}  // namespace fd
