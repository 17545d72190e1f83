// FastDeploy's state machine, as a layer on acceptance. It skips stopped and parked slots, ends a run at an
// end token or the length limit, and advances the state, all in the launch that finds the run.
#pragma once

#include "runtime/environment.h"
#include "sampling/acceptance.h"
#include "step/tokens.h"

namespace fd {

struct StatefulAcceptance : Acceptance {
  Span<int64_t> step_idx;
  Span<bool> stop_flags;
  Span<const int64_t> max_dec_len;
  Rows<int64_t> out_tokens;
  Span<int32_t> out_lens;
  bool leaves_state;

  // Run sets these. Logprobs need the state as it was, so with them the verdicts wait in `deferred`.
  bool stops_after_prefill;
  Span<Verdict> deferred;

  FD_HD void Commit(int64_t slot, Verdict verdict, int64_t step, bool is_skipped) const {
    if (leaves_state) return;
    if (verdict.emitted > 0) step_idx[slot] = step + verdict.emitted;
    if (verdict.stops || (stops_after_prefill && !is_skipped)) stop_flags[slot] = true;
  }

  FD_HD void operator()(int64_t slot) const {
    Commit(slot, deferred[slot], Bounded(step_idx[slot]), IsSkipped(slot));
  }

  template <typename Team>
  FD_HD void ClearTail(const Team& team, int64_t slot, int64_t emitted) const {
    if (!leaves_state || slot >= out_tokens.count) return;
    for (int64_t i = emitted + team.rank(); i < out_tokens.width; i += Team::kSize) out_tokens[slot][i] = -1;
  }

  template <typename Team>
  FD_HD void operator()(const Team& team, int64_t slot) const {
    if (slot >= accept_num.size) {
      if (team.rank() == 0) out_lens.Set(slot, 0);
      return ClearTail(team, slot, 0);
    }
    const int64_t step = Bounded(step_idx[slot]);
    const RunLimits limits{end_ids, Bounded(max_dec_len[slot]) - step, leaves_state};
    const bool is_skipped = IsSkipped(slot);
    end_ids.Prefetch(0);
    const GuessedRun run = FindRun(team, slot);
    const Verdict verdict =
        limits.Emit(team, run.length, [&](int64_t i) { return run.TokenAt(i); }, run.draws);
    team.Sync();
    Keep(team, slot, run, verdict.emitted, run.usable < verdict.emitted);
    for (int64_t i = team.rank(); i < verdict.emitted; i += Team::kSize)
      out_tokens[slot].Set(i, run.draws[i]);
    ClearTail(team, slot, verdict.emitted);
    if (team.rank() != 0) return;
    if (leaves_state || !is_skipped) out_lens.Set(slot, verdict.emitted);
    if (deferred.size == 0) return Commit(slot, verdict, step, is_skipped);
    deferred[slot] = verdict;
  }

  // This refuses a call that has only a part of the state, or an option that would have no effect without it.
  void CheckStateIsWholeOrAbsent() const {
    using Use = std::pair<const char*, bool>;
    // The minimum length needs end tokens, but no state.
    const Use uses[] = {
        {"step_idx", step_idx.given},       {"stop_flags", stop_flags.given},
        {"max_dec_len", max_dec_len.given}, {"end_tokens", end_ids.given && !has_min_length()},
        {"is_block_step", parked.given},    {"out_tokens", out_tokens.given},
        {"out_lens", out_lens.given},       {"leave_state", leaves_state}};
    const char* missing = !step_idx.given      ? "step_idx"
                          : !stop_flags.given  ? "stop_flags"
                          : !max_dec_len.given ? "max_dec_len"
                          : !end_ids.given     ? "end_tokens"
                                               : nullptr;
    for (const auto& [name, is_used] : uses) {
      if (is_used && missing)
        throw ArgumentError(missing, std::string("a tensor, since '") + name + "' is set", "None");
    }
  }

  void Run(const Device& device) const {
    const int64_t slots = accept_num.size;
    StatefulAcceptance op = *this;
    op.generated = step_idx.As<const int64_t>();
    op.stopped = stop_flags.As<const bool>();
    op.stops_after_prefill = StartsWithOne("PREFILL_NODE_ONE_STEP_STOP");
    if (reports()) op.deferred = device.Scratch<Verdict>(slots);
    op.DrawRows(device);
    const int64_t written_slots = leaves_state ? Max(slots, Max(out_lens.size, out_tokens.count)) : slots;
    ForEachInTeams<32>(device, written_slots, kBytesPerSlot, op);
    op.Report(device);
    ForEach(device, op.deferred.size, op);
  }
};

}  // namespace fd
