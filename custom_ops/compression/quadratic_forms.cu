// The ops `quadratic_forms` and `projected_squares`, and their path without tensor cores.
#include "compression/quadratic_forms.h"

#include "compression/tuning.h"
#include "compression/widened.h"
#include "runtime/declaration.h"

namespace fd {
namespace {

struct TiledForms : FormsJob {
  Widened<kTileColumns> widened;
  float* panels;  // The matrices, as [form][tile of rows][channel][row of the tile].

  FD_HD int64_t size() const { return vectors.sizes[2]; }
  FD_HD int64_t row_tiles() const { return CeilDiv(matrix_rows(), kProductRows); }
};

// An item is one column of a panel. A form is folded into its lower triangle, which halves the work.
struct PackPanels : TiledForms {
  FD_HD void operator()(int64_t item) const {
    const int64_t column = item % size(), panel = item / size(), top = panel % row_tiles() * kProductRows;
    const float* const matrix = matrices.data + panel / row_tiles() * matrix_rows() * size();
    const bool is_folded = offsets.given && column < top;
    for (int64_t row = top; row < top + kProductRows; ++row) {
      float entry = 0;
      if (row < matrix_rows())
        entry = matrix[row * size() + column] + (is_folded ? matrix[column * size() + row] : 0);
      panels[item * kProductRows + row - top] = entry;
    }
  }
};

// An item is one matrix and a run of tokens. The group's matrices follow each other, and find the run cached.
struct EvaluateTiles : TiledForms {
  static constexpr int kResidentThreads = kTileResidentThreads;

  template <typename Team>
  FD_HD void operator()(const Team& team, int64_t item) const {
    constexpr int kColumns = kTileColumns / Team::kSize;
    const int64_t run = item / group() % widened.runs, head = item / group() / widened.runs;
    const int64_t form = head * group() + item % group();
    const float* const channels = widened.RunAt(head, run) + team.rank() * kColumns;
    TileRow<kColumns> total = {};
    for (int64_t tile = 0; tile < row_tiles(); ++tile) {
      const int64_t top = tile * kProductRows,
                    depth = offsets.given ? Min(top + kProductRows, size()) : size();
      const float* const panel = panels + (form * row_tiles() + tile) * size() * kProductRows;
      TileRow<kColumns> products[kProductRows];
      TileProduct{panel, channels, kProductRows, kTileColumns, depth}.Compute(products);
      FD_UNROLL
      for (int i = 0; i < kProductRows; ++i) {
        if (top + i >= matrix_rows()) continue;
        const float offset = offsets.given ? offsets.data[form * size() + top + i] : 0;
        const auto factors =
            offsets.given ? LoadPiece<kColumns>(channels + (top + i) * kTileColumns) : products[i];
        FD_UNROLL
        for (int j = 0; j < kColumns; ++j) total.at[j] += (products[i].at[j] + offset) * factors.at[j];
      }
    }
    const int64_t first = run * kTileColumns + team.rank() * kColumns;
    FD_UNROLL
    for (int j = 0; j < kColumns; ++j) {
      if (first + j < tokens()) results.data[form * tokens() + first + j] = total.at[j];
    }
  }
};

struct Forms : FormsJob {
  void Run(const Device& device) const {
    CheckVectors("vectors", vectors);
    CheckAxis("matrices", "rows", matrix_rows(), 1, kMaxChannels);
    CheckScoreCount("vectors", forms(), tokens());
    if (forms() * tokens() == 0) return;
#ifdef __CUDACC__
    if (device.is_gpu() && SuitsTensorCores(vectors))
      return FormsOnTensorCores(device, {Aligned(device, vectors), matrices, offsets, results});
#endif
    TiledForms job{*this, Widened<kTileColumns>::From(device, vectors)};
    const int64_t columns = forms() * job.row_tiles() * job.size();
    job.panels = device.Scratch<float>(columns * kProductRows).data;
    ForEach(device, columns, PackPanels{job});
    ForEachInTeams<kTileLanes>(device, forms() * job.widened.runs, 8 * matrix_rows() * job.size(),
                               EvaluateTiles{job});
  }
};

PD_BUILD_STATIC_OP(quadratic_forms, Forms)
    .Internal()
    .Doc("Compute x (M x + b) for each of a head's vectors x, and each of its G matrices M and offsets b.")
    .Arg("vectors", &Forms::vectors, "[H, T, D]")
    .Arg("matrices", &Forms::matrices, "[H, G, D, D]")
    .Arg("offsets", &Forms::offsets, "[H, G, D]")
    .Result("forms", &Forms::results, "[H, G, T]");

PD_BUILD_STATIC_OP(projected_squares, Forms)
    .Internal()
    .Doc("Compute the squared norm of M x for each of a head's vectors x, and each of its G matrices M.")
    .Arg("vectors", &Forms::vectors, "[H, T, D]")
    .Arg("matrices", &Forms::matrices, "[H, G, K, D]")
    .Result("squares", &Forms::results, "[H, G, T]");

}  // namespace
}  // namespace fd
