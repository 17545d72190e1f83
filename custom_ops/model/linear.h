// What one call of `fused_linear` computes.
#pragma once

#include "model/activation.h"
#include "runtime/device.h"

namespace fd {

using AnyWeight = DTypeVariable<1, float, Half, BFloat16>;

struct LinearJob {
  Rows<const AnyFloat> x, residual;
  Rows<const AnyWeight> weight;
  Span<const AnyFloat> bias, norm_weight;
  float epsilon;
  bool is_gated;
  Rows<AnyFloat> out;

  // `sum` is that of the weight's row `column`. If it is gated, `up` is that of the row N further down.
  template <typename T>
  FD_HD float Activated(int64_t column, float sum, float up) const {
    const auto biased = [&](float value, int64_t row) {
      return bias.given ? value + ToFloat(bias.As<const T>()[row]) : value;
    };
    sum = biased(sum, column);
    if (is_gated) GateWithSilu<uint32_t>(sum, biased(up, out.width + column));
    return sum;
  }

  template <typename T>
  FD_HD void Finish(int64_t token, int64_t column, float sum, float up) const {
    sum = Activated<T>(column, sum, up);
    if (residual.given) sum += ToFloat(residual.As<const T>()[token][column]);
    out.As<T>()[token][column] = FromFloat<T>(sum);
  }
};

// Neither normalises, unless FusesNorm says so.
void MultiplyOnHost(const LinearJob& job);
void MultiplyOnGpu(const Device& device, const LinearJob& job);
bool FusesNorm(const LinearJob& job);

}  // namespace fd
