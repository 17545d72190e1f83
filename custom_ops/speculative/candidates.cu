// The candidate sets that speculative verification judges guesses by.
#include "primitives/sampled_select.cuh"
#include "primitives/top_k.cuh"
#include "primitives/top_k_host.h"
#include "runtime/collectives.h"
#include "runtime/declaration.h"
#include "runtime/host.h"
#include "step/row_map.h"

namespace fd {
namespace {

// Takes scores, largest first, until their float32 sum reaches top_p.
struct Nucleus {
  float top_p;
  float sum = 0;
  int32_t length = 0;
  bool complete = false;

  FD_HD void Add(float score) {
    length += !complete;
    sum += score;
    complete |= sum >= top_p;
  }
};

struct TopPCandidates : RowMap {
  Rows<const AnyFloat> probs;
  Span<const AnyFloat> top_p;
  int64_t candidates_len;
  Rows<AnyFloat> scores;
  Rows<int64_t> tokens;
  Span<int32_t> lengths;

  template <typename T>
  FD_HD T TopP(int64_t row, int32_t row_entry) const {
    return top_p.As<const T>()[Clamp(SlotOf(row, row_entry, top_p.size), 0, top_p.size - 1)];
  }

  // Such a row is padding, and gets no candidates.
  FD_HD bool HasNoSlot(int64_t row) const { return is_direct && row_entries[row] < 0; }

  template <typename T>
  FD_HD void Write(int64_t row, int64_t column, int64_t token, T score) const {
    tokens[row][column] = token;
    scores.As<T>()[row][column] = score;
  }

  template <typename T>
  void RunOnHost(int64_t row) const {
    const Span<const T> values = probs.As<const T>()[row];
    Nucleus nucleus{ToFloat(TopP<T>(row, row_entries[row]))};
    for (const Key key : LargestKeys(values, candidates_len)) {
      Write(row, nucleus.length, PositionIn(key), values[PositionIn(key)]);
      nucleus.Add(ToFloat(values[PositionIn(key)]));
      if (nucleus.complete) break;
    }
    lengths[row] = HasNoSlot(row) ? 0 : nucleus.length;
    for (int64_t column = lengths[row]; column < candidates_len; ++column) Write(row, column, 0, T{});
  }

  void Run(const Device& device) const;
};

#ifdef __CUDACC__
// One round takes up to kMaxSelected entries, after a head start of up to kMaxSorted if there are several.
// All blocks hold the same ones, so they stay in step.
template <typename T, bool kSeveralRounds>
struct CandidatesKernel {
  static constexpr int kThreads = kRowThreads, kBlocksPerSm = kRowBlocksPerSm;
  TopPCandidates op;
  RowSplit split;

  // Writes the nucleus among the first `count` of `memory.sorted`, which is 1 or more.
  FD_DEVICE Nucleus TakeSorted(const SplitRow<T>& slice, int count, float top_p, SortMemory& memory) const {
    constexpr int kPerThread = kMaxSorted / kThreads;
    const int64_t row = split.cluster.index();
    Pack<float>* const packs = reinterpret_cast<Pack<float>*>(memory.bucketed);
    float* const sums = packs[0].at;
    T scores[kPerThread] = {};
    FD_UNROLL
    for (int j = 0; j < kPerThread; ++j) {
      const int i = j * kThreads + threadIdx.x;
      sums[i] = i < count ? ValueIn(memory.sorted[i]) : 0;
      if (i < count) scores[j] = op.probs.As<const T>()[row][slice.TokenAt(PositionIn(memory.sorted[i]))];
    }
    if (threadIdx.x == 0) memory.count = INT32_MAX;
    __syncthreads();
    // The sums must round as one after the other, so one thread does those and nothing else.
    if (threadIdx.x == 0) {
      constexpr int kBatch = 8;
      float sum = 0;
      for (int first = 0; 4 * first < count; first += kBatch) {
        Pack<float> batch[kBatch];
        FD_UNROLL
        for (int j = 0; j < kBatch; ++j) batch[j] = packs[first + j];
        FD_UNROLL
        for (int j = 0; j < kBatch; ++j) {
          FD_UNROLL
          for (float& value : batch[j].at) value = sum += value;
          packs[first + j] = batch[j];
        }
      }
    }
    __syncthreads();
    int reached = threadIdx.x;
    while (reached < count && !(sums[reached] >= top_p)) reached += kThreads;
    reached = __reduce_min_sync(kAllLanes, reached < count ? reached : INT32_MAX);
    if (threadIdx.x % kWarp == 0) atomicMin(&memory.count, reached);
    __syncthreads();
    const bool is_complete = memory.count < count;
    const int length = is_complete ? memory.count + 1 : count;
    FD_UNROLL
    for (int j = 0; j < kPerThread; ++j) {
      const int i = j * kThreads + threadIdx.x;
      if (i < length) op.Write(row, i, slice.TokenAt(PositionIn(memory.sorted[i])), scores[j]);
    }
    return {top_p, sums[count - 1], length, is_complete};
  }

  FD_DEVICE void Run() const {
    __shared__ union {
      SelectionMemory selection;
      std::conditional_t<kSeveralRounds, SortMemory, char> sort;
    } shared;
    __shared__ cub::Uninitialized<Nucleus> progress;
    SelectionMemory& memory = shared.selection;
    const int64_t row = split.cluster.index();
    const Span<const T> values = op.probs.As<const T>()[row];
    const SplitRow<T> slice(values, split);
    const int wanted = Min(op.candidates_len, values.size), own = threadIdx.x;
    const bool writes = split.cluster.rank() == 0;
    // One thread sums. Its two dependent loads are issued well before their use.
    const bool sums = own == kThreads - 1;
    const int32_t row_entry = sums ? op.row_entries[row] : 0;
    Nucleus nucleus{};

    Key ceiling = kNoCeiling;
    if constexpr (kSeveralRounds) {
      slice.PrefetchStart();
      const int k = Clamp(wanted, 1, kMaxSorted);
      const float top_p = ToFloat(op.TopP<T>(row, op.row_entries[row]));
      const int count = min(SortLargest(slice, k, -FLT_MAX, shared.sort), k);
      if (count == wanted && !writes) return;
      if (count > 0) {
        __shared__ Key last_taken;
        if (writes) nucleus = TakeSorted(slice, count, top_p, shared.sort);
        if (count < wanted) {
          if (writes && own == 0) progress.Alias() = nucleus, last_taken = shared.sort.sorted[count - 1];
          split.cluster.Sync();
          nucleus = split.cluster.In(0, progress.Alias());
          ceiling = split.cluster.In(0, last_taken);
          split.cluster.SyncRemoteWrites();
        }
      }
    }
    int length = nucleus.length;
    for (bool is_complete = nucleus.complete; !is_complete && length < wanted;) {
      const int first = length, count = min(wanted - first, kMaxSelected);
      const auto summary = first == 0 ? Summarize(slice) : SummarizeBelow(slice, ceiling);
      const T top_p = sums ? op.TopP<T>(row, row_entry) : T{};
      SelectLargest(slice, summary, count, kLowestKey, ceiling, memory);
      if (!kSeveralRounds && !writes) return;
      ceiling = memory.sorted[count - 1];
      const int token = own < count ? slice.TokenAt(PositionIn(memory.sorted[own])) : 0;
      const T score = own < count ? values[token] : T{};
      if (sums) {
        nucleus.top_p = ToFloat(top_p);
#pragma unroll 8
        for (int i = 0; i < count; ++i) nucleus.Add(ValueIn(memory.sorted[i]));
        progress.Alias() = nucleus;
      }
      __syncthreads();
      length = progress.Alias().length;
      if (writes && first + own < length) op.Write(row, first + own, token, score);
      is_complete = !kSeveralRounds || progress.Alias().complete;
    }
    if (!writes) return;
    // Checking this last keeps its load off the path of every other row.
    if (op.HasNoSlot(row)) {
      __syncthreads();
      length = 0;
    }
#pragma unroll 1
    for (int64_t column = length + own; column < op.candidates_len; column += kThreads) {
      op.Write(row, column, 0, T{});
    }
    if (own == 0) op.lengths[row] = length;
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
      const RowSplit split = RowSplit::For(device, probs.count, row_bytes);
      const Grid grid = split.GridFor(probs.count);
      if (candidates_len > kMaxSelected) return Launch(device, grid, CandidatesKernel<T, true>{*this, split});
      return Launch(device, grid, CandidatesKernel<T, false>{*this, split});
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
    .Arg("output_padding_offset", &TopPCandidates::row_entries, "[>=R]",
         "Row r belongs to slot `(r + offset[r]) // max_seq_len`, clamped to the S slots.")
    .Arg("candidates_len", &TopPCandidates::candidates_len, "K")
    .Range(1, INT32_MAX)
    .Arg("max_seq_len", &TopPCandidates::max_seq_len)
    .Range(1)
    .Result("verify_scores", &TopPCandidates::scores, "[R, K]")
    .Result("verify_tokens", &TopPCandidates::tokens, "[R, K]")
    .Result("actual_candidate_lens", &TopPCandidates::lengths, "[R]");

FD_BUILD_FORM(top_p_candidates, slot_ids)
    .Doc("Each row names its slot.")
    .Arg("batch_id_per_token_output", &TopPCandidates::row_entries, "[>=R]",
         "A row with a negative entry gets no candidates. One past the S slots counts as the last.")
    .InPlaceOf("output_padding_offset")
    .Arg("max_seq_len", &TopPCandidates::max_seq_len, "", "Not read.")
    .Sets(&TopPCandidates::is_direct);

}  // namespace
}  // namespace fd
