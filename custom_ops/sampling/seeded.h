// One call of the seeded sampler: a token for each row of logits, or for each position of each slot's drafts.
#pragma once

#include "runtime/device.h"
#include "sampling/rules.h"
#include "step/row_map.h"

namespace fd {

struct Draw {
  int64_t slot;
  int64_t row;      // Negative if the slot has no row for this draw.
  int64_t guesses;  // How many of the slot's guesses come before this draw.
};

struct SamplingJob {
  // Without an `invalid` result, `tokens` holds these for a draw that gives no token.
  static constexpr int64_t kNoRow = -1, kNoUsableLogit = -2;

  Rows<const AnyFloat> logits;
  Span<const int64_t> seeds, positions;
  // A small batch's seeds from the CPU travel with the kernel's arguments, which saves a launch.
  static constexpr int kMostCarriedSeeds = 64;
  bool carries_seeds;
  int64_t carried_seeds[kMostCarriedSeeds];
  PerRow<float> temperature = 1, top_p = 1, min_p = 0, repetition = 1, frequency = 0, presence = 0;
  PerRow<int64_t> top_k = 0;
  Rows<const int64_t> history, prompt, banned, bias_ids;
  Span<const int64_t> history_starts, history_lens, prompt_lens, banned_lens;
  int64_t history_slack;
  Rows<const float> biases;
  Rows<const int32_t> allowed;
  PerRow<int64_t> min_length = 0;
  Span<const int64_t> generated, end_ids;

  // Only verification has these.
  Rows<const int64_t> drafts;
  RowMap row_map;
  Span<const int32_t> reasoning_status;
  Span<const bool> stopped, parked;  // A slot that either marks draws nothing. Both may be empty.
  bool ignores_guesses;
  int64_t candidates;  // 0 for the exact rule.

  Span<int64_t> tokens;  // One for each draw.
  Span<bool> invalid;

  FD_HD bool IsSkipped(int64_t slot) const { return stopped.Get(slot, false) | parked.Get(slot, false); }

  FD_HD Draw DrawAt(int64_t index) const {
    if (!drafts.given) return {index, index, 0};
    const int64_t slot = index / drafts.width, guesses = index - slot * drafts.width;
    const bool has_next = slot + 1 < row_map.slot_entries.size;
    const int64_t first = row_map.FirstRow(slot),
                  end = Min(has_next ? row_map.FirstRow(slot + 1) : logits.count, logits.count);
    const bool is_refused = (drafts[slot][guesses] < 0) | (reasoning_status.Get(slot, 0) == 1);
    const bool is_skipped = IsSkipped(slot) | ((guesses > 0) & is_refused);
    return {slot, is_skipped || first < 0 || first + guesses >= end ? -1 : first + guesses, guesses};
  }

  // The guess that a draw judges, or -1 for a slot's last row.
  FD_HD int64_t GuessAfter(int64_t index, Draw draw) const {
    const bool has_guess = draw.guesses + 1 < drafts.width && DrawAt(index + 1).row >= 0;
    return has_guess ? drafts[draw.slot][draw.guesses + 1] : -1;
  }

  FD_HD void Write(int64_t index, int64_t token) const {
    tokens[index] = invalid.given ? Max(token, 0) : token;
    if (invalid.given) invalid[index] = token < 0;
  }

  FD_HD int32_t TopKOf(int64_t slot) const {
    const int64_t k = top_k[slot];
    const bool is_greedy = !(temperature[slot] > 0) | (top_p[slot] <= 0);
    return is_greedy ? 1 : 0 < k && k < logits.width ? k : 0;
  }

  FD_HD int32_t CandidatesOf(int64_t slot) const {
    const int32_t k = TopKOf(slot);
    return k > 0 ? Min(k, candidates) : candidates;
  }

  // The rules of the plain softmax.
  FD_HD RowRules RawRules() const {
    // A row's weights must sum to less than 2^63.
    const float unit = logits.width <= 1 << 22 ? 0x1p40f : 0x1p31f;
    return {0, 1, -INFINITY, {kBitsPerNat, unit, 0}, {}};
  }

  FD_HD RowRules UnfilteredRulesOf(Draw draw) const {
    const float t = temperature[draw.slot];
    RowRules rules = RawRules();
    if (t > 0) rules.scale.bits_per_logit = kBitsPerNat / Min(Max(t, 1e-30f), 1e30f);
    return rules;
  }

  FD_HD RowRules RulesOf(Draw draw) const {
    const float p = top_p[draw.slot], least = min_p[draw.slot];
    RowRules rules = UnfilteredRulesOf(draw);
    rules.top_k = TopKOf(draw.slot);
    if (0 < p && p < 1) rules.top_p = p;
    if (least > 0) rules.least_gap = least < 1 ? log2f(least) : 0;
    const int64_t seed = carries_seeds ? carried_seeds[draw.slot] : seeds[draw.slot];
    rules.noise = GumbelNoise::For(seed, static_cast<uint64_t>(positions[draw.slot]) + draw.guesses);
    return rules;
  }

  FD_HD bool has_penalties() const { return history.given || prompt.given; }

  FD_HD bool has_min_length() const { return min_length.values.given || min_length.number > 0; }

  // The most tokens that a row's Adjustments can list.
  int64_t MostListed() const {
    return history.width + prompt.width + banned.width + bias_ids.width +
           (has_penalties() ? drafts.width : 0) + (has_min_length() ? end_ids.size : 0);
  }

  FD_HD Adjustments AdjustmentsOf(Draw draw) const {
    const int64_t slot = draw.slot;
    const int64_t start = history_starts.Get(slot, 0),
                  counted = Bounded(history_lens.Get(slot, INT64_MAX)) + history_slack;
    const int64_t prompted = prompt_lens.Get(slot, INT64_MAX), bans = banned_lens.Get(slot, INT64_MAX);
    const int64_t least = min_length[slot], length = Bounded(generated[slot]) + draw.guesses;
    const float given = repetition[slot], factor = FLT_MIN <= given && given <= FLT_MAX ? given : 1;
    Adjustments adjustments{
        {}, biases[slot], allowed[draw.row], {factor, 1 / factor}, frequency[slot], presence[slot]};
    if (has_penalties() && (factor != 1 || adjustments.frequency != 0 || adjustments.presence != 0)) {
      adjustments.lists[Adjustments::kHistory] = {history[slot].Part(start, counted), kOccurs};
      adjustments.lists[Adjustments::kGuesses] = {drafts[slot].Part(1, ignores_guesses ? 0 : draw.guesses),
                                                  kOccurs};
    }
    if (factor != 1) adjustments.lists[Adjustments::kPrompt] = {prompt[slot].Part(0, prompted), kInPrompt};
    adjustments.lists[Adjustments::kBans] = {OwnOrShared(banned, slot).Part(0, bans), kBanned};
    if (has_min_length() && length < least) adjustments.lists[Adjustments::kEarlyEnds] = {end_ids, kEarlyEnd};
    adjustments.lists[Adjustments::kBiasIds] = {bias_ids[slot], kBiased};
    return adjustments;
  }
};

// The log-probabilities of a job, once its tokens are drawn. A draw without a token gets -inf, ids of -1 and
// rank 0.
struct LogprobJob : SamplingJob {
  bool is_filtered, is_penalized, is_masked;
  Span<const bool> tempered, within_top_p;
  bool gives_probability;  // In `logprob`, in place of its logarithm.
  int64_t top_count;
  Span<float> logprob, top_logprobs;
  Span<int64_t> top_ids, ranks;

  FD_HD bool adjusts() const { return is_filtered || is_penalized; }

  // Whether the GPU's pass for the draw gives them too: it must see the same logits, and its token be final.
  bool ComesWithDraw() const {
    return (logprob.given || ranks.given) && !adjusts() && !drafts.given && MostListed() == 0 &&
           !allowed.given && !tempered.given && !within_top_p.given && top_count <= kMaxSelected;
  }

  FD_HD RowRules ReportedRulesOf(Draw draw) const {
    if (is_filtered) return RulesOf(draw);
    RowRules rules = is_penalized || tempered.Get(draw.slot, false) ? UnfilteredRulesOf(draw) : RawRules();
    if (!within_top_p.Get(draw.slot, false)) return rules;
    const float p = top_p[draw.slot];
    if (p <= 0) rules.top_k = 1;
    if (0 < p && p < 1) rules.top_p = p;
    return rules;
  }

  // The same job, without the adjustments that its logprobs do not see.
  LogprobJob AsReported() const {
    LogprobJob job = *this;
    if (adjusts()) return job;
    job.history = job.prompt = job.banned = job.bias_ids = {};
    job.biases = {};
    job.min_length = 0;
    if (!is_masked) job.allowed = {};
    return job;
  }

  FD_HD void WriteDrawn(int64_t index, float value, int64_t rank) const {
    logprob.Set(index, gives_probability ? expf(value) : value);
    ranks.Set(index, rank);
  }

  FD_HD void WriteTop(int64_t index, int64_t column, int64_t token, float value) const {
    top_ids[index * top_count + column] = token;
    top_logprobs[index * top_count + column] = value;
  }
};

void DrawOnHost(const SamplingJob& job);
void DrawOnGpu(const Device& device, const LogprobJob& job);
void ChooseCandidatesOnHost(const SamplingJob& job);
void ChooseCandidatesOnGpu(const Device& device, const SamplingJob& job);
void LogprobsOnHost(const LogprobJob& job);
void LogprobsOnGpu(const Device& device, const LogprobJob& job);

}  // namespace fd
