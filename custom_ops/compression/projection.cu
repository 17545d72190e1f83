// The last layer of a scoring network: a few float32 outputs for each token, in one read of its row.
#include "primitives/pieces.h"
#include "runtime/array_kernel.h"
#include "runtime/collectives.h"
#include "runtime/for_each.h"

namespace fd {
namespace {

// A team reuses each weight for this many tokens, and each input for this many outputs.
constexpr int kTokens = 4, kOutputs = 8;

struct Project {
  View out, rows;
  const float *weights, *biases, *inner_biases;
  int output_groups;

  template <typename T, int kWidth, typename Team>
  FD_HD void Apply(const Team& team, int64_t item) const {
    const int outputs = out.sizes[0], tokens = out.sizes[1], width = rows.sizes[1];
    const int first_token = static_cast<int>(item) / output_groups * kTokens;
    const int first_output = static_cast<int>(item) % output_groups * kOutputs;
    float sums[kTokens][kOutputs] = {};
    // Each step's rows are loaded during the step before.
    Piece<T, kWidth> loaded[kTokens];
    const auto load = [&](int column) {
      FD_UNROLL
      for (int i = 0; i < kTokens; ++i) {
        const T* const row = rows.As<const T>() + Min(first_token + i, tokens - 1) * rows.strides[0];
        loaded[i] = LoadPiece<kWidth>(row + Min(column, width - kWidth));
      }
    };
    load(team.rank() * kWidth);
    for (int column = team.rank() * kWidth; column < width; column += Team::kSize * kWidth) {
      Piece<float, kWidth> x[kTokens];
      FD_UNROLL
      for (int i = 0; i < kTokens * kWidth; ++i)
        x[i / kWidth].at[i % kWidth] = ToFloat(loaded[i / kWidth].at[i % kWidth]);
      load(column + Team::kSize * kWidth);
      if (inner_biases) {
        const auto bias = LoadPiece<kWidth>(inner_biases + column);
        FD_UNROLL
        for (int i = 0; i < kTokens * kWidth; ++i) {
          float& own = x[i / kWidth].at[i % kWidth];
          own += bias.at[i % kWidth];
          own *= 0.5f + 0.5f * erff(own * static_cast<float>(M_SQRT1_2));
        }
      }
      FD_UNROLL
      for (int output = 0; output < kOutputs; ++output) {
        const auto weight =
            LoadPiece<kWidth>(weights + int64_t{Min(first_output + output, outputs - 1)} * width + column);
        FD_UNROLL
        for (int i = 0; i < kTokens; ++i) sums[i][output] += Dot(x[i], weight);
      }
    }
    FD_UNROLL
    for (int i = 0; i < kTokens * kOutputs; ++i) {
      const int token = first_token + i % kTokens, output = first_output + i / kTokens;
      const float sum = team.Reduce(sums[i % kTokens][i / kTokens]);
      if (team.rank() == i % Team::kSize && token < tokens && output < outputs)
        out.As<float>()[int64_t{output} * tokens + token] = sum + biases[output];
    }
  }
};

// Views: the results [H, tokens], the rows [tokens, W], the weights [H, W], the biases [H], and inner biases
// [W] or None. With those, the rows first get them and then GELU.
void Projection(const Device& device, const ArrayCall& call) {
  const auto& [out, rows, weights, biases, inner, unused] = call.views;
  const int64_t outputs = out.SizeFromEnd(1), tokens = out.SizeFromEnd(0), width = rows.SizeFromEnd(0);
  FD_EXPECT(out.IsDense(DType::kFloat32, {outputs, tokens}) && rows.HasShape({tokens, width}) &&
            rows.IsContiguous(1));
  FD_EXPECT(rows.dtype == DType::kFloat32 || SizeOf(rows.dtype) == 2);
  FD_EXPECT(weights.IsDense(DType::kFloat32, {outputs, width}) && biases.IsDense(DType::kFloat32, {outputs}));
  FD_EXPECT(!inner.given || inner.IsDense(DType::kFloat32, {width}));
  const Project job{out,
                    rows,
                    weights.As<float>(),
                    biases.As<float>(),
                    inner.As<float>(),
                    static_cast<int>(CeilDiv(outputs, kOutputs))};
  const bool is_wide = width % kWidePiece == 0 && rows.HasAlignedRows() && StartsAligned(weights.data) &&
                       StartsAligned(inner.data);
  DispatchPieces(rows.dtype, is_wide, [&](auto zero, auto piece) {
    ForEachInTeams<16>(device, CeilDiv(tokens, kTokens) * job.output_groups, 64 * width,
                       Typed<Project, decltype(zero), piece()>{job});
  });
}

FD_ARRAY_KERNEL(projection, Projection);

}  // namespace
}  // namespace fd
