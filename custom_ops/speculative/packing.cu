// Packing a speculative step's tokens, and laying out its rows of logits.
#include "primitives/ragged_at_offsets.h"
#include "runtime/declaration.h"
#include "step/pack_tokens.h"
#include "step/row_map.h"

namespace fd {
namespace {

struct PlaceTokens : PackTokens {
  FD_HD int64_t Start(int64_t slot) const {
    return slot == 0 ? 0 : RaggedPosition(slot, cum_offsets[slot - 1], input_ids.width);
  }
  int64_t TokenCount(const Device& device) const { return PackTokens::TokenCount(device); }
  void Run(const Device& device) const { ForEachRaggedAtOffsets(device, seq_len.size, tokens.size, *this); }
};

PD_BUILD_STATIC_OP(speculate_get_padding_offset, PlaceTokens)
    .Doc(
        R"(Pack each slot's first `seq_len[b]` tokens into one vector: its prompt's if it prefills, else its drafts.

Slot b + 1 starts at `(b + 1) * L - cum_offsets[b]`. Positions that no slot covers hold 0, as do tokens from
past a row's end. Where slots overlap, the last one wins.)")
    .Arg("input_ids", &PlaceTokens::input_ids, "[>=B, L]")
    .Arg("draft_tokens", &PlaceTokens::draft_tokens, "[>=B, D]")
    .Arg("cum_offsets", &PlaceTokens::cum_offsets, "[>=B]", "The running sum of `L - seq_len`.")
    .Arg("token_num", &PlaceTokens::token_num, "[1]", "T. Reading it from a GPU waits for the stream.")
    .Arg("seq_len", &PlaceTokens::seq_len, "[B]")
    .Arg("seq_lens_encoder", &PlaceTokens::encoder, "[>=B]")
    .Size("T", &PlaceTokens::TokenCount)
    .Result("x_remove_padding", &PlaceTokens::tokens, "[T]")
    .Result("batch_id_per_token", &PlaceTokens::slot_of_token, "[T]")
    .Result("cu_seqlens_q", &PlaceTokens::cu_seqlens_q, "[B+1]", "Where each slot starts.")
    .Result("cu_seqlens_k", &PlaceTokens::cu_seqlens_k, "[B+1]", "The same, in a buffer of its own.");

FD_HD int32_t LogitsRows(int32_t tokens, int32_t prefill) { return tokens != 0 && prefill != 0 ? 1 : tokens; }

struct CountRows {
  Span<const int32_t> this_time, encoder, unused;
  Span<int32_t> rows;

  FD_HD void operator()(int64_t slot) const { rows[slot] = LogitsRows(this_time[slot], encoder[slot]); }
  void Run(const Device& device) const { ForEach(device, rows.size, *this); }
};

PD_BUILD_STATIC_OP(speculate_get_seq_lens_output, CountRows)
    .Doc(
        "Count each slot's rows of logits: none if it is empty, one if it prefills, and else one for each "
        "token.")
    .Arg("seq_lens_this_time", &CountRows::this_time, "[B]")
    .Arg("seq_lens_encoder", &CountRows::encoder, "[>=B]")
    .Arg("seq_lens_decoder", &CountRows::unused, "[>=0]", "Not read.")
    .Result("seq_lens_output", &CountRows::rows, "[B]");

struct OffsetRows {
  Span<const int32_t> padding_through;
  Span<const DTypeVariable<0, int32_t, int64_t>> row_count;
  Span<const int32_t> rows;
  int64_t max_seq_len;
  Span<int32_t> row_padding, slot_padding;

  template <typename T>
  int64_t ReadCount(const Device& device) const {
    return device.Read("out_token_num", Cell<const T>{row_count.As<const T>().data, !row_count.on_host});
  }

  int64_t RowCount(const Device& device) const {
    const int64_t count =
        row_count.dtype == DType::kInt32 ? ReadCount<int32_t>(device) : ReadCount<int64_t>(device);
    const int64_t most = Min(rows.size * Min(max_seq_len, INT32_MAX), INT32_MAX);
    if (InRange(count, most + 1)) return count;
    throw ArgumentError("out_token_num", "a count from 0 to " + std::to_string(most), std::to_string(count));
  }

  FD_HD int32_t PaddingBefore(int64_t slot) const { return slot == 0 ? 0 : padding_through[slot - 1]; }
  FD_HD int64_t Start(int64_t slot) const { return RaggedPosition(slot, PaddingBefore(slot), max_seq_len); }
  FD_HD int64_t Length(int64_t slot) const { return Max(rows[slot], 0); }
  FD_HD void OnSlot(int64_t slot, int64_t, int64_t) const { slot_padding[slot] = PaddingBefore(slot); }
  FD_HD void OnPosition(int64_t row, int64_t slot, int64_t) const { row_padding[row] = PaddingBefore(slot); }
  FD_HD void OnUnowned(int64_t row) const { row_padding[row] = 0; }
  FD_HD void OnTotal(int64_t) const {}

  void Run(const Device& device) const { ForEachRaggedAtOffsets(device, rows.size, row_padding.size, *this); }
};

PD_BUILD_STATIC_OP(speculate_get_output_padding_offset, OffsetRows)
    .Doc("Compute the offsets that map rows of logits to slots and back. Rows that no slot covers get 0.")
    .Arg("output_cum_offsets_tmp", &OffsetRows::padding_through, "[>=B]",
         "The running sum of `max_seq_len - seq_lens_output`.")
    .Arg("out_token_num", &OffsetRows::row_count, "[1]",
         "R, at most `B * max_seq_len`. Reading it from a GPU waits for the stream.")
    .OrOnHost()
    .Arg("seq_lens_output", &OffsetRows::rows, "[B]")
    .Arg("max_seq_len", &OffsetRows::max_seq_len)
    .Range(1)
    .Size("R", &OffsetRows::RowCount)
    .Result("output_padding_offset", &OffsetRows::row_padding, "[R]", kPaddingOffsetMeaning)
    .Result("output_cum_offsets", &OffsetRows::slot_padding, "[B]", kCumOffsetsMeaning);

struct LayOutRows {
  Span<const int32_t> lengths, prefills;
  Span<int32_t> first_rows, slot_of_row, row_count;

  FD_HD int64_t Length(int64_t slot) const { return LogitsRows(Max(lengths[slot], 0), prefills[slot]); }
  FD_HD void OnSlot(int64_t slot, int64_t start, int64_t) const { first_rows[slot] = SaturateToInt32(start); }
  FD_HD void OnPosition(int64_t row, int64_t slot, int64_t) const { slot_of_row[row] = slot; }
  FD_HD void OnUnowned(int64_t row) const { slot_of_row[row] = -1; }
  FD_HD void OnTotal(int64_t total) const {
    first_rows[lengths.size] = row_count[0] = SaturateToInt32(total);
  }
};

struct PrepareStep : PackTokens {
  Span<const int32_t> unused;
  Span<int32_t> first_rows, slot_of_row, row_count;

  int64_t MostRows(const Device&) const { return seq_len.size * draft_tokens.width; }

  void Run(const Device& device) const {
    PackTokens::Run(device);
    ForEachRagged(device, seq_len.size, slot_of_row.size,
                  LayOutRows{seq_len, encoder, first_rows, slot_of_row, row_count});
  }
};

PD_BUILD_STATIC_OP(speculate_pre_process, PrepareStep)
    .Doc(R"(Pack a speculative step's tokens and lay out its rows of logits, without waiting for the GPU.

T may exceed the sum of `seq_len`, as in a graph that is padded to B * D tokens. Positions that no slot covers
hold token 2 and slot -1, and such rows hold slot -1.)")
    .Sets(&PrepareStep::surplus_has_no_slot)
    .Sets(&PrepareStep::surplus_is_token_two)
    .Arg("cpu_token_num", &PrepareStep::known_token_num, "T")
    .Range(0, INT32_MAX)
    .Arg("input_ids", &PrepareStep::input_ids, "[>=B, L]", "The tokens of slots that prefill.")
    .Arg("seq_len", &PrepareStep::seq_len, "[B]")
    .Arg("draft_tokens", &PrepareStep::draft_tokens, "[>=B, D]", "The tokens of the others.")
    .Arg("seq_lens_encoder", &PrepareStep::encoder, "[>=B]")
    .Arg("seq_lens_decoder", &PrepareStep::unused, "[>=0]", "Not read.")
    .Size("R", &PrepareStep::MostRows)
    .Result("ids_remove_padding", &PrepareStep::tokens, "[T]")
    .Result("batch_id_per_token", &PrepareStep::slot_of_token, "[T]")
    .Result("cu_seqlens_q", &PrepareStep::cu_seqlens_q, "[B+1]", "The running sum of `seq_len`, from 0.")
    .Result("cu_seqlens_k", &PrepareStep::cu_seqlens_k, "[B+1]", "The same, in a buffer of its own.")
    .Result("cu_seq_lens_q_output", &PrepareStep::first_rows, "[B+1]", "The running sum of rows, from 0.")
    .Result("batch_id_per_token_output", &PrepareStep::slot_of_row, "[R]", "Each row's slot. R is B * D.")
    .Result("real_output_token_num", &PrepareStep::row_count, "[1]", "The rows in use.");

}  // namespace
}  // namespace fd
