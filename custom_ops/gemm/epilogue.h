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

  // Stores the results of each entry whose row, counted from `first_row`, is below `rows`. Each step is for
  // all the entries, which keeps branches out of a GPU's unrolled code.
  template <int kCount>
  FD_HD void Finish(const GemmJob& job, int first_row, int rows, Pair (&sums)[kCount]) const {
    if (pair_ >= job.pairs()) return;
    const auto each = [&](const auto& step) {
      FD_UNROLL
      for (int i = 0; i < kCount; ++i) step(i, RowOf(i) < rows);
    };
    if (kIsFp8 && AppliesScales(job)) {
      float scales[kCount] = {};
      const auto load_scales = [&](const auto& scale_of) {
        each([&](int i, bool exists) {
          if (exists) scales[i] = scale_of(RowOf(i));
        });
      };
      if (job.sources.given() || job.x_scales.row_step != 1) {
        load_scales([&](int row) { return job.x_scales.At<float>(0, job.sources[first_row + row], 0); });
      } else {
        load_scales([&](int row) { return (static_cast<const float*>(job.x_scales.data) + first_row)[row]; });
      }
      each([&](int i, bool) { sums[i] = {sums[i].at[0] * scales[i], sums[i].at[1] * scales[i]}; });
    }
    const Pair scales = ToFloats(scales_), biases = ToFloats(biases_);
    each([&](int i, bool) {
      FD_UNROLL
      for (int half = 0; half < 2; ++half)
        sums[i].at[half] = MultiplyAdd(sums[i].at[half], scales.at[half], biases.at[half]);
    });

    const bool is_gated = job.gate != Gate::kNone, has_second = !is_gated && 2 * pair_ + 1 < job.weight.n;
    const int column = is_gated ? pair_ : 2 * pair_;
    if (is_gated) each([&](int i, bool) { sums[i].at[0] = Gated(job, sums[i]); });
    if (job.residual.given) {
      Piece<T, 2> addends[kCount] = {};
      const T* const from = &job.residual.As<const T>()[first_row][column];
      each([&](int i, bool exists) {
        if (exists) addends[i].at[0] = from[RowOf(i) * job.residual.stride];
        if (exists && has_second) addends[i].at[1] = from[RowOf(i) * job.residual.stride + 1];
      });
      each([&](int i, bool) { AddScaledTo(sums[i], ToFloats(addends[i]), 1); });
    }

    const uint32_t stride = job.out.stride;
    char* const first = reinterpret_cast<char*>(&job.out.As<T>()[first_row][column]);
    const auto to = [&](int i) {
      return reinterpret_cast<T*>(first + uint64_t{stride} * (RowOf(i) * sizeof(T)));
    };
    AlignedPair results[kCount];
    each([&](int i, bool) { results[i] = {FromFloats<T>(sums[i])}; });
    if (has_second && reinterpret_cast<uintptr_t>(first) % sizeof(AlignedPair) == 0 && stride % 2 == 0) {
      each([&](int i, bool exists) {
        if (exists) *reinterpret_cast<AlignedPair*>(to(i)) = results[i];
      });
      return;
    }
    each([&](int i, bool exists) {
      if (exists) to(i)[0] = results[i].pair.at[0];
      if (exists && has_second) to(i)[1] = results[i].pair.at[1];
    });
  }

  FD_HD void Finish(const GemmJob& job, int row, const Pair& pair) const {
    Pair sums[] = {pair};
    Finish(job, row, 1, sums);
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

  static FD_HD float Gated(const GemmJob& job, const Pair& unrounded) {
    const Pair sums = job.rounds_before_gate ? ToFloats(FromFloats<T>(unrounded)) : unrounded;
    const bool is_clamped = job.gate == Gate::kClampedSwiglu;
    const float limit = is_clamped ? 7 : INFINITY, slope = is_clamped ? 1.702f : 1;
    const float gate = Min(sums.at[0], limit), up = Max(Min(sums.at[1], limit), -limit);
    return TimesSigmoid(gate, slope * gate) * (up + (is_clamped ? 1 : 0));
  }

  int pair_;
  Piece<Scale, 2> scales_;
  Piece<T, 2> biases_;
};

}  // namespace fd
