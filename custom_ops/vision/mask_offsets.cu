// The keys that each token of a multimodal model's draft may see.
#include "primitives/ragged_at_offsets.h"
#include "runtime/declaration.h"

namespace fd {
namespace {

struct MaskOffsets {
  enum State { kUnused = -1, kText, kKept, kImage };
  Span<const DTypeVariable<0, int64_t, int32_t>> tokens;
  Span<const int32_t> step_lens, encoder_lens, decoder_lens, first_tokens;
  Rows<const int32_t> of_prompts;
  Span<const bool> parked;
  Rows<int32_t> states;
  // Before 2.6, decoding slots count their keys by themselves.
  Span<int32_t> own_lens, rollbacks;
  bool keeps_states;
  Span<int32_t> ranges;

  FD_HD bool Decodes(int64_t slot) const {
    return !parked[slot] && encoder_lens[slot] <= 0 && decoder_lens[slot] > 0;
  }
  FD_HD int64_t CachedOf(int64_t slot) const {
    return own_lens.given ? int64_t{own_lens[slot]} - rollbacks[slot] : decoder_lens[slot];
  }
  FD_HD void Write(int64_t token, int64_t end) const {
    ranges[2 * token] = 0;
    ranges[2 * token + 1] = SaturateToInt32(end);
  }

  FD_HD int64_t Start(int64_t slot) const { return first_tokens.Get(slot, 0); }
  FD_HD int64_t Length(int64_t slot) const {
    return Decodes(slot) || (!parked[slot] && encoder_lens[slot] > 0) ? Max(step_lens[slot], 0) : 0;
  }
  FD_HD void OnPosition(int64_t token, int64_t slot, int64_t index) const {
    if (Decodes(slot)) return Write(token, CachedOf(slot) + index + 1);
    const bool draws_image = states[slot].Get(0, kText) == kImage && decoder_lens[slot] > 0;
    Write(token, draws_image ? int64_t{decoder_lens[slot]} + step_lens[slot]
                             : int64_t{of_prompts[slot].Get(index, -1)} + 1);
  }
  FD_HD void OnUnowned(int64_t token) const { Write(token, 0); }
  FD_HD void OnTotal(int64_t) const {}
  FD_HD void OnSlot(int64_t slot, int64_t, int64_t length) const {
    if (!Decodes(slot) || (!keeps_states && length <= 1)) return;
    for (int64_t i = 0; i < states.width; ++i)
      states[slot][i] = i < length && !(keeps_states && states[slot][i] == kKept) ? kText : kUnused;
  }

  FD_HD void operator()(int64_t slot) const {
    if (!Decodes(slot)) return;
    own_lens[slot] = SaturateToInt32(CachedOf(slot) + step_lens[slot]);
    rollbacks[slot] = 0;
  }

  int64_t Entries(const Device&) const { return 2 * tokens.size; }

  void Run(const Device& device) const {
    ForEachRaggedAtOffsets(device, step_lens.size, tokens.size, *this);
    if (own_lens.given) ForEach(device, step_lens.size, *this);
  }
};

PD_BUILD_STATIC_OP(update_attn_mask_offsets, MaskOffsets)
    .Doc(
        R"(Make the `mask_offset` of `append_attention` for a multimodal model's draft. Each range starts at 0.

A prompt's token i sees `attn_mask_offsets_full[i] + 1` keys. If the slot has cached tokens and its first state is 2, it sees
all the slot's. A decoding slot is causal. If it has several tokens, their states become 0, and the others -1. Other rows, and
those of parked slots, see nothing.)")
    .Arg("ids_remove_padding", &MaskOffsets::tokens, "[T]", "Only its size is read.")
    .Arg("seq_lens_this_time", &MaskOffsets::step_lens, "[B]")
    .Arg("seq_lens_encoder", &MaskOffsets::encoder_lens, "[>=B]")
    .Arg("seq_lens_decoder", &MaskOffsets::decoder_lens, "[>=B]")
    .Arg("cu_seqlens_q", &MaskOffsets::first_tokens, "[>=B]")
    .Arg("attn_mask_offsets_full", &MaskOffsets::of_prompts, "[>=B, L]")
    .Arg("attn_mask_offsets_decoder", &MaskOffsets::own_lens, "[>=B]",
         "A decoding slot's keys before this step. It loses `mask_rollback` first, and then gains the slot's "
         "tokens.")
    .Arg("is_block_step", &MaskOffsets::parked, "[>=B]")
    .Arg("decode_states", &MaskOffsets::states, "[>=B, S]")
    .Arg("mask_rollback", &MaskOffsets::rollbacks, "[>=B]", "It becomes 0 for decoding slots.")
    .Size("N", &MaskOffsets::Entries)
    .Result("attn_mask_offsets", &MaskOffsets::ranges, "[N]", "Two for each token.");

FD_BUILD_FORM(update_attn_mask_offsets, all_states)
    .Doc("The states of a slot with one token are set too, and a state of 1 becomes -1.")
    .Sets(&MaskOffsets::keeps_states);
FD_BUILD_FORM_LIKE(update_attn_mask_offsets, no_rollback, all_states)
    .Doc("A decoding slot's keys are counted by `seq_lens_decoder`.")
    .Without("attn_mask_offsets_decoder, mask_rollback");

}  // namespace
}  // namespace fd
