#include "model/activation.h"
#include "runtime/host.h"

namespace fd {
namespace {

constexpr int kLanes = 8;

template <typename T>
FD_HD void GatePart(const T* gates, const T* ups, T* out, int count) {
  Lanes<kLanes>::Floats gate = {}, up = {};
  for (int i = 0; i < count; ++i) gate[i] = ToFloat(gates[i]);
  for (int i = 0; i < count; ++i) up[i] = ToFloat(ups[i]);
  GateWithSilu<Lanes<kLanes>::Bits>(gate, up);
  for (int i = 0; i < count; ++i) out[i] = FromFloat<T>(gate[i]);
}

template <typename T>
FD_HD void GateRow(Span<const T> from, Span<T> to) {
  int64_t i = 0;
  for (; i + kLanes <= to.size; i += kLanes) GatePart(&from[i], &from[to.size + i], &to[i], kLanes);
  if (i < to.size) GatePart(&from[i], &from[to.size + i], &to[i], to.size - i);
}

}  // namespace

FD_VECTORIZED void GateRowOnHost(Rows<const AnyFloat> gate_up, Rows<AnyFloat> out, int64_t row) {
  if (out.dtype == DType::kFloat16) return GateRow(gate_up.As<const Half>()[row], out.As<Half>()[row]);
  if (out.dtype == DType::kBFloat16)
    return GateRow(gate_up.As<const BFloat16>()[row], out.As<BFloat16>()[row]);
  GateRow(gate_up.As<const float>()[row], out.As<float>()[row]);
}

}  // namespace fd
