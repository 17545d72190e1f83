// Packing each slot's tokens into one vector, for the plain and the speculative step.
#pragma once

#include "primitives/ragged.h"
#include "runtime/errors.h"

namespace fd {

// Offsets into a ragged batch are int32.
inline int64_t CheckedCount(const char* argument, int64_t count) {
  if (InRange(count, int64_t{INT32_MAX} + 1)) return count;
  throw ArgumentError(argument, "a count from 0 to " + std::to_string(INT32_MAX), std::to_string(count));
}

struct PackTokens {
  Rows<const int64_t> input_ids;
  Span<const int32_t> cum_offsets;
  Cell<const int64_t> token_num;
  Span<const int32_t> seq_len;
  Rows<const int64_t> draft_tokens;
  Span<const int32_t> encoder;
  int64_t known_token_num;
  Span<int64_t> tokens;
  Span<int32_t> slot_of_token;
  Span<int32_t> cu_seqlens_q;
  Span<int32_t> cu_seqlens_k;
  // What a position past the last slot's holds. Attention would take slot 0 for a real token.
  bool surplus_has_no_slot, surplus_is_token_two;

  int64_t TokenCount(const Device& device) const {
    return token_num.data ? CheckedCount("token_num", device.Read("token_num", token_num)) : known_token_num;
  }

  FD_HD int64_t Length(int64_t slot) const { return Max(seq_len[slot], 0); }
  FD_HD void OnSlot(int64_t slot, int64_t start, int64_t) const {
    cu_seqlens_q[slot] = cu_seqlens_k[slot] = SaturateToInt32(start);
  }
  FD_HD void OnTotal(int64_t total) const { OnSlot(seq_len.size, total, 0); }
  FD_HD void OnPosition(int64_t position, int64_t slot, int64_t index) const {
    const bool is_draft = draft_tokens.given && encoder[slot] <= 0;
    tokens[position] = (is_draft ? draft_tokens : input_ids)[slot].Get(index, 0);
    slot_of_token[position] = slot;
  }
  FD_HD void OnUnowned(int64_t position) const {
    tokens[position] = surplus_is_token_two ? 2 : 0;
    slot_of_token[position] = surplus_has_no_slot ? -1 : 0;
  }

  void Run(const Device& device) const {
    if (draft_tokens.given && !encoder.given) {
      throw ArgumentError("seq_lens_encoder", "a tensor, since 'draft_tokens' is given", "None");
    }
    ForEachRagged(device, seq_len.size, tokens.size, *this);
  }
};

}  // namespace fd
