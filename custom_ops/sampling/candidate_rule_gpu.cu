// FastDeploy's default acceptance rule on the GPU. One pass finds a row's largest logits and, by an online
// softmax, their probabilities.
#ifdef __CUDACC__

#include "primitives/top_k.cuh"
#include "sampling/adjusted_row.cuh"

namespace fd {
namespace {

// A thread's sum of weights, relative to the largest logit that it has seen.
struct RunningSum {
  Scale scale;
  float sum = 0;

  FD_DEVICE explicit RunningSum(float bits_per_logit) : scale{bits_per_logit, 1, -FLT_MAX} {}

  // NaN saturates to 0.
  FD_DEVICE float WeightOf(float logit) const { return __saturatef(PowerOfTwo(scale.Gap(logit))); }

  template <typename Values>
  FD_DEVICE void Add(const Values& values) {
    const float before = scale.top;
    scale.top = fminf(fmaxf(before, Largest(values)), FLT_MAX);
    sum *= WeightOf(before);
    FD_UNROLL
    for (const float value : values.at) sum += WeightOf(value);
  }

  FD_DEVICE Weight Under(const Scale& row) const {
    return __float2ull_rn(sum * PowerOfTwo(row.Gap(scale.top)) * row.unit);
  }
};

template <typename T>
struct CandidateRuleKernel {
  static constexpr int kThreads = kRowThreads, kBlocksPerSm = kRowBlocksPerSm;
  SamplingJob job;
  Workspace workspace;

  FD_DEVICE void Run() const {
    __shared__ SelectionMemory memory;
    __shared__ RowRules rules;
    __shared__ int64_t guess;
    const Cluster cluster = workspace.split.cluster;
    const int64_t index = cluster.index();
    const bool writes = threadIdx.x == 0 && cluster.rank() == 0;
    const Draw draw = job.DrawAt(index);
    if (draw.row < 0) {
      if (writes) job.Write(index, SamplingJob::kNoRow);
      return;
    }
    AdjustedRow<T> row(SplitRow<T>(job.logits.As<const T>()[draw.row], workspace.split));
    row.PrefetchStart();
    const int k = job.CandidatesOf(draw.slot);
    if (threadIdx.x == kThreads - 1) rules = job.RulesOf(draw);
    if (threadIdx.x == kThreads / 2) guess = job.GuessAfter(index, draw);
    if (workspace.bytes > 0) row.Adjust(job, draw, workspace);
    __syncthreads();

    RunningSum running(rules.scale.bits_per_logit);
    const auto summary = SummarizeAbove(
        row, -INFINITY, [&](const Pack<T>& pack, int at) { running.Add(row.ValuesOf(pack, at)); });
    const int count = SelectLargest(row, summary, k, kUnusable + 1, kNoCeiling, memory);
    if (count == 0) {
      if (writes) job.Write(index, SamplingJob::kNoUsableLogit);
      return;
    }
    const Weight total = cluster.Reduce(running.Under(rules.scale.Under(memory.sorted[0])));
    if (!writes) return;
    const int64_t position = InRange(guess, job.logits.width) ? row.PositionOf(guess) : -1;
    job.Write(index, row.TokenAt(PositionIn(ChooseCandidate(memory.sorted, count, total, position, rules))));
  }
};

}  // namespace

void ChooseCandidatesOnGpu(const Device& device, const SamplingJob& job) {
  const Workspace workspace = Workspace::For(device, job, /*adjusts=*/true);
  DispatchFloat(job.logits.dtype, [&](auto zero) {
    Launch(device, workspace.GridFor(job.tokens.size), CandidateRuleKernel<decltype(zero)>{job, workspace});
  });
}

}  // namespace fd

#endif
