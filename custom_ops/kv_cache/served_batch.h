// A batch as FastDeploy's attention describes it: three lengths for each slot, and one table for all its
// heads.
#pragma once

#include "kv_cache/paged.h"

namespace fd {

struct ServedBatch {
  Span<const int32_t> encoder_lens, decoder_lens, step_lens, first_tokens;
  Rows<const int32_t> block_tables;
  // The sizes of the other tensors.
  int64_t tokens, pool_blocks;
  int kv_heads, block_shift;

  FD_HD bool IsPrefill(int64_t slot) const { return encoder_lens[slot] > 0; }

  FD_HD void Prefetch(int64_t slot) const {
    encoder_lens.Prefetch(slot);
    decoder_lens.Prefetch(slot);
    step_lens.Prefetch(slot);
    first_tokens.Prefetch(slot);
  }

  // Empty for a slot that neither prefills nor decodes.
  FD_HD TokenRun RunOf(int64_t slot) const {
    const int64_t first = Clamp(first_tokens[slot], 0, tokens),
                  count = Clamp(step_lens[slot], 0, tokens - first);
    return {slot, first, Max(encoder_lens[slot], decoder_lens[slot]) > 0 ? count : 0};
  }

  FD_HD PagedHead HeadOf(int64_t slot, int head) const {
    const int capacity = block_tables.width << block_shift, length = Clamp(decoder_lens[slot], 0, capacity);
    return {block_tables[slot].data, pool_blocks, block_shift, capacity, length, kv_heads, head};
  }
};

}  // namespace fd
