// The random part of a draw. Each token has its own Gumbel noise, in bits, and the kept token with the
// largest sum of log-weight and noise is drawn. The noise depends on the seed, the position and the token
// alone.
//
// The noise is -log2 of an exponential variate. For each eight neighbouring tokens, the smallest variate is
// drawn first, and the other seven add one of their own to it. Exponentials are memoryless, so that has the
// distribution of eight independent ones. One random number thus bounds the noise of all eight tokens.
//
// Users store seeds, so no change here may alter a token.
#pragma once

#include <cmath>

#include "primitives/random.h"

namespace fd {

struct GumbelNoise {
  static constexpr int kGroupBits = 3, kGroup = 1 << kGroupBits;
  static constexpr float kLeast = -5;  // A lower bound on all noise.

  uint64_t stream;

  FD_HD static GumbelNoise For(uint64_t seed, uint64_t position) { return {Philox(seed, position, 0, 0)}; }

  FD_HD float Of(int32_t token) const {
    const uint64_t group = WordsOfGroup(token), own = WordsOf(token);
    const bool is_first = ((group >> 32) ^ token) % kGroup == 0;
    return -Log2(Exponential(group) / kGroup + (is_first ? 0 : Exponential(own)));
  }

  // A float in [0, 1), for a rule that needs one number and no token's noise.
  FD_HD float Uniform() const { return (stream >> 40) * 0x1p-24f; }

  // An upper bound on the noise of the token's whole group, with room for the rounding of a score.
  FD_HD float Ceiling(int32_t token) const {
    return (32 + kGroupBits + kSlack) - Log2(Centered(WordsOfGroup(token)));
  }

#ifdef __CUDACC__
  // Lower bounds on the noise of a token and of `first`, which has its group's largest. They cost less than
  // Of.
  struct Floors {
    float own, of_first;
    int32_t first;
  };
  FD_DEVICE Floors FloorsAround(int32_t token) const {
    const auto exponential_bound = [](uint32_t word) {
      const float share = Centered(word) * 0x1p-32f;
      return share * rsqrtf(1 - share);
    };
    const uint64_t group = WordsOfGroup(token);
    const float smallest = exponential_bound(group) / kGroup;
    const int32_t first = (token & -kGroup) + static_cast<int32_t>((group >> 32) % kGroup);
    return {-kSlack - Log2(smallest + exponential_bound(WordsOf(token))), -kSlack - Log2(smallest), first};
  }
#endif

 private:
  static constexpr float kSlack = 0.01f;
  static constexpr uint64_t kOwn = uint64_t{1} << 32;

  FD_HD uint64_t WordsOf(int32_t token) const {
    return ShortPhilox(stream ^ (kOwn | static_cast<uint32_t>(token)));
  }
  FD_HD uint64_t WordsOfGroup(int32_t token) const {
    return ShortPhilox(stream ^ static_cast<uint32_t>(token) >> kGroupBits);
  }
  FD_HD static float Centered(uint32_t word) { return static_cast<float>(word) + 0.5f; }
  // Small variates decide the draw, so they come from numbers near 0, where floats are most precise.
  FD_HD static float Exponential(uint32_t word) {
    return -log1pf(-Min(Centered(word) * 0x1p-32f, 1 - 0x1p-24f));
  }

  FD_HD static float Log2(float value) {
#ifdef __CUDA_ARCH__
    asm("lg2.approx.ftz.f32 %0, %0;" : "+f"(value));
    return value;
#else
    return log2f(value);
#endif
  }
};

}  // namespace fd
