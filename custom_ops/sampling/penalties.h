// Penalties, temperature and banned tokens, in one pass over the logits and with no [rows, V] scratch.
// Each token first gets a mark that says what applies to it. The GPU keeps the marks in shared memory.
#pragma once

#include <cmath>

#include "primitives/order.h"
#include "primitives/split_row.cuh"
#include "runtime/device.h"
#include "runtime/host.h"
#include "sampling/marks.h"
#include "sampling/tuning.h"

namespace fd {

// Divides many values by one number.
struct Divider {
  float divisor, reciprocal;

  Divider() = default;
  FD_HD explicit Divider(float divisor) : divisor(divisor), reciprocal(1 / divisor) {}

  FD_HD float operator()(float value) const {
#ifdef __CUDA_ARCH__
    // One Newton step rounds the quotient correctly. The `/` operator would branch on every value.
    const float rough = value * reciprocal, exact = fmaf(fmaf(-rough, divisor, value), reciprocal, rough);
    return isfinite(exact) ? exact : rough;
#else
    return value / divisor;
#endif
  }
};

// What applies to one row of logits.
struct RowPenalties {
  bool applies = false;
  Span<const int64_t> history, prompt, early_ends, banned;
  Divider repetition, temperature;
  float frequency, presence;

  // At temperature 1 only the marked tokens change.
  FD_HD bool scales() const { return temperature.divisor != 1; }

  template <typename MarkToken>
  FD_HD void MarkTokens(int64_t first, int64_t step, const MarkToken& mark) const {
    MarkEach({history, kOccurs}, first, step, mark);
    MarkEach({prompt, kInPrompt}, first, step, mark);
    MarkEach({early_ends, kEarlyEnd}, first, step, mark);
    MarkEach({banned, kBanned}, first, step, mark);
  }

  template <typename T>
  FD_HD T Apply(T logit, Mark mark) const {
    constexpr bool kIsHalf = std::is_same_v<T, Half>;
    float value = ToFloat(logit);
    if (mark != 0) {
      if (mark & kBanned) return FromFloat<T>(kIsHalf ? -INFINITY : -1e10f);
      if (mark & kEarlyEnd) value = ToFloat(FromFloat<T>(kIsHalf ? -1e4f : -1e10f));
      if (mark & (kInPrompt | kCountMask)) value = value < 0 ? value * repetition.divisor : repetition(value);
      if (mark & kCountMask) value = value - static_cast<float>(mark & kCountMask) * frequency - presence;
    }
    return FromFloat<T>(temperature(value));
  }
};

// Rewrites one row on the CPU.
void PenalizeOnHost(const RowPenalties& penalties, Span<AnyFloat> logits);

#ifdef __CUDACC__

// Each block rewrites one slice of a row. It marks the slice's tokens, turns each mark into the bits by which
// the token's result differs from an unmarked one's, and then passes over the slice without a branch.
// A cluster's blocks share the reading of the token lists, and mark each other's slices.
template <typename T, typename Op>
struct PenaltyKernel {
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

template <typename T, typename Op>
void LaunchPenalties(const Device& device, Rows<T> logits, int64_t history_width, const Op& op) {
  using Body = PenaltyKernel<T, Op>;
  const bool shares = device.traits().has_clusters && history_width > kWidestUnsharedHistory;
  const int64_t least_slices = CeilDiv(logits.width + Pack<T>::kSize, kPenaltySliceTokens);
  const int blocks = shares ? Min(least_slices, kMaxCluster) : 1;
  const int64_t slices = CeilDiv(least_slices, blocks) * blocks;
  RowSplit split(slices, logits.width * sizeof(T));
  split.cluster.size = blocks;
  const int mark_bytes = split.slice_packs * Pack<T>::kSize * sizeof(Mark);
  Launch(device, {logits.count * slices, blocks, mark_bytes},
         Body{op, logits, split, static_cast<uint32_t>(slices)});
}

#endif

// An Op has `RowPenalties PenaltiesOf<T>(row)`. `history_width` is the most tokens that a row counts.
template <typename Op>
void Penalize(const Device& device, Rows<AnyFloat> logits, int64_t history_width, const Op& op) {
  CheckRowWidth("logits", logits.width);
  CheckCountable("pre_ids", history_width);
  if (logits.width == 0) return;
  DispatchFloat(logits.dtype, [&](auto zero) {
    using T = decltype(zero);
#ifdef __CUDACC__
    if (device.is_gpu()) return LaunchPenalties(device, logits.As<T>(), history_width, op);
#endif
    ParallelFor(logits.count, 2 * logits.width * sizeof(T), [&](int64_t row) {
      const RowPenalties penalties = op.template PenaltiesOf<T>(row);
      if (penalties.applies) PenalizeOnHost(penalties, logits.As<T>()[row].template As<AnyFloat>());
    });
  });
}

}  // namespace fd
