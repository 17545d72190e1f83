// Which tokens of a KV cache to keep, from their scores.
#include <algorithm>
#include <cfloat>

#include "compression/scores.h"
#include "primitives/order.h"
#include "primitives/radix_select.cuh"
#include "primitives/register_select.cuh"
#include "runtime/for_each.h"

namespace fd {
namespace {

// A row is one head's scores, or those of all a slot's heads.
struct Selection {
  Cube<const float> scores;
  Rows<const int32_t> lens, counts;
  Span<const int64_t> budgets;
  TypedCube<const bool> forced;
  Span<int32_t> unscored;
  Cube<bool> keep;
  Divisor by_width, by_heads;

  FD_HD int64_t rows() const { return scores.count * (budgets.given ? 1 : scores.rows); }
  FD_HD int row_size() const { return scores.width * (budgets.given ? scores.rows : 1); }
  FD_HD int CountOf(int row) const {
    return Clamp(budgets.given ? budgets[row] : counts[by_heads.Quotient(row)][by_heads.Remainder(row)], 0,
                 row_size());
  }
  FD_HD int LengthOf(int item) const { return lens[by_heads.Quotient(item)][by_heads.Remainder(item)]; }

  // The value by which a token is selected. NaN stands for no token, and infinity for a forced one.
  FD_HD float RankOf(int index, float score) const {
    if (by_width.Remainder(index) >= LengthOf(by_width.Quotient(index))) return NAN;
    return forced.given && forced.data[index] ? INFINITY : Limited(score);
  }
  static FD_HD float Limited(float score) { return fminf(fmaxf(score, -INFINITY), FLT_MAX); }

  void SelectOnHost(int row) const {
    const int first = row * row_size();
    const auto key_at = [&](int i) { return MakeKey(OrderOf(RankOf(first + i, scores.data[first + i])), i); };
    std::vector<Key> keys(row_size());
    for (int i = 0; i < row_size(); ++i) keys[i] = key_at(i);
    Key bound = kBelowTokens;
    if (const auto first_out = keys.begin() + CountOf(row); first_out != keys.end()) {
      std::nth_element(keys.begin(), first_out, keys.end(), std::greater<>());
      bound = std::clamp(*first_out, kBelowTokens, kBelowForced);
    }
    for (int i = 0; i < row_size(); ++i) keep.data[first + i] = key_at(i) > bound;
  }

  static constexpr Key kBelowTokens = MakeKey(kZeroOrder - FloatFormat<float>::kInfinity - 1, 0);
  static constexpr Key kBelowForced = MakeKey(kZeroOrder + FloatFormat<float>::kInfinity - 1, 0);

  void Run(const Device& device) const;
};

// An item is a head. Its first score is nearly always a number, which ends the search.
struct FlagUnscoredHeads {
  Selection op;

  FD_HD void operator()(int64_t item) const {
    const int64_t length = Clamp(op.LengthOf(item), 0, op.scores.width);
    const float* const scores = op.scores.data + item * op.scores.width;
    int64_t token = 0;
    while (token < length && scores[token] != scores[token]) ++token;
    if (length > 0 && token == length) op.unscored[op.by_heads.Quotient(item)] = 1;
  }
};

#ifdef __CUDACC__

template <bool kIsOneHead>
struct RankedRow : SplitRow<float> {
  const Selection& op;
  int first, length;

  FD_DEVICE Values ValuesOf(const Stored& pack, int index) const {
    Values ranks;
    FD_UNROLL
    for (int j = 0; j < kPackSize; ++j) {
      const uint32_t token = TokenAt(index * kPackSize + j);
      ranks.at[j] = token >= length ? NAN
                    : kIsOneHead    ? op.Limited(pack.at[j])
                                    : op.RankOf(first + token, pack.at[j]);
    }
    return ranks;
  }
};

template <bool kIsOneHead>
struct SelectInRow {
  static constexpr int kThreads = kRowThreads, kBlocksPerSm = kRowBlocksPerSm;
  Selection op;
  RowSplit split;

  FD_DEVICE void Run() const {
    TriggerDependentLaunch();
    __shared__ RadixMemory<uint32_t> memory;
    const int index = split.cluster.index(), size = op.row_size(), first = index * size,
              count = op.CountOf(index);
    const RankedRow<kIsOneHead> row{{{op.scores.data + first, size}, split},
                                    op,
                                    first,
                                    kIsOneHead ? static_cast<int>(Clamp(op.LengthOf(index), 0, size)) : size};
    const Key bound = count == 0 ? op.kBelowForced
                                 : Min(BoundOfLargest(row, op.kBelowTokens, count, Ties::kByPosition, memory),
                                       Key{op.kBelowForced});
    row.template StreamPacks<kHeavyPassLoads>([&](const Pack<float>& pack, int at) {
      const auto ranks = row.ValuesOf(pack, at);
      FD_UNROLL
      for (int j = 0; j < pack.kSize; ++j) {
        const uint32_t token = row.TokenAt(at * pack.kSize + j);
        if (token < size) op.keep.data[first + token] = KeyAt(ranks, at, j) > bound;
      }
    });
  }
};

struct SelectInRegisters {
  static constexpr int kThreads = kRowThreads, kBlocksPerSm = kRowBlocksPerSm;
  Selection op;
  Cluster cluster;

  FD_DEVICE void Run() const {
    TriggerDependentLaunch();
    const int row = cluster.index(), size = op.row_size(), first = FirstInRegisters(cluster);
    const int length = Clamp(op.LengthOf(row), 0, size), count = Min(op.CountOf(row), length);
    Order orders[kEntriesPerThread];
    FD_UNROLL
    for (int entry = 0; entry < kEntriesPerThread; ++entry) {
      const int token = first + entry * kWarp;
      const Order order = OrderOf(op.Limited(op.scores.data[row * size + Min(token, size - 1)]));
      orders[entry] = token < length ? order : 0;
    }
    const uint32_t taken = count == 0 ? 0 : RegisterTopK(cluster, orders, count);
    FD_UNROLL
    for (int entry = 0; entry < kEntriesPerThread; ++entry) {
      if (first + entry * kWarp < size) op.keep.data[row * size + first + entry * kWarp] = taken >> entry & 1;
    }
    if (count > 0) cluster.AwaitReaders();
  }
};

#endif

void Selection::Run([[maybe_unused]] const Device& device) const {
  CheckScoreCount("scores", scores.count * scores.rows, scores.width);
  if (scores.count * scores.rows * scores.width == 0) return;
  Selection op = *this;
  op.by_width = Divisor(scores.width);
  op.by_heads = Divisor(scores.rows);
  if (unscored.given) ForEach(device, scores.count * scores.rows, FlagUnscoredHeads{op});
#ifdef __CUDACC__
  if (device.is_gpu()) {
    const int blocks = CeilDiv(row_size(), kEntriesPerBlock);
    if (!budgets.given && blocks <= (device.traits().has_clusters ? kMaxCluster : 1)) {
      return Launch(device, {rows() * blocks, blocks}, SelectInRegisters{op, {blocks}});
    }
    const RowSplit split = RowSplit::For(device, rows(), int64_t{4} * row_size());
    if (budgets.given) return Launch(device, split.GridFor(rows()), SelectInRow<false>{op, split});
    return Launch(device, split.GridFor(rows()), SelectInRow<true>{op, split});
  }
#endif
  ParallelFor(rows(), int64_t{64} * row_size(), [&](int64_t row) { op.SelectOnHost(row); });
}

void DeclareUnscored(Declare<Selection>& op) {
  op.Arg("unscored", &Selection::unscored, "[>=B]",
         "Set to 1 where one of the slot's heads has only NaN for scores.")
      .StartsKeywords()
      .OrNone();
}

PD_BUILD_STATIC_OP(select_per_head, Selection)
    .Doc(R"(Mark each head's `counts` best tokens, or all if it has fewer.

Of equal scores, the lower index wins. NaN counts as -inf, and inf as the largest finite number.)")
    .Arg("scores", &Selection::scores, "[B, H, N]")
    .Arg("lens", &Selection::lens, "[>=B, H]", "Each head's tokens, packed ones included.")
    .Arg("counts", &Selection::counts, "[>=B, H]")
    .With(DeclareUnscored)
    .Result("keep", &Selection::keep, "[B, H, N]");

FD_BUILD_OP_LIKE(select_across_heads, select_per_head)
    .Doc(R"(Mark each slot's `budgets` best tokens, wherever they are among its heads.

Scores are ordered as in `select_per_head`, and of equal ones the lower head wins. To share a budget among layers, pass
the heads of all of them.)")
    .Without("unscored")
    .Arg("budgets", &Selection::budgets, "[>=B]")
    .InPlaceOf("counts")
    .Arg("forced", &Selection::forced, "[B, H, N]",
         "Tokens that use up the budget first, and are kept even past it.")
    .StartsKeywords()
    .OrNone()
    .With(DeclareUnscored);

}  // namespace
}  // namespace fd
