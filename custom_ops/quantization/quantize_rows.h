// Quantisation of contiguous rows to fp8, for other ops.
#pragma once

#include "runtime/device.h"

namespace fd {

// As `dynamic_per_token_scaled_fp8_quant`. With a norm's weight, `rms_norm` comes first.
void QuantizeTokens(const Device& device, const Rows<const AnyFloat>& x, Float8* codes, float* scales,
                    Span<const AnyFloat> norm_weight, float epsilon);
// Whether it can take this norm. It must hold a whole row for that.
bool QuantizesWithNorm(const Device& device, const Rows<const AnyFloat>& x, Span<const AnyFloat> norm_weight);
// As `per_token_quant`. A row's scales are neighbours.
void QuantizeRunsOfTokens(const Device& device, const Rows<const AnyFloat>& x, int run, Float8* codes,
                          float* scales);

}  // namespace fd
