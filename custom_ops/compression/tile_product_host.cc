// A float32 GEMM tile on the CPU.
#include "compression/tile_product.h"

namespace fd {
namespace {

using Row = TileRow<kTileColumns>;

template <int kRows>
FD_HD void ComputeInPasses(const TileProduct& product, Row* sums) {
  for (int row = 0; row < kTileRows; row += kRows) product.ComputeRows<kRows>(row, sums);
}

// A pass takes as many rows as fit the instruction set's registers. The loader picks the version.
#if defined(__x86_64__) && !defined(__clang__)
__attribute__((target("avx512f"))) void ComputeTile(const TileProduct& product, Row* sums) {
  ComputeInPasses<8>(product, sums);
}
__attribute__((target("avx2,fma"))) void ComputeTile(const TileProduct& product, Row* sums) {
  ComputeInPasses<2>(product, sums);
}
__attribute__((target("default")))
#endif
void ComputeTile(const TileProduct& product, Row* sums) {
  ComputeInPasses<1>(product, sums);
}

}  // namespace

void TileProduct::ComputeOnHost(Row* sums) const { ComputeTile(*this, sums); }

}  // namespace fd
