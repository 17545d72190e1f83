// Drawing tokens from probabilities.
#include "primitives/order.h"
#include "runtime/collectives.h"
#include "runtime/declaration.h"
#include "runtime/host.h"
#include "sampling/rejection.cuh"
#include "sampling/rejection.h"

namespace fd {
namespace {

struct SampleTopP {
  static constexpr int64_t kUnseeded = -1;

  Rows<const float> probs;
  Span<const float> top_p;
  Span<const int64_t> top_k;
  int64_t seed;
  Rows<int64_t> tokens;
  // Only `air_top_p_sampling` has these.
  Span<const float> threshold;
  Span<const int64_t> row_seeds;
  int64_t unread_integer;
  std::string_view mode;
  Rows<float> drawn_probs;

  // With its own seed, a row's draw does not depend on where the row is.
  FD_HD RandomSource RandomOf(const RandomSource& shared, int64_t row) const {
    return row_seeds.given ? RandomSource{{static_cast<uint64_t>(row_seeds[row]), 0}} : shared;
  }
  FD_HD int64_t StreamOf(int64_t row) const { return row_seeds.given ? 0 : row; }
  FD_HD void Write(int64_t row, int64_t token) const {
    tokens[row][0] = token;
    if (drawn_probs.given) drawn_probs[row][0] = probs[row][token];
  }

  FD_HD Filter FilterOf(int64_t row) const {
    const int64_t k = top_k.given ? top_k[row] : 0;
    return {top_p[row], 0 < k && k < probs.width ? static_cast<int32_t>(k) : INT32_MAX};
  }

  void Run(const Device& device) const;
};

#ifdef __CUDACC__

struct TopPKernel {
  static constexpr int kThreads = kRowThreads, kBlocksPerSm = kRowBlocksPerSm;
  using Sampler = RejectionSampler<false>;
  SampleTopP op;
  RandomSource random;
  ResidentSplit split;

  FD_DEVICE void Run() const {
    __shared__ Sampler::Memory memory;
    const int64_t row = split.split.cluster.index();
    const ResidentRow slice(op.probs, split);
    const Filter filter = op.FilterOf(row);
    const RandomSource own = op.RandomOf(random, row);
    Sampler sampler(memory, own, op.StreamOf(row));
    slice.Await();
    const int token = filter.IsGreedy() ? LargestPositive(slice) : sampler.Draw(slice, filter, 0);
    if (threadIdx.x == 0 && slice.row.cluster.rank() == 0) op.Write(row, token);
  }
};

// With a small k, the admitted tokens are among the few that one pass selects.
struct TopKTopPKernel {
  static constexpr int kThreads = kRowThreads, kBlocksPerSm = kRowBlocksPerSm;
  static constexpr int kUndecided = -1;
  using Sampler = RejectionSampler<true>;
  SampleTopP op;
  RandomSource random;
  RowSplit split;

  // One whole warp must call it. Returns the index of the drawn key, or kUndecided if the filter may admit
  // entries that were not selected.
  FD_DEVICE static int DrawSelected(const Key* sorted, EntriesAbove selected, Filter filter, float uniform,
                                    float* sums_before) {
    const int lane = threadIdx.x;
    int admitted = 0;
    float mass = 0;
    // Equal values stay together, so only the first of them can be refused.
    for (unsigned refused = 0; refused == 0 && admitted < selected.count;) {
      const int i = admitted + lane;
      const float value = i < selected.count ? ValueIn(sorted[i]) : 0;
      const bool is_first = i == 0 || i >= selected.count || ValueIn(sorted[i - 1]) != value;
      const Prefix<float> prefix = WarpTeam{}.Scan(value);
      const float before = mass + prefix.before;
      if (i < selected.count) sums_before[i] = before;
      refused = __ballot_sync(kAllLanes, i >= selected.count || (is_first && !filter.Admits({before, i})));
      const int taken = refused ? __ffs(refused) - 1 : kWarp;
      mass = refused ? FromLane(before, taken) : mass + prefix.total;
      admitted += taken;
    }
    const bool may_admit_more =
        admitted == selected.count && selected.bound > 0 && filter.Admits({mass, admitted});
    if (admitted == 0 || may_admit_more || !(mass < INFINITY)) return kUndecided;
    int reached = 0;
    for (int i = lane; i < admitted; i += kWarp) reached += sums_before[i] <= uniform * mass;
    return __reduce_add_sync(kAllLanes, reached) - 1;
  }

  FD_DEVICE void Run() const {
    __shared__ union {
      SelectionMemory selection;
      Sampler::Memory sampler;
    } memory;
    __shared__ int drawn;
    const int64_t row = split.cluster.index();
    const SplitRow<float> slice(op.probs[row], split);
    const bool writes = threadIdx.x == 0 && split.cluster.rank() == 0;
    slice.PrefetchStart();
    const Filter filter = op.FilterOf(row);

    float bound = 0;
    if (filter.top_k < kMaxSelected && !filter.IsGreedy()) {
      const float uniform = threadIdx.x < kWarp ? random.Uniform(row, ~0u) : 0;
      const EntriesAbove selected =
          SelectAbove(slice, SummarizeAbove(slice, 0), filter.top_k, memory.selection);
      if (threadIdx.x < kWarp) {
        const Key* sorted = memory.selection.sorted;
        float* sums = reinterpret_cast<float*>(memory.selection.unsorted);
        const int index = DrawSelected(sorted, selected, filter, uniform, sums);
        if (threadIdx.x == 0) drawn = index;
        if (writes && index != kUndecided) op.tokens[row][0] = slice.TokenAt(PositionIn(sorted[index]));
      }
      __syncthreads();
      if (drawn != kUndecided) return;
      if (selected.bound > 0) bound = Before(selected.bound);
    }
    const StreamedRow streamed{slice};
    const int token = filter.IsGreedy() ? LargestPositive(streamed)
                                        : Sampler(memory.sampler, random, row).Draw(streamed, filter, bound);
    if (writes) op.tokens[row][0] = token;
  }
};

#endif

void SampleTopP::Run(const Device& device) const {
  const char* const name = drawn_probs.given ? "x" : "probs";
  CheckRowWidth(name, probs.width);
  if (threshold.given) throw ArgumentError("threshold", "None", "a tensor");
  if (probs.count == 0) return;
  if (probs.width == 0) throw ArgumentError(name, "at least one column", "none");
  const RandomSource random = seed == kUnseeded && !row_seeds.given
                                  ? FreshInEachReplay(device, device.NextSeed(32 * probs.count))
                                  : RandomSource{{static_cast<uint64_t>(seed), 0}};
  const int64_t row_bytes = probs.width * sizeof(float);
#ifdef __CUDACC__
  if (device.is_gpu() && top_k.given) {
    const RowSplit split = RowSplit::For(device, probs.count, row_bytes);
    return Launch(device, split.GridFor(probs.count), TopKTopPKernel{*this, random, split});
  }
  if (device.is_gpu()) {
    const ResidentSplit split = ResidentSplit::For(device, probs.count, row_bytes);
    return Launch(device, split.GridFor(probs.count), TopPKernel{*this, random, split});
  }
#endif
  ParallelFor(probs.count, row_bytes, [&](int64_t row) {
    Write(row, DrawOnHost(probs[row], FilterOf(row), RandomOf(random, row), StreamOf(row)));
  });
}

PD_BUILD_STATIC_OP(rejection_top_p_sampling, SampleTopP)
    .Doc(R"(Draw one token from each row, under top-p and optionally top-k.

A token is eligible if its probability is positive, the strictly larger entries sum to less than `top_p`, and
fewer than `top_k` of them exist. Rows need not sum to 1. The draw is in proportion to probability. If
`top_p` is not positive or the row's sum is infinite, the result is the first of the largest entries. A row
with no positive entry gives 0.)")
    .Arg("probs", &SampleTopP::probs, "[B, V]")
    .Arg("top_p", &SampleTopP::top_p, "[>=B]")
    .Arg("top_k", &SampleTopP::top_k, "[>=B]", "0 or less is off.")
    .OrNone()
    .Arg("seed", &SampleTopP::seed, "",
         "-1 follows `paddle.seed`, and differs between calls and graph replays. Any other seed gives the "
         "same "
         "tokens for the same call on the same device.")
    .Result("ids", &SampleTopP::tokens, "[B, 1]");

PD_BUILD_STATIC_OP(air_top_p_sampling, SampleTopP)
    .Doc(
        "Draw as `rejection_top_p_sampling` does, with a seed for each row, and give the token's probability "
        "too.")
    .Arg("x", &SampleTopP::probs, "[B, V]")
    .Arg("ps", &SampleTopP::top_p, "[>=B]")
    .Arg("threshold", &SampleTopP::threshold, "[>=B]", "Must be None.")
    .OrNone()
    .Arg("topp_seed", &SampleTopP::row_seeds, "[>=B]",
         "With it, a row's token depends on nothing but the row and its seed.")
    .OrNone()
    .Arg("seed", &SampleTopP::seed, "", "For all rows, without `topp_seed`. -1 follows `paddle.seed`.")
    .Arg("k", &SampleTopP::unread_integer, "", "Not read. FastDeploy returns nothing that depends on it.")
    .Arg("mode", &SampleTopP::mode, "", "Not read. FastDeploy's two methods draw from the same distribution.")
    .Result("out", &SampleTopP::drawn_probs, "[B, 1]")
    .Result("ids", &SampleTopP::tokens, "[B, 1]");

}  // namespace
}  // namespace fd
