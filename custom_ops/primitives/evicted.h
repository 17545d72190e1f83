// A press leaves a slot of FastDeploy's with fewer cached tokens than `seq_lens_decoder` says.
//
// The count is in the last entry of the slot's block table, which a pressed slot never needs. So it reaches
// ops whose arguments are FastDeploy's to choose, and it goes when FastDeploy clears the table.
#pragma once

#include "runtime/views.h"

namespace fd {

// The entry is this minus the count.
constexpr int64_t kNoneEvicted = -(int64_t{1} << 30);

// How many of the `tokens` that a slot has been given are no longer in its blocks.
FD_HD int EvictedOf(Span<const int32_t> table, int64_t tokens) {
  const int64_t count = kNoneEvicted - table.Get(table.size - 1, 0);
  return 0 < count && count < Min(tokens, -kNoneEvicted) ? count : 0;
}

}  // namespace fd
