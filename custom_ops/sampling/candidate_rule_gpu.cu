// FastDeploy's default acceptance rule on the GPU. One pass finds a row's largest logits and, by an online
// softmax, their probabilities.
#ifdef __CUDACC__

#include "primitives/top_k.cuh"
#include "runtime/collectives.h"
#include "sampling/adjusted_row.cuh"
#include "sampling/weights.cuh"

namespace fd {
namespace {

// The selection's pass asks once for the largest value of each pack. This row sums the weights meanwhile.
template <typename T>
struct SummingRow : AdjustedRow<T> {
  using AdjustedRow<T>::AdjustedRow;
  mutable RunningSum running;

  FD_DEVICE float LargestOf(const Pack<T>& pack, int index) const {
    const auto values = this->ValuesOf(pack, index);
    running.Add(values);
    return Largest(values);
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
    SummingRow<T> row(SplitRow<T>(job.logits.As<const T>()[draw.row], workspace.split));
    row.PrefetchStart();
    const int k = job.CandidatesOf(draw.slot);
    if (threadIdx.x == kThreads - 1) rules = job.RulesOf(draw);
    if (threadIdx.x == kThreads / 2) guess = job.GuessAfter(index, draw);
    if (workspace.bytes > 0) row.Adjust(job, draw, workspace);
    __syncthreads();

    row.running.scale.bits_per_logit = rules.scale.bits_per_logit;
    const int count =
        SelectLargest(row, SummarizeAbove(row, -INFINITY), k, kUnusable + 1, kNoCeiling, memory);
    if (count == 0) {
      if (writes) job.Write(index, SamplingJob::kNoUsableLogit);
      return;
    }
    const Weight total = cluster.Reduce(row.running.Under(rules.scale.Under(memory.sorted[0])));
    if (!writes) return;
    const int64_t position = InRange(guess, job.logits.width) ? row.PositionOf(guess) : -1;
    job.Write(index, row.TokenAt(PositionIn(ChooseCandidate(memory.sorted, count, total, position, rules))));
  }
};

}  // namespace

void ChooseCandidatesOnGpu(const Device& device, const SamplingJob& job) {
  const Workspace workspace = Workspace::For(device, job);
  DispatchFloat(job.logits.dtype, [&](auto zero) {
    Launch(device, workspace.GridFor(job.tokens.size), CandidateRuleKernel<decltype(zero)>{job, workspace});
  });
}

}  // namespace fd

#endif
