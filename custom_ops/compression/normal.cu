// Random normal numbers, for sketches.
#include <cmath>

#include "primitives/random.h"
#include "runtime/declaration.h"
#include "runtime/for_each.h"

namespace fd {
namespace {

struct FillNormal {
  Span<float> numbers;
  int64_t key;
  float spread;

  // The Box-Muller transform.
  FD_HD void operator()(int64_t i) const {
    const uint64_t bits = Philox(key, i, 0, 0);
    const float radius = sqrtf(-2 * logf(((bits >> 40) + 1) * 0x1p-24f));
    numbers[i] = spread * radius * cosf((bits & 0xffffff) * static_cast<float>(2 * M_PI * 0x1p-24));
  }
  void Run(const Device& device) const { ForEach(device, numbers.size, *this); }
};

PD_BUILD_STATIC_OP(fill_normal, FillNormal)
    .Internal()
    .Doc("Fill a tensor with normal numbers of mean 0. Each depends only on the key and its index.")
    .Arg("numbers", &FillNormal::numbers, "[N]")
    .Arg("key", &FillNormal::key)
    .Arg("spread", &FillNormal::spread, "", "The standard deviation.");

}  // namespace
}  // namespace fd
