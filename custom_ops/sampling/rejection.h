// Drawing a token from a row of probabilities under top-p and top-k, without sorting.
//
// A proposal is drawn from the entries above a bound and accepted if the filter admits it. Otherwise its
// value becomes the bound, since nothing at or below it is admitted either. Each accepted token is thus
// an exact draw from the admitted ones, and the bound rises in every round, so the loop ends.
#pragma once

#include "primitives/random.h"

namespace fd {

// The entries above some value.
struct Mass {
  float sum;
  int32_t count;
  FD_HD Mass operator+(const Mass& other) const { return {sum + other.sum, count + other.count}; }
};

struct Filter {
  float top_p;
  int32_t top_k;  // INT32_MAX if it is off.

  FD_HD bool Admits(Mass larger) const { return larger.sum < top_p && larger.count < top_k; }
  // No token is admitted, or top_p is NaN.
  FD_HD bool IsGreedy() const { return !(top_p > 0); }
};

// Entries that are not positive have no mass. A greedy filter or an infinite total gives the first of the
// largest entries, and a row without mass gives 0.
int64_t DrawOnHost(Span<const float> row, Filter filter, const RandomSource& random, int64_t row_number);

}  // namespace fd
