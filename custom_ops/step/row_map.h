// Between the ragged rows of logits and their slots, in FastDeploy's two encodings.
#pragma once

#include "runtime/views.h"

namespace fd {

// Padding offsets are int32 sums that wrap at 2^31 padded positions. Arithmetic modulo 2^32 undoes that.
FD_HD int64_t RaggedPosition(int64_t slot, int32_t padding_before, int64_t width) {
  return static_cast<int32_t>(static_cast<uint32_t>(slot) * static_cast<uint32_t>(width) - padding_before);
}

// Where a row of a ragged batch lies in `slots` padded rows of `width`. A negative
// result means none of them.
FD_HD int64_t PaddedPosition(int64_t row, int32_t padding_before, int64_t slots, int64_t width) {
  const int64_t position = row + padding_before, unwrapped = position + (int64_t{1} << 32);
  return position < 0 && unwrapped < slots * Min(width, INT32_MAX) ? unwrapped : position;
}

struct RowMap {
  // The padding before each row and before each slot. If `is_direct`, each row's slot and each slot's first
  // row.
  Span<const int32_t> row_entries, slot_entries;
  int64_t max_seq_len;
  bool is_direct;

  // The result can be outside the `slots`.
  FD_HD int64_t SlotOf(int64_t row, int32_t row_entry, int64_t slots) const {
    if (is_direct) return row_entry;
    const int64_t position = PaddedPosition(row, row_entry, slots, max_seq_len);
    return position < 0 ? -1 : position / max_seq_len;
  }

  FD_HD int64_t FirstRow(int64_t slot) const {
    return is_direct ? slot_entries[slot] : RaggedPosition(slot, slot_entries[slot], max_seq_len);
  }
};

constexpr char kPaddingOffsetMeaning[] = "Row r belongs to slot `(r + offset[r]) // max_seq_len`.";
constexpr char kCumOffsetsMeaning[] = "Slot b's first row is `b * max_seq_len - offset[b]`.";
constexpr char kFirstRowMeaning[] = "Each slot's first row.";

}  // namespace fd
