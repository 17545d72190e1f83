// Changes to the blocks and tables of a paged KV cache.
#include "primitives/copy_rows.h"
#include "runtime/declaration.h"

namespace fd {
namespace {

struct BlockCopy {
  Rows<char> blocks;
  Span<const int32_t> sources, targets;
  struct Pair {
    int64_t rows, index;
  };

  template <typename Team>
  FD_HD Pair Locate(const Team&, int64_t index, bool) const {
    return {1, index};
  }
  FD_HD RowMove Move(const Pair& pair, int64_t) const {
    const int32_t from = sources[pair.index], to = targets[pair.index];
    if (!InRange(from, blocks.count) || !InRange(to, blocks.count)) return {};
    return {blocks[to].data, blocks[from].data};
  }
};

// A block has a part in each of two tensors.
template <typename First>
struct CopyBlocks {
  TypedCube<First> first;
  TypedCube<AnyFloat> second;
  Span<const int32_t> sources, targets;

  template <typename T>
  void CopyIn(const Device& device, const TypedCube<T>& pool) const {
    const int64_t bytes = pool.rows * pool.width * SizeOf(pool.dtype);
    const Rows<char> blocks{reinterpret_cast<char*>(pool.data), pool.count, bytes, bytes};
    CopyRows(device, sources.size, sources.size, bytes, BlockCopy{blocks, sources, targets});
  }
  void Run(const Device& device) const {
    CopyIn(device, first);
    CopyIn(device, second);
  }
};

template <typename Op>
void DeclarePairs(Declare<Op>& op) {
  op.Arg("sources", &Op::sources, "[B]", "A pair with a block outside the pool is skipped.")
      .Arg("targets", &Op::targets, "[>=B]", "They must differ from each other and from the sources.");
}

using CopyPlain = CopyBlocks<AnyFloat>;
PD_BUILD_STATIC_OP(copy_cache_blocks, CopyPlain)
    .Doc("Copy whole blocks within a pool, as before a write to a shared one.")
    .Arg("key_cache", &CopyPlain::first, "[P, S, D]")
    .Arg("value_cache", &CopyPlain::second, "[P, S, D]")
    .With(DeclarePairs);

using CopyInt4 = CopyBlocks<int32_t>;
PD_BUILD_STATIC_OP(copy_packed_blocks, CopyInt4)
    .Doc("Copy whole blocks within a pool of 4-bit blocks.")
    .Arg("packed_codes", &CopyInt4::first, "[Q, S, W]")
    .Arg("packed_ranges", &CopyInt4::second, "[Q, S, G]")
    .With(DeclarePairs);

struct AssignBlocks {
  Cube<int32_t> tables;
  Span<const int64_t> entries;
  Span<const int32_t> blocks;

  FD_HD void operator()(int64_t i) const {
    if (InRange(entries[i], tables.count * tables.rows * tables.width)) tables.data[entries[i]] = blocks[i];
  }
  void Run(const Device& device) const { ForEach(device, entries.size, *this); }
};

PD_BUILD_STATIC_OP(assign_cache_blocks, AssignBlocks)
    .Doc("Change some entries of block tables, so that a scheduler need not upload them all.")
    .Arg("block_tables", &AssignBlocks::tables, "[R, H, M]")
    .Arg("entries", &AssignBlocks::entries, "[B]",
         "Distinct flat indices. Those outside the tables are skipped.")
    .Arg("blocks", &AssignBlocks::blocks, "[>=B]");

}  // namespace
}  // namespace fd
