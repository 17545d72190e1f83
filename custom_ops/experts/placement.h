// Where each of the tokens' choices goes among the rows that are sorted by expert.
#pragma once

#include "gemm/row_tiles.h"
#include "primitives/divisor.h"
#include "routing/sort_by_expert.h"

namespace fd {

struct Placement {
  Rows<int32_t> row_of_choice;  // [K, T]
  int32_t* token_of_row;
  // Each of these may be empty.
  Span<int32_t> expert_of_row;
  Span<int64_t> ends;
  RowTiles tiles{{}, 1};
  Divisor top_k;

  // `ids` is [T, K].
  void Sort(const Device& device, const int32_t* ids, int experts) {
    top_k = Divisor(row_of_choice.count);
    SortByExpert(device, Span<const int32_t>{ids, top_k * row_of_choice.width}, experts, tiles.tile_rows,
                 *this);
  }

  FD_HD void Place(int choice, const ExpertRun& run, int rank) const {
    const int row = run.first_row + rank, token = top_k.Quotient(choice);
    row_of_choice[top_k.Remainder(choice)][token] = row;
    token_of_row[row] = token;
    expert_of_row.Set(row, run.expert);
  }

  template <typename Team>
  FD_HD void Close(const Team& team, const ExpertRun& run) const {
    if (team.rank() == 0) ends.Set(run.expert, run.first_row + run.rows);
    if (tiles.list.size == 0) return;
    tiles.Add(team, run.first_block, run.expert, run.first_row, run.rows);
    if (run.is_last) tiles.EndAt(team, run.first_block + run.blocks);
  }
};

// Copies each sorted row from its token.
void GatherRows(const Device& device, const Rows<const AnyFloat>& tokens, const int32_t* token_of_row,
                void* to, int64_t rows);

// The way back: each token's weighted sum of its rows.
struct Reduction {
  Rows<const AnyFloat> rows;
  Rows<const float> weights;
  Rows<const int32_t> row_of_choice, ids;  // Without the first, the rows are in the order of the choices.
  Rows<const AnyFloat> bias;
  bool normalizes;
  float factor;
  Rows<AnyFloat> out;
  Rows<const AnyFloat> residual;
  // The previous kernel is a GEMM, which writes only `rows`.
  bool follows_gemm;

  void Run(const Device& device) const;
};

}  // namespace fd
