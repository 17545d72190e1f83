// A batch as FastDeploy's attention describes it: three lengths for each slot, and one table for all its
// heads.
#pragma once

#include "kv_cache/paged.h"
#include "primitives/evicted.h"

namespace fd {

struct ServedBatch {
  Span<const int32_t> encoder_lens, decoder_lens, step_lens, first_tokens;
  Rows<const int32_t> block_tables;
  // The sizes of the other tensors.
  int64_t tokens, pool_blocks;
  int kv_heads, block_shift;
  // FastDeploy's flash backends have ops for one kind of slot.
  bool skips_prefills, skips_decodes;

  // An op that is not told the slots' tokens counts them by their offsets.
  bool counts_by_offsets;

  template <typename T>
  void SetSizes(int64_t rows, const Array<T>& pool) {
    tokens = rows;
    pool_blocks = pool.sizes[0];
    kv_heads = pool.sizes[1];
    block_shift = __builtin_ctz(pool.sizes[2]);
  }
  void CountTokensByOffsets() {
    counts_by_offsets = true;
    step_lens = first_tokens.Part(1, Min(encoder_lens.size, decoder_lens.size));
  }

  FD_HD bool IsPrefill(int64_t slot) const { return encoder_lens[slot] > 0; }

  FD_HD void Prefetch(int64_t slot) const {
    encoder_lens.Prefetch(slot);
    decoder_lens.Prefetch(slot);
    step_lens.Prefetch(slot);
    first_tokens.Prefetch(slot);
    if (InRange(slot, block_tables.count)) block_tables[slot].Prefetch(block_tables.width - 1);
  }

  // Empty for a slot that neither prefills nor decodes.
  FD_HD TokenRun RunOf(int64_t slot) const {
    const int64_t first = Clamp(first_tokens[slot], 0, tokens),
                  count = Clamp(step_lens[slot] - (counts_by_offsets ? first : 0), 0, tokens - first);
    const bool is_live = Max(encoder_lens[slot], decoder_lens[slot]) > 0;
    const bool is_skipped = IsPrefill(slot) ? skips_prefills : skips_decodes;
    return {slot, first, is_live && !is_skipped ? count : 0};
  }
  // Empty unless the token is one of that slot's.
  FD_HD TokenRun RunWith(int64_t slot, int64_t token) const {
    const TokenRun run = InRange(slot, step_lens.size) ? RunOf(slot) : TokenRun{};
    return InRange(token - run.first, run.count) ? run : TokenRun{};
  }

  FD_HD int EvictedOf(int64_t slot) const { return fd::EvictedOf(block_tables[slot], decoder_lens[slot]); }
  FD_HD int CachedOf(int64_t slot) const { return Max(decoder_lens[slot], 0) - EvictedOf(slot); }

  FD_HD PagedHead HeadOf(int64_t slot, int head) const {
    const int capacity = block_tables.width << block_shift, length = Min(CachedOf(slot), capacity);
    return {block_tables[slot].data, pool_blocks, block_shift, capacity, length, kv_heads, head};
  }
};

inline void RefuseSignal() {
  constexpr char kFlag[] = "FLAGS_fmt_write_cache_completed_signal";
  if (const char* flag = std::getenv(kFlag); flag && (!strcmp(flag, "1") || !strcmp(flag, "true")))
    throw ArgumentError("kv_signal_data", "no signal for disaggregated serving",
                        std::string(kFlag) + "=" + flag);
}

}  // namespace fd
