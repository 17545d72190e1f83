// `rms_norm` for other ops.
#pragma once

#include <cmath>

#include "runtime/declaration.h"

namespace fd {

void NormalizeRows(const Device& device, Rows<const AnyFloat> x, Span<const AnyFloat> weight, float epsilon,
                   Rows<AnyFloat> out, Rows<const AnyFloat> residual = {}, Rows<AnyFloat> residual_out = {});

template <typename Op>
void DeclareEpsilon(Declare<Op>& op) {
  op.Arg("epsilon", &Op::epsilon).Requires("a finite number, 0 or more", [](double value) {
    return 0 <= value && std::isfinite(value);
  });
}

}  // namespace fd
