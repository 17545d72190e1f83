// The seeded sampler on the GPU. Each row takes the path that its own settings need.
#ifdef __CUDACC__

#include "primitives/radix_select.cuh"
#include "primitives/top_k.cuh"
#include "sampling/adjusted_row.cuh"
#include "sampling/gumbel_max.cuh"

namespace fd {
namespace {

// With a small k, one pass selects every token that can be drawn. Only the first thread gets the drawn key.
template <typename Row>
FD_DEVICE Key DrawFromTopK(const Row& row, int k, const RowRules& rules, SelectionMemory& memory) {
  const int count = SelectLargest(row, SummarizeAbove(row, -INFINITY), k, kUnusable + 1, kNoCeiling, memory);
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

template <typename T, bool kAdjusts>
struct DrawKernel {
  static constexpr int kThreads = kRowThreads, kBlocksPerSm = kRowBlocksPerSm;
  using Row = std::conditional_t<kAdjusts, AdjustedRow<T>, SplitRow<T>>;
  SamplingJob job;
  Workspace workspace;

  FD_DEVICE void Run() const {
    __shared__ union {
      SelectionMemory selection;
      RadixMemory<uint32_t> radix;
      GumbelMaxMemory gumbel_max;
    } memory;
    __shared__ RowRules rules;
    const Cluster cluster = workspace.split.cluster;
    const bool writes = threadIdx.x == 0 && cluster.rank() == 0;
    const Draw draw = job.DrawAt(cluster.index());
    if (draw.row < 0) {
      if (writes) job.Write(cluster.index(), SamplingJob::kNoRow);
      return;
    }
    Row row(SplitRow<T>(job.logits.As<const T>()[draw.row], workspace.split));
    row.PrefetchStart();
    const int k = job.TopKOf(draw.slot);
    if (threadIdx.x == kThreads - 1) rules = job.RulesOf(draw);
    if constexpr (kAdjusts) row.Adjust(job, draw, workspace);

    Key drawn;
    if (0 < k && k <= kMaxSelected) {
      drawn = DrawFromTopK(row, k, rules, memory.selection);
    } else {
      __syncthreads();
      const Key cut = k > 0 ? BoundOfLargest(row, kUnusable, k, Ties::kByPosition, memory.radix) : kUnusable;
      drawn = GumbelMax(row, rules, memory.gumbel_max, cut);
    }
    if (writes)
      job.Write(cluster.index(), drawn ? row.TokenAt(PositionIn(drawn)) : SamplingJob::kNoUsableLogit);
  }
};

}  // namespace

void DrawOnGpu(const Device& device, const SamplingJob& job) {
  const Workspace workspace = Workspace::For(device, job, /*adjusts=*/true);
  const Grid grid = workspace.GridFor(job.tokens.size);
  DispatchFloat(job.logits.dtype, [&](auto zero) {
    using T = decltype(zero);
    if (workspace.bytes > 0) return Launch(device, grid, DrawKernel<T, true>{job, workspace});
    Launch(device, grid, DrawKernel<T, false>{job, workspace});
  });
}

}  // namespace fd

#endif
