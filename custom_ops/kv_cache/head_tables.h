// The tables and lengths of one pool, full-precision or 4-bit, for ops that change each pool by itself.
#pragma once

#include "kv_cache/paged.h"

namespace fd {

struct HeadTables {
  Cube<const int32_t> tables;
  Rows<const int32_t> lens, tokens_before;

  FD_HD int64_t all_heads() const { return tables.count * tables.rows; }

  // `item` counts the heads of all slots.
  template <typename T>
  FD_HD PagedHead HeadIn(const Cube<T>& pool, uint32_t item) const {
    const uint32_t heads = tables.rows, slot = item / heads, head = item % heads;
    return PagedHead::In(pool, tables[slot][head], lens[slot][head]);
  }
  // The index, among all the head's tokens, of its first in this pool.
  FD_HD int FirstTokenOf(uint32_t item) const {
    const uint32_t heads = tables.rows;
    return tokens_before.given ? Clamp(tokens_before[item / heads][item % heads], 0, kMaxHeadTokens) : 0;
  }
  // -1 if the token is not in this pool.
  template <typename T>
  FD_HD int64_t RowOfToken(const Cube<T>& pool, int64_t item, int64_t token) const {
    const PagedHead head = HeadIn(pool, item);
    const int64_t own = token - FirstTokenOf(item);
    return own < head.length ? head.RowOf(own) : -1;
  }

  void CheckTables(const char* pool, int64_t block_size) const {
    const char* name = pool == std::string("key_cache") ? "block_tables" : "packed_tables";
    CheckBlockSize(pool, block_size);
    CheckTableWidth(name, tables.width, block_size);
    CheckAllHeads(name, tables.count, tables.rows);
  }
  void CheckHeads(int64_t count) const {
    if (count == all_heads()) return;
    throw ArgumentError("keys", "B * H = " + std::to_string(all_heads()) + " heads", std::to_string(count));
  }
};

template <typename Op>
void DeclarePlainTables(Declare<Op>& op) {
  op.Arg("block_tables", &Op::tables, "[B, H, M]").Arg("cache_lens", &Op::lens, "[>=B, H]");
}

template <typename Op>
void DeclareInt4Tables(Declare<Op>& op) {
  op.Arg("packed_tables", &Op::tables, "[B, H, M]").Arg("packed_lens", &Op::lens, "[>=B, H]");
}

template <typename Op>
void DeclareTokensBefore(Declare<Op>& op) {
  op.Arg("packed_lens", &Op::tokens_before, "[>=B, H]", "Each head's packed tokens, which precede these.")
      .StartsKeywords()
      .OrNone();
}

}  // namespace fd
