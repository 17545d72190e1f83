// A float32 copy of [H, T, D] vectors, padded with zeros, as an operand of tile products.
#pragma once

#include "compression/head_vectors.h"
#include "compression/tile_product.h"
#include "runtime/for_each.h"

namespace fd {

// Its layout is [head][run of kRun tokens][padded channel][token of the run].
template <int kRun>
struct Widened {
  HeadVectors vectors;
  const float* centres;  // [H, D], which are subtracted, or null.
  int64_t runs, channels;
  float* numbers;

  static Widened From(const Device& device, const HeadVectors& vectors, const float* centres = nullptr) {
    Widened copy{vectors, centres, CeilDiv(vectors.sizes[1], kRun),
                 CeilDiv(vectors.sizes[2], kTileColumns) * kTileColumns};
    const int64_t items = vectors.sizes[0] * copy.runs;
    copy.numbers = device.Scratch<float>(items * copy.channels * kRun).data;
    DispatchFloat(vectors.dtype, [&](auto zero) {
      ForEachInTeams<32>(device, items, 8 * copy.channels * kRun, Typed<Widened, decltype(zero)>{copy});
    });
    return copy;
  }

  FD_HD float* RunAt(int64_t head, int64_t run) const {
    return numbers + (head * runs + run) * channels * kRun;
  }

  template <typename T, typename Team>
  FD_HD void Apply(const Team& team, int64_t item) const {
    const int64_t head = item / runs, run = item % runs;
    const int size = vectors.sizes[2];
    float* const to = RunAt(head, run);
    const float* const centre = centres ? centres + head * size : nullptr;
    // Neighbouring lanes write neighbouring numbers.
    constexpr int kTokenLanes = Min(kRun, int{Team::kSize}), kChannelLanes = Team::kSize / kTokenLanes;
    for (int place = team.rank() % kTokenLanes; place < kRun; place += kTokenLanes) {
      const int64_t token = run * kRun + place;
      int channel = team.rank() / kTokenLanes;
      if (token < vectors.sizes[1]) {
        const T* const vector = vectors.As<T>() + head * vectors.strides[0] + token * vectors.strides[1];
        for (; channel < size; channel += kChannelLanes)
          to[channel * kRun + place] = ToFloat(vector[channel]) - (centre ? centre[channel] : 0);
      }
      for (; channel < channels; channel += kChannelLanes) to[channel * kRun + place] = 0;
    }
  }
};

}  // namespace fd
