// What one call of `fused_linear` computes, on an unquantised weight [N, K].
#pragma once

#include "gemm/arguments.h"
#include "model/activation.h"
#include "primitives/pieces.h"
#include "runtime/device.h"

namespace fd {

struct LinearJob {
  Rows<const AnyFloat> x, residual;
  Rows<const AnyWeight> weight;
  Span<const AnyFloat> bias, norm_weight;
  float epsilon;
  bool is_gated;
  Rows<AnyFloat> out;

  // For kWidth columns from `column`. If it is gated, `ups` are the sums of the weight's rows N further down.
  template <typename T, int kWidth>
  FD_HD Piece<T, kWidth> Results(int64_t column, Piece<float, kWidth> sums, Piece<float, kWidth> ups,
                                 const Piece<T, kWidth>& addends) const {
    const auto add = [](Piece<float, kWidth>& to, const Piece<T, kWidth>& other) {
      FD_UNROLL
      for (int j = 0; j < kWidth; ++j) to.at[j] += ToFloat(other.at[j]);
    };
    if (bias.given) {
      add(sums, LoadPiece<kWidth>(&bias.As<const T>()[column]));
      if (is_gated) add(ups, LoadPiece<kWidth>(&bias.As<const T>()[out.width + column]));
    }
    if (is_gated) {
      FD_UNROLL
      for (int j = 0; j < kWidth; ++j) GateFor<T>(sums.at[j], ups.at[j]);
    }
    add(sums, addends);
    Piece<T, kWidth> results;
    FD_UNROLL
    for (int j = 0; j < kWidth; ++j) results.at[j] = FromFloat<T>(sums.at[j]);
    return results;
  }

  template <typename T>
  FD_HD void Finish(int64_t token, int64_t column, float sum, float up) const {
    const T addend = residual.given ? residual.As<const T>()[token][column] : T{};
    out.As<T>()[token][column] = Results<T, 1>(column, {sum}, {up}, {addend}).at[0];
  }
};

// Neither normalises, unless FusesNorm says so.
void MultiplyOnHost(const LinearJob& job);
void MultiplyOnGpu(const Device& device, const LinearJob& job);
bool FusesNorm(const LinearJob& job);

}  // namespace fd
