// RoPE's tables for a run of positions, made where they are used.
#include <cmath>

#include "runtime/array_kernel.h"
#include "runtime/for_each.h"

namespace fd {
namespace {

struct FillTables {
  float *cosines, *sines;
  const float* frequencies;
  int64_t pairs, first;
  float gain;

  FD_HD void operator()(int64_t i) const {
    // The angle is rounded to float32, as it was in training.
    const float angle = static_cast<float>(first + i / pairs) * frequencies[i % pairs];
    cosines[i] = cosf(angle) * gain;
    sines[i] = sinf(angle) * gain;
  }
};

// Views: cos and sin [positions, pairs], and the frequencies [pairs]. Numbers: the first position, and a
// gain.
void RopeTables(const Device& device, const ArrayCall& call) {
  const View &cosines = call.views[0], &sines = call.views[1], &frequencies = call.views[2];
  const int64_t count = cosines.SizeFromEnd(1), pairs = cosines.SizeFromEnd(0);
  FD_EXPECT(cosines.IsDense(DType::kFloat32, {count, pairs}) &&
            sines.IsDense(DType::kFloat32, {count, pairs}));
  FD_EXPECT(frequencies.IsDense(DType::kFloat32, {pairs}));
  ForEach(device, count * pairs,
          FillTables{cosines.As<float>(), sines.As<float>(), frequencies.As<float>(), pairs,
                     static_cast<int64_t>(call.numbers[0]), static_cast<float>(call.numbers[1])});
}

FD_ARRAY_KERNEL(rope_tables, RopeTables);

}  // namespace
}  // namespace fd
