// The grouped product on the CPU. A task has a tile and a pair of panels, whose sums stay in the L1 cache.
#pragma GCC optimize("no-trapping-math")

#include <algorithm>

#include "experts/grouped_product.h"
#include "runtime/host.h"

namespace fd {
namespace {

constexpr int kColumns = 2 * kPanelColumns;
using Sums = float[kSmallTileRows][kColumns];

template <typename T>
FD_HD void WidenAs(Span<const T> from, float* __restrict to) {
  for (int64_t i = 0; i < from.size; ++i) to[i] = ToFloat(from[i]);
}

// Up to `count` numbers of a row, from `first` on.
template <typename Element>
FD_HD void Widen(const Rows<const Element>& rows, int64_t row, int64_t first, int count, float* to) {
  if (rows.dtype == DType::kBFloat16)
    return WidenAs(rows.template As<const BFloat16>()[row].Part(first, count), to);
  if (rows.dtype == DType::kFloat16)
    return WidenAs(rows.template As<const Half>()[row].Part(first, count), to);
  WidenAs(rows.template As<const float>()[row].Part(first, count), to);
}

// A sum's order depends on neither the weight's dtype nor the batch.
FD_VECTORIZED void Multiply(const GroupedProduct& job, const RowTile& tile, int pair, Sums& sums) {
  const int64_t depth = job.weights.rows;
  for (int64_t first = 0; first < depth; first += kCpuDepth) {
    alignas(64) float weights[kCpuDepth][kColumns] = {};
    for (int i = 0; i < Min(depth - first, kCpuDepth); ++i) {
      for (int panel = 0; panel < 2; ++panel) {
        Widen(job.weights.Flat(), tile.expert * depth + first + i, job.FirstColumnOf(pair, panel),
              kPanelColumns, weights[i] + panel * kPanelColumns);
      }
    }
    for (int row = 0; row < tile.rows; ++row) {
      float x[kCpuDepth] = {};
      Widen(job.x, job.sources[tile.first_row + row], first, kCpuDepth, x);
      for (int column = 0; column < kColumns; ++column) {
        float sum = 0;
#pragma GCC unroll 8
        for (int i = 0; i < kCpuDepth; ++i) sum += x[i] * weights[i][column];
        sums[row][column] += sum;
      }
    }
  }
}

template <typename T, Gate kGate>
void Store(const GroupedProduct& job, const RowTile& tile, int pair, const Sums& sums) {
  for (int row = 0; row < tile.rows; ++row) {
    const Span<T> results = job.out.As<T>()[tile.first_row + row].Part(pair * job.results_of_pair());
    const auto put = [&](int column, auto... values) { (results.Set(column++, FromFloat<T>(values)), ...); };
    for (int at = 0; at < kPanelColumns; at += 2)
      job.Finish<T, kGate>(tile.expert, pair, at, sums[row] + at, sums[row] + kPanelColumns + at, put);
  }
}

}  // namespace

void MultiplyOnHost(const GroupedProduct& job) {
  int64_t count = 0;
  while (count < job.tiles.list.size && job.tiles[count].rows > 0) ++count;
  ParallelFor(count * job.panel_pairs(), 8 * kColumns * job.weights.rows, [&](int64_t task) {
    const RowTile tile = job.tiles[task / job.panel_pairs()];
    const int pair = task % job.panel_pairs();
    alignas(64) Sums sums;
    std::fill_n(sums[0], tile.rows * kColumns, 0);
    Multiply(job, tile, pair, sums);
    DispatchFloat(job.out.dtype, [&](auto zero) {
      job.WithGate([&](auto gate) { Store<decltype(zero), gate()>(job, tile, pair, sums); });
    });
  });
}

}  // namespace fd
