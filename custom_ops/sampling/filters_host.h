// Vectorised passes over a row of probabilities, on the CPU.
#pragma once

#include "runtime/views.h"

namespace fd {

// NaN is ignored. An empty row gives -inf.
float LargestIn(Span<const float> row);

double SumFrom(Span<const float> row, float lowest);

// Writes each entry from `lowest` up, over `divisor`, and 0 for the others.
void KeepFrom(Span<const float> row, float lowest, float divisor, float* to);

}  // namespace fd
