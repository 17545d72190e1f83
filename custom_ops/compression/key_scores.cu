// Scores for the tokens of a paged KV cache that need no queries.
#include "compression/key_measures.h"
#include "runtime/collectives.h"
#include "runtime/for_each.h"

namespace fd {
namespace {

// Calls `Apply<T, kWidth>` for each item, in teams of kLanes.
template <int kLanes, typename Op>
void ForEachOnKeys(const Device& device, int64_t count, int64_t tokens_per_item, bool is_aligned,
                   const Op& op) {
  DispatchPieces(op.keys.dtype, is_aligned && op.head_size() % kWidePiece == 0, [&](auto zero, auto width) {
    ForEachInTeams<kLanes>(device, count, 16 * tokens_per_item * op.head_size(),
                           Typed<Op, decltype(zero), width()>{op});
  });
}

// An item is one token. Its score is its key's measure, negated.
template <Measure kMeasure>
struct MeasureKeys : ScoreJob {
  Cube<const float> directions;  // One for each head of each slot, or of all.
  Divisor by_length;

  template <typename T, int kWidth, typename Team>
  FD_HD void Apply(const Team& team, int64_t index) const {
    const int item = by_length.Quotient(index), token = by_length.Remainder(index), size = head_size();
    const StoredHead head = HeadAt(item);
    if (token >= head.length()) {
      if (team.rank() == 0) scores.data[index] = -INFINITY;
      return;
    }
    const float* direction =
        directions.data + int64_t{directions.count == 1 ? by_heads.Remainder(item) : item} * size;
    const float measure = MeasureKey<kMeasure, T, kWidth>(team, *this, head.Locate(token), direction);
    if (team.rank() == 0) scores.data[index] = -measure;
  }

  void Run(const Device& device) const {
    if (length == 0) return;
    if (kMeasure == Measure::kProjection && directions.count != 1 && directions.count != tables.count) {
      throw ArgumentError("filters",
                          "one set, or one for each of the " + std::to_string(tables.count) + " slots",
                          std::to_string(directions.count));
    }
    MeasureKeys op = *this;
    op.by_heads = Divisor(heads());
    op.by_length = Divisor(length);
    ForEachOnKeys<kLanesPerKey>(device, items() * length, 1,
                                PoolsAreAligned() && StartsAligned(directions.data), op);
  }
};

using KnormScores = MeasureKeys<Measure::kNorm>;
PD_BUILD_STATIC_OP(knorm_scores, KnormScores)
    .Doc("Score each cached token by its key's norm, negated.")
    .With(DeclarePlainCache<KnormScores, false>)
    .With(DeclareLength)
    .With(DeclareInt4Cache<KnormScores>)
    .With(DeclareScores);

using QFilterScores = MeasureKeys<Measure::kProjection>;
PD_BUILD_STATIC_OP(qfilter_scores, QFilterScores)
    .Doc("Score each cached token by the product of its key and its head's filter, negated.")
    .With(DeclarePlainCache<QFilterScores, false>)
    .With(DeclareLength)
    .Arg("filters", &QFilterScores::directions, "[F?, H, D]", "A set for each slot, or one for all.")
    .With(DeclareInt4Cache<QFilterScores>)
    .With(DeclareScores);

// An item is a run of one head's tokens. It sums their keys, each scaled to length 1.
struct SumUnitKeys : ScoreJob {
  static constexpr int kBatch = 4;
  int run_tokens;
  Divisor runs;
  float* sums;

  template <typename T, int kWidth, bool kIsPlain, typename Team>
  FD_HD void AddBatch(const Team& team, TokenPlace first, int count, bool is_first, float* sum) const {
    const auto piece = [&](int i, int channel) {
      return KeyPiece<T, kWidth>({first.row + Min(i, count - 1), !kIsPlain}, channel);
    };
    const int size = head_size();
    float factors[kBatch] = {};
    for (int channel = team.rank() * kWidth; channel < size; channel += Team::kSize * kWidth) {
      FD_UNROLL
      for (int i = 0; i < kBatch; ++i) factors[i] += Dot(piece(i, channel), piece(i, channel));
    }
    FD_UNROLL
    for (int i = 0; i < kBatch; ++i) {
      const float inverse = UnitFactor(team.Reduce(factors[i]));
      factors[i] = i < count ? inverse : 0;
    }
    for (int channel = team.rank() * kWidth; channel < size; channel += Team::kSize * kWidth) {
      auto total = is_first ? Piece<float, kWidth>{} : LoadPiece<kWidth>(sum + channel);
      FD_UNROLL
      for (int i = 0; i < kBatch; ++i) AddScaledTo(total, piece(i, channel), factors[i]);
      StorePiece(sum + channel, total);
    }
  }

  template <typename T, int kWidth, typename Team>
  FD_HD void Apply(const Team& team, int64_t index) const {
    const StoredHead head = HeadAt(runs.Quotient(index));
    const int begin = runs.Remainder(index) * run_tokens;
    float* const sum = sums + index * head_size();
    bool is_first = true;
    // Runs count from the start of each pool's tokens, so that no batch crosses a block's end.
    const auto add_run = [&](const PagedHead& part, auto is_plain) {
      for (int first = begin; first < Min(begin + run_tokens, part.length); first += kBatch) {
        const int64_t row = part.RowOf(first);
        if (row < 0) continue;
        AddBatch<T, kWidth, is_plain()>(team, {row}, Min(part.length - first, int{kBatch}), is_first, sum);
        is_first = false;
      }
    };
    add_run(head.int4_part, std::false_type{});
    add_run(head.plain, std::true_type{});
    for (int channel = team.rank() * kWidth; is_first && channel < head_size();
         channel += Team::kSize * kWidth) {
      StorePiece(sum + channel, Piece<float, kWidth>{});
    }
  }
};

// An item is one channel of one head.
struct AverageRuns {
  SumUnitKeys job;
  float* means;

  template <typename Team>
  FD_HD void operator()(const Team& team, int64_t index) const {
    const int64_t size = job.head_size(), item = index / size;
    const float* const sums = job.sums + item * job.runs * size + index % size;
    const float sum = SumEach(team, job.runs, [&](int64_t run) { return sums[run * size]; });
    if (team.rank() == 0) means[index] = sum / Max(job.HeadAt(item).length(), 1);
  }
};

struct KeyDiffScores : ScoreJob {
  void Run(const Device& device) const {
    if (length == 0) return;
    // The runs do not depend on the batch, so neither does the order of a sum.
    constexpr int kRunTokens = 64;
    SumUnitKeys sum{*this, kRunTokens, Divisor(CeilDiv(length, kRunTokens))};
    sum.by_heads = Divisor(heads());
    sum.sums = device.Scratch<float>(items() * sum.runs * head_size()).data;
    ForEachOnKeys<kLanesPerKeyRun>(device, items() * sum.runs, kRunTokens, PoolsAreAligned(), sum);
    float* const means = device.Scratch<float>(items() * head_size()).data;
    ForEachInTeams<128>(device, items() * head_size(), 64 * int64_t{sum.runs}, AverageRuns{sum, means});
    MeasureKeys<Measure::kCosine>{*this, {means, tables.count, heads(), head_size()}}.Run(device);
  }
};

PD_BUILD_STATIC_OP(keydiff_scores, KeyDiffScores)
    .Doc("Score each cached token by the cosine between its key and its head's mean unit key, negated.")
    .With(DeclarePlainCache<KeyDiffScores, false>)
    .With(DeclareLength)
    .With(DeclareInt4Cache<KeyDiffScores>)
    .With(DeclareScores);

struct StreamingScores {
  Rows<const int32_t> lens, counts;
  int64_t length, sinks;
  Cube<float> scores;
  Divisor by_length, by_heads;

  FD_HD void operator()(int64_t index) const {
    const int item = by_length.Quotient(index), token = by_length.Remainder(index);
    const int slot = by_heads.Quotient(item), head = by_heads.Remainder(item);
    const int64_t tokens = Clamp(lens[slot][head], 0, length);
    scores.data[index] = token >= tokens ? -INFINITY : !InRange(token - sinks, tokens - counts[slot][head]);
  }

  int64_t CheckedLength(const Device&) const {
    CheckScoreCount("length", lens.count * lens.width, length);
    return length;
  }
  void Run(const Device& device) const {
    const int64_t count = lens.count * lens.width * length;
    if (count == 0) return;
    StreamingScores op = *this;
    op.by_length = Divisor(length);
    op.by_heads = Divisor(lens.width);
    ForEach(device, count, op);
  }
};

PD_BUILD_STATIC_OP(streaming_scores, StreamingScores)
    .Doc("Score each head's first `n_sink` tokens and its newest ones 1, `counts` in all, and the others 0.")
    .Arg("lens", &StreamingScores::lens, "[B, H]", "Each head's tokens, packed ones included.")
    .Arg("counts", &StreamingScores::counts, "[>=B, H]")
    .With(DeclareLength)
    .Arg("n_sink", &StreamingScores::sinks)
    .Range(0, kMaxHeadTokens)
    .With(DeclareScores);

}  // namespace

void ScoreByNorm(const Device& device, const ScoreJob& job) { KnormScores{job}.Run(device); }

}  // namespace fd
