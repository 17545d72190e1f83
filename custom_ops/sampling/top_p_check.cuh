// Whether top-p keeps a few proposed tokens, by the cheapest of three ways that is sure of it.
//
// 1. Without a pass. Each thread knows the sum of its weights and its two largest packs. Unless a third
//    pack reaches a token, those two hold all that the thread has above it. If one does, the sum still
//    bounds the rest.
// 2. By a pass that sums floats.
// 3. By the sums of integers that define the rule, for a token within rounding of the limit.
#pragma once
#ifdef __CUDACC__

#include "sampling/weights.cuh"

namespace fd {

constexpr int kProposed = 3;

struct Proposals {
  Key keys[kProposed];  // They rise, and kNoCeiling stands for none.
  Key top;              // The row's largest key.
};

// The first proposal that top-p keeps, or the last one if it keeps none. The key is 0 while that is unknown.
struct TopPVerdict {
  Key key;
  bool is_kept;
};

// What a pass leaves in one thread. The floats are the largest entries of its three largest packs.
struct LargestPacks {
  float first = -INFINITY, second = -INFINITY, third = -INFINITY;
  int first_index = 0, second_index = 0;
  RunningSum weights;

  FD_DEVICE void KeepFirst(float largest, int index) {
    first_index = largest > first ? index : first_index;
    first = fmaxf(first, largest);
  }

  FD_DEVICE void Add(float largest, int index) {
    third = fmaxf(third, fminf(second, largest));
    second_index = largest > second ? index : second_index;
    second_index = largest > first ? first_index : second_index;
    second = fmaxf(second, fminf(first, largest));
    KeepFirst(largest, index);
  }
};

// Whether the first way is tried, for which the pass must fill LargestPacks.
template <typename Row>
FD_DEVICE bool TriesWithoutPass(const Row& row, const RowRules& rules, Key cut) {
  return rules.has_top_p() && cut == kUnusable &&
         row.end_position() >= kLeastTokensForOnePass * row.cluster.size;
}

namespace detail {

// The weight of the row, relative to its top, and the least and the most that lies above each proposal.
struct WeightBounds {
  static constexpr int kTotal = 0, kLeast = 1, kMost = kLeast + kProposed;
  float sums[kMost + kProposed];

  FD_DEVICE TopPVerdict Judge(const Proposals& proposals, const RowRules& rules, float width) const {
    // These sums round at each of a thread's entries, and the exact weights are rounded to whole units.
    const float margin =
        sums[kTotal] * (0x1p-15f + width * (0x1p-22f / kRowThreads)) + __fdividef(width, rules.scale.unit);
    const float limit = rules.top_p * sums[kTotal];
    Key refused = 0;
    FD_UNROLL
    for (int i = 0; i < kProposed; ++i) {
      const Key key = proposals.keys[i];
      if (key == kNoCeiling) break;
      if (key == proposals.top || sums[kMost + i] + margin < limit) return {key, true};
      if (!(sums[kLeast + i] - margin > limit)) return {};
      refused = key;
    }
    return {refused, false};
  }
};

FD_DEVICE float RelativeWeight(float value, const Scale& scale) {
  return __saturatef(PowerOfTwo(scale.Gap(value)));
}

// It leaves the row's weight in `total`.
template <typename Row>
static __device__ __noinline__ TopPVerdict CheckWithoutPass(const Row& shared_row, const RowRules& rules,
                                                            const Proposals& proposals,
                                                            const LargestPacks& packs, float& total) {
  AssumeShared(rules, proposals, packs, total);
  const auto row = FromShared(shared_row).InEights();
  const Scale scale = rules.scale.Under(proposals.top);
  WeightBounds bounds{{packs.weights.RelativeTo(scale)}};
  float unseen = bounds.sums[bounds.kTotal], seen_above[kProposed] = {};
  // A flat row will need its pass whatever the packs hold.
  const bool is_flat = scale.Gap(packs.third) > -kFlatRowBits;
  const float lowest = ValueIn(proposals.keys[0]);
#pragma unroll 1
  for (int which = 0; !is_flat && which < 2 && (which == 0 ? packs.first : packs.second) >= lowest; ++which) {
    const int index = which == 0 ? packs.first_index : packs.second_index;
    const auto values = row.ValuesOf(row.Load(index), index);
    unsigned passing = 0;
    FD_UNROLL
    for (int j = 0; j < row.kPackSize; ++j) passing |= unsigned{values.at[j] >= lowest} << j;
#pragma unroll 1
    for (; passing != 0; passing &= passing - 1) {
      const Key key = KeyAt(values, index, __ffs(passing) - 1);
      const float weight = RelativeWeight(ValueIn(key), scale);
      unseen -= weight;
      FD_UNROLL
      for (int i = 0; i < kProposed; ++i) seen_above[i] += key > proposals.keys[i] ? weight : 0;
    }
  }
  const float largest_unseen = is_flat ? packs.first : packs.third;
  FD_UNROLL
  for (int i = 0; i < kProposed; ++i) {
    const float value = ValueIn(proposals.keys[i]);
    bounds.sums[bounds.kLeast + i] =
        seen_above[i] + (largest_unseen > value ? RelativeWeight(largest_unseen, scale) : 0);
    bounds.sums[bounds.kMost + i] = seen_above[i] + (largest_unseen >= value ? fmaxf(unseen, 0) : 0);
  }
  row.cluster.ReduceEach(bounds.sums);
  if (threadIdx.x == 0) total = bounds.sums[bounds.kTotal];
  return bounds.Judge(proposals, rules, row.end_position());
}

// After the first way, `total` has the row's weight, and the pass can skip what lies below the proposals.
template <typename Row>
static __device__ __noinline__ TopPVerdict CheckByFloats(const Row& shared_row, const RowRules& rules,
                                                         const Proposals& proposals, Key cut,
                                                         const float& total) {
  AssumeShared(rules, proposals, total);
  const Row row = FromShared(shared_row);
  const bool needs_total = !TriesWithoutPass(row, rules, cut);
  Key keys[kProposed + 1];
  FD_UNROLL
  for (int i = 0; i <= kProposed; ++i)
    keys[i] = needs_total     ? (i > 0 ? proposals.keys[i - 1] : cut)
              : i < kProposed ? proposals.keys[i]
                              : kNoCeiling;
  float above[kProposed + 1];
  WeighAbove(
      row, keys,
      [scale = rules.scale.Under(proposals.top)](float value) { return RelativeWeight(value, scale); },
      above);
  WeightBounds bounds{{needs_total ? above[0] : total}};
  FD_UNROLL
  for (int i = 0; i < kProposed; ++i)
    bounds.sums[bounds.kLeast + i] = bounds.sums[bounds.kMost + i] = needs_total ? above[i + 1] : above[i];
  return bounds.Judge(proposals, rules, row.end_position());
}

template <typename Row>
static __device__ __noinline__ TopPVerdict CheckExactly(const Row& row, const RowRules& rules,
                                                        const Proposals& proposals, Key cut) {
  AssumeShared(rules, proposals);
  __shared__ Weight limit;
  const auto weight_above = [&](Key key) {
    return WeightAbove(row, key, {rules.scale.Under(proposals.top)});
  };
  const Weight total = weight_above(cut);
  if (threadIdx.x == 0) limit = rules.LimitOf(total);
  int i = 0;
#pragma unroll 1
  for (; i < kProposed && proposals.keys[i] != kNoCeiling; ++i) {
    if (const Weight above = weight_above(proposals.keys[i]); above < limit) return {proposals.keys[i], true};
  }
  return {proposals.keys[i - 1], false};
}

}  // namespace detail

// Top-p weighs the keys above `cut`. `packs` are the thread's. All references are to shared
// memory, and there is at least one proposal.
template <typename Row>
FD_DEVICE TopPVerdict CheckTopP(const Row& row, const RowRules& rules, const Proposals& proposals, Key cut,
                                const LargestPacks& packs) {
  __shared__ float total;
  if (!rules.has_top_p() || proposals.keys[0] == proposals.top) return {proposals.keys[0], true};
  TopPVerdict verdict{};
  if (TriesWithoutPass(row, rules, cut))
    verdict = detail::CheckWithoutPass(row, rules, proposals, packs, total);
  if (verdict.key == 0) verdict = detail::CheckByFloats(row, rules, proposals, cut, total);
  if (verdict.key == 0) verdict = detail::CheckExactly(row, rules, proposals, cut);
  return verdict;
}

}  // namespace fd

#endif
