// The matrix W for which |W x|^2 is the leverage s (P^T C P + ridge I)^-1 s of a sketched vector s = P^T x.
//
// Gaussian elimination in float64 on [P^T C P + ridge I | P^T] leaves it on the right, up to each row's
// pivot.
#include <cmath>

#include "compression/limits.h"
#include "runtime/collectives.h"
#include "runtime/declaration.h"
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
      const double* const pivot_row = system + step * width;
      // No true pivot is below the ridge. One far below it is all rounding, and must not spread.
      const double pivot = pivot_row[step] + least, inverse = pivot < least / 2 ? 0 : 1 / pivot;
      const int later = width - step - 1, lanes = Min(int{Team::kSize}, 32);
      for (int row = step + 1 + team.rank() / lanes; row < rank; row += Team::kSize / lanes) {
        double* const other = system + row * width;
        const double factor = other[step] * inverse;
        for (int i = team.rank() % lanes; i < later; i += lanes)
          other[step + 1 + i] -= factor * pivot_row[step + 1 + i];
      }
      for (int i = team.rank(); i < size; i += Team::kSize)
        results[(item * rank + step) * size + i] = pivot_row[rank + i] * sqrt(inverse);
      team.Sync();
    }
  }
};

struct Whitening {
  Cube<const float> scatters;
  TypedCube<const float> sketches;
  float ridge;
  Cube<float> matrices;

  // Checks the arguments before the result is allocated.
  int64_t CheckedRank(const Device&) const {
    CheckAxis("scatters", "channels", scatters.width, 1, kMaxChannels);
    if (!sketches.given) return scatters.width;
    CheckAxis("sketches", "columns", sketches.width, 1, kMaxChannels);
    return sketches.width;
  }

  void Run(const Device& device) const {
    const int size = matrices.width, rank = matrices.rows;
    Whiten job{scatters.data, sketches.data, matrices.data, nullptr, size, rank, ridge};
    job.scratch = device.Scratch<double>(matrices.count * job.scratch_each()).data;
    ForEachInTeams<1024>(device, matrices.count, rank * job.scratch_each(), job);
  }
};

PD_BUILD_STATIC_OP(whitening, Whitening)
    .Internal()
    .Doc(R"(Make the matrix W for which |W x|^2 is the leverage s (P^T C P + ridge I)^-1 s of s = P^T x.

A ridge below 1e-5 of the largest diagonal entry of P^T C P is raised to that.)")
    .Arg("scatters", &Whitening::scatters, "[H, D, D]", "Each head's C, a sum of x x^T.")
    .Arg("sketches", &Whitening::sketches, "[H, D, K]", "Each head's P. None stands for the identity.")
    .OrNone()
    .Arg("ridge", &Whitening::ridge)
    .Requires("a finite number above 0", [](double ridge) { return ridge > 0 && std::isfinite(ridge); })
    .Size("R", &Whitening::CheckedRank)
    .Result("matrices", &Whitening::matrices, "[H, R, D]",
            "Each is lower triangular times P^T. R is K, or D without sketches.");

}  // namespace
}  // namespace fd
