// Acceptance of draft tokens. Every row of logits draws a token, as in `sample_tokens`, and a slot keeps its
// tokens up to the first wrong guess.
#pragma once

#include "runtime/collectives.h"
#include "runtime/for_each.h"
#include "sampling/seeded_op.h"

namespace fd {

// The draws of one slot that follow only right guesses.
struct GuessedRun {
  Span<int64_t> draws;  // The slot's row of `accept_tokens`.
  int64_t length;
  int64_t usable;  // This many come before the first row without a usable logit.

  // A row without a usable logit counts as token 0, as in `sample_tokens`.
  FD_HD int64_t TokenAt(int64_t i) const { return Max(draws[i], 0); }
};

struct Acceptance : SeededOp {
  static constexpr int64_t kBytesPerSlot = 256;

  Span<const int32_t> first_rows, cum_offsets;
  int64_t max_seq_len;
  Span<int32_t> accept_num;
  Span<bool> invalid_slots;

  // The team may overwrite the draws once this returns.
  template <typename Team>
  FD_HD GuessedRun FindRun(const Team& team, int64_t slot) const {
    GuessedRun run{tokens.Part(slot * drafts.width, drafts.width)};
    drafts[slot].Prefetch(team.rank());
    run.length = FirstWhere(team, run.draws.size, [&](int64_t i) {
      return run.draws[i] == kNoRow || (i > 0 && run.TokenAt(i - 1) != drafts[slot][i]);
    });
    run.usable = FirstWhere(team, run.length, [&](int64_t i) { return run.draws[i] == kNoUsableLogit; });
    team.Sync();
    return run;
  }

  // The slot's result becomes the first `count` of its draws.
  template <typename Team>
  FD_HD void Keep(const Team& team, int64_t slot, const GuessedRun& run, int64_t count,
                  bool is_invalid) const {
    for (int64_t i = count + team.rank(); i < run.draws.size; i += Team::kSize) run.draws[i] = -1;
    if (team.rank() != 0) return;
    accept_num[slot] = count;
    invalid_slots[slot] = is_invalid;
  }

  template <typename Team>
  FD_HD void operator()(const Team& team, int64_t slot) const {
    const GuessedRun run = FindRun(team, slot);
    Keep(team, slot, run, run.usable, run.usable < run.length);
  }

  void Check() const {
    if (drafts.width == 0 && accept_num.size > 0)
      throw ArgumentError("draft_tokens", "at least one column", "none");
    if (first_rows.given == cum_offsets.given) {
      throw ArgumentError("cu_seqlens_q_output", "it or 'output_cum_offsets'",
                          first_rows.given ? "both" : "neither");
    }
    if (cum_offsets.given && max_seq_len == 0)
      throw ArgumentError("max_seq_len", "at least 1, since 'output_cum_offsets' is given", "0");
    if (candidates > 0 && is_filtered)
      throw ArgumentError("filtered_logprobs", "False, since 'max_candidate_len' is set", "True");
  }

  // This checks the arguments, and draws each row's token into `tokens`.
  void DrawRows(const Device& device) {
    Check();
    row_map = {{}, first_rows.given ? first_rows : cum_offsets, max_seq_len, first_rows.given};
    Prepare(device, accept_num.size);
    DrawTokens(device);
  }

  void Run(const Device& device) const {
    Acceptance op = *this;
    op.generated = positions;
    op.DrawRows(device);
    ForEachInTeams<32>(device, accept_num.size, kBytesPerSlot, op);
    op.Report(device);
  }
};

}  // namespace fd
