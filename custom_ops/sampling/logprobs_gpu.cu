// Log-probabilities on the GPU. They have a kernel of their own, so asking for them cannot change a token.
#ifdef __CUDACC__

#include "primitives/radix_select.cuh"
#include "primitives/top_k.cuh"
#include "sampling/adjusted_row.cuh"
#include "sampling/weights.cuh"

namespace fd {
namespace {

// The keys that the filters keep are above `bound` and pass min-p.
struct Support {
  Key bound;
  Weight weight;
};

FD_DEVICE Support SupportOfList(const Key* sorted, int count, const RowRules& rules) {
  const Kept kept = KeptAmong(sorted, count, rules);
  return {sorted[kept.count - 1] - 1, kept.weight};
}

template <typename Row>
FD_DEVICE Support SupportOfRow(const Row& row, const RowRules& rules, Scale scale) {
  __shared__ RadixMemory<Weight> memory;
  const auto weigh = [&](float value) { return scale.WeightOf(value); };
  Key bound = kUnusable;
  if (rules.top_k > 0) {
    bound = BoundOfLargest(row, bound, rules.top_k, Ties::kByPosition,
                           reinterpret_cast<RadixMemory<uint32_t>&>(memory));
  }
  if (rules.has_top_p()) {
    bound = BoundReaching(row, bound, rules.LimitOf(WeighAbove(row, bound, weigh)), weigh, Ties::kByPosition,
                          memory);
  }
  const float least_gap = rules.least_gap;
  return {bound, WeighAbove(row, bound,
                            [&](float value) { return scale.Gap(value) >= least_gap ? weigh(value) : 0; })};
}

template <typename T, bool kAdjusts>
struct LogprobKernel {
  using Row = std::conditional_t<kAdjusts, AdjustedRow<T>, SplitRow<T>>;
  static constexpr int kThreads = kRowThreads, kBlocksPerSm = kRowBlocksPerSm;
  LogprobJob job;
  Workspace workspace;

  FD_DEVICE void PadTop(int64_t index, int first) const {
    if (workspace.split.cluster.rank() != 0) return;
    for (int column = first + threadIdx.x; column < job.top_count; column += kThreads)
      job.WriteTop(index, column, -1, -INFINITY);
  }

  FD_DEVICE void Run() const {
    __shared__ SelectionMemory memory;
    __shared__ RowRules rules;
    const Cluster cluster = workspace.split.cluster;
    const int64_t index = cluster.index();
    const Draw draw = job.DrawAt(index);
    const int64_t token = job.tokens[index];
    const bool writes = threadIdx.x == 0 && cluster.rank() == 0;
    if (draw.row < 0 || !InRange(token, job.logits.width)) {
      if (writes) job.WriteDrawn(index, -INFINITY, 0);
      return PadTop(index, 0);
    }
    Row row(SplitRow<T>(job.logits.As<const T>()[draw.row], workspace.split));
    if (threadIdx.x == 0) rules = job.ReportedRulesOf(draw);
    if constexpr (kAdjusts) row.Adjust(job, draw, workspace);
    __syncthreads();

    const int wanted = job.top_count, listed = rules.top_k <= kMaxSelected ? rules.top_k : 0;
    Support support{kNoCeiling, 0};
    Scale scale = rules.scale;
    float log_total = 0;
    const auto keeps = [&](Key key) {
      return key > support.bound && scale.Gap(ValueIn(key)) >= rules.least_gap;
    };
    int done = 0;
    // Each round lists the next kMaxSelected tokens.
    for (Key ceiling = kNoCeiling;;) {
      const auto summary = done == 0 ? SummarizeAbove(row, -INFINITY) : SummarizeBelow(row, ceiling);
      const int k = listed > 0 ? listed : Clamp(wanted - done, 1, kMaxSelected);
      const int count = SelectLargest(row, summary, k, kUnusable + 1, ceiling, memory);
      if (count == 0) break;
      if (done == 0) {
        scale = scale.Under(memory.sorted[0]);
        support = listed > 0 ? SupportOfList(memory.sorted, count, rules) : SupportOfRow(row, rules, scale);
        log_total = scale.LogTotal(support.weight);
      }
      ceiling = memory.sorted[count - 1];
      const Key key = threadIdx.x < min(count, wanted - done) ? memory.sorted[threadIdx.x] : 0;
      if (keeps(key) && cluster.rank() == 0) {
        job.WriteTop(index, done + threadIdx.x, row.TokenAt(PositionIn(key)),
                     scale.Logprob(ValueIn(key), log_total));
      }
      const int kept = __syncthreads_count(keeps(key));
      done += kept;
      if (listed > 0 || kept < kMaxSelected || done == wanted) break;
    }
    PadTop(index, done);

    const int position = row.PositionOf(token), pack = position / row.kPackSize;
    const bool holds_token = threadIdx.x == 0 && row.InSlice(position);
    const Key key =
        holds_token ? KeyAt(row.ValuesOf(row.Load(pack), pack), pack, position % row.kPackSize) : 0;
    Weight rank = 0;
    if (job.ranks.given) {
      const Key lower = MakeKey(OrderIn(cluster.Reduce(key, Larger{})) - 1, 0);
      rank = WeighAbove(row, lower, [](float) { return Weight{1}; });
    }
    if (holds_token)
      job.WriteDrawn(index, keeps(key) ? scale.Logprob(ValueIn(key), log_total) : -INFINITY,
                     keeps(key) ? rank : 0);
  }
};

}  // namespace

void LogprobsOnGpu(const Device& device, const LogprobJob& job) {
  const Workspace workspace = Workspace::For(device, job, job.adjusts());
  const Grid grid = workspace.GridFor(job.tokens.size);
  DispatchFloat(job.logits.dtype, [&](auto zero) {
    using T = decltype(zero);
    if (workspace.bytes > 0) return Launch(device, grid, LogprobKernel<T, true>{job, workspace});
    Launch(device, grid, LogprobKernel<T, false>{job, workspace});
  });
}

}  // namespace fd

#endif
