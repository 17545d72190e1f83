// The denominator of a softmax, as its parts are found.
#pragma once

#include "primitives/exponential.h"
#include "runtime/launch.cuh"

namespace fd {

constexpr float kNoLogit = -1e30f;

// A softmax's denominator is sum * 2^largest.
struct alignas(8) Denominator {
  float largest = kNoLogit, sum = 0;

  FD_DEVICE void Add(Denominator other) {
    const float next = fmaxf(largest, other.largest);
    sum = fmaf(sum, PowerOfTwo(largest - next), other.sum * PowerOfTwo(other.largest - next));
    largest = next;
  }
  template <int kLanes>
  FD_DEVICE void AddLanes() {
    FD_UNROLL
    for (int gap = 1; gap < kLanes; gap *= 2) {
      Add({__shfl_xor_sync(kAllLanes, largest, gap), __shfl_xor_sync(kAllLanes, sum, gap)});
    }
  }
  // The largest logit, and what a weight of 1 adds to the mean over the rows.
  FD_DEVICE float2 Factors(int rows) const { return {largest, 1 / (sum * rows)}; }
};

}  // namespace fd
