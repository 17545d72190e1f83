// The float32 GEMM tile behind moments and quadratic forms, where tensor cores do not apply: on the CPU, and
// on a GPU for float32 vectors or unusual head sizes.
#pragma once

#include "primitives/pieces.h"

namespace fd {

// A team computes one tile, and its members divide the columns: four lanes on a GPU, one thread on the CPU.
constexpr int kProductRows = 8, kTileColumns = 32, kTileLanes = 4, kLaneColumns = kTileColumns / kTileLanes;

template <int kColumns>
using TileRow = Piece<float, kColumns>;

// sums[row][column] is the sum of left[k * left_step + row] * right[k * right_step + column] for k < depth.
// Both operands are padded to whole tiles, and aligned to 16 bytes.
struct TileProduct {
  const float *left, *right;
  int64_t left_step, right_step, depth;

  // The CPU's one thread takes all the columns.
  FD_HD void Compute([[maybe_unused]] TileRow<kTileColumns> (&sums)[kProductRows]) const {
#ifndef __CUDA_ARCH__
    ComputeOnHost(sums);
#endif
  }
  void ComputeOnHost(TileRow<kTileColumns>* sums) const;

  FD_HD void Compute(TileRow<kLaneColumns> (&sums)[kProductRows]) const {
    FD_UNROLL
    for (int row = 0; row < kProductRows; ++row) sums[row] = {};
    for (int64_t k = 0; k < depth; ++k) {
      const auto factors = LoadPiece<kProductRows>(left + k * left_step);
      const auto terms = LoadPiece<kLaneColumns>(right + k * right_step);
      FD_UNROLL
      for (int row = 0; row < kProductRows; ++row) AddScaledTo(sums[row], terms, factors.at[row]);
    }
  }
};

}  // namespace fd
