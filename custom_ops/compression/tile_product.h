// The float32 GEMM tile behind moments and quadratic forms, where tensor cores do not apply: on the CPU, and
// on a GPU for float32 vectors or unusual head sizes.
#pragma once

#include "primitives/pieces.h"

namespace fd {

// A team computes one tile, and its members divide the columns: four lanes on a GPU, one thread on the CPU.
constexpr int kTileRows = 8, kTileColumns = 32, kTileLanes = 4;

template <int kColumns>
using TileRow = Piece<float, kColumns>;

// sums[row][column] is the sum of left[k * left_step + row] * right[k * right_step + column] for k < depth.
// Both operands are padded to whole tiles, and aligned to 16 bytes.
struct TileProduct {
  const float *left, *right;
  int64_t left_step, right_step, depth;

  template <int kRows, int kColumns>
  FD_HD void ComputeRows(int first_row, TileRow<kColumns>* sums) const {
    TileRow<kColumns> accumulators[kRows] = {};
    for (int64_t k = 0; k < depth; ++k) {
      const auto factors = LoadPiece<kRows>(left + k * left_step + first_row);
      const auto terms = LoadPiece<kColumns>(right + k * right_step);
      FD_UNROLL
      for (int row = 0; row < kRows; ++row) AddScaledTo(accumulators[row], terms, factors.at[row]);
    }
    FD_UNROLL
    for (int row = 0; row < kRows; ++row) sums[first_row + row] = accumulators[row];
  }

  void ComputeOnHost(TileRow<kTileColumns>* sums) const;

  template <int kColumns>
  FD_HD void Compute(TileRow<kColumns> (&sums)[kTileRows]) const {
#ifndef __CUDA_ARCH__
    if constexpr (kColumns == kTileColumns) return ComputeOnHost(sums);
#endif
    ComputeRows<kTileRows>(0, sums);
  }
};

}  // namespace fd
