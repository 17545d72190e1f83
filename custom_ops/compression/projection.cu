// The last layer of a scoring network: a few float32 outputs for each token, in one read of its row.
#include "compression/limits.h"
#include "primitives/pieces.h"
#include "runtime/collectives.h"
#include "runtime/declaration.h"
#include "runtime/for_each.h"

namespace fd {
namespace {

// A team reuses each weight for this many tokens, and each input for this many outputs.
constexpr int kTokens = 4, kOutputs = 8;

struct Projection {
  Rows<const AnyFloat> rows;
  Array<const float> weights;
  Span<const float> biases, inner_biases;
  Cube<float> scores;
  int output_groups;

  template <typename T, int kWidth, typename Team>
  FD_HD void Apply(const Team& team, int64_t item) const {
    const int outputs = scores.rows, tokens = rows.count, width = rows.width;
    const int first_token = static_cast<int>(item) / output_groups * kTokens;
    const int first_output = static_cast<int>(item) % output_groups * kOutputs;
    float sums[kTokens][kOutputs] = {};
    // Each step's rows are loaded during the step before.
    Piece<T, kWidth> loaded[kTokens];
    const auto load = [&](int column) {
      FD_UNROLL
      for (int i = 0; i < kTokens; ++i) {
        const T* const row = rows.As<const T>()[Min(first_token + i, tokens - 1)].data;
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
      if (inner_biases.given) {
        const auto bias = LoadPiece<kWidth>(inner_biases.data + column);
        FD_UNROLL
        for (int i = 0; i < kTokens * kWidth; ++i) {
          float& number = x[i / kWidth].at[i % kWidth];
          number += bias.at[i % kWidth];
          number *= 0.5f + 0.5f * erff(number * static_cast<float>(M_SQRT1_2));
        }
      }
      FD_UNROLL
      for (int output = 0; output < kOutputs; ++output) {
        const auto weight = LoadPiece<kWidth>(
            weights.data + int64_t{Min(first_output + output, outputs - 1)} * width + column);
        FD_UNROLL
        for (int i = 0; i < kTokens; ++i) sums[i][output] += Dot(x[i], weight);
      }
    }
    FD_UNROLL
    for (int i = 0; i < kTokens * kOutputs; ++i) {
      const int token = first_token + i % kTokens, output = first_output + i / kTokens;
      const float sum = team.Reduce(sums[i % kTokens][i / kTokens]);
      if (team.rank() == i % Team::kSize && token < tokens && output < outputs)
        scores.data[int64_t{output} * tokens + token] = sum + biases[output];
    }
  }

  void Run(const Device& device) const {
    CheckAxis("rows", "columns", rows.width, 1, 1 << 30);
    CheckScoreCount("rows", scores.rows, rows.count);
    Projection op = *this;
    op.output_groups = CeilDiv(scores.rows, kOutputs);
    const bool is_wide =
        HaveWidePieces(rows) && StartsAligned(weights.data) && StartsAligned(inner_biases.data);
    DispatchPieces(rows.dtype, is_wide, [&](auto zero, auto piece) {
      ForEachInTeams<16>(device, CeilDiv(rows.count, kTokens) * op.output_groups, 64 * rows.width,
                         Typed<Projection, decltype(zero), piece()>{op});
    });
  }
};

PD_BUILD_STATIC_OP(projection, Projection)
    .Internal()
    .Doc("Map each token's row linearly to a score for each head.")
    .Arg("rows", &Projection::rows, "[T, W]")
    .Arg("weights", &Projection::weights, "[H, W]")
    .Arg("biases", &Projection::biases, "[H]")
    .Arg("inner_biases", &Projection::inner_biases, "[W]",
         "With these, the map is one of GELU(row + inner_biases).")
    .OrNone()
    .Result("scores", &Projection::scores, "[1, H, T]", "It has the batch axis that selection takes.");

}  // namespace
}  // namespace fd
