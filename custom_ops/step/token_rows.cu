// A step's two ends, for a server that keeps each request's tokens in one row on the device. The host can
// then plan a step before it has seen the tokens of the last.
#include "runtime/declaration.h"
#include "runtime/for_each.h"

namespace fd {
namespace {

struct GatherStepTokens {
  Rows<const int64_t> history, drafts;
  Span<const int64_t> history_lens, first_columns, position_shifts;
  Span<const int32_t> starts;
  int64_t rows;
  Span<int64_t> tokens, positions;

  FD_HD void operator()(int64_t row) const {
    tokens[row] = -1;
    positions[row] = 0;
    if (starts.size < 2) return;
    int64_t slot = 0;
    for (int64_t end = starts.size - 1; end - slot > 1;) {
      const int64_t middle = (slot + end) / 2;
      (starts[middle] <= row ? slot : end) = middle;
    }
    if (row < starts[slot] || row >= starts[slot + 1]) return;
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

}  // namespace
}  // namespace fd
