// Finds the slots of `append_attention` that need a missing block, or a position past a table.
#pragma once

#include "kv_cache/served_batch.h"
#include "kv_cache/tuning.h"
#include "runtime/deferred_fault.h"

namespace fd {

// It fits one word, so that racing threads on a GPU cannot mix their reports.
struct TableFault {
  enum Kind { kMissingBlock, kBlockPastPool, kPastBlockTable, kPastRotaryTable };
  Kind kind;
  int64_t slot, position;

  // A slot has 30 bits and a position 31. The top bit says that there is a fault.
  FD_HD uint64_t Packed() const {
    return uint64_t{1} << 63 | uint64_t{kind} << 61 | slot << 31 | Min(position, INT32_MAX);
  }
  static TableFault Unpacked(uint64_t word) {
    return {Kind(word >> 61 & 3), static_cast<int64_t>(word >> 31 & (1 << 30) - 1),
            static_cast<int64_t>(word & INT32_MAX)};
  }
  std::string Message() const;
  static volatile uint64_t* DeferredWord() {
    return DeferredFaultWord([](uint64_t word) {
      return "append_attention or a cache writer, in an earlier call: " + Unpacked(word).Message();
    });
  }
};

struct TableCheck {
  int64_t rotary_length;  // Without a table, no position is past it.
  // FastDeploy runs a reply's last drafts even if they lie past its longest context, and then drops them. So
  // a decoding slot may pass the tables by this many tokens.
  int64_t spare_tokens;
  int window;  // If it is positive, the keys before a slot's first window are not read.

  // Member `rank` of `members` checks its share of the slot. Returns a packed fault, or 0.
  FD_HD uint64_t FaultOf(const ServedBatch& batch, const int32_t* token_slots, int64_t slot, int rank,
                         int members) const {
    const TokenRun run = batch.RunOf(slot);
    // A slot that pads a graph's batch may have stale lengths, but no row belongs to it.
    if (run.count == 0 || token_slots[run.first] != slot) return 0;
    const int64_t capacity = batch.block_tables.width << batch.block_shift, evicted = batch.EvictedOf(slot);
    const int64_t first = batch.CachedOf(slot), end = first + run.count;
    const int64_t limit = Min(capacity, rotary_length - evicted);
    if (end > limit + (batch.IsPrefill(slot) ? 0 : spare_tokens)) {
      const auto kind = limit == capacity ? TableFault::kPastBlockTable : TableFault::kPastRotaryTable;
      return TableFault{kind, slot, Max(first, limit) + evicted}.Packed();
    }

    const int64_t first_key = window > 0 ? Max(first + 1 - window, 0) : 0;
    const int end_column = CeilDiv(Min(end, limit), int64_t{1} << batch.block_shift);
    const int32_t* const blocks = batch.block_tables[slot].data;
    for (int start = (first_key >> batch.block_shift) + rank; start < end_column;
         start += kCheckedBlocksInFlight * members) {
      int32_t loaded[kCheckedBlocksInFlight];
      const auto column_of = [&](int i) { return Min(start + i * members, end_column - 1); };
      FD_UNROLL
      for (int i = 0; i < kCheckedBlocksInFlight; ++i) loaded[i] = blocks[column_of(i)];
      FD_UNROLL
      for (int i = 0; i < kCheckedBlocksInFlight; ++i) {
        if (InRange(loaded[i], batch.pool_blocks)) continue;
        const auto kind = loaded[i] < 0 ? TableFault::kMissingBlock : TableFault::kBlockPastPool;
        return TableFault{kind, slot, Max(int64_t{column_of(i)} << batch.block_shift, first_key) + evicted}
            .Packed();
      }
    }
    return 0;
  }

  void RunOnHost(const ServedBatch& batch, const int32_t* token_slots) const {
    if (AreFaultsPaused()) return;
    for (int64_t slot = 0; slot < batch.step_lens.size; ++slot) {
      if (const uint64_t fault = FaultOf(batch, token_slots, slot, 0, 1))
        throw std::runtime_error(TableFault::Unpacked(fault).Message());
    }
  }
};

inline std::string TableFault::Message() const {
  const std::string place = "position " + std::to_string(position) + " of slot " + std::to_string(slot);
  if (kind == kPastRotaryTable)
    return ArgumentError("rotary_embs", "angles for " + place, "a table that ends before it").what();
  const char* const got = kind == kMissingBlock    ? "a negative entry"
                          : kind == kBlockPastPool ? "a block that 'key_cache' does not have"
                                                   : "a table that ends before it";
  return ArgumentError("block_tables", "a block for " + place, got).what();
}

}  // namespace fd
