// Quantises one group of a token's channels to the form of int4.h.
#pragma once

#include "kv_cache/int4.h"
#include "primitives/pieces.h"

namespace fd {

// A null `from` stands for zeros. It is read in pieces of kWidth numbers.
template <int kWidth, typename T>
FD_HD void QuantizeGroup(const T* from, uint16_t* codes, T* range) {
  Piece<T, kWidth> pieces[kGroupChannels / kWidth] = {};
  if (from) {
    FD_UNROLL
    for (int i = 0; i < kGroupChannels / kWidth; ++i) pieces[i] = LoadPiece<kWidth>(from + i * kWidth);
  }
  const auto at = [&](int channel) { return ToFloat(pieces[channel / kWidth].at[channel % kWidth]); };
  float low = at(0), high = low;
  FD_UNROLL
  for (int channel = 1; channel < kGroupChannels; ++channel) {
    low = Min(low, at(channel));
    high = Max(high, at(channel));
  }
  const T rounded_scale = FromFloat<T>((high - low) / kLargestCode);
  range[0] = rounded_scale;
  range[1] = FromFloat<T>(low);
  const float scale = ToFloat(rounded_scale);
  uint16_t words[kGroupWords] = {};
  FD_UNROLL
  for (int channel = 0; channel < kGroupChannels; ++channel) {
    const float steps = (at(channel) - low) / scale;  // NaN in a constant group.
    const int code = steps > 0 ? static_cast<int>(rintf(Min(steps, float{kLargestCode}))) : 0;
    words[CodeWord(channel)] |= code << CodeShift(channel);
  }
  // The pool of codes has 32-bit elements.
  FD_UNROLL
  for (int i = 0; i < kGroupWords / 2; ++i)
    reinterpret_cast<uint32_t*>(codes)[i] = words[2 * i] | uint32_t{words[2 * i + 1]} << 16;
}

}  // namespace fd
