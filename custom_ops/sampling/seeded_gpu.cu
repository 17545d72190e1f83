// The seeded sampler on the GPU. Each row takes the path that its own settings need.
#ifdef __CUDACC__

#include "primitives/radix_select.cuh"
#include "primitives/sampled_select.cuh"
#include "runtime/collectives.h"
#include "sampling/adjusted_row.cuh"
#include "sampling/gumbel_max.cuh"
#include "sampling/logprobs.cuh"

namespace fd {
namespace {

union DrawMemory {
  SelectionMemory selection;
  SortMemory sort;
  RadixMemory<uint32_t> radix;
  GumbelMaxMemory gumbel_max;
};

// Draws among the first `count` of `memory.sorted`. Here and below, only the cluster's first thread gets the
// key, and only its position counts.
template <typename Row>
FD_DEVICE Key DrawAmongFew(const Row& row, int count, const RowRules& rules, SelectionMemory& memory) {
  if (count == 0 || row.cluster.rank() != 0) return 0;
  if (count == 1) return memory.sorted[0];

  // The first warp applies top-p and min-p while the others compute the Gumbel-max scores.
  Key* const perturbed_keys = memory.unsorted;
  int kept = 0;
  if (const int i = threadIdx.x - kWarp; i < 0) {
    kept = KeptAmong(memory.sorted, count, rules).count;
  } else if (i < count) {
    const Key key = memory.sorted[i];
    perturbed_keys[i] =
        PerturbedKey(key, rules.noise.Of(row.TokenAt(PositionIn(key))), rules.scale.Under(memory.sorted[0]));
  }
  __syncthreads();
  Key best = 0;
  for (int i = threadIdx.x; i < kept; i += kWarp) best = max(best, perturbed_keys[i]);
  return WarpTeam{}.Reduce(best, Larger{});
}

// Each thread takes a run of the sorted keys.
template <typename Row>
FD_DEVICE Key DrawAmongMany(const Row& row, const Key* sorted, int count, const RowRules& rules) {
  if (count == 0 || row.cluster.rank() != 0) return 0;
  const BlockTeam<kRowThreads> team;
  const Scale scale = rules.scale.Under(sorted[0]);
  const int share = (count + kRowThreads - 1) / kRowThreads, begin = threadIdx.x * share,
            end = min(begin + share, count);
  Prefix<Weight> summed{};
  if (rules.has_top_p()) {
    Weight run_weight = 0;
    for (int i = begin; i < end; ++i) run_weight += scale.WeightOf(ValueIn(sorted[i]));
    summed = team.Scan(run_weight);
  }
  const Weight limit = rules.LimitOf(summed.total);
  Key best = 0;
#pragma unroll 2
  for (int i = begin; i < end; ++i) {
    const Key key = sorted[i],
              perturbed = PerturbedKey(key, rules.noise.Of(row.TokenAt(PositionIn(key))), scale);
    if (summed.before < limit && scale.Gap(ValueIn(key)) >= rules.least_gap) best = max(best, perturbed);
    summed.before += scale.WeightOf(ValueIn(key));
  }
  return Cluster{1}.Reduce(best, Larger{});
}

// These two take the row in shared memory. They are not inlined, so that the usual settings pay no registers
// for them. The first returns kNoCeiling if it cannot sort the row's largest.
template <typename Row>
static __device__ __noinline__ Key DrawFromSorted(const Row& row, int k, const RowRules& rules,
                                                  SortMemory& memory) {
  AssumeShared(rules, memory);
  const int count = SortLargest(FromShared(row), k, -FLT_MAX, memory);
  return count < 0 ? kNoCeiling : DrawAmongMany(FromShared(row), memory.sorted, min(count, k), rules);
}

template <typename Row>
static __device__ __noinline__ Key CutOfTopK(const Row& row, int k, RadixMemory<uint32_t>& memory) {
  AssumeShared(memory);
  const Key cut = BoundOfLargest(FromShared(row), kUnusable, k, Ties::kByPosition, memory);
  __syncthreads();  // The next step reuses the memory.
  return cut;
}

template <typename Row>
FD_DEVICE Key DrawWithoutSmallK(const Row& row, const RowRules& rules, DrawMemory& memory) {
  if (0 < rules.top_k && rules.top_k <= kMaxSorted) {
    if (const Key drawn = DrawFromSorted(row, rules.top_k, rules, memory.sort); drawn != kNoCeiling)
      return drawn;
  }
  const Key cut = rules.top_k > 0 ? CutOfTopK(row, rules.top_k, memory.radix) : kUnusable;
  return GumbelMax(row, rules, memory.gumbel_max, cut);
}

template <typename T, bool kAdjusts>
struct DrawKernel {
  static constexpr int kThreads = kRowThreads, kBlocksPerSm = kRowBlocksPerSm;
  using Row = std::conditional_t<kAdjusts, AdjustedRow<T>, SplitRow<T>>;
  LogprobJob job;
  Workspace workspace;
  bool reports;

  // Gives the raw log-probabilities. With a `small_k`, the same pass draws. Otherwise `drawn` is the draw.
  FD_DEVICE Key Report(const Row& row, int small_k, Key drawn, const RowRules& rules,
                       SelectionMemory& memory) const {
    const Cluster cluster = row.cluster;
    const auto [count, log_total] =
        SelectAndWeigh(row, max(small_k, FirstListed(job)), job.RawRules().scale, memory);
    const Scale scale = job.RawRules().scale.Under(memory.sorted[0]);
    // The draw leaves the last warps idle.
    const int listed = Min(count, job.top_count), column = kThreads - 1 - threadIdx.x;
    if (cluster.rank() == 0 && column < listed) {
      const Key key = memory.sorted[column];
      job.WriteTop(cluster.index(), column, row.TokenAt(PositionIn(key)),
                   scale.Logprob(ValueIn(key), log_total));
    }
    PadTop(job, cluster, listed);
    if (small_k > 0) drawn = DrawAmongFew(row, min(count, small_k), rules, memory);

    const bool writes = threadIdx.x == 0 && cluster.rank() == 0, has_token = writes && drawn != 0;
    const float logit = has_token ? ToFloat(static_cast<const T*>(row.AddressOf(0))[PositionIn(drawn)]) : 0;
    const Key key = has_token ? MakeKey(OrderOf(logit), PositionIn(drawn)) : 0;
    const Weight rank = job.ranks.given ? RankOf(row, key, memory.sorted, count) : 0;
    if (writes)
      job.WriteDrawn(cluster.index(), key ? scale.Logprob(ValueIn(key), log_total) : -INFINITY, rank);
    return drawn;
  }

  FD_DEVICE void Run() const {
    __shared__ DrawMemory memory;
    __shared__ RowRules rules;
    if (!reports && (job.logprob.given || job.ranks.given)) TriggerDependentLaunch();
    const Cluster cluster = workspace.split.cluster;
    const Draw draw = job.DrawAt(cluster.index());
    if (draw.row < 0) {
      if (threadIdx.x == 0 && cluster.rank() == 0) job.Write(cluster.index(), SamplingJob::kNoRow);
      return;
    }
    Row row(SplitRow<T>(job.logits.As<const T>()[draw.row], workspace.split));
    row.PrefetchStart();
    const int k = job.TopKOf(draw.slot);
    if (threadIdx.x == kThreads - 1) rules = job.RulesOf(draw);
    if constexpr (kAdjusts) row.Adjust(job, draw, workspace);

    const auto write = [&](const Row& row, Key drawn) {
      if (threadIdx.x != 0 || cluster.rank() != 0) return;
      job.Write(cluster.index(), drawn ? row.TokenAt(PositionIn(drawn)) : SamplingJob::kNoUsableLogit);
    };

    // With a small k, one pass selects every token that can be drawn.
    if (0 < k && k <= kMaxSelected && (kAdjusts || !reports)) {
      const int count =
          SelectLargest(row, SummarizeAbove(row, -INFINITY), k, kUnusable + 1, kNoCeiling, memory.selection);
      return write(row, DrawAmongFew(row, count, rules, memory.selection));
    }
    const Row& shared_row = InShared(row);
    const auto has_small_k = [&] { return 0 < rules.top_k && rules.top_k <= kMaxSelected; };
    Key drawn = has_small_k() ? 0 : DrawWithoutSmallK(shared_row, rules, memory);
    if (!kAdjusts && reports) {
      if (!has_small_k()) __syncthreads();
      drawn = Report(shared_row, has_small_k() ? rules.top_k : 0, drawn, rules, memory.selection);
    }
    write(shared_row, drawn);
  }
};

}  // namespace

void DrawOnGpu(const Device& device, const LogprobJob& job) {
  const Workspace workspace = Workspace::For(device, job);
  const Grid grid = workspace.GridFor(job.tokens.size);
  DispatchFloat(job.logits.dtype, [&](auto zero) {
    using T = decltype(zero);
    if (workspace.bytes > 0) return Launch(device, grid, DrawKernel<T, true>{job, workspace});
    Launch(device, grid, DrawKernel<T, false>{job, workspace, job.ComesWithDraw()});
  });
}

}  // namespace fd

#endif
