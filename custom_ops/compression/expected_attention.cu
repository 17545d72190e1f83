// ExpectedAttention's steps before and after its quadratic forms.
#include <cmath>

#include "primitives/divisor.h"
#include "primitives/pieces.h"
#include "runtime/array_kernel.h"
#include "runtime/collectives.h"
#include "runtime/for_each.h"

namespace fd {
namespace {

// The queries' mean and covariance, turned by RoPE's mean rotation and scaled as the logits need them.
// An item is two pairs of channels of one head.
struct TurnMoments {
  View matrices, offsets, squares, totals, rotation;
  float factor;
  bool is_centred, is_interleaved;
  Divisor pairs;

  // Channels past the rotated ones form pairs that stay as they are.
  FD_HD int ChannelOf(int pair, int side) const {
    return is_interleaved || pair >= rotation.sizes[1] ? 2 * pair + side : pair + side * rotation.sizes[1];
  }
  FD_HD void Turn(int pair, float& first, float& second) const {
    if (pair >= rotation.sizes[1]) return;
    const float cos = rotation.As<float>()[pair], sin = rotation.As<float>()[rotation.sizes[1] + pair];
    const float turned = first * cos - second * sin;
    second = first * sin + second * cos;
    first = turned;
  }

  FD_HD void operator()(int64_t item) const {
    const int column = pairs.Remainder(item), row = pairs.Remainder(pairs.Quotient(item));
    const int64_t head = pairs.Quotient(pairs.Quotient(item)), size = matrices.sizes[2];
    float entries[2][2] = {}, of_row[2] = {}, of_column[2] = {};
#ifdef __CUDA_ARCH__
#pragma unroll 4
#endif
    for (int64_t part = 0; part < squares.sizes[0]; ++part) {
      const float* const matrix = squares.As<float>() + part * squares.strides[0] + head * squares.strides[1];
      const float* const total = totals.As<float>() + part * totals.strides[0] + head * totals.strides[1];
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
      matrices.As<float>()[(head * size + ChannelOf(row, i / 2)) * size + channel] =
          entries[i / 2][i % 2] / (2 * size);
      if (row == 0 && i < 2) offsets.As<float>()[head * size + channel] = of_column[i % 2] / sqrtf(size);
    }
  }
};

// Views: the matrices [Q, D, D] and offsets [Q, D], the sums of x x^T [parts, Q, D, D] and of x [parts, Q,
// D], and the mean cos and sin [2, pairs]. Numbers: what makes the sums means, whether they are centred, and
// interleaving.
void ExpectedForms(const Device& device, const ArrayCall& call) {
  const auto& [matrices, offsets, squares, totals, rotation, unused] = call.views;
  const int64_t heads = matrices.SizeFromEnd(2), size = matrices.SizeFromEnd(0),
                parts = squares.SizeFromEnd(3);
  FD_EXPECT(matrices.IsDense(DType::kFloat32, {heads, size, size}) &&
            offsets.IsDense(DType::kFloat32, {heads, size}));
  FD_EXPECT(squares.HasShape({parts, heads, size, size}) && squares.IsContiguous(2));
  FD_EXPECT(totals.HasShape({parts, heads, size}) && totals.IsContiguous(2));
  FD_EXPECT(squares.dtype == DType::kFloat32 && totals.dtype == DType::kFloat32 && size % 2 == 0);
  FD_EXPECT(rotation.IsDense(DType::kFloat32, {2, Min(rotation.SizeFromEnd(0), size / 2)}));
  ForEach(device, heads * size * size / 4,
          TurnMoments{matrices, offsets, squares, totals, rotation, static_cast<float>(call.numbers[0]),
                      call.numbers[1] != 0, call.numbers[2] != 0, Divisor(size / 2)});
}

FD_ARRAY_KERNEL(expected_forms, ExpectedForms);

constexpr int kRowThreads = 1024, kValueLanes = 4;

struct ScoreJob {
  View scores, logits, values, lens;
  float epsilon;
  int sinks;
  Divisor later;   // The tokens after the sinks.
  float* factors;  // For each query head: its largest logit, and what a weight of 1 adds to the group's mean.
  float* largest;  // For each KV head.

  FD_HD int group() const { return logits.sizes[1]; }
  FD_HD int LaterOf(int head) const { return Clamp(int64_t{lens.As<int32_t>()[head]} - sinks, 0, later); }
  FD_HD float* ScoresOf(int64_t head) const { return scores.As<float>() + head * scores.sizes[1]; }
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

struct FindDenominators : ScoreJob {
  template <typename Team>
  FD_HD void operator()(const Team& team, int64_t row) const {
    const float* const own = logits.As<float>() + row * later;
    const int count = LaterOf(row / group());
    const float top = LargestOf(team, own, count);
    team.Sync();
    const float sum = SumEach(team, count, [&](int64_t i) { return expf(own[i] - top); });
    if (team.rank() == 0) factors[2 * row] = top, factors[2 * row + 1] = 1 / (sum * group());
  }
};

// An item is a token.
struct Weigh : ScoreJob {
  template <typename T, int kWidth, typename Team>
  FD_HD void Apply(const Team& team, int64_t item) const {
    const int64_t head = later.Quotient(item), token = later.Remainder(item);
    float weight = 0, squares = 0;
    if (values.given) {
      const T* const value = values.As<const T>() + head * values.strides[0] + token * values.strides[1];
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
      weight += expf(logits.As<float>()[row * later + token] - factors[2 * row]) * factors[2 * row + 1];
    weight = team.Reduce(weight);
    if (values.given) weight = (weight + epsilon) * sqrtf(team.Reduce(squares));
    if (team.rank() == 0) ScoresOf(head)[sinks + token] = token < LaterOf(head) ? weight : 0;
  }
};

struct FindLargest : ScoreJob {
  template <typename Team>
  FD_HD void operator()(const Team& team, int64_t head) const {
    const float top = LargestOf(team, ScoresOf(head) + sinks, LaterOf(head));
    if (team.rank() == 0) largest[head] = top;
  }
};

struct RaiseSinks : ScoreJob {
  FD_HD void operator()(int64_t item) const {
    float top = -INFINITY;
    for (int head = 0; head < scores.sizes[0]; ++head) top = fmaxf(top, largest[head]);
    // A head without a number must show as such.
    ScoresOf(item / sinks)[item % sinks] = largest[item / sinks] == -INFINITY ? NAN : top + 1;
  }
};

// Views: the scores [H, T], the logits [H, G, later tokens], those tokens' values [H, later tokens, D] or
// None, and the heads' lengths. Number: epsilon.
void ExpectedScores(const Device& device, const ArrayCall& call) {
  const View &scores = call.views[0], &logits = call.views[1], &values = call.views[2], &lens = call.views[3];
  const int64_t heads = scores.SizeFromEnd(1), tokens = scores.SizeFromEnd(0), size = values.SizeFromEnd(0);
  const int64_t group = logits.SizeFromEnd(1), later = logits.SizeFromEnd(0);
  FD_EXPECT(scores.IsDense(DType::kFloat32, {heads, tokens}) && lens.IsDense(DType::kInt32, {heads}));
  FD_EXPECT(logits.IsDense(DType::kFloat32, {heads, group, later}) && later <= tokens &&
            heads * tokens <= INT32_MAX);
  FD_EXPECT(!values.given || (values.HasShape({heads, later, size}) && values.IsContiguous(2)));
  FD_EXPECT(values.dtype == DType::kFloat32 || SizeOf(values.dtype) == 2);
  float* const scratch = device.Scratch<float>(heads * (2 * group + 1)).data;
  const ScoreJob job{scores,
                     logits,
                     values,
                     lens,
                     static_cast<float>(call.numbers[0]),
                     static_cast<int>(tokens - later),
                     Divisor(later),
                     scratch + heads,
                     scratch};
  ForEachInTeams<kRowThreads>(device, heads * group, 32 * later, FindDenominators{job});
  DispatchPieces(values.dtype, size % kWidePiece == 0 && values.HasAlignedRows(), [&](auto zero, auto width) {
    ForEachInTeams<kValueLanes>(device, heads * later, 4 * size + 32 * group,
                                Typed<Weigh, decltype(zero), width()>{{job}});
  });
  ForEachInTeams<kRowThreads>(device, heads, 4 * later, FindLargest{job});
  ForEach(device, heads * job.sinks, RaiseSinks{job});
}

FD_ARRAY_KERNEL(expected_scores, ExpectedScores);

}  // namespace
}  // namespace fd
