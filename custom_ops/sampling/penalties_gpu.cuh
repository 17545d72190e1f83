// The penalties on the GPU. An Op has `RowPenalties PenaltiesOf<T>(row)`.
//
// Marking is a chain of waits, so it should happen once for each multiprocessor. The dense kernel has the
// shorter chain, but its marks fill shared memory after 20,000 tokens. The sparse one holds a whole row's.
#pragma once
#ifdef __CUDACC__

#include "primitives/pieces.h"
#include "primitives/split_row.cuh"
#include "runtime/collectives.h"
#include "sampling/mark_bitmap.cuh"
#include "sampling/penalties.h"

namespace fd {

// Each block rewrites one slice of a row. It marks the slice's tokens, turns each mark into the bits by which
// the token's result differs from an unmarked one's, and then passes over the slice without a branch.
// A cluster's blocks share the reading of the token lists, and mark each other's slices.
template <typename T, typename Op>
struct DensePenaltyKernel {
  static constexpr int kThreads = kRowThreads, kBlocksPerSm = kRowBlocksPerSm, kPackSize = Pack<T>::kSize;
  using Bits = std::make_unsigned_t<typename FloatFormat<T>::Bits>;
  Op op;
  Rows<T> logits;
  RowSplit split;
  uint32_t slices;

  FD_DEVICE void Run() const {
    extern __shared__ Pack<Mark> mark_packs[];
    __shared__ uint16_t marked[kMostListedMarks];
    __shared__ int marked_count;
    Mark* const marks = mark_packs[0].at;
    const Cluster cluster = split.cluster;
    const Span<T> row = logits[blockIdx.x / slices];
    const uint32_t number = blockIdx.x % slices, slice_size = split.slice_packs * kPackSize;
    const SplitRow<T> slice(row.template As<const T>(), split, number);
    const RowPenalties penalties = op.template PenaltiesOf<T>(blockIdx.x / slices);
    if (!penalties.applies) return;

    for (int i = threadIdx.x; i < slice_size / Pack<Mark>::kSize; i += kThreads) mark_packs[i] = {};
    if (threadIdx.x == 0) marked_count = 0;
    cluster.Sync();
    const auto set = [](Mark* marks, uint16_t* marked, int* count, uint32_t offset, Mark flag) {
      if (AddMark(marks[offset], flag) != 0) return;
      if (const int i = atomicAdd(count, 1); i < kMostListedMarks) marked[i] = offset;
    };
    // The cluster's tokens are [first, first + count).
    const int first_position = (number - cluster.rank()) * slice_size;
    const int64_t first = max(slice.TokenAt(first_position), 0);
    const uint64_t count =
        Max(Min(slice.TokenAt(first_position + cluster.size * slice_size), row.size) - first, 0);
    penalties.MarkTokens(cluster.rank() * kThreads + threadIdx.x, cluster.size * kThreads,
                         [&](int64_t token, Mark flag) {
                           if (static_cast<uint64_t>(token) - first >= count) return;
                           const uint32_t offset = slice.PositionOf(token) - first_position;
                           if (cluster.size == 1) return set(marks, marked, &marked_count, offset, flag);
                           const int block = offset / slice_size;
                           set(&cluster.In(block, *marks), &cluster.In(block, *marked),
                               &cluster.In(block, marked_count), offset % slice_size, flag);
                         });
    if (penalties.scales()) slice.PrefetchStart();
    cluster.SyncRemoteWrites();

    const bool all_listed = marked_count <= kMostListedMarks;
    for (int i = threadIdx.x; i < (all_listed ? marked_count : slice_size); i += kThreads) {
      const int offset = all_listed ? marked[i] : i;
      if (marks[offset] == 0) continue;
      T& logit = row[slice.TokenAt(number * slice_size + offset)];
      const T result = penalties.Apply(logit, marks[offset]);
      if (penalties.scales()) {
        marks[offset] = BitCast<Bits>(result) ^ BitCast<Bits>(penalties.Apply(logit, 0));
      } else {
        logit = result;
      }
    }
    if (!penalties.scales()) return;
    __syncthreads();

    slice.template StreamPacks<kPenaltyLoads>([&](Pack<T> pack, int index) {
      const Pack<Mark>* changes = mark_packs + max(index - slice.slice_begin, 0) * (kPackSize / 4);
      FD_UNROLL
      for (int quarter = 0; quarter < kPackSize / 4; ++quarter) {
        const Pack<Mark> change = changes[quarter];
        FD_UNROLL
        for (int j = 0; j < 4; ++j) {
          T& logit = pack.at[4 * quarter + j];
          logit = BitCast<T>(static_cast<Bits>(BitCast<Bits>(penalties.Apply(logit, 0)) ^ change.at[j]));
        }
      }
      slice.Store(row.data, index, pack);
    });
  }
};

// Each block keeps a bitmap of its slice's listed tokens, and their marks by rank. If the marks are too many,
// runs of the bitmap's words take turns.
template <typename T, typename Op>
struct SparsePenaltyKernel {
  static constexpr int kThreads = kRowThreads, kBlocksPerSm = kRowBlocksPerSm, kPackSize = Pack<T>::kSize;
  // A turn has the words whose first rank falls in it, so its last word can reach past it.
  static constexpr int kRoom = kSparseMarksPerTurn + 32;
  Op op;
  Rows<T> logits;
  RowSplit split;
  uint32_t slices;

  FD_HD int words() const { return split.slice_packs * kPackSize / 32; }

  FD_DEVICE void Run() const {
    extern __shared__ BitmapWord bitmap[];
    __shared__ Mark marks[kRoom];
    __shared__ int tokens[kRoom];
    __shared__ cub::Uninitialized<RowPenalties> shared_penalties;
    const Span<T> row = logits[blockIdx.x / slices];
    const SplitRow<T> slice(row.template As<const T>(), split, blockIdx.x % slices);
    if (threadIdx.x == 0) shared_penalties.Alias() = op.template PenaltiesOf<T>(blockIdx.x / slices);
    for (int i = threadIdx.x; i < words(); i += kThreads) bitmap[i] = {};
    __syncthreads();
    const RowPenalties& penalties = shared_penalties.Alias();
    if (!penalties.applies) return;

    const int origin = slice.TokenAt(slice.slice_begin * kPackSize);
    const int64_t first = max(origin, 0);
    const uint64_t count = Max(Min(origin + words() * 32, row.size) - first, 0);
    const auto for_each_listed = [&](const auto& visit) {
      penalties.MarkTokens(threadIdx.x, kThreads, [&](int64_t token, Mark flag) {
        if (static_cast<uint64_t>(token) - first < count) visit(static_cast<uint32_t>(token) - origin, flag);
      });
    };
    for_each_listed([&](uint32_t offset, Mark) { atomicOr(&bitmap[offset / 32].bits, 1u << offset % 32); });
    if (penalties.scales()) slice.PrefetchStart();
    __syncthreads();
    const int marked = RankBits(bitmap, words());

    for (uint32_t base = 0; base <= marked; base += kSparseMarksPerTurn) {
      const int room = min(marked - base, kRoom);
      const auto is_in_turn = [&](BitmapWord word) { return word.earlier - base < kSparseMarksPerTurn; };
      for (int i = threadIdx.x; i < room; i += kThreads) marks[i] = 0;
      __syncthreads();
      for_each_listed([&](uint32_t offset, Mark flag) {
        const BitmapWord word = bitmap[offset / 32];
        if (!is_in_turn(word)) return;
        const int i = word.Before(offset % 32) - base;
        AddMark(marks[i], flag);
        tokens[i] = origin + offset;
      });
      __syncthreads();
      const RowPenalties own = penalties;
      if (own.scales()) {
        slice.template StreamPacks<kSparsePenaltyLoads, Code::kSmall>([&](const Pack<T>& pack, int index) {
          const uint32_t offset = (index - slice.slice_begin) * kPackSize;
          const BitmapWord word = bitmap[offset / 32];
          if (!is_in_turn(word)) return;
          Piece<float, kPackSize> scaled;
          FD_UNROLL
          for (int j = 0; j < kPackSize; ++j) scaled.at[j] = own.temperature(ToFloat(pack.at[j]));
          slice.Store(row.data, index, BitCast<Pack<T>>(FromFloats<T>(scaled)));
          const Mark* mark = marks + (word.Before(offset % 32) - base);
#pragma unroll 1
          for (uint32_t bits = (word.bits >> offset % 32) % (1 << kPackSize); bits != 0; bits &= bits - 1) {
            const int j = __ffs(bits) - 1;
            row[slice.TokenAt(index * kPackSize + j)] = own.Apply(pack.Pick(j), *mark++);
          }
        });
      } else {
        RewriteMarked(own, row, {marks, room}, tokens);
      }
      __syncthreads();
    }
  }

  FD_DEVICE static void RewriteMarked(const RowPenalties& penalties, Span<T> row, Span<Mark> marks,
                                      const int* tokens) {
    const auto is_marked = [&](int i) { return i < static_cast<int>(marks.size) && marks[i] != 0; };
    for (int first = threadIdx.x; first < marks.size; first += kPenaltyLoads * kThreads) {
      T loaded[kPenaltyLoads] = {};
      FD_UNROLL
      for (int j = 0; j < kPenaltyLoads; ++j) {
        if (const int i = first + j * kThreads; is_marked(i)) loaded[j] = row[tokens[i]];
      }
      FD_UNROLL
      for (int j = 0; j < kPenaltyLoads; ++j) {
        if (const int i = first + j * kThreads; is_marked(i))
          row[tokens[i]] = penalties.Apply(loaded[j], marks[i]);
      }
    }
  }
};

template <typename T, typename Op>
void LaunchPenalties(const Device& device, Rows<T> logits, int64_t history_width, const Op& op) {
  const int64_t row_bytes = logits.width * sizeof(T), positions = logits.width + Pack<T>::kSize;
  const int64_t least_slices = CeilDiv(positions, kPenaltySliceTokens);
  const int resident = device.traits().multiprocessors * kRowBlocksPerSm;
  const bool is_wide = history_width > kWidestUnsharedHistory;
  if (!is_wide && logits.count * least_slices > resident) {
    const int64_t slices = Max(resident / logits.count, CeilDiv(positions, kSparseSliceTokens));
    const SparsePenaltyKernel<T, Op> body{op, logits, RowSplit(slices, row_bytes),
                                          static_cast<uint32_t>(slices)};
    return Launch(device, {logits.count * slices, 1, body.words() * int{sizeof(BitmapWord)}}, body);
  }
  const int blocks = is_wide && device.traits().has_clusters ? Min(least_slices, kMaxCluster) : 1;
  const int64_t slices = CeilDiv(least_slices, blocks) * blocks;
  RowSplit split(slices, row_bytes);
  split.cluster.size = blocks;
  const int mark_bytes = split.slice_packs * Pack<T>::kSize * sizeof(Mark);
  Launch(device, {logits.count * slices, blocks, mark_bytes},
         DensePenaltyKernel<T, Op>{op, logits, split, static_cast<uint32_t>(slices)});
}

}  // namespace fd

#endif
