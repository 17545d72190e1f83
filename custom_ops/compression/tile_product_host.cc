// A float32 GEMM tile on the CPU.
#include "compression/tile_product.h"

#include "primitives/exponential.h"

namespace fd {
namespace {

using Row = TileRow<kTileColumns>;

template <int kLanes, int kRows>
FD_HD void ComputeInPasses(const TileProduct& product, Row* sums) {
  using Floats = typename Lanes<kLanes>::Floats;
  constexpr int kVectors = kTileColumns / kLanes;
  for (int top = 0; top < kProductRows; top += kRows) {
    Floats accumulators[kRows][kVectors] = {};
    for (int64_t k = 0; k < product.depth; ++k) {
      const float* const factors = product.left + k * product.left_step + top;
#pragma GCC unroll 8
      for (int vector = 0; vector < kVectors; ++vector) {
        Floats terms;
        memcpy(&terms, product.right + k * product.right_step + vector * kLanes, sizeof(terms));
#pragma GCC unroll 8
        for (int row = 0; row < kRows; ++row) accumulators[row][vector] += factors[row] * terms;
      }
    }
    memcpy(sums + top, accumulators, sizeof(accumulators));
  }
}

// A pass takes as many rows as fit the instruction set's registers. The loader picks the version.
#if defined(__x86_64__) && !defined(__clang__)
__attribute__((target("avx512f"))) void ComputeTile(const TileProduct& product, Row* sums) {
  ComputeInPasses<16, 8>(product, sums);
}
__attribute__((target("avx2,fma"))) void ComputeTile(const TileProduct& product, Row* sums) {
  ComputeInPasses<8, 2>(product, sums);
}
__attribute__((target("default")))
#endif
void ComputeTile(const TileProduct& product, Row* sums) {
  ComputeInPasses<4, 1>(product, sums);
}

}  // namespace

void TileProduct::ComputeOnHost(Row* sums) const { ComputeTile(*this, sums); }

}  // namespace fd
