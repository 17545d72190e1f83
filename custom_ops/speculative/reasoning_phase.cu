// Lets a reply start only with certain tokens, once the model has ended its thinking.
#include "runtime/collectives.h"
#include "runtime/declaration.h"
#include "runtime/for_each.h"

namespace fd {
namespace {

struct ReasoningPhase {
  enum Status { kThinking, kClosing, kAtReply, kFree };
  static constexpr int kThreads = 512;
  Rows<AnyFloat> logits;
  Rows<const int64_t> history;
  Span<const int64_t> history_starts, steps, allowed;
  Span<const bool> stopped, thinks;
  Span<const int32_t> step_lens, encoder_lens, row_slots, first_rows;
  Span<int32_t> statuses;
  int64_t think_end, line_break;
  float* kept;  // Run sets it. It has each slot's allowed logits.

  FD_HD int NextStatusOf(int64_t slot) const {
    const int status = statuses[slot];
    if (stopped[slot] || status == kFree) return status;
    if (status == kAtReply) return kFree;
    const int64_t step = Bounded(steps[slot]), newest = Bounded(history_starts.Get(slot, 0)) + step;
    const int64_t closing[] = {line_break, line_break, think_end, line_break};
    bool has_end = false, is_closed = true;
    FD_UNROLL
    for (int age = 0; age < 4; ++age) {
      const int64_t token = age <= step ? history[slot].Get(newest - age, -1) : -1;
      has_end |= token == think_end;
      is_closed &= token == closing[age];
    }
    if (status == kThinking && !thinks[slot] && encoder_lens[slot] > 0 && step == 0) return kAtReply;
    if (status != kClosing && !(status == kThinking && has_end)) return status;
    if (step < 3) return kClosing;
    return is_closed ? kAtReply : has_end ? kClosing : kFree;
  }

  template <typename T, typename Team>
  FD_HD void Apply(const Team& team, int64_t slot) const {
    const int status = NextStatusOf(slot);
    const int64_t row = first_rows[slot];
    team.Sync();
    if (team.rank() == 0) statuses[slot] = status;
    if (status != kAtReply || allowed.size == 0 || !InRange(row, logits.count) || row_slots[row] != slot)
      return;
    const Span<T> own = logits.As<T>()[row];
    float* const saved = kept + slot * allowed.size;
    for (int64_t i = team.rank(); i < allowed.size; i += Team::kSize)
      saved[i] = ToFloat(own.Get(allowed[i], T{}));
    team.Sync();
    for (int64_t token = team.rank(); token < own.size; token += Team::kSize)
      own[token] = FromFloat<T>(-1e10f);
    team.Sync();
    for (int64_t i = team.rank(); i < allowed.size; i += Team::kSize)
      own.Set(allowed[i], FromFloat<T>(saved[i]));
  }

  void Run(const Device& device) const {
    ReasoningPhase op = *this;
    op.kept = device.Scratch<float>(step_lens.size * allowed.size).data;
    DispatchFloat(logits.dtype, [&](auto zero) {
      ForEachInTeams<kThreads>(device, step_lens.size, 64, Typed<ReasoningPhase, decltype(zero)>{op});
    });
  }
};

PD_BUILD_STATIC_OP(reasoning_phase_token_constraint, ReasoningPhase)
    .Doc(R"(Follow each slot from its thinking to its reply, and allow only some tokens as the reply's first.

The status goes from 0 to 1 when the end of thinking is among the last four tokens. It goes on to 2 when those are a line
break, that end and two line breaks, and to 3 if the end leaves them first. A request that does not think starts at 2. After one
step, 2 becomes 3. At 2, the logits of the slot's first row become -1e10, but for the allowed tokens.)")
    .Arg("logits", &ReasoningPhase::logits, "[R, V]")
    .Arg("pre_ids", &ReasoningPhase::history, "[>=B, L]", "Column `step_idx` has the newest token.")
    .Arg("stop_flags", &ReasoningPhase::stopped, "[>=B]", "A stopped slot keeps its status.")
    .Arg("seq_lens_this_time", &ReasoningPhase::step_lens, "[B]", "Only its size is read.")
    .Arg("seq_lens_encoder", &ReasoningPhase::encoder_lens, "[>=B]")
    .Arg("step_idx", &ReasoningPhase::steps, "[>=B]")
    .Arg("allowed_tokens", &ReasoningPhase::allowed, "[A]", "Without any, the logits are kept.")
    .Arg("reasoning_status", &ReasoningPhase::statuses, "[>=B]")
    .Arg("batch_id_per_token_output", &ReasoningPhase::row_slots, "[>=R]", "Each row's slot.")
    .Arg("cu_seqlens_q_output", &ReasoningPhase::first_rows, "[>=B]", "Each slot's first row.")
    .Arg("enable_thinking", &ReasoningPhase::thinks, "[>=B]")
    .Arg("think_end_id", &ReasoningPhase::think_end)
    .Arg("line_break_id", &ReasoningPhase::line_break);

FD_BUILD_FORM(reasoning_phase_token_constraint, token_ids_all)
    .Doc("Each slot's prompt comes before its output.")
    .Arg("token_ids_all", &ReasoningPhase::history, "[>=B, L]",
         "Column `prompt_lens + step_idx` has the newest token.")
    .InPlaceOf("pre_ids")
    .Arg("prompt_lens", &ReasoningPhase::history_starts, "[>=B]")
    .After("token_ids_all");

}  // namespace
}  // namespace fd
