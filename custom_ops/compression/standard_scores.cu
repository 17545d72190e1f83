// Standard scores, in two passes over the numbers.
#include <cmath>

#include "runtime/collectives.h"
#include "runtime/declaration.h"
#include "runtime/for_each.h"

namespace fd {
namespace {

constexpr int kPartThreads = 256, kLeastPartNumbers = 4096;
// Each part reads the sums of all, so more parts than this would cost more than the numbers.
constexpr int kMostParts = 4096;

// Sums are in float64, so that one pass gives the variance.
struct Standardize {
  float* results;
  const float* numbers;
  double* sums;  // Of each part's numbers, and of their squares.
  int64_t count, part_size;

  FD_HD int64_t parts() const { return CeilDiv(count, part_size); }
  FD_HD int64_t SizeOf(int64_t part) const { return Min(count - part * part_size, part_size); }
};

struct SumParts : Standardize {
  template <typename Team>
  FD_HD void operator()(const Team& team, int64_t part) const {
    const float* const terms = numbers + part * part_size;
    const double sum = SumEach(team, SizeOf(part), [&](int64_t i) { return double{terms[i]}; });
    team.Sync();
    const double squares =
        SumEach(team, SizeOf(part), [&](int64_t i) { return double{terms[i]} * terms[i]; });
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
    for (int64_t i = part * part_size + team.rank(); i < part * part_size + SizeOf(part); i += Team::kSize)
      results[i] = static_cast<float>(numbers[i] - mean) / spread;
  }
};

struct StandardScores {
  Array<const float> numbers;
  Rows<float> scores;

  void Run(const Device& device) const {
    const int64_t count = scores.count * scores.width;
    Standardize job{scores.data, numbers.data, nullptr, count,
                    Max(CeilDiv(count, kMostParts), kLeastPartNumbers)};
    job.sums = device.Scratch<double>(2 * job.parts()).data;
    ForEachInTeams<kPartThreads>(device, job.parts(), 8 * job.part_size, SumParts{job});
    ForEachInTeams<kPartThreads>(device, job.parts(), 8 * job.part_size, ScaleParts{job});
  }
};

PD_BUILD_STATIC_OP(standard_scores, StandardScores)
    .Internal()
    .Doc(
        "Subtract the mean of all the numbers, and divide by their sample standard deviation, or by 1e-6 if "
        "that is more.")
    .Arg("numbers", &StandardScores::numbers, "[H, T]")
    .Result("scores", &StandardScores::scores, "[H, T]");

}  // namespace
}  // namespace fd
