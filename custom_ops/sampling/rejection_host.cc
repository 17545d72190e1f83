#include <cmath>
#include <vector>

#include "primitives/top_k_host.h"
#include "runtime/host.h"
#include "sampling/rejection.h"
#include "sampling/tuning.h"

namespace fd {
namespace {

FD_VECTORIZED Mass MassAbove(Span<const float> row, float bound, float* tile_sums) {
  double total = 0;
  int32_t count = 0;
  for (int64_t begin = 0; begin < row.size; begin += kRejectionTileSize) {
    const int64_t end = Min(begin + kRejectionTileSize, row.size);
    float sum = 0;
#pragma omp simd reduction(+ : sum, count)
    for (int64_t i = begin; i < end; ++i) {
      // A mask in place of a branch, which the compiler would not vectorise.
      const int32_t above = row[i] > bound;
      sum += BitCast<float>(BitCast<int32_t>(row[i]) & -above);
      count += above;
    }
    total += * tile_sums++ = sum;
  }
  return {static_cast<float>(total), count};
}

// Picks among the weights above `bound`, of which there is at least one, in proportion to their size.
int64_t Choose(Span<const float> weights, float bound, float uniform) {
  double total = 0, sum = 0;
  for (int64_t i = 0; i < weights.size; ++i) total += weights[i] > bound ? weights[i] : 0;
  int64_t chosen = 0;
  for (int64_t i = 0; i < weights.size && sum <= uniform * total; ++i) {
    if (weights[i] > bound) sum += weights[chosen = i];
  }
  return chosen;
}

int64_t LargestPositive(Span<const float> row) {
  const std::vector<Key> best = LargestKeys(row, 1);
  return !best.empty() && OrderIn(best[0]) > kZeroOrder ? PositionIn(best[0]) : 0;
}

}  // namespace

int64_t DrawOnHost(Span<const float> row, Filter filter, const RandomSource& random, int64_t row_number) {
  if (filter.IsGreedy()) return LargestPositive(row);
  std::vector<float> tiles(CeilDiv(row.size, kRejectionTileSize));
  const Span<const float> tile_sums{tiles.data(), static_cast<int64_t>(tiles.size())};
  const Mass whole = MassAbove(row, 0, tiles.data());
  if (whole.count == 0 || std::isinf(whole.sum)) return LargestPositive(row);

  float bound = 0;
  for (uint32_t draw = 0;; draw += 2) {
    const int64_t begin = kRejectionTileSize * Choose(tile_sums, 0, random.Uniform(row_number, draw));
    const int64_t token =
        begin + Choose(row.Part(begin, kRejectionTileSize), bound, random.Uniform(row_number, draw + 1));
    bound = row[token];
    if (filter.Admits(MassAbove(row, bound, tiles.data()))) return token;
  }
}

}  // namespace fd
