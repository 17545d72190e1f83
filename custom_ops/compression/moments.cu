// The op `moments`, and its path without tensor cores.
#include "compression/moments.h"

#include "compression/tuning.h"
#include "compression/widened.h"
#include "runtime/declaration.h"

namespace fd {
namespace {

// An item is one tile of one part's matrix. Tiles above the diagonal are mirrored from those below it.
struct SumTiles : MomentsJob {
  static constexpr int kResidentThreads = kTileResidentThreads;
  Widened<1> widened;

  FD_HD int64_t column_tiles() const { return widened.channels / kTileColumns; }
  FD_HD int64_t tiles() const { return CeilDiv(vectors.sizes[2], kProductRows) * column_tiles(); }
  FD_HD int64_t part_tokens() const { return CeilDiv(vectors.sizes[1], parts()); }

  template <typename Team>
  FD_HD void operator()(const Team& team, int64_t item) const {
    constexpr int kColumns = kTileColumns / Team::kSize;
    const int size = vectors.sizes[2], tile = item % tiles();
    const int top = tile / column_tiles() * kProductRows, tile_left = tile % column_tiles() * kTileColumns;
    if (tile_left > top) return;
    const int left = tile_left + team.rank() * kColumns;
    const int64_t matrix = item / tiles(), head = matrix % vectors.sizes[0];
    const int64_t first = Min(matrix / vectors.sizes[0] * part_tokens(), vectors.sizes[1]);
    const int64_t count = Min(part_tokens(), vectors.sizes[1] - first), step = widened.channels;
    const float* const tokens = widened.RunAt(head, first);

    TileRow<kColumns> sums[kProductRows];
    TileProduct{tokens + top, tokens + left, step, step, count}.Compute(sums);
    float* const entries = squares.data + matrix * size * size;
    const bool is_below_diagonal = tile_left + kTileColumns <= top;
    FD_UNROLL
    for (int i = 0; i < kProductRows; ++i) {
      FD_UNROLL
      for (int j = 0; j < kColumns; ++j) {
        if (top + i >= size || left + j >= size) continue;
        entries[(top + i) * size + left + j] = sums[i].at[j];
        if (is_below_diagonal) entries[(left + j) * size + top + i] = sums[i].at[j];
      }
    }

    if (top != tile_left) return;
    TileRow<kColumns> total = {};
    for (int64_t token = 0; token < count; ++token)
      AddScaledTo(total, LoadPiece<kColumns>(tokens + token * step + left), 1);
    FD_UNROLL
    for (int j = 0; j < kColumns; ++j) {
      if (left + j >= size) continue;
      const float centre = widened.centres ? widened.centres[head * size + left + j] : 0;
      totals.data[matrix * size + left + j] = total.at[j] + count * centre;
    }
  }
};

struct Moments : MomentsJob {
  Array<const float> centres;

  bool UsesTensorCores(const Device& device) const {
    return device.is_gpu() && !centres.given && SuitsTensorCores(vectors);
  }

  // Checks the arguments before the results are allocated.
  int64_t CheckedParts(const Device& device) const {
    const int64_t heads = vectors.sizes[0], tokens = vectors.sizes[1], size = vectors.sizes[2];
    CheckVectors("vectors", vectors);
    CheckMatrices("vectors", heads, size);
    if (UsesTensorCores(device)) return Clamp(kMomentBlocks / Max(heads, 1), 1, tokens / kLeastMomentTokens);
    // The parts' matrices must not outgrow the vectors.
    return Max(CeilDiv(tokens, Max(kMomentTileTokens, 4 * size)), 1);
  }

  void Run(const Device& device) const {
    if (vectors.sizes[0] == 0) return;
#ifdef __CUDACC__
    if (UsesTensorCores(device))
      return MomentsOnTensorCores(device, {Aligned(device, vectors), squares, totals});
#endif
    const SumTiles body{*this, Widened<1>::From(device, vectors, centres.data)};
    ForEachInTeams<kTileLanes>(device, parts() * vectors.sizes[0] * body.tiles(), 64 * body.part_tokens(),
                               body);
  }
};

PD_BUILD_STATIC_OP(moments, Moments)
    .Internal()
    .Doc(R"(Sum each head's vectors x, and their outer products x x^T.

The op divides the tokens into P parts, and the caller adds the parts' sums.)")
    .Arg("vectors", &Moments::vectors, "[H, T, D]")
    .Arg("centres", &Moments::centres, "[H, D]",
         "The outer products are then those of x - centre, which keeps a covariance exact beside a large "
         "mean.")
    .StartsKeywords()
    .OrNone()
    .Size("P", &Moments::CheckedParts)
    .Result("squares", &Moments::squares, "[P, H, D, D]", "The sums of the outer products.")
    .Result("totals", &Moments::totals, "[P, H, D]", "The sums of x.");

}  // namespace
}  // namespace fd
