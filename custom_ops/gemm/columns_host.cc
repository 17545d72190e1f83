// The GEMM on the CPU, for unquantised weights [K, N]. A task has a tile and two panels of outputs, whose
// sums stay in the L1 cache.
#pragma GCC optimize("no-trapping-math")

#include <algorithm>

#include "gemm/epilogue.h"
#include "gemm/tuning.h"
#include "runtime/host.h"

namespace fd {
namespace {

constexpr int kPanel = Columns16::kPanelOutputs, kSlots = 2 * kPanel;
using Sums = float[kCpuColumnsRows][kSlots];

template <typename T>
FD_HD void WidenAs(Span<const T> from, float* __restrict to) {
  for (int64_t i = 0; i < from.size; ++i) to[i] = ToFloat(from[i]);
}

// Widens up to `count` numbers of a row, from `first` on.
FD_HD void Widen(const Rows<const AnyFloat>& rows, int64_t row, int64_t first, int count, float* to) {
  if (rows.dtype == DType::kBFloat16) return WidenAs(rows.As<const BFloat16>()[row].Part(first, count), to);
  if (rows.dtype == DType::kFloat16) return WidenAs(rows.As<const Half>()[row].Part(first, count), to);
  WidenAs(rows.As<const float>()[row].Part(first, count), to);
}

// A sum's order depends on neither the weight's dtype nor the batch.
FD_VECTORIZED void Multiply(const GemmJob& job, const RowTile& tile, int first_pair, Sums& sums) {
  const int64_t k = job.weight.k, n = job.weight.n, size = SizeOf(job.weight.dtype);
  const Rows<const AnyFloat> matrix{reinterpret_cast<const AnyFloat*>(job.weight.data),
                                    job.weight.experts * k, n, n, job.weight.dtype};
  const int panels[] = {job.OutputOf(first_pair, 0),
                        job.gate == Gate::kSwiglu ? job.OutputOf(first_pair, 1) : 2 * first_pair + kPanel};
  for (int64_t first = 0; first < k; first += kCpuColumnsK) {
    alignas(64) float weights[kCpuColumnsK][kSlots] = {};
    for (int i = 0; i < Min(k - first, kCpuColumnsK); ++i) {
      const int64_t line = tile.expert * k + first + i;
      for (int panel = 0; panel < 2; ++panel) {
        Widen(matrix, line, panels[panel], kPanel, weights[i] + panel * kPanel);
        const char* const ahead =
            job.weight.data + ((line + kCpuColumnsPrefetchK) * n + panels[panel]) * size;
        for (int byte = 0; byte < kPanel * size; byte += 64) __builtin_prefetch(ahead + byte);
      }
    }
    for (int row = 0; row < tile.rows; ++row) {
      float x[kCpuColumnsK] = {};
      Widen(job.x, job.sources[tile.first_row + row], first, kCpuColumnsK, x);
      for (int slot = 0; slot < kSlots; ++slot) {
        float sum = 0;
#pragma GCC unroll 8
        for (int i = 0; i < kCpuColumnsK; ++i) sum += x[i] * weights[i][slot];
        sums[row][slot] += sum;
      }
    }
  }
}

template <typename T>
void Store(const GemmJob& job, const RowTile& tile, int first_pair, const Sums& sums) {
  const bool is_in_halves = job.gate == Gate::kSwiglu;
  for (int pair = 0; pair < Min(job.pairs() - first_pair, kPanel); ++pair) {
    const Epilogue<T, Columns16> epilogue(job, tile.expert, first_pair + pair);
    const int slot = is_in_halves ? pair : 2 * pair, partner = slot + (is_in_halves ? kPanel : 1);
    for (int row = 0; row < tile.rows; ++row)
      epilogue.Finish(job, tile.first_row + row, {sums[row][slot], sums[row][partner]});
  }
}

}  // namespace

void ColumnsGemmOnHost(const GemmJob& job) {
  int64_t count = 0;
  while (count < job.RowTileCount(kCpuColumnsRows) && job.RowTileAt(count, kCpuColumnsRows).rows > 0) ++count;
  const int64_t across = CeilDiv(job.pairs(), kPanel);
  ParallelFor(count * across, int64_t{8} * kSlots * job.weight.k, [&](int64_t task) {
    const RowTile tile = job.RowTileAt(task / across, kCpuColumnsRows);
    const int first_pair = task % across * kPanel;
    alignas(64) Sums sums;
    std::fill_n(sums[0], tile.rows * kSlots, 0);
    Multiply(job, tile, first_pair, sums);
    DispatchFloat(job.out.dtype, [&](auto zero) { Store<decltype(zero)>(job, tile, first_pair, sums); });
  });
}

}  // namespace fd
