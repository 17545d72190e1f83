// ExpectedAttention's steps before and after its quadratic forms.
#include <cmath>

#include "compression/head_vectors.h"
#include "primitives/divisor.h"
#include "primitives/pieces.h"
#include "runtime/collectives.h"
#include "runtime/declaration.h"
#include "runtime/for_each.h"

namespace fd {
namespace {

// The queries' mean and covariance, turned by RoPE's mean rotation and scaled as the logits need them.
// An item is two pairs of channels of one head.
struct ExpectedForms {
  Array<const float> squares, totals;
  Rows<const float> rotation;
  Cube<float> matrices;
  Rows<float> offsets;
  float factor;
  bool is_centred, is_interleaved;
  Divisor pairs;

  // Channels past the rotated ones form pairs that stay as they are.
  FD_HD int ChannelOf(int pair, int side) const {
    return is_interleaved || pair >= rotation.width ? 2 * pair + side : pair + side * rotation.width;
  }
  FD_HD void Turn(int pair, float& first, float& second) const {
    if (pair >= rotation.width) return;
    const float cos = rotation[0][pair], sin = rotation[1][pair];
    const float turned = first * cos - second * sin;
    second = first * sin + second * cos;
    first = turned;
  }

  FD_HD void operator()(int64_t item) const {
    const int column = pairs.Remainder(item), row = pairs.Remainder(pairs.Quotient(item));
    const int64_t head = pairs.Quotient(pairs.Quotient(item)), size = matrices.width;
    float entries[2][2] = {}, of_row[2] = {}, of_column[2] = {};
#ifdef __CUDA_ARCH__
#pragma unroll 4
#endif
    for (int64_t part = 0; part < squares.sizes[0]; ++part) {
      const float* const matrix = squares.data + (part * matrices.count + head) * size * size;
      const float* const total = totals.data + (part * matrices.count + head) * size;
      FD_UNROLL
      for (int i = 0; i < 2; ++i) {
        of_row[i] += total[ChannelOf(row, i)] * factor;
        of_column[i] += total[ChannelOf(column, i)] * factor;
        FD_UNROLL
        for (int j = 0; j < 2; ++j)
          entries[i][j] += matrix[ChannelOf(row, i) * size + ChannelOf(column, j)] * factor;
      }
    }
    FD_UNROLL
    for (int i = 0; i < 4; ++i) entries[i / 2][i % 2] -= is_centred ? 0 : of_row[i / 2] * of_column[i % 2];
    FD_UNROLL
    for (int i = 0; i < 2; ++i) Turn(column, entries[i][0], entries[i][1]);
    FD_UNROLL
    for (int j = 0; j < 2; ++j) Turn(row, entries[0][j], entries[1][j]);
    Turn(column, of_column[0], of_column[1]);
    FD_UNROLL
    for (int i = 0; i < 4; ++i) {
      const int channel = ChannelOf(column, i % 2);
      matrices.data[(head * size + ChannelOf(row, i / 2)) * size + channel] =
          entries[i / 2][i % 2] / (2 * size);
      if (row == 0 && i < 2) offsets.data[head * size + channel] = of_column[i % 2] / sqrtf(size);
    }
  }

  void Run(const Device& device) const {
    const int64_t heads = matrices.count, size = matrices.width;
    CheckMatrices("squares", heads, size);
    if (size % 2 != 0) throw ArgumentError("squares", "an even number of channels", std::to_string(size));
    CheckAxis("rotation", "pairs", rotation.width, 0, size / 2);
    ExpectedForms op = *this;
    op.pairs = Divisor(size / 2);
    ForEach(device, heads * size * size / 4, op);
  }
};

PD_BUILD_STATIC_OP(expected_forms, ExpectedForms)
    .Internal()
    .Doc(
        R"(From the moments of unrotated queries, make M and b for which k (M k + b) is a key's expected logit.

With the queries' mean m and covariance C, and RoPE's mean rotation A, M is A C A^T / 2D and b is A m / sqrt(D).)")
    .Arg("squares", &ExpectedForms::squares, "[P, Q, D, D]", "Each query head's sums of x x^T, in P parts.")
    .Arg("totals", &ExpectedForms::totals, "[P, Q, D]", "Its sums of x.")
    .Arg("rotation", &ExpectedForms::rotation, "[2, R]",
         "The mean cos and sin of the first R pairs of channels.")
    .Arg("factor", &ExpectedForms::factor, "", "What turns the sums into means.")
    .Arg("is_centred", &ExpectedForms::is_centred, "", "Whether `squares` is taken about the mean already.")
    .Arg("interleaved", &ExpectedForms::is_interleaved, "", "Whether a pair's channels are neighbours.")
    .Result("matrices", &ExpectedForms::matrices, "[Q, D, D]")
    .Result("offsets", &ExpectedForms::offsets, "[Q, D]");

constexpr int kHeadThreads = 1024, kValueLanes = 4;

struct ExpectationJob {
  Cube<const float> logits;
  HeadVectors values;
  Span<const int32_t> lens;
  int64_t sinks;
  float epsilon;
  Rows<float> scores;
  Divisor later;   // The tokens after the sinks.
  float* factors;  // For each query head: its largest logit, and what a weight of 1 adds to the group's mean.
  float* largest;  // For each KV head.

  FD_HD int group() const { return logits.rows; }
  FD_HD int LaterOf(int head) const { return Clamp(lens[head] - sinks, 0, later); }
  FD_HD float* ScoresOf(int64_t head) const { return scores[head].data; }
};

template <typename Team>
FD_HD float LargestOf(const Team& team, const float* numbers, int count) {
  float largest = -INFINITY;
#ifdef __CUDA_ARCH__
#pragma unroll 16
#endif
  for (int i = team.rank(); i < count; i += Team::kSize) largest = fmaxf(largest, numbers[i]);
  return team.Reduce(largest, Larger{});
}

struct FindDenominators : ExpectationJob {
  template <typename Team>
  FD_HD void operator()(const Team& team, int64_t row) const {
    const float* const row_logits = logits.data + row * later;
    const int count = LaterOf(row / group());
    const float top = LargestOf(team, row_logits, count);
    team.Sync();
    const float sum = SumEach(team, count, [&](int64_t i) { return expf(row_logits[i] - top); });
    if (team.rank() == 0) factors[2 * row] = top, factors[2 * row + 1] = 1 / (sum * group());
  }
};

// An item is a token.
struct Weigh : ExpectationJob {
  template <typename T, int kWidth, typename Team>
  FD_HD void Apply(const Team& team, int64_t item) const {
    const int64_t head = later.Quotient(item), token = later.Remainder(item);
    float weight = 0, squares = 0;
    if (values.given) {
      const T* const value = values.As<T>() + head * values.strides[0] + token * values.strides[1];
#ifdef __CUDA_ARCH__
#pragma unroll 4
#endif
      for (int channel = team.rank() * kWidth; channel < values.sizes[2]; channel += Team::kSize * kWidth) {
        const auto piece = LoadPiece<kWidth>(value + channel);
        FD_UNROLL
        for (int j = 0; j < kWidth; ++j) squares += ToFloat(piece.at[j]) * ToFloat(piece.at[j]);
      }
    }
    for (int64_t row = head * group() + team.rank(); row < (head + 1) * group(); row += Team::kSize)
      weight += expf(logits.data[row * later + token] - factors[2 * row]) * factors[2 * row + 1];
    weight = team.Reduce(weight);
    if (values.given) weight = (weight + epsilon) * sqrtf(team.Reduce(squares));
    if (team.rank() == 0) ScoresOf(head)[sinks + token] = token < LaterOf(head) ? weight : 0;
  }
};

struct FindLargest : ExpectationJob {
  template <typename Team>
  FD_HD void operator()(const Team& team, int64_t head) const {
    const float top = LargestOf(team, ScoresOf(head) + sinks, LaterOf(head));
    if (team.rank() == 0) largest[head] = top;
  }
};

// One team takes all heads.
struct RaiseSinks : ExpectationJob {
  template <typename Team>
  FD_HD void operator()(const Team& team, int64_t) const {
    const float top = LargestOf(team, largest, scores.count);
    for (int64_t item = team.rank(); item < scores.count * sinks; item += Team::kSize) {
      // A head without a number must show as such.
      ScoresOf(item / sinks)[item % sinks] = largest[item / sinks] == -INFINITY ? NAN : top + 1;
    }
  }
};

struct ExpectedScores : ExpectationJob {
  // Checks the arguments before the result is allocated.
  int64_t CheckedLength(const Device&) const {
    CheckAxis("logits", "query heads for each KV head", logits.rows, 1, kMaxChannels);
    CheckAxis("logits", "tokens", logits.width, 1, kMaxHeadTokens);
    if (values.given) CheckVectors("values", values);
    CheckScoreCount("logits", logits.count * logits.rows, logits.width + sinks);
    return logits.width + sinks;
  }

  void Run(const Device& device) const {
    const int64_t heads = logits.count, tokens = logits.width, size = values.SizeFromEnd(0);
    if (heads == 0) return;
    ExpectationJob job = *this;
    job.later = Divisor(tokens);
    job.largest = device.Scratch<float>(heads * (2 * group() + 1)).data;
    job.factors = job.largest + heads;
    ForEachInTeams<kHeadThreads>(device, heads * group(), 32 * tokens, FindDenominators{job});
    DispatchPieces(values.dtype, size % kWidePiece == 0 && values.HasAlignedRows(),
                   [&](auto zero, auto width) {
                     ForEachInTeams<kValueLanes>(device, heads * tokens, 4 * size + 32 * group(),
                                                 Typed<Weigh, decltype(zero), width()>{{job}});
                   });
    ForEachInTeams<kHeadThreads>(device, heads, 4 * tokens, FindLargest{job});
    if (sinks > 0) ForEachInTeams<kHeadThreads>(device, 1, 4 * heads * sinks, RaiseSinks{job});
  }
};

PD_BUILD_STATIC_OP(expected_scores, ExpectedScores)
    .Internal()
    .Doc(
        R"(Score each token after the sinks by its softmax weight, on average over the query heads that read it.

With `values`, the score is that weight plus `epsilon`, times the norm of the token's value. The sinks get 1 more than
the largest score of all heads, or NaN in a head that has no other number.)")
    .Arg("logits", &ExpectedScores::logits, "[H, G, L]", "Those of the tokens after the sinks.")
    .Arg("values", &ExpectedScores::values, "[H, L, D]", "The same tokens' values.")
    .OrNone()
    .Arg("lengths", &ExpectedScores::lens, "[H]", "Each head's tokens, with the sinks.")
    .Arg("sinks", &ExpectedScores::sinks)
    .Range(0, kMaxHeadTokens)
    .Arg("epsilon", &ExpectedScores::epsilon)
    .Size("T", &ExpectedScores::CheckedLength)
    .Result("scores", &ExpectedScores::scores, "[H, T]",
            "T is `sinks` + L. Places past a head's length hold 0.");

}  // namespace
}  // namespace fd
