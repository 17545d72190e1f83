// The candidate sets that speculative verification judges guesses by.
#include "runtime/declaration.h"
#include "runtime/host.h"
#include "select/top_k.cuh"
#include "select/top_k_host.h"

namespace fd {
namespace {

// Takes scores, largest first, until their float32 sum reaches top_p.
struct Nucleus {
  float top_p;
  float sum = 0;
  int32_t length = 0;
  bool complete = false;

  FD_HD void Add(float score) {
    sum += score;
    ++length;
    complete = sum >= top_p;
  }
};

struct TopPCandidates {
  Rows<const AnyFloat> probs;
  Span<const AnyFloat> top_p;
  Span<const int32_t> output_padding_offset;
  int64_t candidates_len;
  int64_t max_seq_len;
  Rows<AnyFloat> scores;
  Rows<int64_t> tokens;
  Span<int32_t> lengths;

  template <typename T>
  FD_HD Nucleus EmptyNucleus(int64_t row, int32_t padding_offset) const {
    const int64_t slot = Clamp((row + padding_offset) / max_seq_len, 0, top_p.size - 1);
    return {ToFloat(top_p.As<const T>()[slot])};
  }

  template <typename T>
  FD_HD void Write(int64_t row, int64_t column, int64_t token, T score) const {
    tokens[row][column] = token;
    scores.As<T>()[row][column] = score;
  }

  template <typename T>
  void RunOnHost(int64_t row) const {
    const Span<const T> values = probs.As<const T>()[row];
    Nucleus nucleus = EmptyNucleus<T>(row, output_padding_offset[row]);
    for (const Key key : LargestKeys(values, candidates_len)) {
      Write(row, nucleus.length, PositionIn(key), values[PositionIn(key)]);
      nucleus.Add(ToFloat(values[PositionIn(key)]));
      if (nucleus.complete) break;
    }
    for (int64_t column = nucleus.length; column < candidates_len; ++column) Write(row, column, 0, T{});
    lengths[row] = nucleus.length;
  }

  void Run(const Device& device) const;
};

#ifdef __CUDACC__
template <typename T>
struct CandidatesKernel {
  static constexpr int kThreads = kRowThreads, kBlocksPerSm = kRowBlocksPerSm;
  TopPCandidates op;
  Cluster cluster;

  FD_DEVICE void Run() const {
    __shared__ SelectionMemory memory;
    __shared__ T ranked[kMaxSelected];
    const int64_t row = cluster.index();
    const Span<const T> values = op.probs.As<const T>()[row];
    const SplitRow<T> split(values, cluster);
    const int wanted = Min(op.candidates_len, values.size), own = threadIdx.x;
    const int32_t padding_offset = op.output_padding_offset[row];

    // Each round takes the next kMaxSelected entries. All blocks hold the same ones, so they stay in step.
    Nucleus nucleus{};
    for (Key ceiling = kNoCeiling; nucleus.length < wanted && !nucleus.complete;) {
      const PackSummary summary = Summarize(split, ceiling);
      if (nucleus.length == 0) nucleus = op.EmptyNucleus<T>(row, padding_offset);
      const int first = nucleus.length, count = min(wanted - first, kMaxSelected);
      SelectLargest(split, summary, count, ceiling, memory);
      ceiling = memory.sorted[count - 1];
      const int token = own < count ? split.TokenAt(PositionIn(memory.sorted[own])) : 0;
      if (own < count) ranked[own] = values[token];
      __syncthreads();
      for (int i = 0; i < count && !nucleus.complete; ++i) nucleus.Add(ToFloat(ranked[i]));
      if (cluster.rank() == 0 && first + own < nucleus.length) op.Write(row, first + own, token, ranked[own]);
    }
    for (int64_t column = nucleus.length + split.thread; column < op.candidates_len; column += split.threads) {
      op.Write(row, column, 0, T{});
    }
    if (split.thread == 0) op.lengths[row] = nucleus.length;
  }
};
#endif

void TopPCandidates::Run(const Device& device) const {
  CheckRowWidth("probs", probs.width);
  if (probs.count > 0 && top_p.size == 0) throw ArgumentError("top_p", "an entry for each slot", "none");
  const int64_t row_bytes = probs.width * SizeOf(probs.dtype);
  DispatchFloat(probs.dtype, [&](auto zero) {
    using T = decltype(zero);
#ifdef __CUDACC__
    if (device.is_gpu()) {
      const int cluster = ClusterSizeFor(device, probs.count, row_bytes);
      return Launch(device, {probs.count * cluster, cluster}, CandidatesKernel<T>{*this, {cluster}});
    }
#endif
    ParallelFor(probs.count, row_bytes, [&](int64_t row) { RunOnHost<T>(row); });
  });
}

PD_BUILD_STATIC_OP(top_p_candidates, TopPCandidates)
    .Doc(R"(Find each row's most likely tokens, up to its slot's top_p.

Values are taken largest first and summed in float32 until the sum reaches `top_p` or K are taken. They need
not be probabilities. Equal values come lowest token first, and NaN comes last. Unused columns hold score 0
and token 0.)")
    .Arg("probs", &TopPCandidates::probs, "[R, V]")
    .Arg("top_p", &TopPCandidates::top_p, "[S]", "By slot.")
    .Arg("output_padding_offset", &TopPCandidates::output_padding_offset, "[>=R]",
         "Row r belongs to slot `(r + offset[r]) // max_seq_len`, clamped to the S slots.")
    .Arg("candidates_len", &TopPCandidates::candidates_len, "K")
    .Range(1, INT32_MAX)
    .Arg("max_seq_len", &TopPCandidates::max_seq_len)
    .Range(1)
    .Result("verify_scores", &TopPCandidates::scores, "[R, K]")
    .Result("verify_tokens", &TopPCandidates::tokens, "[R, K]")
    .Result("actual_candidate_lens", &TopPCandidates::lengths, "[R]");

}  // namespace
}  // namespace fd
