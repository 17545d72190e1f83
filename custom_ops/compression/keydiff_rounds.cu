// All rounds of BlockPress under KeyDiff, in one call. A round is three launches: one updates each head's
// mean unit key, one scores the rivals against it on the whole GPU, and one drops the losers. No thread block
// waits for another outside its cluster, and the host never waits.
//
// The mean follows the tokens that enter and leave. Its sum is kept in integers, so it cannot drift, and it
// does not depend on the order of the additions.
#include <algorithm>
#include <cfloat>

#include "compression/key_measures.h"
#include "compression/rivals.h"
#include "primitives/order.h"
#include "primitives/radix_select.cuh"
#include "runtime/for_each.h"

namespace fd {
namespace {

// One head in one round. Its rivals are `kept` survivors, and then `entering` tokens.
struct Contest {
  StoredHead head;
  int kept;
  int entering;  // It is 0 if the head sits this round out.

  FD_HD int rivals() const { return kept + entering; }
};

struct Round : ScoreJob {
  Rows<const int32_t> counts;
  int64_t block_size, most_kept;
  Span<int32_t> unscored;
  Cube<bool> keep;

  int64_t competed;  // The tokens that earlier rounds let in.
  // Each has a row for each head. A round's outcome is its survivors in order, and then its losers.
  Rows<const float> negated_norms;
  Rows<float> means, rival_scores;
  Rows<int32_t> last_outcome, outcome;

  FD_HD Contest ContestOf(int item) const {
    const StoredHead head = HeadAt(item);
    const int kept = Clamp(counts[by_heads.Quotient(item)][by_heads.Remainder(item)], 0, most_kept);
    const int entering = kept == 0 ? 0 : Clamp(head.length() - kept - competed, 0, block_size);
    return {head, kept, entering};
  }

  FD_HD int TokenOf(int item, const Contest& contest, int rival) const {
    return competed > 0 && rival < contest.kept ? last_outcome[item][rival] : competed + rival;
  }
};

// A round's kernels are short, so each lets the next one be launched while it runs.
FD_HD void OverlapNextLaunch() {
#ifdef __CUDA_ARCH__
  TriggerDependentLaunch();
#endif
}

// An item is a token. It starts out kept if some round reaches it.
struct MarkRivals {
  Round round;
  int64_t reach;
  Divisor by_length;

  FD_HD void operator()(int64_t index) const {
    const Contest contest = round.ContestOf(by_length.Quotient(index));
    const int64_t end = contest.kept == 0 ? 0 : Min(contest.head.length(), contest.kept + reach);
    round.keep.data[index] = by_length.Remainder(index) < end;
  }
};

// A sum of unit keys over a few channels, in fixed point. NaN is counted apart, so that it can leave again.
template <int kWidth>
struct UnitSum {
  static constexpr float kOne = 0x1p30f;
  int64_t at[kWidth];
  int64_t nans;

  static FD_HD UnitSum Of(const Piece<float, kWidth>& key, float factor, int sign) {
    UnitSum term{};
    FD_UNROLL
    for (int j = 0; j < kWidth; ++j) {
      const float unit = key.at[j] * factor;
      const bool is_number = fabsf(unit) < 2;
      term.at[j] = is_number ? sign * static_cast<int32_t>(unit * kOne) : 0;
      term.nans += is_number ? 0 : sign;
    }
    return term;
  }

  FD_HD UnitSum operator+(UnitSum other) const {
    FD_UNROLL
    for (int j = 0; j < kWidth; ++j) other.at[j] += at[j];
    other.nans += nans;
    return other;
  }

  FD_HD float MeanAt(int j, int count) const { return nans > 0 ? NAN : at[j] / (kOne * count); }
};

// An item is a piece of one head's mean.
template <typename T, int kWidth>
struct UpdateMeans {
  Round round;
  Span<UnitSum<kWidth>> sums;

  template <typename Team>
  FD_HD void operator()(const Team& team, int64_t index) const {
    OverlapNextLaunch();
    const int64_t pieces = round.head_size() / kWidth, item = index / pieces,
                  channel = index % pieces * kWidth;
    const Contest contest = round.ContestOf(item);
    if (contest.entering == 0) return;
    // A head that goes on had a whole block in the last round, and so as many losers.
    const bool is_first = round.competed == 0;
    const int added = is_first ? contest.rivals() : contest.entering;
    const int losers = is_first ? 0 : round.block_size;
    UnitSum<kWidth> sum = SumEach(team, losers + added, [&](int i) {
      const bool leaves = i < losers;
      const int token = leaves ? round.last_outcome[item][contest.kept + i]
                               : round.TokenOf(item, contest, contest.rivals() - added + i - losers);
      const float norm = round.negated_norms[item][token];
      return UnitSum<kWidth>::Of(round.KeyPiece<T, kWidth>(contest.head.Locate(token), channel),
                                 UnitFactor(norm * norm), leaves ? -1 : 1);
    });
    if (team.rank() != 0) return;
    if (!is_first) sum = sum + sums[index];
    sums[index] = sum;
    FD_UNROLL
    for (int j = 0; j < kWidth; ++j) round.means[item][channel + j] = sum.MeanAt(j, contest.rivals());
    if (sum.nans > 0) round.unscored.Set(round.by_heads.Quotient(item), 1);
  }
};

// An item is a rival. Its score is finite, so that a selection takes exactly the count that it is asked for.
template <typename T, int kWidth>
struct ScoreRivals {
  static constexpr int kResidentThreads = kResidentRivalThreads;
  Round round;
  Divisor by_width;

  template <typename Team>
  FD_HD void operator()(const Team& team, int64_t index) const {
    OverlapNextLaunch();
    const int item = by_width.Quotient(index), rival = by_width.Remainder(index);
    const Contest contest = round.ContestOf(item);
    if (contest.entering == 0 || rival >= contest.rivals()) return;
    const TokenPlace place = contest.head.Locate(round.TokenOf(item, contest, rival));
    const float score = -MeasureKey<Measure::kCosine, T, kWidth>(team, round, place, round.means[item].data);
    if (team.rank() == 0) round.rival_scores.data[index] = score >= -FLT_MAX ? Min(score, FLT_MAX) : -FLT_MAX;
  }
};

struct DropLosers {
  Round round;

  FD_HD Key KeyOf(int item, int rival) const {
    return MakeKey(OrderOf(round.rival_scores[item][rival]), rival);
  }

  // Exactly `contest.kept` rivals must have keys above `bound`.
  template <typename Team>
  FD_HD void Drop(const Team& team, int item, const Contest& contest, Key bound) const {
    PartitionRivals(
        team, contest.rivals(),
        [&](int rival) { return Rival{round.TokenOf(item, contest, rival), KeyOf(item, rival) > bound}; },
        [&](Rival rival, int place) {
          round.outcome[item][rival.survives ? place : contest.kept + place] = rival.token;
          if (!rival.survives) round.keep.data[item * round.length + rival.token] = false;
        });
  }

  void DropOnHost(int item) const {
    const Contest contest = round.ContestOf(item);
    if (contest.entering == 0) return;
    std::vector<Key> keys(contest.rivals());
    for (int rival = 0; rival < contest.rivals(); ++rival) keys[rival] = KeyOf(item, rival);
    std::nth_element(keys.begin(), keys.begin() + contest.kept, keys.end(), std::greater<>());
    Drop(SoloTeam{}, item, contest, keys[contest.kept]);
  }

  void Run(const Device& device) const;
};

#ifdef __CUDACC__

// A cluster finds a head's bound, and its first thread block then lists the outcome.
struct DropLosersKernel {
  static constexpr int kThreads = kRowThreads, kBlocksPerSm = 1;
  DropLosers losers;
  RowSplit split;

  FD_DEVICE void Run() const {
    OverlapNextLaunch();
    __shared__ RadixMemory<uint32_t> memory;
    const int item = split.cluster.index();
    const Contest contest = losers.round.ContestOf(item);
    if (contest.entering == 0) return;
    const SplitRow<float> row({losers.round.rival_scores[item].data, contest.rivals()}, split);
    const Key bound = BoundOfLargest(row, kUnusable, contest.kept, Ties::kByPosition, memory);
    if (split.cluster.rank() == 0) losers.Drop(BlockTeam<kThreads>{}, item, contest, bound);
  }
};

#endif

void DropLosers::Run([[maybe_unused]] const Device& device) const {
  const int64_t width = round.rival_scores.width;
#ifdef __CUDACC__
  if (device.is_gpu()) {
    const RowSplit split = RowSplit::For(device, round.items(), sizeof(float) * width);
    return Launch(device, split.GridFor(round.items()), DropLosersKernel{*this, split});
  }
#endif
  ParallelFor(round.items(), 64 * width, [&](int64_t item) { DropOnHost(item); });
}

struct KeyDiffRounds : Round {
  int64_t rounds;

  // Rows of scores start on a 16-byte boundary, so that a position in a SplitRow is the rival's index.
  int64_t RivalsWidth() const { return CeilDiv(Min(most_kept + block_size, length), 4) * 4; }

  int64_t CheckedWidths(const Device& device) const {
    CheckedLength(device);
    CheckScoreCount("length", items(), RivalsWidth());
    return length;
  }

  template <typename T>
  Rows<T> ScratchRows(const Device& device, int64_t width) const {
    return {device.Scratch<T>(items() * width).data, items(), width, width};
  }

  // This marks the tokens, and returns the first round.
  Round Start(const Device& device) const {
    Round round = *this;
    round.by_heads = Divisor(heads());
    round.means = ScratchRows<float>(device, head_size());
    round.rival_scores = ScratchRows<float>(device, RivalsWidth());
    round.last_outcome = ScratchRows<int32_t>(device, RivalsWidth());
    round.outcome = ScratchRows<int32_t>(device, RivalsWidth());
    const Rows<float> norms = ScratchRows<float>(device, length);
    round.scores = {norms.data, tables.count, heads(), length};
    round.negated_norms = norms.As<const float>();
    ScoreByNorm(device, round);
    ForEach(device, items() * length, MarkRivals{round, rounds * block_size, Divisor(length)});
    return round;
  }

  template <typename T, int kWidth>
  void Compete(const Device& device) const {
    Round round = Start(device);
    const auto sums = device.Scratch<UnitSum<kWidth>>(items() * head_size() / kWidth);
    const Divisor by_width(RivalsWidth());
    for (; round.competed < Min(rounds * block_size, length); round.competed += block_size) {
      const int64_t terms = round.competed == 0 ? RivalsWidth() : 2 * block_size;
      ForEachInTeams<kMeanUpdateThreads>(device, sums.size, 64 * terms, UpdateMeans<T, kWidth>{round, sums});
      ForEachInTeams<kLanesPerKey>(device, items() * by_width, 16 * head_size(),
                                   ScoreRivals<T, kWidth>{round, by_width});
      DropLosers{round}.Run(device);
      std::swap(round.last_outcome, round.outcome);
      HandleSignals();  // Small blocks of a long prompt take minutes on a CPU.
    }
  }

  void Run(const Device& device) const {
    if (items() * length == 0) return;
    DispatchPieces(keys.dtype, PoolsAreAligned() && head_size() % kWidePiece == 0,
                   [&](auto zero, auto width) { Compete<decltype(zero), width()>(device); });
  }
};

PD_BUILD_STATIC_OP(keydiff_rounds, KeyDiffRounds)
    .Internal()
    .Doc(R"(Mark the tokens that survive BlockPress under KeyDiff.

A head's first `counts` tokens are its first survivors. In each round the next `block_size` tokens join them, all are scored
as `keydiff_scores` would score them alone, and `counts` stay as in `select_per_head`. Tokens that no round reaches are not
kept.)")
    .With(DeclarePlainCache<KeyDiffRounds, false>)
    .With(DeclareLength)
    .Arg("counts", &KeyDiffRounds::counts, "[>=B, H]")
    .Arg("most_kept", &KeyDiffRounds::most_kept, "",
         "A larger count is cut to this, which sizes the launches.")
    .Range(0, kMaxHeadTokens)
    .Arg("block_size", &KeyDiffRounds::block_size)
    .Range(1, kMaxHeadTokens)
    .Arg("rounds", &KeyDiffRounds::rounds)
    .Range(0, kMaxHeadTokens)
    .With(DeclareInt4Cache<KeyDiffRounds>)
    .Arg("unscored", &KeyDiffRounds::unscored, "[>=B]",
         "Set to 1 where a key that is not finite made all the scores of a round NaN.")
    .OrNone()
    .Size("N", &KeyDiffRounds::CheckedWidths)
    .Result("keep", &KeyDiffRounds::keep, "[B, H, N]");

}  // namespace
}  // namespace fd
