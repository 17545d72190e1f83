// Between padded per-slot rows and the packed batch that the model runs on.
#include "runtime/declaration.h"
#include "runtime/packed.h"

namespace fd {
namespace {

struct PackTokens {
  Rows<const int64_t> input_ids;
  Span<const int32_t> cum_offsets;
  Cell<const int64_t> token_num;
  Span<const int32_t> seq_len;
  Span<int64_t> tokens;
  Span<int32_t> slot_of_token;
  Span<int32_t> cu_seqlens_q;
  Span<int32_t> cu_seqlens_k;

  int64_t TokenCount(const Device& device) const {
    const int64_t count = device.Read("token_num", token_num);
    if (InRange(count, int64_t{INT32_MAX} + 1)) return count;
    throw ArgumentError("token_num", "a count from 0 to " + std::to_string(INT32_MAX), std::to_string(count));
  }

  FD_HD int64_t Length(int64_t slot) const { return Max(seq_len[slot], 0); }
  FD_HD void OnSlot(int64_t slot, int64_t start, int64_t) const {
    cu_seqlens_q[slot] = cu_seqlens_k[slot] = SaturateToInt32(start);
  }
  FD_HD void OnTotal(int64_t total) const { OnSlot(seq_len.size, total, 0); }
  FD_HD void OnPosition(int64_t position, int64_t slot, int64_t index) const {
    tokens[position] = input_ids[slot].Get(index, 0);
    slot_of_token[position] = slot;
  }
  FD_HD void OnUnowned(int64_t position) const {
    tokens[position] = 0;
    slot_of_token[position] = 0;
  }

  void Run(const Device& device) const { ForEachPacked(device, seq_len.size, tokens.size, *this); }
};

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

}  // namespace
}  // namespace fd
