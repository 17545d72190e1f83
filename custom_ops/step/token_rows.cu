// A step's two ends, for a server that keeps each request's tokens in one row on the device. The host can
// then plan a step before it has seen the tokens of the last, or how many guesses that one has accepted.
#include "runtime/declaration.h"
#include "runtime/for_each.h"

namespace fd {
namespace {

// The slot whose run holds the row, or -1 for a padding row.
FD_HD int64_t SlotOfRow(Span<const int32_t> starts, int64_t row) {
  if (starts.size < 2) return -1;
  int64_t slot = 0;
  for (int64_t end = starts.size - 1; end - slot > 1;) {
    const int64_t middle = (slot + end) / 2;
    (starts[middle] <= row ? slot : end) = middle;
  }
  return row < starts[slot] || row >= starts[slot + 1] ? -1 : slot;
}

struct GatherStepTokens {
  Rows<const int64_t> history, drafts;
  Span<const int64_t> history_lens, first_columns, position_shifts;
  Span<const int32_t> starts;
  int64_t rows;
  Span<int64_t> tokens, positions;

  FD_HD void operator()(int64_t row) const {
    tokens[row] = -1;
    positions[row] = 0;
    const int64_t slot = SlotOfRow(starts, row);
    if (slot < 0) return;
    const int64_t column = Bounded(first_columns[slot]) + row - starts[slot];
    const int64_t guess = column - Bounded(history_lens[slot]);
    tokens[row] = guess < 0 ? history[slot].Get(column, -1) : drafts[slot].Get(1 + guess, -1);
    positions[row] = column + Bounded(position_shifts[slot]);
  }
  void Run(const Device& device) const { ForEach(device, rows, *this); }
};

PD_BUILD_STATIC_OP(gather_step_tokens, GatherStepTokens)
    .Doc("Pack a run of each slot's tokens. A run that passes the history's end goes on with the guesses.")
    .Arg("history", &GatherStepTokens::history, "[>=B, P]", "The prompt, then the output.")
    .Arg("history_lens", &GatherStepTokens::history_lens, "[>=B]")
    .Arg("draft_tokens", &GatherStepTokens::drafts, "[>=B, D]", "The guesses come after column 0.")
    .Arg("cu_seqlens_q", &GatherStepTokens::starts, "[B+1]",
         "Each slot's first row, then the end of the last.")
    .Arg("first_columns", &GatherStepTokens::first_columns, "[>=B]", "Where each run starts.")
    .Arg("position_shifts", &GatherStepTokens::position_shifts, "[>=B]", "Added to a token's column.")
    .Arg("rows", &GatherStepTokens::rows, "T")
    .Range(0, INT32_MAX)
    .Result("tokens", &GatherStepTokens::tokens, "[T]", "-1 in padding rows, and past a row's width.")
    .Result("positions", &GatherStepTokens::positions, "[T]", "0 in padding rows.");

struct AppendStepTokens {
  Rows<int64_t> history, accepted;
  Span<const int64_t> history_lens;
  Span<const bool> invalid;

  FD_HD void operator()(int64_t item) const {
    const int64_t slot = item / accepted.width, i = item % accepted.width;
    if (accepted[slot][i] >= 0) history[slot].Set(Bounded(history_lens[slot]) + i, accepted[slot][i]);
    if (invalid.Get(slot, false)) accepted[slot][i] = -1;
  }
  void Run(const Device& device) const { ForEach(device, accepted.count * accepted.width, *this); }
};

PD_BUILD_STATIC_OP(append_step_tokens, AppendStepTokens)
    .Doc("Write the tokens from `verify_tokens` after each slot's history, as far as its row has room.")
    .Arg("history", &AppendStepTokens::history, "[>=B, P]")
    .Arg("history_lens", &AppendStepTokens::history_lens, "[>=B]")
    .Arg("accept_tokens", &AppendStepTokens::accepted, "[B, D]", "Negative ones are skipped.")
    .Arg("invalid", &AppendStepTokens::invalid, "[>=B]",
         "Once they are appended, a marked slot's `accept_tokens` become -1.")
    .OrNone();

struct AdvanceSlots {
  Span<int64_t> history_lens, drawn, rejected;
  Rows<const int64_t> accepted;
  Span<const int32_t> counts, first_rows;
  Rows<int64_t> drafts;
  int64_t guess;

  FD_HD void operator()(int64_t slot) const {
    const int64_t rows = int64_t{first_rows[slot + 1]} - first_rows[slot];
    if (rows <= 0) return;
    history_lens[slot] = Bounded(history_lens[slot]) + counts[slot];
    drawn[slot] = Bounded(drawn[slot]) + counts[slot];
    rejected.Set(slot, rows - Max(counts[slot], 1));
    drafts[slot].Set(guess, accepted[slot].Get(0, -1));
  }
  void Run(const Device& device) const { ForEach(device, counts.size, *this); }
};

PD_BUILD_STATIC_OP(advance_slots, AdvanceSlots)
    .Internal()
    .Doc("Count the tokens that `verify_tokens` has given each slot with a row of logits.")
    .Arg("accept_tokens", &AdvanceSlots::accepted, "[B, D]")
    .Arg("accept_num", &AdvanceSlots::counts, "[B]")
    .Arg("cu_seqlens_q_output", &AdvanceSlots::first_rows, "[B+1]")
    .Arg("history_lens", &AdvanceSlots::history_lens, "[>=B]", "Grows by `accept_num`.")
    .Arg("drawn", &AdvanceSlots::drawn, "[>=B]", "So does this.")
    .Arg("rejected", &AdvanceSlots::rejected, "[>=B]", "Gets the number of guesses that were turned down.")
    .StartsKeywords()
    .OrNone()
    .Arg("draft_tokens", &AdvanceSlots::drafts, "[>=B, G]", "Gets the slot's first token.")
    .OrNone()
    .Arg("guess", &AdvanceSlots::guess, "", "The column of `draft_tokens`.")
    .Range(0);

struct SettleGuesses {
  Rows<int64_t> counters;
  Span<const int64_t> unsettled, rejected;
  Span<int64_t> surplus;

  FD_HD void operator()(int64_t slot) const {
    surplus[slot] = Clamp(rejected[slot], 0, Max(Bounded(unsettled[slot]), 0));
    for (int64_t row = 0; row < counters.count; ++row)
      counters[row][slot] = Bounded(counters[row][slot]) - surplus[slot];
  }
  void Run(const Device& device) const { ForEach(device, surplus.size, *this); }
};

PD_BUILD_STATIC_OP(settle_guesses, SettleGuesses)
    .Internal()
    .Doc("Correct the counts of a host that has taken all of the last step's guesses for accepted.")
    .Arg("counters", &SettleGuesses::counters, "[N, B]", "Each slot's column loses its surplus.")
    .Arg("unsettled", &SettleGuesses::unsettled, "[B]", "The guesses whose fate the host does not know.")
    .Arg("rejected", &SettleGuesses::rejected, "[B]", "From `advance_slots`.")
    .Result("surplus", &SettleGuesses::surplus, "[B]", "`rejected`, clamped to 0 and `unsettled`.");

struct GatherDraftTokens {
  Rows<const int64_t> history;
  Span<const int64_t> columns, origins, rejected;
  Span<const int32_t> starts, model_starts;
  Rows<int32_t> cache_lens;
  int64_t offset, rows;
  Span<int64_t> tokens, positions, model_rows;

  FD_HD int64_t FirstColumn(int64_t slot) const { return Bounded(columns[slot]) + offset; }

  FD_HD void operator()(int64_t item) const {
    if (item < rows) return Gather(item);
    const int64_t slot = item - rows;
    for (int64_t head = 0; head < cache_lens.width; ++head)
      cache_lens[slot][head] = Clamp(FirstColumn(slot) - Bounded(origins[slot]), 0, INT32_MAX);
  }

  FD_HD void Gather(int64_t row) const {
    const int64_t slot = SlotOfRow(starts, row);
    positions[row] = slot < 0 ? 0 : FirstColumn(slot) + row - starts[slot];
    tokens[row] = slot < 0 ? -1 : history[slot].Get(positions[row], -1);
    model_rows[row] = slot < 0 ? -1 : model_starts.Get(slot + 1, 0) - Bounded(rejected.Get(slot, 0)) - 1;
  }
  void Run(const Device& device) const { ForEach(device, rows + starts.size - 1, *this); }
};

PD_BUILD_STATIC_OP(gather_draft_tokens, GatherDraftTokens)
    .Internal()
    .Doc("Pack a run of each slot's tokens for a draft, and say where they go in its cache.")
    .Arg("history", &GatherDraftTokens::history, "[>=B, P]")
    .Arg("cu_seqlens_q", &GatherDraftTokens::starts, "[B+1]")
    .Arg("columns", &GatherDraftTokens::columns, "[>=B]")
    .Arg("offset", &GatherDraftTokens::offset, "", "A run starts this far from its entry of `columns`.")
    .Range(-INT32_MAX, INT32_MAX)
    .Arg("origins", &GatherDraftTokens::origins, "[>=B]", "The column of the first token in the cache.")
    .Arg("cache_lens", &GatherDraftTokens::cache_lens, "[>=B, H]", "Gets the cached tokens before each run.")
    .Arg("rows", &GatherDraftTokens::rows, "T")
    .Range(0, INT32_MAX)
    .Arg("model_starts", &GatherDraftTokens::model_starts, "[>=B]", "`cu_seqlens_q` of the model's pass.")
    .StartsKeywords()
    .OrNone()
    .Arg("rejected", &GatherDraftTokens::rejected, "[>=B]", "From `advance_slots`.")
    .OrNone()
    .Result("tokens", &GatherDraftTokens::tokens, "[T]", "-1 in padding rows, and past a row's width.")
    .Result("positions", &GatherDraftTokens::positions, "[T]", "The columns, and 0 in padding rows.")
    .Result("model_rows", &GatherDraftTokens::model_rows, "[T]",
            "The row of the model's pass that gave the slot's newest token, and -1 in padding rows.");

}  // namespace
}  // namespace fd
