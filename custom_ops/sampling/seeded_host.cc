// The seeded sampler on the CPU. It finds the last token that the filters keep, and then draws.
#include "runtime/host.h"

#include <algorithm>
#include <numeric>
#include <unordered_map>

#include "primitives/top_k_host.h"
#include "sampling/seeded.h"
#include "sampling/tuning.h"

namespace fd {
namespace {

template <typename T>
FD_HD void Widen(Span<const T> from, float* to) {
  for (int64_t i = 0; i < from.size; ++i) to[i] = ToFloat(from[i]);
}

FD_VECTORIZED void Widen(Span<const AnyFloat> from, float* to) {
  if (from.dtype == DType::kFloat16) return Widen(from.As<const Half>(), to);
  if (from.dtype == DType::kBFloat16) return Widen(from.As<const BFloat16>(), to);
  Widen(from.As<const float>(), to);
}

FD_VECTORIZED void Mask(Span<const int32_t> allowed, Span<float> values) {
  for (int64_t first = 0; first < values.size; first += 32) {
    const int32_t word = allowed[first / 32], count = Min(values.size - first, 32);
    for (int32_t bit = 0; bit < count; ++bit)
      values[first + bit] = word >> bit & 1 ? values[first + bit] : -INFINITY;
  }
}

void Penalize(const Adjustments& adjustments, Span<float> values) {
  std::vector<Mark> marks(values.size);
  std::vector<int64_t> marked;
  for (const TokenList& list : adjustments.lists) {
    MarkEach(list, 0, 1, [&](int64_t token, Mark flag) {
      if (InRange(token, values.size) && AddMark(marks[token], flag) == 0) marked.push_back(token);
    });
  }
  std::unordered_map<int64_t, float> biases;
  const Span<const int64_t> bias_ids = adjustments.lists[Adjustments::kBiasIds].tokens;
  for (int64_t i = 0; i < bias_ids.size; ++i) biases[bias_ids[i]] += adjustments.biases[i];
  for (const int64_t token : marked) {
    const Mark mark = marks[token];
    values[token] = adjustments.IsBiased(mark)
                        ? adjustments.Biased(values[token], biases[token], mark)
                        : adjustments.repetition.Apply(values[token], adjustments.LossOf(mark));
  }
}

class FilteredRow {
 public:
  FilteredRow(Rows<const AnyFloat> logits, int64_t row, const Adjustments& adjustments, const RowRules& rules)
      : rules_(rules) {
    Read(logits, row, adjustments);
    listed_ = Largest(Max(rules.top_k, 1));
    if (listed_.empty()) return;
    scale_ = rules.scale.Under(listed_[0]);
    if (rules.top_k > 0) {
      CutAt(listed_, 0, rules.LimitOf(WeightOf(listed_)));
    } else if (rules.has_top_p()) {
      FindTopP();
    }
  }

  bool is_usable() const { return !listed_.empty(); }
  bool Keeps(Key key) const { return key > bound_ && scale_.Gap(ValueIn(key)) >= rules_.least_gap; }
  Key KeyOf(int64_t token) const { return MakeKey(OrderOf(values_[token]), token); }
  const Scale& scale() const { return scale_; }

  std::vector<Key> Largest(int64_t count) const {
    std::vector<Key> keys = LargestKeys(values_, count);
    while (!keys.empty() && keys.back() <= kUnusable) keys.pop_back();
    return keys;
  }

  int64_t Draw() const {
    Key best = 0;
    const auto enter = [&](Key key) {
      if (Keeps(key)) best = Max(best, PerturbedKey(key, rules_.noise.Of(PositionIn(key)), scale_));
    };
    for (const Key key : listed_) enter(key);
    for (int64_t first = 0; rules_.top_k == 0 && first < values_.size; first += GumbelNoise::kGroup) {
      const float ceiling = rules_.noise.Ceiling(first);
      for (int64_t token = first; token < Min(first + GumbelNoise::kGroup, values_.size); ++token) {
        if (scale_.Gap(values_[token]) + ceiling >= ValueIn(best)) enter(KeyOf(token));
      }
    }
    return PositionIn(best);
  }

  int64_t CountReaching(Key key) const {
    return std::count_if(values_.data, values_.data + values_.size,
                         [&](float value) { return value >= ValueIn(key); });
  }

  Weight KeptWeight() const {
    Weight total = 0;
    for (int64_t token = 0; token < values_.size; ++token) {
      if (Keeps(KeyOf(token))) total += scale_.WeightOf(values_[token]);
    }
    return total;
  }

 private:
  void Read(Rows<const AnyFloat> logits, int64_t row, const Adjustments& adjustments) {
    Span<const AnyFloat> given;
    DispatchFloat(logits.dtype, [&](auto zero) {
      given = logits.As<const decltype(zero)>()[row].template As<const AnyFloat>();
    });
    values_ = given.As<const float>();
    if (given.dtype == DType::kFloat32 && adjustments.listed() == 0 && adjustments.allowed.size == 0) return;
    copy_.resize(given.size);
    const Span<float> values{copy_.data(), given.size, DType::kFloat32};
    Widen(given, values.data);
    if (adjustments.listed() > 0) Penalize(adjustments, values);
    if (adjustments.allowed.size > 0) Mask(adjustments.allowed, values);
    values_ = values.As<const float>();
  }

  Weight WeightOf(const std::vector<Key>& keys) const {
    Weight total = 0;
    for (const Key key : keys) total += scale_.WeightOf(ValueIn(key));
    return total;
  }

  // Keeps the sorted `keys` up to the one that takes the weight from `before` to `limit`.
  void CutAt(const std::vector<Key>& keys, Weight before, Weight limit) {
    for (size_t i = 0; i < keys.size() && before < limit; ++i) {
      bound_ = keys[i] - 1;
      before += scale_.WeightOf(ValueIn(keys[i]));
    }
  }

  // A histogram of the weights shows which few tokens need sorting.
  void FindTopP() {
    constexpr int kBins = 64 * kTopPBinsPerBit;
    const auto bin_of = [&](float value) {
      const float bin = -scale_.Gap(value) * kTopPBinsPerBit;
      return bin < kBins ? static_cast<int>(Max(bin, 0.f)) : kBins;
    };
    std::vector<Weight> bins(kBins + 1);
    for (int64_t i = 0; i < values_.size; ++i) bins[bin_of(values_[i])] += scale_.WeightOf(values_[i]);
    const Weight limit = rules_.LimitOf(std::accumulate(bins.begin(), bins.end(), Weight{0}));
    Weight before = 0;
    int last = 0;
    while (before + bins[last] < limit) before += bins[last++];
    std::vector<Key> keys;
    for (int64_t token = 0; token < values_.size; ++token) {
      if (bin_of(values_[token]) == last) keys.push_back(KeyOf(token));
    }
    std::sort(keys.begin(), keys.end(), std::greater<>());
    CutAt(keys, before, limit);
  }

  const RowRules rules_;
  std::vector<float> copy_;
  Span<const float> values_;
  std::vector<Key> listed_;  // What top-k leaves, or the largest alone.
  Scale scale_{};
  Key bound_ = kUnusable;
};

}  // namespace

void DrawOnHost(const SamplingJob& job) {
  ParallelFor(job.tokens.size, job.logits.width * sizeof(float), [&](int64_t index) {
    const Draw draw = job.DrawAt(index);
    if (draw.row < 0) return job.Write(index, SamplingJob::kNoRow);
    const FilteredRow row(job.logits, draw.row, job.AdjustmentsOf(draw), job.RulesOf(draw));
    job.Write(index, row.is_usable() ? row.Draw() : SamplingJob::kNoUsableLogit);
  });
}

void ChooseCandidatesOnHost(const SamplingJob& job) {
  ParallelFor(job.tokens.size, job.logits.width * sizeof(float), [&](int64_t index) {
    const Draw draw = job.DrawAt(index);
    if (draw.row < 0) return job.Write(index, SamplingJob::kNoRow);
    const FilteredRow row(job.logits, draw.row, job.AdjustmentsOf(draw), job.UnfilteredRulesOf(draw));
    if (!row.is_usable()) return job.Write(index, SamplingJob::kNoUsableLogit);
    const std::vector<Key> keys = row.Largest(job.CandidatesOf(draw.slot));
    const Key chosen = ChooseCandidate(keys.data(), keys.size(), row.KeptWeight(),
                                       job.GuessAfter(index, draw), job.RulesOf(draw));
    job.Write(index, PositionIn(chosen));
  });
}

void LogprobsOnHost(const LogprobJob& job) {
  ParallelFor(job.tokens.size, job.logits.width * sizeof(float), [&](int64_t index) {
    const Draw draw = job.DrawAt(index);
    const int64_t token = job.tokens[index];
    job.WriteDrawn(index, -INFINITY, 0);
    for (int64_t column = 0; column < job.top_count; ++column) job.WriteTop(index, column, -1, -INFINITY);
    if (draw.row < 0 || !InRange(token, job.logits.width)) return;
    const FilteredRow row(job.logits, draw.row, job.AdjustmentsOf(draw), job.ReportedRulesOf(draw));
    if (!row.is_usable()) return;
    const float log_total = row.scale().LogTotal(row.KeptWeight());
    if (const Key key = row.KeyOf(token); row.Keeps(key)) {
      job.WriteDrawn(index, row.scale().Logprob(ValueIn(key), log_total),
                     job.ranks.given ? row.CountReaching(key) : 0);
    }
    if (job.top_count == 0) return;
    const std::vector<Key> keys = row.Largest(job.top_count);
    for (size_t column = 0; column < keys.size() && row.Keeps(keys[column]); ++column) {
      job.WriteTop(index, column, PositionIn(keys[column]),
                   row.scale().Logprob(ValueIn(keys[column]), log_total));
    }
  });
}

}  // namespace fd
