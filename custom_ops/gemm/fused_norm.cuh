// `rms_norm` inside a main loop, for bfloat16 rows.
//
// The norm's weight multiplies the GEMM's weights on their way to the tensor cores. Meanwhile the threads add
// up the squares of x, and the root mean square divides the sums at the end.
#pragma once

#include "gemm/stage.cuh"
#include "primitives/mma.cuh"

namespace fd {

// Eight threads share a row, and each has one piece of it in every block.
template <int kM, int kThreads>
class RowSquares {
 public:
  FD_DEVICE RowSquares(const GemmJob&, const TileWork&) {}

  // Adds one block of the first kRows rows. The swizzle moves a piece only within its row.
  template <int kRows>
  FD_DEVICE void Add(const char* x) {
    FD_UNROLL
    for (int pass = 0; pass < CeilDiv(kRows, kPassRows); ++pass) {
      if (kRows % kPassRows != 0 && RowOf(pass) >= kRows) break;
      const uint4 piece = reinterpret_cast<const uint4*>(x)[pass * kThreads + threadIdx.x];
      FD_UNROLL
      for (const uint32_t pair : {piece.x, piece.y, piece.z, piece.w}) {
        const float low = BitCast<float>(pair << 16), high = BitCast<float>(pair & 0xffff0000);
        sums_[pass] = fmaf(low, low, fmaf(high, high, sums_[pass]));
      }
    }
  }

  FD_DEVICE void Store(float* of_rows) const {
    FD_UNROLL
    for (int pass = 0; pass < kPasses; ++pass) {
      float sum = sums_[pass];
      FD_UNROLL
      for (int step = 1; step < kLinePieces; step *= 2) sum += __shfl_xor_sync(kAllLanes, sum, step);
      if (threadIdx.x % kLinePieces == 0 && RowOf(pass) < kM) of_rows[RowOf(pass)] = sum;
    }
  }

 private:
  static constexpr int kPassRows = kThreads / kLinePieces, kPasses = CeilDiv(kM, kPassRows);
  static FD_DEVICE int RowOf(int pass) { return pass * kPassRows + threadIdx.x / kLinePieces; }
  float sums_[kPasses] = {};
};

// Multiplies one block of each fragment by the norm's weight.
template <int kFragments, int kSlices>
FD_DEVICE void ApplyGains(const char* gains, uint32_t (&weights)[kFragments][kSlices][4]) {
  FD_UNROLL
  for (int slice = 0; slice < kSlices; slice += 2) {
    // All eight rows of each matrix are the same piece.
    uint32_t pairs[4];
    LoadMatrices<false>(gains + 16 * (2 * slice + threadIdx.x % kWarp / 8), pairs);
    FD_UNROLL
    for (int i = 0; i < 8 * kFragments; ++i) {
      uint32_t& operand = weights[i / 8][slice + i / 4 % 2][i % 4];
      operand = MultiplyPairs<BFloat16>(operand, pairs[i % 8 / 2]);
    }
  }
}

FD_HD float NormFactor(const GemmJob& job, float squares) {
  return rsqrtf(squares * (1.0f / job.weight.k) + job.epsilon);
}

}  // namespace fd
