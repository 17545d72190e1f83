// From each token's choices to the sum of its experts' results.
#pragma once

#include "experts/expert_mlp.h"
#include "experts/placement.h"
#include "experts/tuning.h"

namespace fd {

struct Mixture {
  ExpertMlp routed;
  std::optional<ExpertMlp> shared;  // Every token has it.
  Rows<const AnyFloat> x, residual;
  Rows<int32_t> ids;
  Rows<float> weights;
  bool normalizes;
  Rows<AnyFloat> out;

  // The caller fills `ids` and `weights`.
  void AllocateChoices(const Device& device, int64_t top_k) {
    int32_t* const numbers = device.Scratch<int32_t>(4 * x.count * top_k).data;
    ids = {numbers, x.count, top_k, top_k};
    weights = {reinterpret_cast<float*>(numbers + rows()), x.count, top_k, top_k};
  }

  void Run(const Device& device) const {
    const int experts = routed.gate_up.experts, tile_rows = TileRowsFor(device, routed.gate_up, rows());
    const bool gathers = GemmGathers(device, tile_rows);
    const bool sorts = !gathers || (x.count > 1 && rows() * kLeastExpertsForUnsorted > experts);
    Placement placement{};
    RowSources sources;
    if (sorts) {
      placement = {{ids.data + 2 * rows(), ids.width, x.count, x.count}, ids.data + 3 * rows()};
      placement.tiles = RowTiles::InScratch(device, RowTiles::MostFor(rows(), experts, tile_rows), tile_rows);
      placement.Sort(device, ids.data, experts);
      sources.list = placement.token_of_row;
    } else {
      placement.tiles = {{nullptr, rows()}, tile_rows, ids.data};
      sources.repeats = Divisor(ids.width);
    }

    const Rows<AnyFloat> results = ScratchRows(device, rows(), x.width, x.dtype);
    // TMA cannot gather. The second GEMM's results replace the copies.
    if (!gathers) GatherRows(device, x, placement.token_of_row, results.data, rows());
    const auto jobs = gathers
                          ? routed.Jobs(device, x, sources, placement.tiles, results)
                          : routed.Jobs(device, results.As<const AnyFloat>(), {}, placement.tiles, results);
    Rows<const AnyFloat> addend = residual;
    if (shared) {
      addend = RunBesideShared(device, jobs, sorts);
    } else {
      for (const GemmJob& job : jobs) Gemm(device, job);
    }
    Reduction{results.As<const AnyFloat>(),
              weights.As<const float>(),
              placement.row_of_choice.As<const int32_t>(),
              ids.As<const int32_t>(),
              {},
              normalizes,
              1,
              out,
              addend,
              true}
        .Run(device);
  }

 private:
  int64_t rows() const { return ids.count * ids.width; }

  // The two MLPs take turns. No GEMM then needs the one before it, so each starts while that one drains.
  // Returns the shared MLP's results, with the residual.
  Rows<const AnyFloat> RunBesideShared(const Device& device, const std::array<GemmJob, 2>& of_routed,
                                       bool follows_sort) const {
    const Rows<AnyFloat> results = ScratchRows(device, x.count, x.width, x.dtype);
    auto of_shared = shared->Jobs(device, x, {}, {}, results);
    of_shared[1].residual = residual;
    // An empty GEMM launches nothing.
    const bool all_launch = routed.gate_up.n > 0 && shared->gate_up.n > 0;
    bool follows_other = follows_sort;
    for (GemmJob job : {of_shared[0], of_routed[0], of_shared[1], of_routed[1]}) {
      job.overlaps_previous = all_launch && follows_other;
      job.is_overlapped = all_launch && !follows_other;
      Gemm(device, job);
      follows_other = true;
    }
    return {results.data, results.count, results.width, results.stride, results.dtype, true};
  }
};

}  // namespace fd
