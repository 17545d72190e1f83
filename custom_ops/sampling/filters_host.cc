#include "sampling/filters_host.h"

#include <cmath>

#include "primitives/top_k_host.h"
#include "runtime/host.h"

namespace fd {
namespace {

// A mask in place of a branch, which the compiler would not vectorise.
FD_HD float ZeroUnless(bool keep, float value) {
  return BitCast<float>(BitCast<int32_t>(value) & -int32_t{keep});
}

}  // namespace

float LargestIn(Span<const float> row) {
  const std::vector<Key> best = LargestKeys(row, 1);
  return best.empty() || OrderIn(best[0]) == kNanOrder ? -INFINITY : ValueIn(best[0]);
}

FD_VECTORIZED double SumFrom(Span<const float> row, float lowest) {
  double sum = 0;
#pragma omp simd reduction(+ : sum)
  for (int64_t i = 0; i < row.size; ++i) sum += ZeroUnless(row[i] >= lowest, row[i]);
  return sum;
}

FD_VECTORIZED void KeepFrom(Span<const float> row, float lowest, float divisor, float* to) {
  for (int64_t i = 0; i < row.size; ++i) to[i] = ZeroUnless(row[i] >= lowest, row[i] / divisor);
}

}  // namespace fd
