// One layer of a paged KV cache, in which each (slot, KV head) has its own blocks and length.
#pragma once

#include "runtime/declaration.h"

namespace fd {

// Kernels read 16 tokens at a time, and count a head's tokens in 32 bits.
constexpr int kMinBlockSize = 16;
constexpr int64_t kMaxHeadTokens = int64_t{1} << 29;

// Where one head's tokens are in a pool.
struct PagedHead {
  const int32_t* blocks = nullptr;
  int64_t pool_blocks = 0;
  int shift = 0, capacity = 0, length = 0;
  // In FastDeploy's pools, a block holds the tokens of all KV heads, one head after the other.
  int heads_in_block = 1, head_in_block = 0;

  template <typename T>
  FD_HD static PagedHead In(const Cube<T>& pool, Span<const int32_t> table, int32_t length) {
#ifdef __CUDA_ARCH__
    const int shift = __ffs(pool.rows) - 1;
#else
    const int shift = __builtin_ctz(pool.rows);
#endif
    const int capacity = table.size << shift;
    return {table.data, pool.count, shift, capacity, static_cast<int>(Clamp(length, 0, capacity))};
  }

  FD_HD int64_t RowIn(int32_t block, int64_t token) const {
    if (!InRange(block, pool_blocks)) return -1;
    return ((int64_t{block} * heads_in_block + head_in_block) << shift) + (token & ((1 << shift) - 1));
  }
  // The token's row in the flattened pool, or -1 if it has no block.
  FD_HD int64_t RowOf(int64_t token) const {
    return InRange(token, capacity) ? RowIn(blocks[token >> shift], token) : -1;
  }
};

inline void CheckBlockSize(const char* argument, int64_t size) {
  if (size >= kMinBlockSize && size <= kMaxHeadTokens && (size & (size - 1)) == 0) return;
  throw ArgumentError(argument, "a block size that is a power of two, 16 or more", std::to_string(size));
}

inline void CheckAllHeads(const char* argument, int64_t slots, int64_t heads) {
  if (slots <= (1 << 30) / Max(heads, 1)) return;
  throw ArgumentError(argument, "at most 2^30 KV heads in all slots",
                      std::to_string(slots) + " slots of " + std::to_string(heads));
}

inline void CheckTableWidth(const char* argument, int64_t columns, int64_t block_size) {
  if (columns <= kMaxHeadTokens / block_size) return;
  throw ArgumentError(argument, "room for at most 2^29 tokens a head",
                      std::to_string(columns) + " blocks of " + std::to_string(block_size));
}

// The tokens that are kept at full precision.
template <typename Element>
struct PlainCache {
  TypedCube<Element> keys, values;
  Cube<const int32_t> tables;
  Rows<const int32_t> lens;

  FD_HD int64_t heads() const { return tables.rows; }
  FD_HD int64_t head_size() const { return keys.width; }
  FD_HD PagedHead PlainHead(int64_t slot, int64_t head) const {
    return PagedHead::In(keys, tables[slot][head], lens[slot][head]);
  }

  void CheckPlain() const {
    CheckBlockSize("key_cache", keys.rows);
    if (head_size() == 0) throw ArgumentError("key_cache", "a head size of 1 or more", "0");
    if (heads() == 0) throw ArgumentError("block_tables", "at least one KV head", "none");
    CheckAllHeads("block_tables", tables.count, heads());
    CheckTableWidth("block_tables", tables.width, keys.rows);
  }

  // The group size of grouped-query attention (GQA): the query heads for each KV head.
  int64_t GroupOf(int64_t query_width) const {
    const int64_t width = heads() * head_size();
    if (query_width > kMaxHeadTokens)
      throw ArgumentError("q", "at most 2^29 columns", std::to_string(query_width));
    if (query_width > 0 && query_width % width == 0) return query_width / width;
    throw ArgumentError("q", "a multiple of H * D = " + std::to_string(width) + " columns",
                        std::to_string(query_width));
  }
};

// B comes from the tables unless the op's batch is ragged.
template <typename Op, bool kIsRaggedBatch>
void DeclarePlainCache(Declare<Op>& op) {
  op.Arg("key_cache", &Op::keys, "[P, S, D]", "A pool of P blocks, each for S tokens of one KV head.")
      .Arg("value_cache", &Op::values, "[P, S, D]")
      .Arg("block_tables", &Op::tables, kIsRaggedBatch ? "[>=B, H, M]" : "[B, H, M]",
           "The blocks of each slot's H KV heads, in token order.")
      .Arg("cache_lens", &Op::lens, "[>=B, H]",
           kIsRaggedBatch ? "Each head's tokens before this step." : "Each head's tokens.");
}

// One slot's tokens in a ragged batch.
struct TokenRun {
  int64_t slot = -1, first = 0, count = 0;
};

struct RaggedBatch {
  Span<const int32_t> starts;
  Rows<const AnyFloat> q;

  FD_HD int64_t slots() const { return starts.size - 1; }
  FD_HD TokenRun RunOf(int64_t slot) const {
    const int64_t first = Clamp(starts[slot], 0, q.count);
    return {slot, first, Clamp(starts[slot + 1], first, q.count) - first};
  }
  // An empty run if the token is padding.
  FD_HD TokenRun RunWith(int64_t token) const {
    if (slots() == 0) return {};
    int64_t low = 0;
    for (int64_t high = slots(); high - low > 1;) {
      const int64_t middle = (low + high) / 2;
      (starts[middle] <= token ? low : high) = middle;
    }
    const TokenRun run = RunOf(low);
    return InRange(token - run.first, run.count) ? run : TokenRun{};
  }
};

constexpr char kStartsMeaning[] =
    "Each slot's first token, then the end of the last. Later tokens are padding.";

constexpr char kStartsEarlyMeaning[] =
    "Lets Hopper read the positions, offsets, tables and lengths while earlier ops still run. It is a "
    "promise that they were written before the latest op that was called without it.";

}  // namespace fd
