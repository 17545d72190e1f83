// Judges tokens by top-p without a pass of its own, where the row is peaked enough.
//
// Each thread knows the sum of its weights and its two largest packs. Unless a third pack reaches a token,
// those two hold all that the thread has above it. If one does, the sum still bounds the rest.
#pragma once
#ifdef __CUDACC__

#include "sampling/weights.cuh"

namespace fd {

enum class Ruling { kKept, kRefused, kUnknown };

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

template <int kTokens>
class NucleusBounds {
 public:
  // The whole cluster must make it. The tokens rise, and kNoCeiling stands for none.
  template <typename Row>
  FD_DEVICE NucleusBounds(const Row& row, Scale scale, const LargestPacks& packs,
                          const Key (&tokens)[kTokens]) {
    const auto weigh = [&](float value) { return __saturatef(PowerOfTwo(scale.Gap(value))); };
    const float own = packs.weights.RelativeTo(scale);
    float unseen = own, seen_above[kTokens] = {};
    // Few packs reach the lowest token, so the others are never read again.
    const float lowest = ValueIn(tokens[0]);
#pragma unroll 1
    for (int which = 0; which < 2 && (which == 0 ? packs.first : packs.second) >= lowest; ++which) {
      const int index = which == 0 ? packs.first_index : packs.second_index;
      const auto values = row.ValuesOf(row.Load(index), index);
      unsigned passing = 0;
      FD_UNROLL
      for (int j = 0; j < Row::kPackSize; ++j) passing |= unsigned{values.at[j] >= lowest} << j;
#pragma unroll 1
      for (; passing != 0; passing &= passing - 1) {
        const Key key = KeyAt(values, index, __ffs(passing) - 1);
        const float weight = weigh(ValueIn(key));
        unseen -= weight;
        FD_UNROLL
        for (int i = 0; i < kTokens; ++i) seen_above[i] += key > tokens[i] ? weight : 0;
      }
    }
    sums_[kTotal] = own;
    FD_UNROLL
    for (int i = 0; i < kTokens; ++i) {
      const float value = ValueIn(tokens[i]);
      sums_[kLeast + i] = seen_above[i] + (packs.third > value ? weigh(packs.third) : 0);
      sums_[kMost + i] = seen_above[i] + (packs.third >= value ? fmaxf(unseen, 0) : 0);
    }
    row.cluster.ReduceEach(sums_);
    // These sums round at each of a thread's packs, and the exact weights are rounded to whole units.
    const float width = row.end_position();
    margin_ = sums_[kTotal] * (0x1p-15f + width * (0x1p-22f / kRowThreads)) + __fdividef(width, scale.unit);
  }

  FD_DEVICE Ruling Judge(int token, float top_p) const {
    const float limit = top_p * sums_[kTotal];
    if (sums_[kMost + token] + margin_ < limit) return Ruling::kKept;
    return sums_[kLeast + token] - margin_ > limit ? Ruling::kRefused : Ruling::kUnknown;
  }

 private:
  // The row's weight, then the least and the most that lies above each token.
  static constexpr int kTotal = 0, kLeast = 1, kMost = kLeast + kTokens;
  float sums_[kMost + kTokens];
  float margin_;
};

}  // namespace fd

#endif
