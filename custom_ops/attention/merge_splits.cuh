// The reduction of split-K and stream-K: merges the results of thread blocks that each saw part of a row's
// keys.
#pragma once

#include "attention/paged_attention.h"
#include "primitives/exponential.h"
#include "primitives/mma.cuh"

namespace fd {

// For each part, its normalised output and its log-sum-exp, in base 2.
struct Partials {
  float *averages, *log_sums;
};

FD_DEVICE float4 Scaled(float4 a, float factor) {
  return {a.x * factor, a.y * factor, a.z * factor, a.w * factor};
}
FD_DEVICE float4 AddScaled(float4 sum, float4 a, float factor) {
  return {fmaf(a.x, factor, sum.x), fmaf(a.y, factor, sum.y), fmaf(a.z, factor, sum.z),
          fmaf(a.w, factor, sum.w)};
}

template <typename T, int kSize>
FD_DEVICE void StoreResult(const AttentionJob& job, int64_t output, int channel, float4 result) {
  *reinterpret_cast<uint2*>(job.out.As<T>().data + output * kSize + channel) = {
      PackPair<T>(result.x, result.y), PackPair<T>(result.z, result.w)};
}

// Log2 of how many neighbouring lanes share the parts of four channels, so that one round of loads is enough.
FD_DEVICE int MergeShift(int parts) { return Min(32 - __clz((parts - 1) / kPartsInFlight), 5); }

template <typename T, int kSize, typename PartialAt>
FD_DEVICE void MergeParts(const AttentionJob& job, const Partials& partials, int64_t output, int channel,
                          int parts, const PartialAt& partial_at) {
  const int lanes = 1 << MergeShift(parts), rank = threadIdx.x & (lanes - 1);
  float largest = kNoScore, sum = 0;
  float4 total = {};
  const auto raise_to = [&](float next) {
    const float decay = PowerOfTwo(largest - next);
    total = Scaled(total, decay);
    sum *= decay;
    largest = next;
  };
#pragma unroll 1
  for (int first = rank; first < parts; first += kPartsInFlight * lanes) {
    float4 averages[kPartsInFlight];
    float log_sums[kPartsInFlight], next = largest;
    FD_UNROLL
    for (int i = 0; i < kPartsInFlight; ++i) {
      const int64_t partial = partial_at(Min(first + i * lanes, parts - 1));
      averages[i] = *reinterpret_cast<const float4*>(partials.averages + partial * kSize + channel);
      log_sums[i] = partials.log_sums[partial];
      next = fmaxf(next, log_sums[i]);
    }
    raise_to(next);
    FD_UNROLL
    for (int i = 0; i < kPartsInFlight; ++i) {
      const float weight = first + i * lanes < parts ? PowerOfTwo(log_sums[i] - largest) : 0;
      total = AddScaled(total, averages[i], weight);
      sum += weight;
    }
  }
#pragma unroll 1
  for (int gap = 1; gap < lanes; gap *= 2) {
    const auto other = [&](float value) { return __shfl_xor_sync(kAllLanes, value, gap); };
    const float4 their_total = {other(total.x), other(total.y), other(total.z), other(total.w)};
    const float their_largest = other(largest), their_sum = other(sum);
    raise_to(fmaxf(largest, their_largest));
    const float weight = PowerOfTwo(their_largest - largest);
    total = AddScaled(total, their_total, weight);
    sum = fmaf(their_sum, weight, sum);
  }
  if (rank == 0) StoreResult<T, kSize>(job, output, channel, Scaled(total, InverseOfSum(sum)));
}

}  // namespace fd
