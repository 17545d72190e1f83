// Where a row's attention goes: to the result or, if its thread block saw only part of the keys, to a partial
// result that a later kernel merges.
#pragma once

#include "attention/paged_attention.h"
#include "primitives/exponential.h"
#include "primitives/mma.cuh"

namespace fd {

// For each row of each part, its normalised output and its log-sum-exp, in base 2.
struct Partials {
  float *averages, *log_sums;
};

// Part `part`, which is not the first, of a tile whose keys were split. Without `rows` there is no such part.
struct alignas(32) SplitTile {
  int first_token, head, first_row;
  int16_t rows, part, parts;
  // Rows of the Partials: where the first part starts, where this one does, and the gap between later ones.
  int first_partial, own_partial, stride;

  FD_DEVICE int PartialOf(int other) const {
    return other == 0 ? first_partial : own_partial + (other - part) * stride;
  }
};

// The end of an online softmax. The logits are in base 2, and only one part of a row may include its sink.
struct Normalization {
  float factor;     // It turns a weighted sum into an average.
  float key_share;  // The rest of the weight is the sink's.
  float log_sum;

  FD_DEVICE Normalization(float largest, float sum, float sink) {
    const float top = fmaxf(largest, sink), decay = PowerOfTwo(largest - top);
    const float total = fmaf(sum, decay, PowerOfTwo(sink - top));
    factor = decay * InverseOfSum(total);
    key_share = sum * factor;
    log_sum = top + __log2f(total);
  }
};

// A kernel may have more channels than the values do.
template <typename T>
FD_DEVICE void StorePair(const AttentionJob& job, int64_t output, int channel, float x, float y) {
  if (channel >= job.value_size) return;
  T* const to = job.out.As<T>().data + output * job.value_size + channel;
  if (job.has_aligned_results) {
    *reinterpret_cast<uint32_t*>(to) = PackPair<T>(x, y);
  } else {
    to[0] = FromFloat<T>(x);
    to[1] = FromFloat<T>(y);
  }
}

template <typename T>
FD_DEVICE void StoreResult(const AttentionJob& job, int64_t output, int channel, float4 result) {
  StorePair<T>(job, output, channel, result.x, result.y);
  StorePair<T>(job, output, channel + 2, result.z, result.w);
}

FD_DEVICE float4 Scaled(float4 a, float factor) {
  return {a.x * factor, a.y * factor, a.z * factor, a.w * factor};
}
FD_DEVICE float4 AddScaled(float4 sum, float4 a, float factor) {
  return {fmaf(a.x, factor, sum.x), fmaf(a.y, factor, sum.y), fmaf(a.z, factor, sum.z),
          fmaf(a.w, factor, sum.w)};
}

}  // namespace fd
