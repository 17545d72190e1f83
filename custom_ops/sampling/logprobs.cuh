// What the kernels that give log-probabilities share: a row's likeliest tokens and its softmax's denominator,
// from one pass, and a token's rank.
#pragma once
#ifdef __CUDACC__

#include "primitives/top_k.cuh"
#include "runtime/collectives.h"
#include "sampling/seeded.h"
#include "sampling/weights.cuh"

namespace fd {

// Weights without a reference logit, which would differ with the way that a row is split. Doubles have the
// range for that, and so much precision that the order of a sum does not show.
class Powers {
 public:
  FD_DEVICE explicit Powers(float bits_per_logit)
      : bits_per_logit_(bits_per_logit), lowest_((-kMostBits - 100) / bits_per_logit) {}

  // Whether they serve a row with this largest logit.
  FD_DEVICE bool Cover(float top) const { return fabsf(top * bits_per_logit_) < kMostBits; }

  // NaN and -inf get a weight too small to count.
  FD_DEVICE double Of(float logit) const {
    // Adding this leaves the nearest whole power in the low bits, plus the difference of the two exponents'
    // biases.
    constexpr float kRounder = 0x1.8p23f + (1023 - 127);
    logit = fmaxf(logit, lowest_);
    const float whole = fmaf(logit, bits_per_logit_, kRounder);
    const uint32_t rest = __float_as_uint(PowerOfTwo(fmaf(logit, bits_per_logit_, kRounder - whole)));
    return __hiloint2double((rest >> 3) + (__float_as_uint(whole) << 20), rest << 29);
  }

  // The logarithm of `sum` over the weight of `top`. Rounding the ratio hides the sum's last bits.
  FD_DEVICE float LogTotal(double sum, float top) const {
    return log1pf(fmaxf(rint((sum / Of(top) - 1) * 0x1p30) * 0x1p-30, 0));
  }

 private:
  static constexpr float kMostBits = 900;
  float bits_per_logit_, lowest_;
};

struct Likeliest {
  int count;  // Of the keys in `memory.sorted`.
  float log_total;
};

// Selects the `k` largest usable keys, as SelectLargest does, and weighs the whole row. Here and below, the
// row is in shared memory.
template <typename Row>
FD_DEVICE Likeliest SelectAndWeigh(const Row& shared_row, int k, Scale scale, SelectionMemory& memory) {
  const Row row = FromShared(shared_row);
  __shared__ double of_warp[kRowWarps], of_row;
  const Cluster cluster = row.cluster;
  const int lane = threadIdx.x % kWarp, warp = threadIdx.x / kWarp;
  const Powers powers(scale.bits_per_logit);
  double sum = 0;
  const auto summary = SummarizeAbove<Min(Row::kMostInFlight, kLogprobLoads), Code::kSmall>(
      row, -INFINITY, [&](const typename Row::Stored& pack, int index) {
        FD_UNROLL
        for (const float value : row.ValuesOf(pack, index).at) sum += powers.Of(value);
      });
  sum = WarpTeam{}.Reduce(sum);
  if (lane == 0) of_warp[warp] = sum;
  // The selection's barriers serve this sum too.
  const int count = SelectLargest(row, summary, k, kUnusable + 1, kNoCeiling, memory, [&] {
    if (warp != kRowWarps - 1) return;
    const double total = cluster.CombineWarps(of_warp, Plus{});
    if (lane == 0) of_row = total;
  });
  if (count == 0) return {};
  const float top = ValueIn(memory.sorted[0]);
  if (powers.Cover(top)) return {count, powers.LogTotal(of_row, top)};
  scale = scale.Under(memory.sorted[0]);
  return {count, scale.LogTotal(WeightAbove(shared_row, kUnusable, {scale}))};
}

// How many of the row's logits reach that of `key`, which one thread of the cluster gives and the others
// leave 0. `sorted` has the row's `count` largest keys, which save a pass if they go below it.
template <typename Row>
FD_DEVICE Weight RankOf(const Row& row, Key key, const Key* sorted, int count) {
  key = row.cluster.Reduce(key, Larger{});
  if (key <= kUnusable) return 0;
  const Key lower = MakeKey(OrderIn(key) - 1, 0);
  if (count > 0 && sorted[count - 1] <= lower)
    return __syncthreads_count(threadIdx.x < count && sorted[threadIdx.x] > lower);
  return WeightAbove(row, lower, {});
}

FD_DEVICE void PadTop(const LogprobJob& job, Cluster cluster, int first) {
  if (cluster.rank() != 0) return;
  for (int column = first + threadIdx.x; column < job.top_count; column += kRowThreads)
    job.WriteTop(cluster.index(), column, -1, -INFINITY);
}

// How many keys the first pass selects, unless top-k says.
FD_DEVICE int FirstListed(const LogprobJob& job) {
  return Clamp(job.top_count, job.ranks.given ? kListedForRanks : 1, kMaxSelected);
}

}  // namespace fd

#endif
