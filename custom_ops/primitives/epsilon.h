// The argument that every op with a norm has.
#pragma once

#include <cmath>

#include "runtime/declaration.h"

namespace fd {

template <typename Op>
void DeclareEpsilon(Declare<Op>& op) {
  op.Arg("epsilon", &Op::epsilon).Requires("a finite number, 0 or more", [](double value) {
    return 0 <= value && std::isfinite(value);
  });
}

}  // namespace fd
