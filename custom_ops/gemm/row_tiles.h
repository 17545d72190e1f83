// The rows of a grouped GEMM, in which each run of rows has an expert's weights.
//
// The rows are cut into tiles that do not mix experts. The list of tiles is made on the device, so nothing
// waits for the host, and an expert without rows is never read. A masked GEMM's list leaves rows out.
#pragma once

#include "primitives/divisor.h"
#include "runtime/device.h"

namespace fd {

// Entries past the last tile have no rows.
struct alignas(16) RowTile {
  int expert, first_row, rows;
};

struct RowTiles {
  Span<RowTile> list;
  int tile_rows = 0;  // It is 0 if the GEMM is dense, and has no list.
  // With this, each row is a tile, and the list has only its size.
  const int32_t* expert_of_row = nullptr;

  FD_HD bool given() const { return tile_rows > 0; }
  FD_HD RowTile operator[](int index) const {
    return expert_of_row ? RowTile{expert_of_row[index], index, 1} : list[index];
  }

  // `count` bounds the tiles.
  static RowTiles InScratch(const Device& device, int64_t count, int tile_rows) {
    return {device.Scratch<RowTile>(count), tile_rows};
  }
  static int64_t MostFor(int64_t rows, int64_t experts, int tile_rows) {
    return Min(rows, experts + rows / tile_rows);
  }

  // Lists one expert's tiles from `first_tile` on.
  template <typename Team>
  FD_HD void Add(const Team& team, int64_t first_tile, int expert, int first_row, int rows) const {
    for (int64_t i = team.rank(); i * tile_rows < rows; i += Team::kSize) {
      const int done = i * tile_rows;
      list.Set(first_tile + i, RowTile{expert, first_row + done, Min(rows - done, tile_rows)});
    }
  }
  template <typename Team>
  FD_HD void EndAt(const Team& team, int64_t count) const {
    for (int64_t i = count + team.rank(); i < list.size; i += Team::kSize) list[i] = {};
  }
};

// Which row of the input each row of the result has. By default, the same.
struct RowSources {
  const int32_t* list = nullptr;
  Divisor repeats;

  FD_HD bool given() const { return list || repeats > 1; }
  FD_HD int operator[](int row) const { return list ? list[row] : repeats.Quotient(row); }
};

}  // namespace fd
