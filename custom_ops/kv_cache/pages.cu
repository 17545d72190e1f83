// Keeps all layers' tables and lengths up to date from one number or one page for each slot.
#include "kv_cache/paged.h"
#include "kv_cache/tuning.h"
#include "runtime/for_each.h"

namespace fd {
namespace {

struct AssignPages {
  static constexpr int kAddressColumns = 2;
  Cube<int32_t> tables;
  Rows<const int32_t> pages;
  int64_t count;

  FD_HD int64_t page_blocks() const { return pages.width - kAddressColumns; }

  FD_HD void operator()(int64_t item) const {
    const Span<const int32_t> page = pages[item / page_blocks()];
    const int64_t block = item % page_blocks(), slots = tables.count / (page_blocks() / tables.rows);
    const int32_t slot = page[0], column = page[1];
    if (!InRange(slot, slots) || !InRange(column, tables.width)) return;
    tables[block / tables.rows * slots + slot][block % tables.rows][column] = page[kAddressColumns + block];
  }

  void Run(const Device& device) const {
    if (count > pages.count) {
      throw ArgumentError("count", "at most the " + std::to_string(pages.count) + " rows of 'pages'",
                          std::to_string(count));
    }
    const int64_t layers = tables.rows > 0 ? page_blocks() / tables.rows : 0;
    if (layers < 1 || page_blocks() % tables.rows != 0 || tables.count % layers != 0) {
      throw ArgumentError("pages", "2 + L * H columns, for a divisor L of R", std::to_string(pages.width));
    }
    ForEach(device, count * page_blocks(), *this);
  }
};

PD_BUILD_STATIC_OP(assign_cache_pages, AssignPages)
    .Doc("Change one column of a slot's tables in all layers and heads at once. Those blocks are a page.")
    .Arg("block_tables", &AssignPages::tables, "[R, H, M]", "The tables of L layers, one after the other.")
    .Arg("pages", &AssignPages::pages, "[N, W]",
         "A slot, a column, and then each layer's H blocks. A place outside the tables is skipped, and none "
         "may come twice.")
    .Arg("count", &AssignPages::count, "", "How many rows of `pages` to use.")
    .Range(0);

FD_HD void AtomicAdd(int32_t* to, int32_t value) {
#ifdef __CUDA_ARCH__
  atomicAdd(to, value);
#else
  __atomic_fetch_add(to, value, __ATOMIC_RELAXED);
#endif
}

struct SetLens {
  Cube<int32_t> lens;
  Span<const int32_t> lengths, added;
  Cube<const int32_t> shortfalls;
  TypedCube<const int32_t> tables;
  int64_t pool_blocks, block_size;
  Span<int32_t> missing;
  Span<const int64_t> surplus;

  template <typename Team>
  FD_HD void operator()(const Team& team, int64_t item) const {
    const int64_t row = item / lens.width;
    SetHead(team, row / lens.rows, row % lens.rows, item % lens.width);
  }

  template <typename Team>
  FD_HD void SetHead(const Team& team, int64_t layer, int64_t slot, int64_t head) const {
    const int64_t longest = lengths[slot] - Bounded(surplus.Get(slot, 0));
    const int64_t length = Clamp(longest - shortfalls[slot][layer][head], 0, kMaxHeadTokens);
    const int64_t newest = Clamp(added.Get(slot, 0), 0, length);
    if (team.rank() == 0) lens[layer][slot][head] = length - newest;
    if (!missing.given || (added.given && newest == 0)) return;

    const int64_t needed = CeilDiv(length, block_size);
    int lacks = team.rank() == 0 ? Max(needed - tables.width, 0) : 0;
    const int32_t* const blocks = tables[layer * lens.rows + slot][head].data;
    // A negative entry is past this as an unsigned number. With 32 bits, the CPU compares many at once.
    const uint32_t limit = Min(pool_blocks, int64_t{1} << 31);
    for (int64_t column = team.rank(), end = Min(needed, tables.width); column < end; column += Team::kSize)
      lacks += static_cast<uint32_t>(blocks[column]) >= limit;
    if (lacks > 0) AtomicAdd(&missing[0], lacks);
  }

  void Run(const Device& device) const {
    if (missing.given != tables.given) {
      throw ArgumentError("missing_blocks", "both it and 'block_tables', or neither",
                          missing.given ? "it alone" : "None");
    }
    if (tables.given) {
      CheckBlockSize("block_size", block_size);
      if (tables.count != lens.count * lens.rows) {
        throw ArgumentError("block_tables", "L * B = " + std::to_string(lens.count * lens.rows) + " rows",
                            std::to_string(tables.count));
      }
    }
    if (!device.is_gpu()) {
      return ParallelFor(lens.count * lens.rows, 128 * lens.width, [op = *this](int64_t row) {
        const int64_t layer = row / op.lens.rows, slot = row % op.lens.rows;
        for (int64_t head = 0; head < op.lens.width; ++head) op.SetHead(SoloTeam{}, layer, slot, head);
      });
    }
    ForEachInTeams<kLanesPerCheckedHead>(device, lens.count * lens.rows * lens.width, 64, *this);
  }
};

PD_BUILD_STATIC_OP(set_cache_lens, SetLens)
    .Doc(R"(Write every head's length before a step, and count the blocks that its tables lack.

A head has `lengths - surplus - shortfalls` tokens, clamped to 0 and 2^29. Its entry of `cache_lens` leaves out the
newest `added` of them.)")
    .Arg("cache_lens", &SetLens::lens, "[L, B, H]", "For L layers.")
    .Arg("lengths", &SetLens::lengths, "[>=B]", "The tokens of each slot's longest head.")
    .Arg("shortfalls", &SetLens::shortfalls, "[B, L, H]", "How many fewer each head has.")
    .Arg("added", &SetLens::added, "[>=B]",
         "The step's tokens. The tables of a slot with none are not checked.")
    .StartsKeywords()
    .OrNone()
    .Arg("block_tables", &SetLens::tables, "[R, H, M]", "R is L * B.")
    .OrNone()
    .Arg("pool_blocks", &SetLens::pool_blocks, "", "An entry below 0, or this or more, is missing.")
    .Range(0)
    .Arg("block_size", &SetLens::block_size)
    .Arg("missing_blocks", &SetLens::missing, "[>=1]", "Its first entry grows by the count.")
    .OrNone()
    .Arg("surplus", &SetLens::surplus, "[>=B]", "Rejected guesses that `lengths` still counts.")
    .OrNone();

}  // namespace
}  // namespace fd
