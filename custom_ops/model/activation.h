// The activation between the two products of a Llama-style MLP.
#pragma once

#include "primitives/exponential.h"
#include "runtime/views.h"

namespace fd {

// Turns `gate` into silu(gate) * up.
template <typename Bits, typename Floats>
FD_HD void GateWithSilu(Floats& gate, const Floats& up) {
  Floats small = (gate < 0 ? gate : -gate) * static_cast<float>(M_LOG2E);
  RaiseTwoTo<Bits>(small);
  gate = (gate < 0 ? gate * small : gate) / (1 + small) * up;
}

void GateRowOnHost(Rows<const AnyFloat> gate_up, Rows<AnyFloat> out, int64_t row);

}  // namespace fd
