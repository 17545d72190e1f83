// Rows that are already sorted by expert, and their tiles.
#pragma once

#include "gemm/gemm.h"
#include "runtime/collectives.h"
#include "runtime/errors.h"
#include "runtime/for_each.h"

namespace fd {

struct PlanTiles {
  static constexpr int kThreads = 256;
  Span<const int64_t> sums;
  int64_t capacity;  // If it is not 0, each expert has this many rows to itself, and `sums` has counts.
  Rows<char> out;    // In bytes.
  RowTiles tiles;

  FD_HD int EndOf(int64_t expert) const { return expert < 0 ? 0 : Clamp(sums[expert], 0, out.count); }
  FD_HD int RowsOf(int64_t expert) const {
    return capacity ? Clamp(sums[expert], 0, capacity) : Max(EndOf(expert) - EndOf(expert - 1), 0);
  }

  template <typename Team>
  FD_HD void operator()(const Team& team, int64_t) const {
#ifdef __CUDA_ARCH__
    TriggerDependentLaunch();
#endif
    const int64_t count = ScanEach(
        team, sums.size, [&](int64_t expert) { return CeilDiv(RowsOf(expert), tiles.tile_rows); },
        [&](int64_t expert, int64_t first_tile, int64_t) {
          tiles.Add(SoloTeam{}, first_tile, expert, capacity ? expert * capacity : EndOf(expert - 1),
                    RowsOf(expert));
        });
    tiles.EndAt(team, count);
    if (capacity) return;
    for (int64_t i = EndOf(sums.size - 1) * out.width + team.rank(); i < out.count * out.width;
         i += Team::kSize)
      out.data[i] = 0;
  }
};

// Lists the tiles, and gives zeros to the rows of `out` that follow the last expert's.
inline RowTiles TilesOfSortedRows(const Device& device, Span<const int64_t> sums, int64_t capacity,
                                  int tile_rows, const Rows<AnyFloat>& out) {
  const int64_t most = capacity ? sums.size * CeilDiv(capacity, tile_rows)
                                : RowTiles::MostFor(out.count, sums.size, tile_rows);
  const RowTiles tiles = RowTiles::InScratch(device, most, tile_rows);
  const Rows<char> bytes{reinterpret_cast<char*>(out.data), out.count, out.width * SizeOf(out.dtype)};
  ForEachInTeams<PlanTiles::kThreads>(device, 1, 0, PlanTiles{sums, capacity, bytes, tiles});
  return tiles;
}

}  // namespace fd
