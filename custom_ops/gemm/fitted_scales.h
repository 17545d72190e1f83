// Rounds a weight [N, K] to int4 or int8, by scales that are chosen for a small error.
//
// There is one more code below zero than above. So a scale takes the sign that puts its group's largest
// magnitude on that side. A few sizes are then tried. The squared errors of large numbers count for more:
// otherwise those are clipped, which harms a model more than the finer steps help it.
#pragma once

#include <cmath>

#include "gemm/formats.h"
#include "runtime/views.h"

namespace fd {

// Returns the code's value that is nearest to this many steps. Ties go to the even one.
template <typename Format>
FD_HD float NearestValue(float steps) {
  constexpr float kLowest = -Format::kZeroCode, kHighest = Format::kLargestValue, kRounder = 0x1.8p23f;
  const float whole = (steps + kRounder) - kRounder;
  // This clamps without comparisons, which would keep the CPU's compiler from using vectors.
  return (fabsf(whole - kLowest) - fabsf(whole - kHighest) + (kLowest + kHighest)) / 2;
}

// An item is a group of one output.
template <typename T, typename Format>
struct FittedScales {
  // The tries put the largest magnitude at these numbers of steps. With 8 bits, clipping gains nothing.
  static constexpr int kTries = Format::kBits == 4 ? 8 : 1;
  static FD_HD float StepsOfTry(int index) {
    return Format::kBits == 4 ? 7 + index / 3.0f : Format::kZeroCode;
  }

  Rows<const T> weight;
  Rows<T> scales;
  int64_t group_size;

  FD_HD void operator()(int64_t item) const {
    const int64_t output = item / scales.count, group = item % scales.count, first = group * group_size;
    const int64_t end = Min(first + group_size, weight.width);
    const Span<const T> row = weight[output];
    float extreme = 0, squares = 0;
    for (int64_t k = first; k < end; ++k) {
      const float number = ToFloat(row[k]);
      extreme = fabsf(number) > fabsf(extreme) || number != number ? number : extreme;
      squares += number * number;
    }
    const float mean_square = squares / (end - first);
    float tried[kTries], inverses[kTries], errors[kTries] = {};
    for (int i = 0; i < kTries; ++i) {
      tried[i] = RoundedTo<T>(-extreme / StepsOfTry(i));
      inverses[i] = 1 / tried[i];
    }
    for (int64_t k = first; kTries > 1 && k < end; ++k) {
      const float number = ToFloat(row[k]), importance = sqrtf(mean_square + number * number);
#ifndef __CUDACC__
      // As a loop, the tries become a vector's lanes.
#pragma GCC unroll 1
#endif
      for (int i = 0; i < kTries; ++i) {
        const float error = NearestValue<Format>(number * inverses[i]) * tried[i] - number;
        errors[i] += importance * error * error;
      }
    }
    float best = tried[0], least = errors[0];
    for (int i = 1; i < kTries; ++i) {
      best = errors[i] < least ? tried[i] : best;
      least = Min(least, errors[i]);
    }
    scales[group][output] = FromFloat<T>(best);
  }
};

template <typename T, typename Format>
struct NearestCodes {
  Rows<const T> weight;
  Rows<T> scales;

  FD_HD uint32_t operator()(int64_t k, int64_t output, int group) const {
    const float steps = ToFloat(weight[output][k]) / ToFloat(scales[group][output]);
    // Under a scale that is 0 or not finite, any code will do.
    if (!(fabsf(steps) < 4 * Format::kZeroCode)) return Format::kZeroCode;
    return static_cast<int>(NearestValue<Format>(steps)) + Format::kZeroCode;
  }
};

}  // namespace fd
