// The random part of a draw. Each token has its own Gumbel noise, in bits, and the kept token with the
// largest sum of log-weight and noise is drawn. The noise depends on the seed, the position and the token
// alone.
//
// It is -log2 of an exponential wait. Of eight neighbouring tokens, one has the shortest wait, and the others
// add a wait of their own to that. This gives the same distribution as independent waits, and one random
// number bounds the noise of all eight, so most tokens never need theirs.
#pragma once

#include <cmath>

#include "runtime/random.h"

namespace fd {

struct Noise {
  static constexpr int kGroupBits = 3, kGroup = 1 << kGroupBits;
  static constexpr float kLeast = -5;  // Below all noise.

  uint64_t stream;

  FD_HD static Noise For(uint64_t seed, uint64_t position) { return {Philox(seed, position, 0, 0)}; }

  FD_HD float Of(int32_t token) const {
    const uint64_t group = WordsOfGroup(token), own = WordsOf(token);
    const bool is_first = ((group >> 32) ^ token) % kGroup == 0;
    return -Log2(Wait(group) / kGroup + (is_first ? 0 : Wait(own)));
  }

  // Above the noise of the token's whole group, with room for the rounding of a score.
  FD_HD float Ceiling(int32_t token) const {
    return (32 + kGroupBits + kSlack) - Log2(Middle(WordsOfGroup(token)));
  }

#ifdef __CUDACC__
  // A little below the noise of a token, and of the one with its group's shortest wait. Far cheaper than Of.
  struct Floors {
    float own, of_first;
    int32_t first;
  };
  FD_DEVICE Floors FloorsAround(int32_t token) const {
    const auto over_wait = [](uint32_t word) {
      const float share = Middle(word) * 0x1p-32f;
      return share * rsqrtf(1 - share);
    };
    const uint64_t group = WordsOfGroup(token);
    const float shortest = over_wait(group) / kGroup;
    const int32_t first = (token & -kGroup) + static_cast<int32_t>((group >> 32) % kGroup);
    return {-kSlack - Log2(shortest + over_wait(WordsOf(token))), -kSlack - Log2(shortest), first};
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
  FD_HD static float Middle(uint32_t word) { return static_cast<float>(word) + 0.5f; }
  // Short waits win, so they get the fine end of the float's range.
  FD_HD static float Wait(uint32_t word) { return -log1pf(-Min(Middle(word) * 0x1p-32f, 1 - 0x1p-24f)); }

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
