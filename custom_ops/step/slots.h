// Slot state that several ops share.
#pragma once

#include "runtime/views.h"

namespace fd {

constexpr int32_t kNoBlock = -1;

// A column outside the table holds no block.
FD_HD bool HasBlockFor(Span<const int32_t> table, int64_t position, int64_t block_size) {
  return position >= 0 && table.Get(position / block_size, kNoBlock) != kNoBlock;
}

// Whether the table has a column for `position`, and no block there.
template <typename Entry>
FD_HD bool LacksBlockFor(Span<Entry> table, int64_t position, int64_t block_size) {
  return position >= 0 && table.Get(position / block_size, 0) == kNoBlock;
}

// How many of the batch's `slots` may be idle before it has no work. The slots past them count as idle, and
// a form without `stop_nums` waits for all.
FD_HD int64_t IdleLimitOf(Span<const int64_t> stop_nums, int64_t allocated, int64_t slots) {
  return (stop_nums.given ? Bounded(stop_nums[0]) : allocated) - (allocated - slots);
}

}  // namespace fd
