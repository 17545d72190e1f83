// Advancing each slot to its next step, and parking and waking slots under the host's scheduler.
#include "primitives/batch_flag.h"
#include "primitives/evicted.h"
#include "runtime/declaration.h"
#include "runtime/environment.h"
#include "step/slots.h"

namespace fd {
namespace {

struct UpdateInputs {
  Span<const bool> stop;
  Cell<bool> not_need_stop;
  Span<int32_t> this_time, encoder, decoder;
  Rows<int64_t> input_ids;
  Span<const int64_t> stop_nums, next_tokens;
  Span<const bool> parked;

  FD_HD int64_t IdleLimit() const { return IdleLimitOf(stop_nums, stop.size, this_time.size); }

  FD_HD bool UpdateSlot(int64_t slot) const {
    const bool stopped = stop[slot], is_parked = parked[slot];
    const int64_t cached = int64_t{decoder[slot]} + Max(encoder[slot], 1), token = next_tokens[slot];
    this_time[slot] = !stopped;
    decoder[slot] = stopped ? 0 : SaturateToInt32(cached);
    encoder[slot] = 0;
    input_ids[slot].Set(0, token);
    return stopped && !is_parked;
  }

  void Run(const Device& device) const { UpdateSlotsAndFlag(device, this_time.size, not_need_stop, *this); }
};

PD_BUILD_STATIC_OP(update_inputs, UpdateInputs)
    .Doc(R"(Advance every slot to its next decode step, under the device scheduler (V0).

A running slot feeds one token next, and a stopped one none. The batch has work while fewer than `stop_nums`
slots are past B, or stopped without being parked.)")
    .Arg("stop_flags", &UpdateInputs::stop, "[>=B]", "One for each allocated slot.")
    .Arg("not_need_stop", &UpdateInputs::not_need_stop, "[1]", kFlagMeaning)
    .Arg("seq_lens_this_time", &UpdateInputs::this_time, "[B]")
    .Arg("seq_lens_encoder", &UpdateInputs::encoder, "[>=B]")
    .Arg("seq_lens_decoder", &UpdateInputs::decoder, "[>=B]")
    .Arg("input_ids", &UpdateInputs::input_ids, "[>=B, L]", "Column 0 gets the next token.")
    .Arg("stop_nums", &UpdateInputs::stop_nums, "[1]")
    .Arg("next_tokens", &UpdateInputs::next_tokens, "[>=B]")
    .Arg("is_block_step", &UpdateInputs::parked, "[>=B]");

FD_BUILD_FORM(update_inputs, no_stop_nums)
    .Doc("The threshold is the length of `stop_flags`.")
    .Without("stop_nums");

struct UpdateInputsV1 {
  Span<bool> stop;
  Cell<bool> not_need_stop;
  Span<int32_t> this_time, encoder, decoder, saved_decoder;
  Span<const int64_t> prompt_lens;
  Span<int64_t> sampled;
  Rows<int64_t> input_ids;
  Rows<const int32_t> block_tables;
  Span<const int64_t> stop_nums, next_tokens;
  Span<bool> parked;
  int64_t block_size;
  bool stops_after_prefill, hides_stopped_chunks;

  FD_HD int64_t IdleLimit() const { return IdleLimitOf(stop_nums, stop.size, this_time.size); }

  FD_HD bool UpdateSlot(int64_t slot) const {
    const int32_t cached = SaturateToInt32(int64_t{this_time[slot]} + decoder[slot]);
    const int64_t token = next_tokens[slot];
    const bool was_running = !stop[slot], more_chunks = cached < prompt_lens[slot];
    const bool decodes = was_running && !more_chunks && !stops_after_prefill;
    const int64_t next = int64_t{cached} - EvictedOf(block_tables[slot], cached);
    const bool runs = decodes && HasBlockFor(block_tables[slot], next, block_size);
    if (more_chunks && (was_running || hides_stopped_chunks)) sampled[slot] = -1;
    if (decodes) input_ids[slot].Set(0, token);
    if (decodes && !runs) {
      parked[slot] = true;
      saved_decoder[slot] = cached;
    }
    stop[slot] = !runs;
    this_time[slot] = runs;
    decoder[slot] = runs ? cached : 0;
    encoder[slot] = 0;
    return !runs;
  }

  void Run(const Device& device) const {
    UpdateInputsV1 op = *this;
    op.stops_after_prefill = StartsWithOne("PREFILL_NODE_ONE_STEP_STOP_V1");
    UpdateSlotsAndFlag(device, this_time.size, not_need_stop, op);
  }
};

PD_BUILD_STATIC_OP(update_inputs_v1, UpdateInputsV1)
    .Doc(R"(Advance every slot to its next decode step, under the host scheduler (V1).

A slot with more of its prompt to come stops and reports -1. One without a block for its next position is
parked. If PREFILL_NODE_ONE_STEP_STOP_V1 starts with 1, every slot stops. The batch has work while fewer than
`stop_nums` slots are past B or stopped, parked ones included.)")
    .Arg("stop_flags", &UpdateInputsV1::stop, "[>=B]", "One for each allocated slot.")
    .Arg("not_need_stop", &UpdateInputsV1::not_need_stop, "[1]", kFlagMeaning)
    .Arg("seq_lens_this_time", &UpdateInputsV1::this_time, "[B]")
    .Arg("seq_lens_encoder", &UpdateInputsV1::encoder, "[>=B]")
    .Arg("seq_lens_decoder", &UpdateInputsV1::decoder, "[>=B]")
    .Arg("step_seq_lens_decoder", &UpdateInputsV1::saved_decoder, "[>=B]", "Keeps a parked slot's length.")
    .Arg("prompt_lens", &UpdateInputsV1::prompt_lens, "[>=B]")
    .Arg("topk_ids", &UpdateInputsV1::sampled, "[>=B]")
    .Arg("input_ids", &UpdateInputsV1::input_ids, "[>=B, L]", "Column 0 gets the next token.")
    .Arg("block_tables", &UpdateInputsV1::block_tables, "[>=B, W]")
    .Arg("stop_nums", &UpdateInputsV1::stop_nums, "[1]")
    .Arg("next_tokens", &UpdateInputsV1::next_tokens, "[>=B]")
    .Arg("is_block_step", &UpdateInputsV1::parked, "[>=B]")
    .Arg("block_size", &UpdateInputsV1::block_size)
    .Range(1);

FD_BUILD_FORM(update_inputs_v1, hides_stopped_chunks)
    .Doc("A slot with more of its prompt to come reports -1 even if it had stopped.")
    .Sets(&UpdateInputsV1::hides_stopped_chunks);

FD_BUILD_FORM_LIKE(update_inputs_v1, no_stop_nums, hides_stopped_chunks)
    .Doc("In addition, the threshold is the length of `stop_flags`.")
    .Without("stop_nums");

struct WakeParked {
  Span<bool> stop;
  Span<int32_t> this_time, encoder, decoder;
  Span<const int32_t> saved_decoder;
  Rows<const int32_t> block_tables;
  Span<bool> parked;
  Rows<int64_t> draft_tokens;
  Rows<const int64_t> saved_draft_tokens;
  Span<const int32_t> saved_this_time;
  int64_t block_size;
  int64_t max_draft_tokens;

  FD_HD void operator()(int64_t slot) const {
    const int64_t cached = saved_decoder[slot];
    if (!parked[slot]) return;
    const int64_t last_position = block_tables.width * block_size - 1;
    const int64_t next = cached - EvictedOf(block_tables[slot], cached);
    const int64_t needed = draft_tokens.given ? Min(next + 2 * max_draft_tokens + 1, last_position) : next;
    if (!HasBlockFor(block_tables[slot], needed, block_size)) return;
    const int32_t tokens = draft_tokens.given ? saved_this_time[slot] : 1;
    parked[slot] = stop[slot] = false;
    this_time[slot] = tokens;
    encoder[slot] = 0;
    decoder[slot] = cached;
    CopyFitting(draft_tokens[slot], saved_draft_tokens[slot].Part(0, tokens));
  }

  void Run(const Device& device) const {
    if (draft_tokens.given && !(saved_draft_tokens.given && saved_this_time.given)) {
      throw ArgumentError(saved_this_time.given ? "step_draft_tokens" : "step_seq_lens_this_time",
                          "a tensor, since 'draft_tokens' is given", "None");
    }
    ForEach(device, this_time.size, *this);
  }
};

PD_BUILD_STATIC_OP(recover_decode_task, WakeParked)
    .Doc(R"(Wake the parked slots that now have a block for their next position.

With `draft_tokens`, a slot needs a block `2 * max_draft_tokens + 1` positions further on, or the table's last,
and it gets its saved drafts back.)")
    .Arg("stop_flags", &WakeParked::stop, "[>=B]")
    .Arg("seq_lens_this_time", &WakeParked::this_time, "[B]")
    .Arg("seq_lens_encoder", &WakeParked::encoder, "[>=B]")
    .Arg("seq_lens_decoder", &WakeParked::decoder, "[>=B]")
    .Arg("step_seq_lens_decoder", &WakeParked::saved_decoder, "[>=B]")
    .Arg("block_tables", &WakeParked::block_tables, "[>=B, W]")
    .Arg("is_block_step", &WakeParked::parked, "[>=B]")
    .Arg("draft_tokens", &WakeParked::draft_tokens, "[>=B, D]")
    .OrNone()
    .Arg("step_draft_tokens", &WakeParked::saved_draft_tokens, "[>=B, A]")
    .OrNone()
    .Arg("step_seq_lens_this_time", &WakeParked::saved_this_time, "[>=B]")
    .OrNone()
    .Arg("block_size", &WakeParked::block_size)
    .Range(1, INT32_MAX)
    .Arg("max_draft_tokens", &WakeParked::max_draft_tokens)
    .Range(0, INT32_MAX);

}  // namespace
}  // namespace fd
