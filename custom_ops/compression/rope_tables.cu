// RoPE's tables for a run of positions, made where they are used.
#include <cmath>

#include "runtime/declaration.h"
#include "runtime/for_each.h"

namespace fd {
namespace {

constexpr int64_t kFarthestPosition = int64_t{1} << 62;

struct RopeTables {
  Span<const float> frequencies;
  int64_t first, count;
  float gain;
  Rows<float> cosines, sines;

  FD_HD void operator()(int64_t i) const {
    // The angle is rounded to float32, as it was in training.
    const float angle = static_cast<float>(first + i / frequencies.size) * frequencies[i % frequencies.size];
    cosines.data[i] = cosf(angle) * gain;
    sines.data[i] = sinf(angle) * gain;
  }
  void Run(const Device& device) const { ForEach(device, count * frequencies.size, *this); }
};

PD_BUILD_STATIC_OP(rope_tables, RopeTables)
    .Internal()
    .Doc("Make the tables of `apply_rope` for consecutive positions.")
    .Arg("frequencies", &RopeTables::frequencies, "[P]", "One for each pair of channels.")
    .Arg("first_position", &RopeTables::first)
    .Range(-kFarthestPosition, kFarthestPosition)
    .Arg("count", &RopeTables::count, "T")
    .Range(0, INT32_MAX)
    .Arg("gain", &RopeTables::gain, "", "A factor of both tables.")
    .Result("cos", &RopeTables::cosines, "[T, P]")
    .Result("sin", &RopeTables::sines, "[T, P]");

}  // namespace
}  // namespace fd
