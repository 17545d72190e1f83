// What one row's settings mean. Every path on either device decides by these functions and by sums of
// integers, so the way that a row is split or scanned cannot change its token.
#pragma once

#include <cfloat>

#include "primitives/exponential.h"
#include "primitives/order.h"
#include "sampling/gumbel_noise.h"
#include "sampling/marks.h"

namespace fd {

// A token's probability relative to the row's largest, in fixed point.
using Weight = uint64_t;

constexpr float kBitsPerNat = 1.44269504f;

// From logits to weights.
struct Scale {
  float bits_per_logit;
  float unit;  // The weight of `top`.
  float top;

  // Infinite logits all count as the top.
  FD_HD Scale Under(Key largest) const { return {bits_per_logit, unit, Min(ValueIn(largest), FLT_MAX)}; }

  // The logarithm of the weight, in bits. It is positive only past the top.
  FD_HD float Gap(float logit) const { return (logit - top) * bits_per_logit; }

  FD_HD Weight WeightOf(float logit) const {
    const float gap = Gap(logit);
#ifdef __CUDA_ARCH__
    return __float2ull_rn(__saturatef(PowerOfTwo(gap)) * unit);
#else
    return gap > -64 ? llrintf(exp2f(Min(gap, 0.f)) * unit) : 0;
#endif
  }

  FD_HD float LogTotal(Weight total) const { return log(static_cast<double>(total) / unit); }
  FD_HD float Logprob(float logit, float log_total) const {
    return Min(Gap(logit), 0.f) / kBitsPerNat - log_total;
  }
};

struct RowRules {
  int32_t top_k;    // 0 is off.
  float top_p;      // 1 is off.
  float least_gap;  // The logarithm of min-p, in bits.
  Scale scale;
  GumbelNoise noise;

  FD_HD bool has_top_p() const { return top_p < 1; }

  // Top-p keeps a token if the larger ones weigh less than this.
  FD_HD Weight LimitOf(Weight total) const {
    return has_top_p() ? Max(static_cast<Weight>(ceil(static_cast<double>(total) * top_p)), 1u) : ~Weight{0};
  }
};

// The key of a token's Gumbel-max score, which is its log-weight plus its noise.
FD_HD Key PerturbedKey(Key key, float noise, const Scale& scale) {
  return MakeKey(OrderOf(Min(scale.Gap(ValueIn(key)), 0.f) + noise), PositionIn(key));
}

// FastDeploy's default rule for a row. Its candidates are the first of the `count` largest keys, up to the
// one that takes their share of the `total` weight to top-p. Returns the candidate at position `guess` if
// there is one, and else a drawn candidate.
FD_HD Key ChooseCandidate(const Key* sorted, int count, Weight total, int64_t guess, const RowRules& rules) {
  const Scale scale = rules.scale.Under(sorted[0]);
  const float threshold = (1 - rules.noise.Uniform()) * rules.top_p;
  Key drawn = 0;
  float share = 0;
  for (int i = 0; i < count && share < rules.top_p && scale.Gap(ValueIn(sorted[i])) >= rules.least_gap; ++i) {
    if (PositionIn(sorted[i]) == guess) return sorted[i];
    share += static_cast<float>(scale.WeightOf(ValueIn(sorted[i]))) / static_cast<float>(total);
    if (drawn == 0 && share >= threshold) drawn = sorted[i];
  }
  return drawn != 0 ? drawn : sorted[0];
}

// Applies the repetition penalty to a logit, and then subtracts the token's other penalties, its `loss`.
struct Repetition {
  float factor, inverse;

  FD_HD float Apply(float logit, float loss) const { return logit * (logit < 0 ? factor : inverse) - loss; }
};

// What changes a row's logits before the filters.
struct Adjustments {
  enum List { kHistory, kGuesses, kPrompt, kBans, kEarlyEnds, kBiasIds, kLists };
  // It is finite so that an end token is still drawn where a grammar allows nothing else.
  static constexpr float kEarlyEndLoss = 1e10f;

  TokenList lists[kLists];
  Span<const float> biases;  // One for each of the bias ids.
  Span<const int32_t> allowed;
  Repetition repetition;
  float frequency, presence;

  FD_HD int64_t listed() const {
    int64_t count = 0;
    for (const TokenList& list : lists) count += list.tokens.size;
    return count;
  }

  FD_HD bool IsBiased(Mark mark) const { return biases.size > 0 && (mark & kBiased); }

  FD_HD float LossOf(Mark mark) const {
    if (mark & kBanned) return INFINITY;
    if (mark & kEarlyEnd) return kEarlyEndLoss;
    return mark & kCountMask ? static_cast<float>(mark & kCountMask) * frequency + presence : 0;
  }

  // The value of a token with a bias.
  FD_HD float Biased(float logit, float bias, Mark mark) const {
    mark &= ~kBiased;
    return mark == 0 ? logit + bias : repetition.Apply(logit + bias, LossOf(mark));
  }
};

}  // namespace fd
