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

// GateWithSilu for a result of type T. With 16 bits, a GPU's approximations are exact enough, and free of
// branches.
template <typename T>
FD_HD void GateFor(float& gate, float up) {
#ifdef __CUDA_ARCH__
  if constexpr (sizeof(T) == 2) {
    const float small = PowerOfTwo(-fabsf(gate) * static_cast<float>(M_LOG2E));
    gate = __fdividef(gate < 0 ? gate * small : gate, 1 + small) * up;
    return;
  }
#endif
  GateWithSilu<uint32_t>(gate, up);
}

void GateRowOnHost(Rows<const AnyFloat> gate_up, Rows<AnyFloat> out, int64_t row);

}  // namespace fd
