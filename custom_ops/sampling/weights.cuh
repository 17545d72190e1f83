// The weight of a row's largest tokens, from a sorted list of them or from a pass over the row.
#pragma once
#ifdef __CUDACC__

#include "primitives/split_row.cuh"
#include "runtime/collectives.h"
#include "sampling/rules.h"
#include "sampling/tuning.h"

namespace fd {

struct KeptKeys {
  int count;
  Weight weight;
};

// Applies top-p and min-p to the keys that top-k left. One whole warp must call it.
FD_DEVICE KeptKeys KeptAmong(const Key* sorted, int count, const RowRules& rules) {
  const Scale scale = rules.scale.Under(sorted[0]);
  const int share = (count + kWarp - 1) / kWarp, begin = threadIdx.x % kWarp * share,
            end = min(begin + share, count);
  Weight own = 0;
  for (int i = begin; i < end; ++i) own += scale.WeightOf(ValueIn(sorted[i]));
  const Prefix<Weight> summed = WarpTeam{}.Scan(own);
  const Weight limit = rules.LimitOf(summed.total);
  KeptKeys kept{begin, summed.before};
  for (; kept.count < end && kept.weight < limit; ++kept.count) {
    const float value = ValueIn(sorted[kept.count]);
    if (scale.Gap(value) < rules.least_gap) break;
    kept.weight += scale.WeightOf(value);
  }
  const int last = 31 - __clz(__ballot_sync(kAllLanes, kept.count > begin));
  return {__shfl_sync(kAllLanes, kept.count, last), __shfl_sync(kAllLanes, kept.weight, last)};
}

// A thread's sum of weights, relative to a logit that it has seen.
struct RunningSum {
  // The reference logit moves only when weights grow past this, which keeps the rescaling out of the pass.
  static constexpr float kMostPackWeight = 0x1p32f;
  Scale scale{0, 1, -FLT_MAX};
  float sum = 0;

  template <typename Values>
  FD_DEVICE void Add(const Values& values) {
    float added = 0;
    FD_UNROLL
    for (const float value : values.at) added += PowerOfTwo(scale.Gap(value));
    if (added < kMostPackWeight) {
      sum += added;
      return;
    }
    const float before = scale.top;
    scale.top = fminf(fmaxf(before, Largest(values)), FLT_MAX);
    sum *= PowerOfTwo(scale.Gap(before));
    FD_UNROLL
    for (const float value : values.at) sum += __saturatef(PowerOfTwo(scale.Gap(value)));  // NaN gives 0.
  }

  FD_DEVICE float RelativeTo(const Scale& row) const { return sum * PowerOfTwo(row.Gap(scale.top)); }
  FD_DEVICE Weight Under(const Scale& row) const { return __float2ull_rn(RelativeTo(row) * row.unit); }
};

// Turns "above this key" into a comparison of floats. An equal value is above the key if it lies earlier in
// the row, so packs before the key's compare with a slightly lower float.
struct Threshold {
  float early, late;
  int first_late_pack;

  Threshold() = default;
  FD_DEVICE Threshold(Key key, int first_late_pack)
      : early(ValueOf(OrderIn(key) - 1)), late(ValueIn(key)), first_late_pack(first_late_pack) {}

  FD_DEVICE float In(int pack) const { return pack < first_late_pack ? early : late; }
};

// For each of the rising `bounds`, sums `weigh(value)` over the keys above it, for every thread.
template <typename Row, int kCount, typename Weigh, typename Sum>
FD_DEVICE void WeighAbove(const Row& row, const Key (&bounds)[kCount], const Weigh& weigh,
                          Sum (&sums)[kCount]) {
  constexpr int kSize = Row::kPackSize;
  Threshold thresholds[kCount];
  FD_UNROLL
  for (int i = 0; i < kCount; ++i) {
    const uint32_t position = PositionIn(bounds[i]), index = position / kSize;
    thresholds[i] = {bounds[i], static_cast<int>(index)};
    sums[i] = 0;
    // A threshold misses the ties within the bound's own pack.
    if (threadIdx.x == kRowThreads - 1 - i * kWarp && position % kSize != 0 && row.InSlice(position)) {
      const auto values = row.ValuesOf(row.Load(index), index);
      int ties = 0;
      FD_UNROLL
      for (int j = 0; j < kSize; ++j) ties += j < position % kSize && values.at[j] == thresholds[i].late;
      sums[i] = ties * weigh(thresholds[i].late);
    }
  }
  row.template StreamPacks<kCount == 1 ? kOneWeightSumLoads : kSeveralWeightSumsLoads, Code::kSmall>(
      [&](const typename Row::Stored& pack, int index) {
        const auto values = row.ValuesOf(pack, index);
        const float largest = Largest(values);
        if (!(largest > thresholds[0].In(index))) return;
        Sum weights[kSize];
        FD_UNROLL
        for (int j = 0; j < kSize; ++j) weights[j] = weigh(values.at[j]);
        FD_UNROLL
        for (int i = 0; i < kCount; ++i) {
          const float threshold = thresholds[i].In(index);
          // In a peaked row, this skips the higher bounds for nearly all packs.
          if (i > 0 && !(largest > threshold)) break;
          FD_UNROLL
          for (int j = 0; j < kSize; ++j) {
            if (values.at[j] > threshold) sums[i] += weights[j];
          }
        }
      });
  row.cluster.ReduceEach(sums);
}

// A token's weight, or 0 below min-p. Without a scale, each token weighs 1.
struct Weigher {
  Scale scale{};
  float least_gap = -INFINITY;

  FD_DEVICE Weight operator()(float value) const {
    return scale.unit == 0 ? 1 : scale.Gap(value) >= least_gap ? scale.WeightOf(value) : 0;
  }
};

// The row is in shared memory.
template <typename Row>
static __device__ __noinline__ Weight WeightAbove(const Row& row, Key bound, Weigher weigh) {
  Weight sums[1];
  WeighAbove(FromShared(row), {bound}, weigh, sums);
  return sums[0];
}

}  // namespace fd

#endif
