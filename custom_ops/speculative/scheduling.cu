// Advancing each slot past its accepted tokens, and parking slots that lack a block for their next guesses.
#include "primitives/batch_flag.h"
#include "primitives/evicted.h"
#include "runtime/declaration.h"
#include "runtime/environment.h"
#include "step/slots.h"
#include "step/tokens.h"

namespace fd {
namespace {

struct CommitAccepted {
  Span<int32_t> encoder, decoder;
  Cell<bool> not_need_stop;
  Rows<int64_t> draft_tokens;
  Span<int32_t> draft_budget;
  Rows<const int64_t> accept_tokens;
  Span<const int32_t> accept_num;
  Span<const bool> stop;
  Span<const int32_t> this_time;
  Span<const bool> parked;
  Span<const int64_t> stop_nums;
  Span<int32_t> rollback;
  bool advances_stopped;

  FD_HD int64_t IdleLimit() const { return IdleLimitOf(stop_nums, stop.size, this_time.size); }

  FD_HD bool UpdateSlot(int64_t slot) const {
    const int64_t prefill = encoder[slot], cached = decoder[slot], fed = this_time[slot];
    const int64_t count = accept_num[slot], budget = draft_budget[slot];
    const bool stopped = stop[slot], decoded = prefill == 0 && (!stopped || advances_stopped);
    accept_tokens[slot].Prefetch(0);
    if (parked[slot]) return false;
    if (InRange(count - 1, accept_tokens.width)) draft_tokens[slot].Set(0, accept_tokens[slot][count - 1]);
    decoder[slot] = SaturateToInt32(cached + (decoded ? count : prefill));
    encoder[slot] = 0;
    rollback.Set(slot, decoded ? SaturateToInt32(fed - count) : 0);
    if (prefill == 0 && fed > 1) {
      draft_budget[slot] = count - 1 == budget ? Min(budget + 2, draft_tokens.width - 1) : Max(budget - 1, 1);
    }
    return stopped;
  }

  void Run(const Device& device) const { UpdateSlotsAndFlag(device, this_time.size, not_need_stop, *this); }
};

PD_BUILD_STATIC_OP(speculate_update, CommitAccepted)
    .Doc(
        R"(Advance every slot that is not parked past its prefill or, unless it has stopped, its accepted tokens.

The last accepted token, if any, goes to column 0 of the drafts. The batch has work while fewer than `stop_nums`
slots are past B, or stopped without being parked.)")
    .Arg("seq_lens_encoder", &CommitAccepted::encoder, "[>=B]")
    .Arg("seq_lens_decoder", &CommitAccepted::decoder, "[>=B]")
    .Arg("not_need_stop", &CommitAccepted::not_need_stop, "[1]", kFlagMeaning)
    .Arg("draft_tokens", &CommitAccepted::draft_tokens, "[>=B, D]")
    .Arg("actual_draft_token_nums", &CommitAccepted::draft_budget, "[>=B]",
         "After a step with guesses it grows by 2, up to D - 1, if that many passed. Otherwise it falls by "
         "1, down to 1.")
    .Arg("accept_tokens", &CommitAccepted::accept_tokens, "[>=B, A]")
    .Arg("accept_num", &CommitAccepted::accept_num, "[>=B]")
    .Arg("stop_flags", &CommitAccepted::stop, "[>=B]", "One for each allocated slot.")
    .Arg("seq_lens_this_time", &CommitAccepted::this_time, "[B]")
    .Arg("is_block_step", &CommitAccepted::parked, "[>=B]")
    .Arg("stop_nums", &CommitAccepted::stop_nums, "[1]")
    .Arg("mask_rollback", &CommitAccepted::rollback, "[>=B]", "Becomes a running slot's refused guesses.");

FD_BUILD_FORM(speculate_update, no_rollback)
    .Doc("A stopped slot advances past its accepted tokens too.")
    .Without("mask_rollback")
    .Sets(&CommitAccepted::advances_stopped);

FD_BUILD_FORM(speculate_update, no_stop_nums)
    .Doc("The threshold is the length of `stop_flags`.")
    .Without("stop_nums");

struct ClearAcceptNums {
  Span<int32_t> accept_num;
  Span<const int32_t> decoder;

  FD_HD void operator()(int64_t slot) const {
    if (decoder[slot] == 0) accept_num[slot] = 0;
  }
  void Run(const Device& device) const { ForEach(device, decoder.size, *this); }
};

PD_BUILD_STATIC_OP(speculate_clear_accept_nums, ClearAcceptNums)
    .Doc("Zero `accept_num` for the slots without cached tokens.")
    .Arg("accept_num", &ClearAcceptNums::accept_num, "[>=B]")
    .Arg("seq_lens_decoder", &ClearAcceptNums::decoder, "[B]");

struct ParkWithoutBlock {
  Rows<const int64_t> draft_tokens;
  Rows<const int32_t> block_tables;
  Span<bool> stop;
  Span<const int64_t> prompt_lens;
  Span<int32_t> this_time, encoder, decoder, saved_decoder;
  Rows<int64_t> saved_draft_tokens;
  Span<int32_t> saved_this_time, accept_num;
  Rows<int64_t> accept_tokens;
  Span<bool> parked;
  Cell<bool> not_need_stop;
  Span<const int64_t> stop_nums;
  int64_t block_size;
  int64_t max_draft_tokens;
  bool stops_after_prefill;

  FD_HD int64_t IdleLimit() const { return IdleLimitOf(stop_nums, stop.size, this_time.size); }

  FD_HD bool UpdateSlot(int64_t slot) const {
    const int32_t cached = decoder[slot], tokens = this_time[slot];
    const int64_t next = int64_t{cached} - EvictedOf(block_tables[slot], cached);
    const bool pauses = cached < prompt_lens[slot] || stops_after_prefill;
    if (stop[slot]) return true;
    if (pauses) {
      encoder[slot] = 0;
    } else if (LacksBlockFor(block_tables[slot], next + 2 * max_draft_tokens + 2, block_size)) {
      CopyFitting(saved_draft_tokens[slot], draft_tokens[slot]);
      Fill(accept_tokens[slot], -1);
      saved_this_time[slot] = tokens;
      saved_decoder[slot] = cached;
      parked[slot] = true;
    } else {
      return false;
    }
    this_time[slot] = decoder[slot] = accept_num[slot] = 0;
    return stop[slot] = true;
  }

  void Run(const Device& device) const {
    ParkWithoutBlock op = *this;
    op.stops_after_prefill = StartsWithOne("PREFILL_NODE_ONE_STEP_STOP_V1");
    UpdateSlotsAndFlag(device, this_time.size, not_need_stop, op);
  }
};

PD_BUILD_STATIC_OP(speculate_schedule_cache, ParkWithoutBlock)
    .Doc(R"(Stop or park the slots that cannot run another speculative step, under the host scheduler (V1).

A slot with more of its prompt to come stops, as does every slot if PREFILL_NODE_ONE_STEP_STOP_V1 starts with 1.
One whose table has an empty column for position `seq_lens_decoder + 2 * max_draft_tokens + 2` is parked, for
`recover_decode_task`. The batch has work while fewer than `stop_nums` slots are past B or stopped, parked ones
included.)")
    .Arg("draft_tokens", &ParkWithoutBlock::draft_tokens, "[>=B, D]")
    .Arg("block_tables", &ParkWithoutBlock::block_tables, "[>=B, W]")
    .Arg("stop_flags", &ParkWithoutBlock::stop, "[>=B]", "One for each allocated slot.")
    .Arg("prompt_lens", &ParkWithoutBlock::prompt_lens, "[>=B]")
    .Arg("seq_lens_this_time", &ParkWithoutBlock::this_time, "[B]")
    .Arg("seq_lens_encoder", &ParkWithoutBlock::encoder, "[>=B]")
    .Arg("seq_lens_decoder", &ParkWithoutBlock::decoder, "[>=B]")
    .Arg("step_seq_lens_decoder", &ParkWithoutBlock::saved_decoder, "[>=B]", "Keeps a parked slot's length.")
    .Arg("step_draft_tokens", &ParkWithoutBlock::saved_draft_tokens, "[>=B, C]", "Keeps its drafts.")
    .Arg("step_seq_lens_this_time", &ParkWithoutBlock::saved_this_time, "[>=B]", "Keeps their number.")
    .Arg("accept_num", &ParkWithoutBlock::accept_num, "[>=B]")
    .Arg("accept_tokens", &ParkWithoutBlock::accept_tokens, "[>=B, A]", "A parked slot's row becomes -1.")
    .Arg("is_block_step", &ParkWithoutBlock::parked, "[>=B]")
    .Arg("not_need_stop", &ParkWithoutBlock::not_need_stop, "[1]", kFlagMeaning)
    .Arg("stop_nums", &ParkWithoutBlock::stop_nums, "[1]")
    .Arg("block_size", &ParkWithoutBlock::block_size)
    .Range(1)
    .Arg("max_draft_tokens", &ParkWithoutBlock::max_draft_tokens)
    .Range(0, INT32_MAX);

FD_BUILD_FORM(speculate_schedule_cache, no_stop_nums)
    .Doc("The threshold is the length of `stop_flags`.")
    .Without("stop_nums");

struct FinishStep {
  Span<int32_t> encoder, decoder;
  Cell<bool> has_running;
  Rows<int64_t> draft_tokens, accept_tokens;
  Span<int32_t> accept_num;
  Span<bool> stop;
  Span<int32_t> this_time;
  Span<const bool> paused;
  Rows<int64_t> history;
  Span<const int64_t> prompt_lens;
  Span<int64_t> step_idx;
  Span<const int64_t> end_ids, max_dec_len;

  FD_HD int64_t IdleLimit() const { return stop.size; }

  FD_HD bool UpdateSlot(int64_t slot) const {
    const int64_t prefill = encoder[slot], cached = decoder[slot], step = Bounded(step_idx[slot]);
    const int64_t allowed = Bounded(max_dec_len[slot]) - step, column = Bounded(prompt_lens[slot]) + step;
    const Span<int64_t> run = accept_tokens[slot].Part(0, accept_num[slot]);
    accept_tokens[slot].Prefetch(0);
    end_ids.Prefetch(0);
    if (stop[slot] | paused[slot]) {
      if (slot >= this_time.size) return true;
      encoder[slot] = decoder[slot] = this_time[slot] = accept_num[slot] = 0;
      return stop[slot] = true;
    }

    int64_t kept = 0, last = 0;
    bool is_end = false, stops = false;
    while (kept < run.size && !stops) {
      is_end = Contains(end_ids, last = run[kept++]);
      stops = is_end || kept >= allowed;
    }
    if (stops && !is_end) run[kept - 1] = last = end_ids[0];
    if (column + kept < history.width) CopyAt(history[slot], column, run.Part(0, kept));
    if (kept > 0) draft_tokens[slot].Set(0, last);
    decoder[slot] = SaturateToInt32(cached + (prefill > 0 ? prefill : cached > 0 ? kept : 0));
    encoder[slot] = Min(prefill, 0);
    accept_num[slot] = kept;
    step_idx[slot] = step + kept;
    return stop[slot] = stops;
  }

  void Run(const Device& device) const {
    if (stop.size < this_time.size) {
      throw ArgumentError("stop_flags", "an entry for each of " + std::to_string(this_time.size) + " slots",
                          std::to_string(stop.size));
    }
    UpdateSlotsAndFlag(device, stop.size, has_running, *this, "has_running_seqs");
  }
};

PD_BUILD_STATIC_OP(unified_update_model_status, FinishStep)
    .Doc(R"(Stop, advance and record every running slot, after `verify_draft_tokens`.

A slot's output is cut after the first end token, or where it reaches `max_dec_len`; there any other token becomes
`end_tokens[0]`. Either stops the slot. A slot below B that was already stopped or paused is emptied and stopped.)")
    .Arg("seq_lens_encoder", &FinishStep::encoder, "[>=S]")
    .Arg("seq_lens_decoder", &FinishStep::decoder, "[>=S]")
    .Arg("has_running_seqs", &FinishStep::has_running, "[1]", kFlagMeaning)
    .Arg("step_input_ids", &FinishStep::draft_tokens, "[>=S, D]", "Column 0 gets the last token kept.")
    .Arg("step_output_ids", &FinishStep::accept_tokens, "[>=S, A]")
    .Arg("step_output_len", &FinishStep::accept_num, "[>=S]")
    .Arg("stop_flags", &FinishStep::stop, "[S]")
    .Arg("seq_lens_this_time", &FinishStep::this_time, "[B]", "B is at most S.")
    .Arg("is_paused", &FinishStep::paused, "[>=S]")
    .Arg("token_ids_all", &FinishStep::history, "[>=S, P]",
         "Gets the tokens kept, from column `prompt_lens + step_idx`, unless they would reach its last "
         "column.")
    .Arg("prompt_lens", &FinishStep::prompt_lens, "[>=S]")
    .Arg("step_idx", &FinishStep::step_idx, "[>=S]")
    .Arg("end_tokens", &FinishStep::end_ids, "[>=1]")
    .Arg("max_dec_len", &FinishStep::max_dec_len, "[>=S]");

struct AcceptSample {
  Rows<int64_t> accept_tokens;
  Span<int32_t> accept_num, this_time;
  Span<const int64_t> samples;
  Span<const int32_t> first_rows;

  FD_HD void operator()(int64_t slot) const {
    const int64_t row = int64_t{first_rows[slot + 1]} - 1;
    const bool accepts = this_time[slot] > 0 && InRange(row, samples.size);
    if (accepts) accept_tokens[slot][0] = samples[row];
    accept_num[slot] = this_time[slot] = accepts;
  }

  void Run(const Device& device) const { ForEach(device, this_time.size, *this); }
};

PD_BUILD_STATIC_OP(naive_update_model_status, AcceptSample)
    .Doc(R"(Accept each slot's sample, in a speculative step that has no guesses.

A slot that feeds tokens gets the sample of its last row, and both its lengths become 1. Those of any other slot
below B become 0.)")
    .Arg("accept_tokens", &AcceptSample::accept_tokens, "[>=B, >=1]", "Column 0 gets the token.")
    .Arg("accept_num", &AcceptSample::accept_num, "[>=B]")
    .Arg("seq_lens_this_time", &AcceptSample::this_time, "[B]")
    .Arg("next_tokens", &AcceptSample::samples, "[R]", "One for each row.")
    .Arg("cu_seqlens_q_output", &AcceptSample::first_rows, "[>=B+1]", "The running sum of rows, from 0.");

}  // namespace
}  // namespace fd
