// The state of the draft (MTP) model.
#include "primitives/batch_flag.h"
#include "runtime/collectives.h"
#include "runtime/declaration.h"
#include "runtime/environment.h"
#include "step/row_map.h"
#include "step/tokens.h"

namespace fd {
namespace {

// The draft model's own state.
struct DraftState {
  Rows<int64_t> draft_tokens, history;
  Span<bool> stop;
  Span<int32_t> this_time, encoder, decoder;
  Span<int64_t> step_idx;
  Cell<bool> not_need_stop;
  Span<const int64_t> max_dec_len;
  Rows<int64_t> target_drafts;
};

struct FollowTarget : DraftState {
  Rows<int64_t> input_ids;
  Span<bool> parked, dropped;
  Span<int32_t> rollback, recompute;
  Rows<const int64_t> accept_tokens;
  Span<const int32_t> accept_num, target_this_time, target_decoder;
  Span<const int64_t> target_step;
  Span<const bool> target_stop, target_parked;
  int64_t substeps;
  bool truncates, prefill_only, host_schedules, derives_from_target;

  // All that a slot reads, loaded before its first store so that the loads overlap.
  struct Slot {
    int64_t prefill, cached, step, accepted, target_fed, target_cached, target_step, stale;
    bool stopped, target_stopped, target_parked, dropped;
  };

  FD_HD Slot Load(int64_t slot) const {
    accept_tokens[slot].Prefetch(0);
    return {encoder[slot],
            decoder[slot],
            Bounded(step_idx[slot]),
            accept_num[slot],
            target_this_time.Get(slot, 0),
            target_decoder[slot],
            Bounded(target_step[slot]),
            recompute.given ? recompute[slot] : substeps - 1,
            stop[slot],
            target_stop[slot],
            target_parked.Get(slot, false),
            dropped.Get(slot, false)};
  }

  FD_HD int64_t IdleLimit() const { return this_time.size; }

  FD_HD bool UpdateSlot(int64_t slot) const {
    const Slot s = Load(slot);
    const bool only_prefills = prefill_only && !derives_from_target;
    bool idle = only_prefills ? s.prefill <= 0 : s.target_stopped || s.dropped;
    if (derives_from_target && !prefill_only) idle |= s.target_step + substeps >= max_dec_len[slot];
    if (!only_prefills) {
      Fill(target_drafts[slot].Part(1), -1);
      if (s.target_stopped && s.target_parked) (host_schedules ? parked : dropped)[slot] = true;
    }
    stop[slot] = idle;
    if (idle) {
      this_time[slot] = encoder[slot] = decoder[slot] = 0;
      if (derives_from_target) step_idx[slot] = 0;
    } else if (s.prefill > 0) {
      StartPrefill(slot, s, /*records=*/!only_prefills);
    } else {
      StartDecode(slot, s);
    }
    return idle;
  }

  FD_HD void StartPrefill(int64_t slot, const Slot& s, bool records) const {
    const int64_t token = accept_tokens[slot][0], length = s.prefill + !(truncates || derives_from_target);
    if (records) history[slot].Set(0, token);
    input_ids[slot].Set(length - 1, token);
    this_time[slot] = SaturateToInt32(length);
    if (derives_from_target) step_idx[slot] = s.target_step - 1;
  }

  FD_HD void StartDecode(int64_t slot, const Slot& s) const {
    const bool restarts = derives_from_target || s.stopped;
    const int64_t back = derives_from_target ? s.accepted : restarts ? s.target_fed : s.stale;
    if (!restarts && recompute.given) {
      rollback[slot] = SaturateToInt32(rollback[slot] + back);
      recompute[slot] = substeps - 1;
    }
    const Span<const int64_t> run = accept_tokens[slot].Part(0, s.accepted);
    CopyFitting(draft_tokens[slot], run);
    CopyAt(history[slot], s.target_step - s.accepted, run);
    decoder[slot] = SaturateToInt32((restarts ? s.target_cached : s.cached) - back);
    step_idx[slot] = (restarts ? s.target_step : s.step) - back;
    this_time[slot] = s.accepted;
    if (host_schedules && !s.target_parked) parked[slot] = false;
  }

  void Run(const Device& device) const { UpdateSlotsAndFlag(device, this_time.size, not_need_stop, *this); }
};

PD_BUILD_STATIC_OP(draft_model_preprocess, FollowTarget)
    .Doc(R"(Bring the draft model's state into line with what the target model accepted.

The target's guesses become -1. A slot that is dropped, or whose target has stopped, is emptied and stopped. A
prefilling slot gets the target's first token at the end of its input. Any other feeds the accepted tokens next.
Its `seq_lens_decoder` and `step_idx` fall by `num_model_step - 1`, or if it was stopped, restart from the target's
less `base_model_seq_lens_this_time`. Writes outside a row are dropped.)")
    .Arg("draft_tokens", &FollowTarget::draft_tokens, "[>=B, D]")
    .Arg("input_ids", &FollowTarget::input_ids, "[>=B, L]")
    .Arg("stop_flags", &FollowTarget::stop, "[>=B]")
    .Arg("seq_lens_this_time", &FollowTarget::this_time, "[B]")
    .Arg("seq_lens_encoder", &FollowTarget::encoder, "[>=B]")
    .Arg("seq_lens_decoder", &FollowTarget::decoder, "[>=B]")
    .Arg("step_idx", &FollowTarget::step_idx, "[>=B]")
    .Arg("not_need_stop", &FollowTarget::not_need_stop, "[1]", kFlagMeaning)
    .Arg("is_block_step", &FollowTarget::parked, "[>=B]", "Follows the target's, under the host scheduler.")
    .Arg("batch_drop", &FollowTarget::dropped, "[>=B]",
         "Set where the target is parked, under the device scheduler.")
    .Arg("pre_ids", &FollowTarget::history, "[>=B, P]", "Holds generated tokens from column 0.")
    .Arg("accept_tokens", &FollowTarget::accept_tokens, "[>=B, >=1]")
    .Arg("accept_num", &FollowTarget::accept_num, "[>=B]")
    .Arg("base_model_seq_lens_this_time", &FollowTarget::target_this_time, "[N]",
         "Slots past its end count as 0.")
    .Ignores("base_model_seq_lens_encoder")
    .Arg("base_model_seq_lens_decoder", &FollowTarget::target_decoder, "[>=B]")
    .Arg("base_model_step_idx", &FollowTarget::target_step, "[>=B]")
    .Arg("base_model_stop_flags", &FollowTarget::target_stop, "[>=B]")
    .Arg("base_model_is_block_step", &FollowTarget::target_parked, "[>=B]")
    .Arg("base_model_draft_tokens", &FollowTarget::target_drafts, "[>=B, C]")
    .Arg("num_model_step", &FollowTarget::substeps)
    .Range(0, INT32_MAX)
    .Arg("truncate_first_token", &FollowTarget::truncates, "",
         "The target's first token replaces the input's last. Otherwise it follows it.")
    .Arg("splitwise_prefill", &FollowTarget::prefill_only, "",
         "Only prefilling slots run, whatever the target's state. The history and the target's guesses are "
         "kept.")
    .Arg("kvcache_scheduler_v1", &FollowTarget::host_schedules);

FD_BUILD_FORM(draft_model_preprocess, recompute)
    .Doc("A running slot falls back by its own count.")
    .Arg("mask_rollback", &FollowTarget::rollback, "[>=B]", "Grows by that count.")
    .After("pre_ids")
    .Arg("recompute_token_num", &FollowTarget::recompute, "[>=B]",
         "The count. It becomes `num_model_step - 1`.")
    .After("mask_rollback");

FD_BUILD_FORM(draft_model_preprocess, from_target)
    .Doc(
        R"(A decoding slot always restarts from the target's values less `accept_num`. A prefill always truncates,
and gets the target's step less 1. An emptied slot gets step 0.)")
    .Ignores("target_model_seq_lens_encoder")
    .Arg("target_model_seq_lens_decoder", &FollowTarget::target_decoder, "[>=B]")
    .Arg("target_model_step_idx", &FollowTarget::target_step, "[>=B]")
    .Arg("target_model_stop_flags", &FollowTarget::target_stop, "[>=B]")
    .Arg("max_dec_len", &FollowTarget::max_dec_len, "[>=B]",
         "A slot within `num_model_step` of it is emptied.")
    .Arg("target_model_draft_tokens", &FollowTarget::target_drafts, "[>=B, C]")
    .Arg("is_splitwise_prefill", &FollowTarget::prefill_only, "", "`max_dec_len` empties no slot.")
    .Sets(&FollowTarget::derives_from_target)
    .Takes(
        "draft_tokens, input_ids, stop_flags, seq_lens_this_time, seq_lens_encoder, seq_lens_decoder, "
        "step_idx, "
        "not_need_stop, pre_ids, accept_tokens, accept_num, target_model_seq_lens_encoder, "
        "target_model_seq_lens_decoder, target_model_step_idx, target_model_stop_flags, max_dec_len, "
        "target_model_draft_tokens, num_model_step, is_splitwise_prefill");

struct RecordGuess : DraftState, RowMap {
  Span<const int64_t> samples, end_ids;
  int64_t substep;
  bool never_stops, stops_after_prefill;

  struct Slot {
    int64_t fed, prefill, cached, step, limit;
    bool stopped;
    FD_HD bool decodes() const { return cached > 0 && prefill <= 0; }
    FD_HD int64_t next_step() const { return step + (decodes() ? fed : 1); }
  };

  FD_HD Slot Load(int64_t slot) const {
    return {
        this_time[slot], encoder[slot], decoder[slot], Bounded(step_idx[slot]), Bounded(max_dec_len[slot]),
        stop[slot]};
  }

  FD_HD void Advance(int64_t slot, const Slot& s, int64_t token) const {
    draft_tokens[slot].Set(0, token);
    history[slot].Set(s.decodes() ? s.next_step() : 1, token);
    step_idx[slot] = s.next_step();
    decoder[slot] = SaturateToInt32(s.cached + (s.decodes() ? s.fed : s.prefill));
    if (!s.decodes()) encoder[slot] = 0;
    this_time[slot] = 1;
  }

  FD_HD bool Stop(int64_t slot) const {
    this_time[slot] = encoder[slot] = 0;
    return stop[slot] = true;
  }

  FD_HD bool GuessNothing(int64_t slot) const {
    draft_tokens[slot].Set(0, -1);
    target_drafts[slot].Set(substep + 1, -1);
    return Stop(slot);
  }

  // Both of the next two methods return whether the slot is idle.
  FD_HD bool UpdateOrStop(int64_t slot) const {
    const Slot s = Load(slot);
    const int64_t first = FirstRow(slot), row = first + (s.decodes() ? s.fed - 1 : 0), end = end_ids[0];
    if (s.stopped || row < first || !InRange(row, samples.size)) return GuessNothing(slot);
    const int64_t token = samples[row];
    const bool ends = stops_after_prefill || Contains(end_ids, token),
               is_cut = !ends && s.next_step() >= s.limit;
    Advance(slot, s, token);
    target_drafts[slot].Set(substep + 1, is_cut ? end : token);
    if (is_cut) draft_tokens[slot].Set(s.fed - 1, end);
    return (ends || is_cut) && Stop(slot);
  }

  FD_HD bool UpdateOnly(int64_t slot, int64_t row) const {
    const Slot s = Load(slot);
    if (s.stopped || row >= samples.size) return GuessNothing(slot);
    const int64_t token = samples[row];
    const bool has_room = s.step + 1 < s.limit;
    if (s.prefill > 0 || (s.decodes() && has_room)) Advance(slot, s, token);
    if (s.decodes() || (s.prefill > 0 && has_room))
      target_drafts[slot].Set(substep + 1, has_room ? token : -1);
    this_time[slot] = 1;
    return false;
  }

  template <typename Team>
  FD_HD bool UpdateBatch(const Team& team) const {
    const int64_t slots = this_time.size;
    int64_t idle = 0;
    if (never_stops) {
      ScanEach(
          team, slots, [&](int64_t slot) -> int32_t { return this_time[slot] > 0; },
          [&](int64_t slot, int32_t row, int32_t has_sample) {
            idle += has_sample && UpdateOnly(slot, row);
          });
    } else {
      for (int64_t slot = team.rank(); slot < slots; slot += Team::kSize) idle += UpdateOrStop(slot);
    }
    return team.Reduce(idle) < slots;
  }

  void Run(const Device& device) const {
    RecordGuess op = *this;
    op.stops_after_prefill = StartsWithOne("PREFILL_NODE_ONE_STEP_STOP");
    UpdateBatchAndFlag(device, this_time.size, not_need_stop, op);
  }
};

PD_BUILD_STATIC_OP(draft_model_update, RecordGuess)
    .Doc(R"(Record the token that the draft model sampled in one substep, as the target's guess `substep + 1`.

A decoding slot takes the sample of its last row, and a prefilling one that of its only row. A slot that is
stopped or has no row guesses -1 and stops. An end token stops a slot, as does PREFILL_NODE_ONE_STEP_STOP starting
with 1. So does reaching `max_dec_len`, where the guess becomes `end_ids[0]`. Writes outside a row are dropped.)")
    .Arg("inter_next_tokens", &RecordGuess::samples, "[I?, J?, N]", "One for each row, read flat.")
    .Arg("draft_tokens", &RecordGuess::draft_tokens, "[>=B, D]", "Column 0 gets the token.")
    .Arg("pre_ids", &RecordGuess::history, "[>=B, P]",
         "Gets it at the new `step_idx`, or at 1 after a prefill.")
    .Arg("seq_lens_this_time", &RecordGuess::this_time, "[B]")
    .Arg("seq_lens_encoder", &RecordGuess::encoder, "[>=B]")
    .Arg("seq_lens_decoder", &RecordGuess::decoder, "[>=B]")
    .Arg("step_idx", &RecordGuess::step_idx, "[>=B]")
    .Arg("output_cum_offsets", &RecordGuess::slot_entries, "[>=B]", kCumOffsetsMeaning)
    .Arg("stop_flags", &RecordGuess::stop, "[>=B]")
    .Arg("not_need_stop", &RecordGuess::not_need_stop, "[1]", kFlagMeaning)
    .Arg("max_dec_len", &RecordGuess::max_dec_len, "[>=B]")
    .Arg("end_ids", &RecordGuess::end_ids, "[>=1]")
    .Arg("base_model_draft_tokens", &RecordGuess::target_drafts, "[>=B, C]")
    .Arg("max_seq_len", &RecordGuess::max_seq_len)
    .Arg("substep", &RecordGuess::substep)
    .Range(0, INT32_MAX);

FD_BUILD_FORM(draft_model_update, never_stops)
    .Doc(
        R"(Each slot that feeds tokens has one sample, in slot order, and the others are untouched. No token stops
a slot. One step from `max_dec_len`, a decoding slot guesses -1 and does not advance, and a prefilling one makes no
guess. The flag is false only if every slot feeds tokens and is stopped.)")
    .Ignores("cu_seqlens_q_output")
    .InPlaceOf("output_cum_offsets")
    .Ignores("end_ids")
    .Sets(&RecordGuess::never_stops);

FD_BUILD_FORM(draft_model_update, first_rows)
    .Doc("Each slot's first row is given as it is.")
    .Arg("cu_seqlens_q_output", &RecordGuess::slot_entries, "[>=B]", kFirstRowMeaning)
    .InPlaceOf("output_cum_offsets")
    .Sets(&RecordGuess::is_direct);

struct RecordDrafts {
  Rows<const int64_t> draft_tokens;
  Rows<int64_t> history;
  Span<const bool> stop;
  Span<int32_t> this_time;
  Span<const int64_t> step_idx;

  FD_HD void operator()(int64_t slot) const {
    const int64_t fed = this_time[slot], step = Bounded(step_idx[slot]), count = step == 1 ? 1 : fed;
    draft_tokens[slot].Prefetch(0);
    if (stop[slot] || fed == 0) return;
    if (step > 0) CopyAt(history[slot], step - count + 1, draft_tokens[slot].Part(0, count));
    this_time[slot] = 1;
  }

  void Run(const Device& device) const { ForEach(device, this_time.size, *this); }
};

PD_BUILD_STATIC_OP(draft_model_set_value_by_flags, RecordDrafts)
    .Doc(R"(Record the tokens that each running slot of the draft model has fed, ending at column `step_idx`.

At step 1 only the first is recorded, and before it none. The slot then feeds one token.)")
    .Arg("draft_tokens", &RecordDrafts::draft_tokens, "[>=B, D]")
    .Arg("pre_ids_all", &RecordDrafts::history, "[>=B, P]")
    .Arg("stop_flags", &RecordDrafts::stop, "[>=B]")
    .Arg("seq_lens_this_time", &RecordDrafts::this_time, "[B]")
    .Ignores("seq_lens_encoder")
    .Ignores("seq_lens_decoder")
    .Arg("step_idx", &RecordDrafts::step_idx, "[>=B]")
    .Returns("pre_ids_all");

struct CountDrafts {
  Rows<const int64_t> draft_tokens;
  Span<int32_t> this_time;
  Span<const int32_t> encoder;
  Span<const bool> stop;

  template <typename Team>
  FD_HD void operator()(const Team& team, int64_t slot) const {
    const Span<const int64_t> row = draft_tokens[slot];
    const bool stopped = stop[slot], prefilling = encoder[slot] != 0;
    if (prefilling && !stopped) return;
    const int64_t count =
        SumEach(team, stopped ? 0 : row.size, [&](int64_t i) { return int64_t{row[i] != -1}; });
    if (team.rank() == 0) this_time[slot] = SaturateToInt32(count);
  }

  void Run(const Device& device) const {
    ForEachRow(device, this_time.size, draft_tokens.width * sizeof(int64_t), *this);
  }
};

PD_BUILD_STATIC_OP(draft_model_postprocess, CountDrafts)
    .Doc(R"(Set how many tokens each slot feeds the target model next.

A stopped slot gets 0, a decoding slot the number of entries other than -1 in its whole row, and a
prefilling slot keeps its length.)")
    .Arg("base_model_draft_tokens", &CountDrafts::draft_tokens, "[>=B, D]")
    .Arg("base_model_seq_lens_this_time", &CountDrafts::this_time, "[B]")
    .Arg("base_model_seq_lens_encoder", &CountDrafts::encoder, "[>=B]", "Not 0 for a prefilling slot.")
    .Arg("base_model_stop_flags", &CountDrafts::stop, "[>=B]");

}  // namespace
}  // namespace fd
