// Log-probabilities on the GPU, of the tokens that an earlier kernel of the same op draws.
#ifdef __CUDACC__

#include "primitives/radix_select.cuh"
#include "sampling/adjusted_row.cuh"
#include "sampling/logprobs.cuh"

namespace fd {
namespace {

// The keys that the filters keep are above `bound` and pass min-p.
struct Support {
  Key bound;
  Weight weight;
};

FD_DEVICE Support SupportOfList(const Key* sorted, int count, const RowRules& rules) {
  const KeptKeys kept = KeptAmong(sorted, count, rules);
  return {sorted[kept.count - 1] - 1, kept.weight};
}

// Here and below, the row is in shared memory. Slow paths are not inlined, so that the usual one pays no
// registers for them.
template <typename Row>
static __device__ __noinline__ Key BoundOfWeight(const Row& row, Key bound, Weight target, Weigher weigh) {
  __shared__ RadixMemory<Weight> memory;
  return BoundReaching(FromShared(row), bound, target, weigh, Ties::kByPosition, memory);
}

template <typename Row>
FD_DEVICE Support SupportOfRow(const Row& row, const RowRules& rules, Scale scale) {
  Key bound = kUnusable;
  if (rules.top_k > 0) bound = BoundOfWeight(row, bound, rules.top_k, {});
  if (rules.has_top_p())
    bound = BoundOfWeight(row, bound, rules.LimitOf(WeightAbove(row, bound, {scale})), {scale});
  return {bound, WeightAbove(row, bound, {scale, rules.least_gap})};
}

template <typename Row>
static __device__ __noinline__ int SelectBelow(const Row& shared_row, int k, Key ceiling,
                                               SelectionMemory& memory) {
  AssumeShared(memory);
  const Row row = FromShared(shared_row);
  return SelectLargest(row, SummarizeBelow(row, ceiling), k, kUnusable + 1, ceiling, memory);
}

// Of what it reads, the previous kernel writes at most the tokens. So its pass runs beside the draw's.
template <typename T, bool kAdjusts>
struct LogprobKernel : StartsEarly {
  using Row = std::conditional_t<kAdjusts, AdjustedRow<T>, SplitRow<T>>;
  static constexpr int kThreads = kRowThreads, kBlocksPerSm = kRowBlocksPerSm;
  LogprobJob job;
  Workspace workspace;

  FD_DEVICE void Run() const {
    __shared__ SelectionMemory memory;
    __shared__ RowRules rules;
    const Cluster cluster = workspace.split.cluster;
    const int64_t index = cluster.index();
    const Draw draw = job.DrawAt(index);
    const auto write_no_token = [&] {
      if (threadIdx.x == 0 && cluster.rank() == 0) job.WriteDrawn(index, -INFINITY, 0);
      PadTop(job, cluster, 0);
    };
    if (draw.row < 0) {
      AwaitPreviousKernel();
      return write_no_token();
    }
    Row own_row(SplitRow<T>(job.logits.As<const T>()[draw.row], workspace.split));
    own_row.PrefetchStart();
    if (threadIdx.x == 0) rules = job.ReportedRulesOf(draw);
    if constexpr (kAdjusts) own_row.Adjust(job, draw, workspace);
    const Row& row = InShared(own_row);

    const int wanted = job.top_count, listed = rules.top_k <= kMaxSelected ? rules.top_k : 0;
    const bool filters = rules.top_k > 0 || rules.has_top_p() || rules.least_gap > -INFINITY;
    Key bound = kUnusable;
    Scale scale = rules.scale;
    float log_total = 0;
    const auto keeps = [&](Key key) { return key > bound && scale.Gap(ValueIn(key)) >= rules.least_gap; };
    int done = 0, largest_at_hand = 0;
    // Each round lists the next kMaxSelected tokens.
    for (Key ceiling = kNoCeiling;;) {
      int count;
      if (done == 0) {
        const Likeliest likeliest =
            SelectAndWeigh(row, listed > 0 ? listed : FirstListed(job), scale, memory);
        count = largest_at_hand = likeliest.count;
        if (count == 0) break;
        scale = scale.Under(memory.sorted[0]);
        log_total = likeliest.log_total;
        if (filters) {
          const Support support =
              listed > 0 ? SupportOfList(memory.sorted, count, rules) : SupportOfRow(row, rules, scale);
          bound = support.bound;
          log_total = scale.LogTotal(support.weight);
        }
      } else {
        count = SelectBelow(row, min(wanted - done, kMaxSelected), ceiling, memory);
        largest_at_hand = 0;
        if (count == 0) break;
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
    AwaitPreviousKernel();
    const int64_t token = job.tokens[index];
    if (!InRange(token, job.logits.width)) return write_no_token();
    PadTop(job, cluster, done);

    const int position = row.PositionOf(token), pack = position / row.kPackSize;
    const bool holds_token = threadIdx.x == 0 && row.InSlice(position);
    const Key key =
        holds_token ? KeyAt(row.ValuesOf(row.Load(pack), pack), pack, position % row.kPackSize) : 0;
    const Weight rank = job.ranks.given ? RankOf(row, key, memory.sorted, largest_at_hand) : 0;
    if (holds_token)
      job.WriteDrawn(index, keeps(key) ? scale.Logprob(ValueIn(key), log_total) : -INFINITY,
                     keeps(key) ? rank : 0);
  }
};

}  // namespace

void LogprobsOnGpu(const Device& device, const LogprobJob& job) {
  const Workspace workspace = Workspace::For(device, job);
  const Grid grid = workspace.GridFor(job.tokens.size);
  DispatchFloat(job.logits.dtype, [&](auto zero) {
    using T = decltype(zero);
    if (workspace.bytes > 0) return Launch(device, grid, LogprobKernel<T, true>{{}, job, workspace});
    Launch(device, grid, LogprobKernel<T, false>{{}, job, workspace});
  });
}

}  // namespace fd

#endif
