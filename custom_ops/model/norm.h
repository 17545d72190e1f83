// `rms_norm` for other ops.
#pragma once

#include "primitives/epsilon.h"

namespace fd {

// With `precedes_gemm`, the next kernel may start before the previous one has ended.
void NormalizeRows(const Device& device, Rows<const AnyFloat> x, Span<const AnyFloat> weight, float epsilon,
                   Rows<AnyFloat> out, Rows<const AnyFloat> residual = {}, Rows<AnyFloat> residual_out = {},
                   bool precedes_gemm = false);

}  // namespace fd
