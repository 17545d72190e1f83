// From the accumulators of a pair of outputs to their results: scales, bias, gate and residual.
#pragma once

#include "gemm/job.h"
#include "primitives/pieces.h"
#include "primitives/sigmoid.h"

namespace fd {

template <typename T, typename Format>
class Epilogue {
 public:
  using Pair = Piece<float, 2>;

  Epilogue() = default;
  // The numbers stay as they are stored, so that a GPU does not wait for them here.
  FD_HD Epilogue(const GemmJob& job, int expert, int pair) : pair_(pair) {
    FD_UNROLL
    for (int half = 0; half < 2; ++half) {
      const int output = Min(job.OutputOf(pair, half), job.weight.n - 1);
      scales_.at[half] =
          AppliesScales(job) ? job.weight.scales.At<Scale>(expert, output, 0) : FromFloat<Scale>(1);
      biases_.at[half] =
          job.bias.given ? job.bias.As<const T>()[int64_t{expert} * job.weight.n + output] : T{};
    }
  }

  // A tensor core's lane has two neighbouring rows of each eight.
  static FD_HD constexpr int RowOf(int entry) { return entry / 2 * 8 + entry % 2; }

  // Turns each entry's sums into its results. A gate leaves one, in the first place. Rows count from
  // `first_row`, and only those below `rows` exist. Each step is for all the entries, which keeps branches
  // out of a GPU's unrolled code.
  template <int kCount>
  FD_HD void Apply(const GemmJob& job, int first_row, int rows, Pair (&sums)[kCount]) const {
    ApplyWithoutResidual(job, sums);
    if (job.residual.given) AddResidual(job, first_row, rows, sums);
  }

  template <int kCount>
  FD_HD void ApplyWithoutResidual(const GemmJob& job, Pair (&sums)[kCount]) const {
    const Pair scales = ToFloats(scales_), biases = ToFloats(biases_);
    FD_UNROLL
    for (Pair& sum : sums) {
      sum = {MultiplyAdd(sum.at[0], scales.at[0], biases.at[0]),
             MultiplyAdd(sum.at[1], scales.at[1], biases.at[1])};
    }
    if (job.gate != Gate::kNone) ApplyGate(job, sums);
  }

  // Entries that do not exist read the last row, so that no branch keeps the loads apart.
  template <int kCount>
  FD_HD void AddResidual(const GemmJob& job, int first_row, int rows, Pair (&sums)[kCount]) const {
    const T* const column = job.residual.As<const T>().data + Column(job);
    const auto from = [&](int i) {
      return column + static_cast<uint32_t>(first_row + Min(RowOf(i), rows - 1)) * job.residual.stride;
    };
    AlignedPair addends[kCount];
    if (HasAlignedPairs(job, job.residual)) {
      FD_UNROLL
      for (int i = 0; i < kCount; ++i) addends[i] = *reinterpret_cast<const AlignedPair*>(from(i));
    } else {
      FD_UNROLL
      for (int i = 0; i < kCount; ++i) addends[i] = {{from(i)[0], from(i)[HasSecond(job)]}};
    }
    FD_UNROLL
    for (int i = 0; i < kCount; ++i) AddScaledTo(sums[i], ToFloats(addends[i].pair), 1);
  }

  template <int kCount>
  FD_HD void Store(const GemmJob& job, int first_row, int rows, const Pair (&results)[kCount]) const {
    if (pair_ >= job.pairs()) return;
    const uint32_t stride = job.out.stride;
    char* const first = reinterpret_cast<char*>(&job.out.As<T>()[first_row][Column(job)]);
    const auto to = [&](int i) {
      return reinterpret_cast<T*>(first + uint64_t{stride} * (RowOf(i) * sizeof(T)));
    };
    if (HasAlignedPairs(job, job.out)) {
      FD_UNROLL
      for (int i = 0; i < kCount; ++i) {
        if (RowOf(i) < rows) *reinterpret_cast<AlignedPair*>(to(i)) = {FromFloats<T>(results[i])};
      }
      return;
    }
    FD_UNROLL
    for (int half = 0; half < 2; ++half) {
      if (half == 1 && !HasSecond(job)) return;
      FD_UNROLL
      for (int i = 0; i < kCount; ++i) {
        if (RowOf(i) < rows) to(i)[half] = FromFloat<T>(results[i].at[half]);
      }
    }
  }

  // Does both for one row, whose fp8 sums still lack its scale. A float32 row has none.
  FD_HD void Finish(const GemmJob& job, int row, const Pair& pair) const {
    const float scale = kIsFp8 && !std::is_same_v<T, float> && AppliesScales(job) ? job.RowScale(row) : 1;
    Pair sums[] = {{pair.at[0] * scale, pair.at[1] * scale}};
    Apply(job, row, 1, sums);
    Store(job, row, 1, sums);
  }

 private:
  static constexpr bool kIsFp8 = std::is_same_v<Format, Fp8>;
  using Scale = std::conditional_t<kIsFp8, float, T>;
  struct alignas(2 * sizeof(T)) AlignedPair {
    Piece<T, 2> pair;
  };

  static FD_HD bool AppliesScales(const GemmJob& job) {
    return kIsQuantized<Format> && !job.weight.has_groups;
  }
  template <typename Number>
  static FD_HD bool HasAlignedPairs(const GemmJob& job, const Rows<Number>& matrix) {
    return job.gate == Gate::kNone && (matrix.width | matrix.stride) % 2 == 0 &&
           reinterpret_cast<uintptr_t>(matrix.data) % sizeof(AlignedPair) == 0;
  }
  // A pair that does not exist has the last one's column.
  FD_HD int Column(const GemmJob& job) const {
    return Min(pair_, job.pairs() - 1) * (job.gate == Gate::kNone ? 2 : 1);
  }
  FD_HD bool HasSecond(const GemmJob& job) const {
    return job.gate == Gate::kNone && 2 * pair_ + 1 < job.weight.n;
  }

  template <int kCount>
  static FD_HD void ApplyGate(const GemmJob& job, Pair (&sums)[kCount]) {
    if (job.rounds_before_gate) {
      FD_UNROLL
      for (Pair& sum : sums) sum = ToFloats(FromFloats<T>(sum));
    }
    const bool is_clamped = job.gate == Gate::kClampedSwiglu;
    if (is_clamped) {
      FD_UNROLL
      for (Pair& sum : sums) sum = {Min(sum.at[0], 7.0f), Max(Min(sum.at[1], 7.0f), -7.0f) + 1};
    }
    const float slope = is_clamped ? 1.702f : 1;
    FD_UNROLL
    for (auto& [sum] : sums) sum[0] = TimesSigmoid(sum[0], slope * sum[0]) * sum[1];
  }

  int pair_;
  Piece<Scale, 2> scales_;
  Piece<T, 2> biases_;
};

}  // namespace fd
