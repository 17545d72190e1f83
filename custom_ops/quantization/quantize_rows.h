// Quantisation of contiguous rows to fp8, for other ops.
#pragma once

#include "runtime/device.h"

namespace fd {

// As `dynamic_per_token_scaled_fp8_quant`.
void QuantizeTokens(const Device& device, const Rows<const AnyFloat>& x, Float8* codes, float* scales);
// As `per_token_quant`. A row's scales are neighbours.
void QuantizeRunsOfTokens(const Device& device, const Rows<const AnyFloat>& x, int run, Float8* codes,
                          float* scales);

}  // namespace fd
