// The arithmetic on one cached key that Knorm, QFilter and KeyDiff score by.
#pragma once

#include "compression/scores.h"
#include "runtime/team.h"

namespace fd {

enum class Measure { kNorm, kProjection, kCosine };

// Every member of the team gets the key's measure. A norm needs no direction.
template <Measure kMeasure, typename T, int kWidth, typename Team>
FD_HD float MeasureKey(const Team& team, const StoredTokens& cache, TokenPlace place,
                       const float* direction) {
  const int size = cache.head_size();
  float squares = 0, product = 0, direction_squares = 0;
  const auto add = [&](TokenPlace known) {
#ifdef __CUDA_ARCH__
#pragma unroll 4
#endif
    for (int channel = team.rank() * kWidth; channel < size; channel += Team::kSize * kWidth) {
      const auto key = cache.KeyPiece<T, kWidth>(known, channel);
      squares += Dot(key, key);
      if constexpr (kMeasure != Measure::kNorm) {
        const auto along = LoadPiece<kWidth>(direction + channel);
        product += Dot(key, along);
        direction_squares += Dot(along, along);
      }
    }
  };
  // The usual case gets its own copy of the loop, without branches, so all its loads are in flight at once.
  if (place.row >= 0 && !place.is_int4) {
    add({place.row, false});
  } else {
    add(place);
  }
  const auto norm = [&](float lane_squares) { return sqrtf(team.Reduce(lane_squares)); };
  float measure = kMeasure == Measure::kNorm ? norm(squares) : team.Reduce(product);
  if (kMeasure == Measure::kCosine)
    measure /= Max(norm(squares), 1e-8f) * Max(norm(direction_squares), 1e-8f);
  return measure;
}

// This factor scales a key to length 1, and leaves a key of zeros as it is.
FD_HD float UnitFactor(float squared_norm) { return InverseRoot(Max(squared_norm, 1e-24f)); }

// This fills the job's scores as `knorm_scores` does.
void ScoreByNorm(const Device& device, const ScoreJob& job);

}  // namespace fd
