// Standard scores, and random normal numbers.
#include <cmath>

#include "primitives/random.h"
#include "runtime/array_kernel.h"
#include "runtime/collectives.h"
#include "runtime/for_each.h"

namespace fd {
namespace {

constexpr int kPartThreads = 256, kPartNumbers = 4096;

// Sums are in float64, so that one pass gives the variance.
struct Standardize {
  float* results;
  const float* numbers;
  double* sums;  // Of each part's numbers, and of their squares.
  int64_t count;

  FD_HD int64_t parts() const { return CeilDiv(count, kPartNumbers); }
  FD_HD int64_t SizeOf(int64_t part) const { return Min(count - part * kPartNumbers, int{kPartNumbers}); }
};

struct SumParts : Standardize {
  template <typename Team>
  FD_HD void operator()(const Team& team, int64_t part) const {
    const float* const own = numbers + part * kPartNumbers;
    const double sum = SumEach(team, SizeOf(part), [&](int64_t i) { return double{own[i]}; });
    team.Sync();
    const double squares = SumEach(team, SizeOf(part), [&](int64_t i) { return double{own[i]} * own[i]; });
    if (team.rank() == 0) sums[2 * part] = sum, sums[2 * part + 1] = squares;
  }
};

struct ScaleParts : Standardize {
  template <typename Team>
  FD_HD void operator()(const Team& team, int64_t part) const {
    const double mean = SumEach(team, parts(), [&](int64_t i) { return sums[2 * i]; }) / count;
    team.Sync();
    const double squares = SumEach(team, parts(), [&](int64_t i) { return sums[2 * i + 1]; });
    const float spread = sqrt(Max((squares - count * mean * mean) / Max(count - 1, 1), 1e-12));
    for (int64_t i = part * kPartNumbers + team.rank(); i < part * kPartNumbers + SizeOf(part);
         i += Team::kSize)
      results[i] = static_cast<float>(numbers[i] - mean) / spread;
  }
};

// Views: the results and the numbers, both [count].
void StandardScores(const Device& device, const ArrayCall& call) {
  const View &results = call.views[0], &numbers = call.views[1];
  const int64_t count = results.SizeFromEnd(0);
  FD_EXPECT(results.IsDense(DType::kFloat32, {count}) && numbers.IsDense(DType::kFloat32, {count}));
  Standardize job{results.As<float>(), numbers.As<float>(), nullptr, count};
  job.sums = device.Scratch<double>(2 * job.parts()).data;
  ForEachInTeams<kPartThreads>(device, job.parts(), 8 * kPartNumbers, SumParts{job});
  ForEachInTeams<kPartThreads>(device, job.parts(), 8 * kPartNumbers, ScaleParts{job});
}

FD_ARRAY_KERNEL(standard_scores, StandardScores);

struct DrawNormal {
  float* results;
  uint64_t key;
  float spread;

  // The Box-Muller transform.
  FD_HD void operator()(int64_t i) const {
    const uint64_t bits = Philox(key, i, 0, 0);
    const float radius = sqrtf(-2 * logf(((bits >> 40) + 1) * 0x1p-24f));
    results[i] = spread * radius * cosf((bits & 0xffffff) * static_cast<float>(2 * M_PI * 0x1p-24));
  }
};

// View: the results [count]. Numbers: a key of up to 53 bits, and the standard deviation.
void Normal(const Device& device, const ArrayCall& call) {
  const View& results = call.views[0];
  FD_EXPECT(results.IsDense(DType::kFloat32, {results.SizeFromEnd(0)}));
  ForEach(device, results.sizes[0],
          DrawNormal{results.As<float>(), static_cast<uint64_t>(call.numbers[0]),
                     static_cast<float>(call.numbers[1])});
}

FD_ARRAY_KERNEL(normal, Normal);

}  // namespace
}  // namespace fd
