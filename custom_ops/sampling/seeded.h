// One call of the seeded sampler: a token for each row of logits, or for each position of each slot's drafts.
#pragma once

#include "runtime/device.h"
#include "sampling/rules.h"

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
  PerRow<float> temperature = 1, top_p = 1, min_p = 0, repetition = 1, frequency = 0, presence = 0;
  PerRow<int64_t> top_k = 0;
  Rows<const int64_t> history, prompt, banned;
  Span<const int64_t> history_lens, prompt_lens;
  Rows<const int32_t> allowed;

  // Only verification has these.
  Rows<const int64_t> drafts;
  Span<const int32_t> first_rows;
  Span<bool> stop;
  Span<const bool> parked;

  Span<int64_t> tokens;  // One for each draw.
  Span<bool> invalid;

  FD_HD Draw DrawAt(int64_t index) const {
    if (!drafts.given) return {index, index, 0};
    const int64_t slot = index / drafts.width, guesses = index - slot * drafts.width;
    const int64_t first = first_rows[slot], end = Min(first_rows[slot + 1], logits.count);
    const bool is_skipped =
        stop[slot] | parked.Get(slot, false) | ((guesses > 0) & (drafts[slot][guesses] < 0));
    return {slot, is_skipped || first < 0 || first + guesses >= end ? -1 : first + guesses, guesses};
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

  // The rules of the plain softmax.
  FD_HD RowRules RawRules() const {
    // A row's weights must sum to less than 2^63.
    const float unit = logits.width <= 1 << 22 ? 0x1p40f : 0x1p31f;
    return {0, 1, -INFINITY, {kBitsPerNat, unit, 0}, {}};
  }

  FD_HD RowRules RulesOf(Draw draw) const {
    const float t = temperature[draw.slot], p = top_p[draw.slot], least = min_p[draw.slot];
    RowRules rules = RawRules();
    rules.top_k = TopKOf(draw.slot);
    if (0 < p && p < 1) rules.top_p = p;
    if (least > 0) rules.least_gap = least < 1 ? log2f(least) : 0;
    if (t > 0) rules.scale.bits_per_logit = kBitsPerNat / Min(Max(t, 1e-30f), 1e30f);
    rules.noise =
        GumbelNoise::For(seeds[draw.slot], static_cast<uint64_t>(positions[draw.slot]) + draw.guesses);
    return rules;
  }

  FD_HD bool has_penalties() const { return history.given || prompt.given; }

  // The most tokens that a row's Adjustments can list.
  int64_t MostListed() const {
    return history.width + prompt.width + banned.width + (has_penalties() ? drafts.width : 0);
  }

  FD_HD Adjustments AdjustmentsOf(Draw draw) const {
    const int64_t slot = draw.slot;
    const int64_t generated = history_lens.Get(slot, INT64_MAX), prompted = prompt_lens.Get(slot, INT64_MAX);
    const float given = repetition[slot], factor = FLT_MIN <= given && given <= FLT_MAX ? given : 1;
    Adjustments adjustments{{}, allowed[draw.row], {factor, 1 / factor}, frequency[slot], presence[slot]};
    if (has_penalties() && (factor != 1 || adjustments.frequency != 0 || adjustments.presence != 0)) {
      adjustments.lists[0] = {history[slot].Part(0, generated), kOccurs};
      adjustments.lists[1] = {drafts[slot].Part(1, draw.guesses), kOccurs};
    }
    if (factor != 1) adjustments.lists[2] = {prompt[slot].Part(0, prompted), kInPrompt};
    adjustments.lists[3] = {OwnOrShared(banned, slot), kBanned};
    return adjustments;
  }
};

// The log-probabilities of a job without drafts, once its tokens are drawn.
struct LogprobJob : SamplingJob {
  bool is_filtered;
  Span<float> logprob;
  Rows<int64_t> top_ids;
  Rows<float> top_logprobs;

  FD_HD void WriteTop(int64_t row, int64_t column, int64_t token, float value) const {
    top_ids[row][column] = token;
    top_logprobs[row][column] = value;
  }
};

void DrawOnHost(const SamplingJob& job);
void DrawOnGpu(const Device& device, const SamplingJob& job);
void LogprobsOnHost(const LogprobJob& job);
void LogprobsOnGpu(const Device& device, const LogprobJob& job);

}  // namespace fd
