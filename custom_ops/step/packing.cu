// Between padded per-slot rows and the ragged batch that the model runs on.
#include "primitives/copy_rows.h"
#include "runtime/declaration.h"
#include "step/pack_tokens.h"
#include "step/row_map.h"

namespace fd {
namespace {

PD_BUILD_STATIC_OP(get_padding_offset, PackTokens)
    .Doc(R"(Pack the first `seq_len[b]` tokens of each slot into one vector.

Positions past the sum of the lengths hold 0, and tokens past T are dropped. A negative length counts as 0.)")
    .Arg("input_ids", &PackTokens::input_ids, "[>=B, L]")
    .Arg("cum_offsets", &PackTokens::cum_offsets, "[>=B]", "Not read: `seq_len` implies it.")
    .Arg("token_num", &PackTokens::token_num, "[1]",
         "T, the sum of `seq_len`. Reading it from a GPU waits for the stream and rules out graph capture.")
    .Arg("seq_len", &PackTokens::seq_len, "[B]")
    .Size("T", &PackTokens::TokenCount)
    .Result("x_remove_padding", &PackTokens::tokens, "[T]")
    .Result("batch_id_per_token", &PackTokens::slot_of_token, "[T]")
    .Result("cu_seqlens_q", &PackTokens::cu_seqlens_q, "[B+1]", "The running sum of `seq_len`, from 0.")
    .Result("cu_seqlens_k", &PackTokens::cu_seqlens_k, "[B+1]", "The same, in a buffer of its own.");

FD_BUILD_FORM(get_padding_offset, no_cum_offsets).Doc("The results are the same.").Without("cum_offsets");

FD_BUILD_FORM(get_padding_offset, sync_free)
    .Doc("It never waits for the GPU. Positions past the sum of the lengths hold token 2 and slot -1.")
    .Sets(&PackTokens::surplus_has_no_slot)
    .Sets(&PackTokens::surplus_is_token_two)
    .Arg("draft_tokens", &PackTokens::draft_tokens, "[>=B, D]",
         "The tokens of slots that are not prefilling.")
    .OrNone()
    .Arg("seq_lens_encoder", &PackTokens::encoder, "[>=B]")
    .OrNone()
    .Arg("cpu_token_num", &PackTokens::known_token_num, "T")
    .Range(0, INT32_MAX)
    .Takes("input_ids, seq_len, draft_tokens, seq_lens_encoder, cpu_token_num");

struct GatherOutputRows {
  Rows<const AnyFloat> hidden;
  Span<const int32_t> cu_seqlens, this_time, decoder, encoder, padding_offsets, row_slots, first_rows;
  Rows<AnyFloat> first_token_out;
  int64_t max_input_length;
  bool enable_logprob, unread_flag;
  Rows<AnyFloat> gathered;

  // One row of the result, then perhaps its slot's row of `first_token_out`.
  struct RowRun {
    int64_t rows, row, slot, source;
  };

  FD_HD int64_t slots() const { return cu_seqlens.size - 1; }

  int64_t RowCount(const Device& device) const {
    if (row_slots.given && !first_rows.given) {
      throw ArgumentError("cu_seqlens_q_output", "a tensor, since 'batch_id_per_token_output' is given",
                          "None");
    }
    if (row_slots.given) return row_slots.size;
    if (!padding_offsets.given) return slots();
    int64_t rows = hidden.count;
    for (const int64_t prefill : device.Read("seq_lens_encoder", encoder.Part(0, slots())))
      rows -= Max(prefill - 1, 0);
    if (rows < 0) {
      throw ArgumentError(
          "tmp_out",
          "the " + std::to_string(hidden.count - rows) + " rows or more that 'seq_lens_encoder' implies",
          std::to_string(hidden.count));
    }
    if (padding_offsets.size < rows) {
      throw ArgumentError("output_padding_offset", "an entry for each of " + std::to_string(rows) + " rows",
                          std::to_string(padding_offsets.size));
    }
    if (max_input_length < 1)
      throw ArgumentError("max_input_length", "at least 1", std::to_string(max_input_length));
    return rows;
  }

  FD_HD int64_t Padded(int64_t row) const {
    return PaddedPosition(row, padding_offsets[row], slots(), max_input_length);
  }

  FD_HD int64_t SlotOf(int64_t row) const {
    if (row_slots.given) return row_slots[row];
    if (!padding_offsets.given) return row;
    const int64_t padded = Padded(row);
    return padded < 0 ? -1 : padded / max_input_length;
  }

  // Which of its slot's tokens a row is, counted from the first that has logits.
  FD_HD int64_t ColumnOf(int64_t row, int64_t slot, bool prefills) const {
    if (row_slots.given) return prefills ? 0 : row - first_rows[slot];
    return padding_offsets.given ? Padded(row) - slot * max_input_length : 0;
  }

  template <typename Team>
  FD_HD RowRun Locate(const Team&, int64_t row, bool) const {
    const int64_t slot = SlotOf(row);
    if (!InRange(slot, slots())) return {1, row, slot, -1};
    const int64_t prefill = encoder[slot], start = cu_seqlens[slot];
    const bool is_empty = this_time[slot] == 0, has_cache = decoder[slot] != 0;
    if (is_empty || (prefill == 0 && !has_cache)) return {1, row, slot, -1};
    const int64_t column = ColumnOf(row, slot, prefill > 0);
    // If a prefilling slot has several rows, only its last one writes.
    const bool keeps_first = padding_offsets.given && enable_logprob && prefill > 0 &&
                             (row + 1 == gathered.count || SlotOf(row + 1) != slot);
    return {1 + keeps_first, row, slot, start + column + Max(prefill - 1, 0)};
  }

  FD_HD RowMove Move(const RowRun& run, int64_t i) const {
    if (i == 0) return {RowOrNull(gathered, run.row), RowOrNull(hidden, run.source)};
    return MoveIfBothExist(RowOrNull(first_token_out, run.slot), RowOrNull(hidden, run.source - 1));
  }

  void Run(const Device& device) const {
    CopyRows(device, gathered.count, gathered.count, hidden.width * SizeOf(hidden.dtype), *this);
  }
};

PD_BUILD_STATIC_OP(rebuild_padding, GatherOutputRows)
    .Doc(R"(Pick the hidden states that logits are computed from.

Without offsets R = B, and each slot gives the last token of its prefill or its first decode token. With offsets
a decoding slot gives all its tokens, and R is T less the other prefill tokens; counting those waits for the
stream. Rows of idle slots, and rows that point outside `tmp_out`, are zeros.)")
    .Arg("tmp_out", &GatherOutputRows::hidden, "[T, H]")
    .Arg("cu_seqlens_q", &GatherOutputRows::cu_seqlens, "[B+1]")
    .Arg("seq_len_this_time", &GatherOutputRows::this_time, "[>=B]")
    .Arg("seq_lens_decoder", &GatherOutputRows::decoder, "[>=B]")
    .Arg("seq_lens_encoder", &GatherOutputRows::encoder, "[>=B]")
    .Arg("output_padding_offset", &GatherOutputRows::padding_offsets, "[N]",
         "`divmod(r + offset[r], max_input_length)` gives row r's slot and token.")
    .OrNone()
    .Arg("first_token_out", &GatherOutputRows::first_token_out, "[>=B, H]",
         "With offsets and `enable_logprob`, a prefilling slot's row gets the state before its last.")
    .OrNone()
    .Arg("max_input_length", &GatherOutputRows::max_input_length)
    .Arg("enable_logprob", &GatherOutputRows::enable_logprob)
    .Size("R", &GatherOutputRows::RowCount)
    .Result("out", &GatherOutputRows::gathered, "[R, H]");

FD_BUILD_FORM(rebuild_padding, no_first_token)
    .Doc("It does not write `first_token_out`.")
    .Ignores("first_token_out")
    .OrNone()
    .Arg("enable_logprob", &GatherOutputRows::unread_flag, "", "Not read.");

FD_BUILD_FORM_LIKE(rebuild_padding, slot_ids, no_first_token)
    .Doc("In addition, each row names its slot, so it never waits for the GPU.")
    .Arg("batch_id_per_token_output", &GatherOutputRows::row_slots, "[N]", "Each row's slot. It gives R.")
    .OrNone()
    .InPlaceOf("output_padding_offset")
    .Arg("cu_seqlens_q_output", &GatherOutputRows::first_rows, "[>=B]", kFirstRowMeaning)
    .OrNone()
    .After("batch_id_per_token_output")
    .Without("max_input_length");

struct NumberPositions {
  Span<const int32_t> encoder, decoder, this_time;
  Span<int32_t> positions, is_prefill;

  FD_HD int64_t Length(int64_t slot) const {
    const int64_t prefill = Max(encoder[slot], 0), fed = Max(this_time[slot], 0);
    return prefill + (decoder[slot] > 0 ? fed : 0);
  }
  FD_HD void OnPosition(int64_t position, int64_t slot, int64_t index) const {
    const int64_t prefill = Max(encoder[slot], 0), cached = decoder[slot];
    positions.Set(position, SaturateToInt32(index < prefill ? index : cached + index - prefill));
    is_prefill.Set(position, index < prefill);
  }
  FD_HD void OnSlot(int64_t, int64_t, int64_t) const {}
  FD_HD void OnUnowned(int64_t) const {}
  FD_HD void OnTotal(int64_t) const {}

  void Run(const Device& device) const {
    ForEachRagged(device, this_time.size, Max(positions.size, is_prefill.size), *this);
  }
};

PD_BUILD_STATIC_OP(get_position_ids_and_mask_encoder_batch, NumberPositions)
    .Doc(R"(Number the packed tokens by their positions, and mark those of prefills.

Each slot contributes the positions from 0 of its prefill, with mask 1. If it has cached tokens, the
`seq_lens_this_time` positions after those follow, with mask 0, even after a prefill. Later entries keep their
values, and what does not fit is dropped.)")
    .Arg("seq_lens_encoder", &NumberPositions::encoder, "[>=B]")
    .Arg("seq_lens_decoder", &NumberPositions::decoder, "[>=B]")
    .Arg("seq_lens_this_time", &NumberPositions::this_time, "[B]")
    .Arg("position_ids", &NumberPositions::positions, "[T]")
    .Arg("mask_encoder_batch", &NumberPositions::is_prefill, "[N]");

}  // namespace
}  // namespace fd
