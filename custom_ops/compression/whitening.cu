// The matrix W for which |W x|^2 is the leverage s (P^T C P + ridge I)^-1 s of a sketched vector s = P^T x.
//
// Gaussian elimination in float64 on [P^T C P + ridge I | P^T] leaves it on the right, up to each row's
// pivot.
#include <cmath>

#include "runtime/array_kernel.h"
#include "runtime/collectives.h"
#include "runtime/for_each.h"

namespace fd {
namespace {

// C comes in float32. A ridge below this share of its largest variance would be lost in its rounding.
constexpr double kLeastRidge = 1e-5;

struct Whiten {
  const float *scatters, *sketches;
  float* results;
  double* scratch;
  int size, rank;  // P is [size, rank], or the identity.
  double ridge;

  FD_HD int64_t scratch_each() const { return int64_t{rank} * (rank + 2 * size); }

  template <typename Team>
  FD_HD void operator()(const Team& team, int64_t item) const {
    const int width = rank + size;
    double *const system = scratch + item * scratch_each(), *const half = system + rank * width;
    const float* const scatter = scatters + item * size * size;
    const float* const sketch = sketches ? sketches + item * size * rank : nullptr;
    // Row `row` of P^T, times a column of some matrix.
    const auto sketched = [&](int row, const auto* column, int stride) {
      if (!sketch) return double{column[row * stride]};
      double sum = 0;
#ifdef __CUDA_ARCH__
#pragma unroll 8
#endif
      for (int i = 0; i < size; ++i) sum += double{sketch[i * rank + row]} * column[i * stride];
      return sum;
    };
    for (int i = team.rank(); i < rank * size; i += Team::kSize) {
      const int row = i / size, channel = i % size;
      half[i] = sketched(row, scatter + channel, size);
      system[row * width + rank + channel] = sketch ? sketch[channel * rank + row] : row == channel;
    }
    team.Sync();
    double largest = 0;
    for (int i = team.rank(); i < rank * rank; i += Team::kSize) {
      const int row = i / rank, column = i % rank;
      system[row * width + column] = sketched(column, half + row * size, 1);
      if (row == column) largest = Max(largest, system[row * width + column]);
    }
    const double least = Max(ridge, kLeastRidge * team.Reduce(largest, Larger{}));

    for (int step = 0; step < rank; ++step) {
      const double* const own = system + step * width;
      // No true pivot is below the ridge. One far below it is all rounding, and must not spread.
      const double pivot = own[step] + least, inverse = pivot < least / 2 ? 0 : 1 / pivot;
      const int later = width - step - 1, lanes = Min(int{Team::kSize}, 32);
      for (int row = step + 1 + team.rank() / lanes; row < rank; row += Team::kSize / lanes) {
        double* const other = system + row * width;
        const double factor = other[step] * inverse;
        for (int i = team.rank() % lanes; i < later; i += lanes)
          other[step + 1 + i] -= factor * own[step + 1 + i];
      }
      for (int i = team.rank(); i < size; i += Team::kSize)
        results[(item * rank + step) * size + i] = own[rank + i] * sqrt(inverse);
      team.Sync();
    }
  }
};

// Views: W [count, rank, size], C [count, size, size], and P [count, size, rank] or None. Number: the ridge.
void Whitening(const Device& device, const ArrayCall& call) {
  const View &results = call.views[0], &scatters = call.views[1], &sketches = call.views[2];
  const int count = results.SizeFromEnd(2), rank = results.SizeFromEnd(1), size = results.SizeFromEnd(0);
  FD_EXPECT(results.IsDense(DType::kFloat32, {count, rank, size}) && rank + size < 1 << 15);
  FD_EXPECT(scatters.IsDense(DType::kFloat32, {count, size, size}));
  FD_EXPECT(sketches.given ? sketches.IsDense(DType::kFloat32, {count, size, rank}) : rank == size);
  Whiten job{scatters.As<float>(), sketches.As<float>(), results.As<float>(), nullptr, size, rank,
             call.numbers[0]};
  job.scratch = device.Scratch<double>(count * job.scratch_each()).data;
  ForEachInTeams<1024>(device, count, rank * job.scratch_each(), job);
}

FD_ARRAY_KERNEL(whitening, Whitening);

}  // namespace
}  // namespace fd
