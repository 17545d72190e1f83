// Penalties, temperature and banned tokens, in one pass over the logits and with no [rows, V] scratch.
// Each token first gets a mark that says what applies to it. The GPU keeps the marks in shared memory.
#pragma once

#include <cmath>

#include "primitives/order.h"
#include "runtime/device.h"
#include "runtime/host.h"
#include "sampling/marks.h"
#include "sampling/tuning.h"

namespace fd {

// Divides many values by one number.
struct Divider {
  float divisor, reciprocal;

  Divider() = default;
  FD_HD explicit Divider(float divisor) : divisor(divisor), reciprocal(1 / divisor) {}

  FD_HD float operator()(float value) const {
#ifdef __CUDA_ARCH__
    // One Newton step rounds the quotient correctly. The `/` operator would branch on every value.
    const float rough = value * reciprocal, exact = fmaf(fmaf(-rough, divisor, value), reciprocal, rough);
    return isfinite(exact) ? exact : rough;
#else
    return value / divisor;
#endif
  }
};

// What applies to one row of logits.
struct RowPenalties {
  bool applies = false;
  Span<const int64_t> history, prompt, early_ends, banned;
  Divider repetition, temperature;
  float frequency, presence;

  // At temperature 1 only the marked tokens change.
  FD_HD bool scales() const { return temperature.divisor != 1; }

  template <typename MarkToken>
  FD_HD void MarkTokens(int64_t first, int64_t step, const MarkToken& mark) const {
    MarkEach({history, kOccurs}, first, step, mark);
    MarkEach({prompt, kInPrompt}, first, step, mark);
    MarkEach({early_ends, kEarlyEnd}, first, step, mark);
    MarkEach({banned, kBanned}, first, step, mark);
  }

  template <typename T>
  FD_HD T Apply(T logit, Mark mark) const {
    constexpr bool kIsHalf = std::is_same_v<T, Half>;
    float value = ToFloat(logit);
    if (mark != 0) {
      if (mark & kBanned) return FromFloat<T>(kIsHalf ? -INFINITY : -1e10f);
      if (mark & kEarlyEnd) value = ToFloat(FromFloat<T>(kIsHalf ? -1e4f : -1e10f));
      if (mark & (kInPrompt | kCountMask)) value = value < 0 ? value * repetition.divisor : repetition(value);
      if (mark & kCountMask) value = value - static_cast<float>(mark & kCountMask) * frequency - presence;
    }
    return FromFloat<T>(temperature(value));
  }
};

// Rewrites one row on the CPU.
void PenalizeOnHost(const RowPenalties& penalties, Span<AnyFloat> logits);

}  // namespace fd
