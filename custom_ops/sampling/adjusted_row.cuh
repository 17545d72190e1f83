// A split row of logits that reads with its penalties and masks applied, and is never written.
//
// Each block keeps a bitmap of its slice's penalised tokens, and a dense array of what they lose, indexed by
// the rank of their bit. That fits shared memory, where a value for every token would not.
#pragma once
#ifdef __CUDACC__

#include "primitives/split_row.cuh"
#include "runtime/collectives.h"
#include "sampling/mark_bitmap.cuh"
#include "sampling/seeded.h"
#include "sampling/tuning.h"

namespace fd {

// How rows are split, and each block's memory for its slice.
struct Workspace {
  // The most that the kernels declare statically.
  static constexpr int kOtherSharedBytes = 48 << 10;

  RowSplit split;
  int words = 0;  // Each word of a bitmap covers 32 positions.
  int listed_words = 0, allowed_words = 0;
  int64_t bytes = 0;
  char* spilled = nullptr;  // In global memory, if no split makes it fit.
  // Lists are usually far shorter than their buffers, so a block with many losses keeps them in global
  // memory.
  int64_t most_losses = 0;
  Mark* overflow = nullptr;

  Workspace(RowSplit split, int pack_size, int64_t most_listed, bool has_mask) : split(split) {
    words = int64_t{split.slice_packs} * pack_size / 32;
    listed_words = most_listed > 0 ? words : 0;
    allowed_words = has_mask ? words : 0;
    most_losses = Min(most_listed, int64_t{words} * 32);
    const int64_t losses = Min(most_losses, kMostSharedLosses);
    bytes = CeilDiv(int64_t{8} * listed_words + int64_t{4} * allowed_words + 4 * losses, 16) * 16;
  }

  static Workspace For(const Device& device, const SamplingJob& job) {
    const int element = SizeOf(job.logits.dtype),
              room = device.traits().shared_bytes_per_block - kOtherSharedBytes;
    const int64_t row_bytes = job.logits.width * element;
    const auto under = [&](RowSplit split) {
      return Workspace(split, 16 / element, job.MostListed(), job.allowed.given);
    };
    const Cluster cluster =
        RowSplit::For(device, Min(job.tokens.size, job.logits.count), kSamplerWorkPerLoad * row_bytes)
            .cluster;
    Workspace workspace = under({cluster.size, row_bytes});
    while (workspace.bytes > room && device.traits().has_clusters &&
           workspace.split.cluster.size < kMaxCluster) {
      workspace = under({workspace.split.cluster.size + 1, row_bytes});
    }
    const int64_t blocks = workspace.GridFor(job.tokens.size).blocks;
    if (workspace.bytes > room) workspace.spilled = device.Scratch<char>(blocks * workspace.bytes).data;
    if (workspace.most_losses > kMostSharedLosses)
      workspace.overflow = device.Scratch<Mark>(blocks * workspace.most_losses).data;
    return workspace;
  }

  Grid GridFor(int64_t draws) const {
    Grid grid = split.GridFor(draws);
    grid.shared_bytes = spilled ? 0 : bytes;
    return grid;
  }
};

// What a block knows of its slice's adjustments.
struct AdjustmentTables {
  const BitmapWord* listed = nullptr;
  const float* losses = nullptr;
  const uint32_t* allowed = nullptr;
  Repetition repetition{};
};

template <typename T, int kEntries = Pack<T>::kSize>
class AdjustedRow : public SplitRow<T, kEntries> {
 public:
  using Raw = SplitRow<T, kEntries>;
  using Raw::kPackSize;
  using typename Raw::Stored;
  using typename Raw::Values;
  static constexpr int kMostInFlight = kAdjustedRowLoads;
  static constexpr bool kIsAdjusted = true;

  // Until Adjust is called, it reads as `row` does.
  FD_DEVICE explicit AdjustedRow(const Raw& row, AdjustmentTables tables = {}) : Raw(row), tables_(tables) {}

  FD_DEVICE AdjustedRow<T, 8> InEights() const { return AdjustedRow<T, 8>(Raw::InEights(), tables_); }

  // The whole block must call it.
  FD_DEVICE void Adjust(const SamplingJob& job, Draw draw, const Workspace& workspace) {
    __shared__ cub::Uninitialized<Adjustments> adjustments;
    if (threadIdx.x == 0) adjustments.Alias() = job.AdjustmentsOf(draw);
    tables_ = BuildTables(*this, adjustments.Alias(), job.allowed[draw.row], workspace);
  }

  FD_DEVICE Values ValuesOf(const Stored& pack, int index) const {
    Values values = Raw::ValuesOf(pack, index);
    const uint32_t offset = max(index - this->slice_begin, 0) * kPackSize;
    if (tables_.listed) {
      const Word word = tables_.listed[offset / 32];
      const float* loss = tables_.losses + word.Before(offset % 32);
#pragma unroll 1
      for (uint32_t bits = (word.bits >> offset % 32) % (1 << kPackSize); bits != 0; bits &= bits - 1) {
        const int element = __ffs(bits) - 1;
        const float value = tables_.repetition.Apply(values.Pick(element), *loss++);
        FD_UNROLL
        for (int j = 0; j < kPackSize; ++j) values.at[j] = j == element ? value : values.at[j];
      }
    }
    if (tables_.allowed) {
      const uint32_t bits = tables_.allowed[offset / 32] >> offset % 32;
      FD_UNROLL
      for (int j = 0; j < kPackSize; ++j) values.at[j] = bits >> j & 1 ? values.at[j] : -INFINITY;
    }
    return values;
  }

  FD_DEVICE float LargestOf(const Stored& pack, int index) const { return Largest(ValuesOf(pack, index)); }
  FD_DEVICE bool reads_as_stored() const { return !tables_.listed && !tables_.allowed; }

 private:
  using Word = BitmapWord;
  using Tables = AdjustmentTables;

  // It is not inlined, so that the passes over the row get their registers without regard to it.
  static __device__ __noinline__ Tables BuildTables(SplitRow<T> slice, const Adjustments& adjustments,
                                                    Span<const int32_t> mask, Workspace workspace) {
    extern __shared__ uint4 shared_workspace[];
    __builtin_assume(__isShared(&adjustments));
    AdjustedRow row(slice);
    // Separate calls let the compiler use shared-memory atomics in the usual case.
    if (workspace.spilled) {
      row.Prepare(adjustments, mask, workspace, workspace.spilled + blockIdx.x * workspace.bytes);
    } else {
      row.Prepare(adjustments, mask, workspace, reinterpret_cast<char*>(shared_workspace));
    }
    return row.tables_;
  }

  FD_DEVICE int first_token() const { return this->TokenAt(this->slice_begin * kPackSize); }

  FD_DEVICE void Prepare(const Adjustments& adjustments, Span<const int32_t> mask, const Workspace& workspace,
                         char* memory) {
    Word* const listed = reinterpret_cast<Word*>(memory);
    uint32_t* const allowed = reinterpret_cast<uint32_t*>(listed + workspace.listed_words);
    for (int i = threadIdx.x; i < workspace.listed_words; i += kRowThreads) listed[i] = {};
#pragma unroll 4
    for (int i = threadIdx.x; i < workspace.allowed_words; i += kRowThreads) {
      const int word = (first_token() >> 5) + i;
      allowed[i] = __funnelshift_r(mask.Get(word, 0), mask.Get(word + 1, 0), first_token());
    }
    if (workspace.allowed_words > 0) tables_.allowed = allowed;
    __syncthreads();
    if (adjustments.listed() > 0)
      ListLosses(adjustments, listed, workspace, allowed + workspace.allowed_words);
  }

  // Calls `visit(offset in the slice, flag)` for the listed tokens that it holds, and waits for the block.
  template <typename Visit>
  FD_DEVICE void ForEachListed(const Adjustments& adjustments, int words, const Visit& visit) const {
    const int64_t first = max(first_token(), 0);
    const uint64_t count = first_token() + int64_t{words} * 32 - first;
#pragma unroll 1
    for (const TokenList& list : adjustments.lists) {
      MarkEach(list, threadIdx.x, kRowThreads, [&](int64_t token, Mark flag) {
        if (static_cast<uint64_t>(token) - first < count)
          visit(static_cast<uint32_t>(token - first_token()), flag);
      });
    }
    __syncthreads();
  }

  FD_DEVICE void ListLosses(const Adjustments& adjustments, Word* listed, const Workspace& workspace,
                            Mark* marks) {
    const int words = workspace.words;
    ForEachListed(adjustments, words,
                  [&](uint32_t offset, Mark) { atomicOr(&listed[offset / 32].bits, 1u << offset % 32); });

    const int marked = RankBits(listed, words);
    if (marked == 0) return;
    if (marked <= kMostSharedLosses) {
      CountMarks(adjustments, listed, words, {marks, marked});
    } else {
      marks = workspace.overflow + blockIdx.x * workspace.most_losses;
      CountMarks(adjustments, listed, words, {marks, marked});
    }
    if (adjustments.biases.size > 0) {
      StoreBiasedValues(*this, adjustments, listed, words, marks);
      tables_.repetition = Overriding();
    } else {
      for (int i = threadIdx.x; i < marked; i += kRowThreads)
        marks[i] = __float_as_uint(adjustments.LossOf(marks[i]));
      tables_.repetition = adjustments.repetition;
    }
    tables_.listed = listed;
    tables_.losses = reinterpret_cast<const float*>(marks);
    __syncthreads();
  }

  FD_DEVICE void CountMarks(const Adjustments& adjustments, const Word* listed, int words,
                            Span<Mark> marks) const {
    for (int i = threadIdx.x; i < marks.size; i += kRowThreads) marks[i] = 0;
    __syncthreads();
    ForEachListed(adjustments, words, [&](uint32_t offset, Mark flag) {
      AddMark(marks[listed[offset / 32].Before(offset % 32)], flag);
    });
  }

  // A bias comes before the repetition penalty, which a loss cannot express. So in a row with a bias, these
  // factors drop the logit, and the loss is minus the finished value. The second is not 0, to keep +inf.
  FD_DEVICE static Repetition Overriding() { return {0, FLT_MIN}; }

  FD_DEVICE static Mark LossGiving(float value, float logit) {
    return __float_as_uint(logit < INFINITY ? Overriding().Apply(logit, value) : value > 0 ? 0 : INFINITY);
  }

  // It is not inlined, so that rows without a bias pay no registers for it.
  static __device__ __noinline__ void StoreBiasedValues(SplitRow<T> row, const Adjustments& adjustments,
                                                        const Word* listed, int words, Mark* marks) {
    const int first = row.slice_begin * kPackSize, lane = threadIdx.x % kWarp;
    const auto logit_at = [&](int offset) {
      return row.Holds(first + offset) ? ToFloat(static_cast<const T*>(row.AddressOf(0))[first + offset])
                                       : NAN;
    };
    for (int word = threadIdx.x / kWarp; word < words; word += kRowWarps) {
      if (!(listed[word].bits >> lane & 1)) continue;
      Mark& mark = marks[listed[word].Before(lane)];
      if (adjustments.IsBiased(mark)) continue;
      const float logit = logit_at(word * 32 + lane);
      mark = LossGiving(adjustments.repetition.Apply(logit, adjustments.LossOf(mark)), logit);
    }
    __syncthreads();

    // The first entry of each id sums all of that id's, in order.
    const Span<const int64_t> ids = adjustments.lists[Adjustments::kBiasIds].tokens;
    for (int entry = threadIdx.x; entry < ids.size; entry += kRowThreads) {
      const int64_t token = ids[entry], offset = Bounded(token) - row.TokenAt(first);
      if (token < 0 || !InRange(offset, int64_t{words} * 32)) continue;
      float bias = 0;
      bool is_first = true;
      for (int other = 0; other < ids.size; ++other) {
        if (ids[other] != token) continue;
        is_first &= other >= entry;
        bias += adjustments.biases[other];
      }
      if (!is_first) continue;
      Mark& mark = marks[listed[offset / 32].Before(offset % 32)];
      const float logit = logit_at(offset);
      mark = LossGiving(adjustments.Biased(logit, bias, mark), logit);
    }
  }

  Tables tables_;
};

}  // namespace fd

#endif
