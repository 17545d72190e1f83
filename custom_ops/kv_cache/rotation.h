// The rotation of a head's channels, two pieces at a time.
#pragma once

#include "primitives/pieces.h"

namespace fd {

// One position's angles. Channels from 2 * pairs on are not rotated.
struct Angles {
  const float *cos = nullptr, *sin = nullptr;
  int64_t pairs = 0;
  bool is_interleaved = false;

  FD_HD void Prefetch(int64_t pair) const {
    Span<const float>{cos, pairs}.Prefetch(pair);
    Span<const float>{sin, pairs}.Prefetch(pair);
  }
};

// Two pieces of a head that together hold whole pairs of channels.
template <typename T, int kWidth>
struct PiecePair {
  static constexpr int kSize = 2 * kWidth;
  int64_t starts[2];
  Piece<T, kWidth> pieces[2];

  FD_HD T& operator[](int i) { return pieces[i / kWidth].at[i % kWidth]; }
  FD_HD int ChannelOf(int i) const { return starts[i / kWidth] + i % kWidth; }
  FD_HD void StoreIn(T* head) const {
    StorePiece(head + starts[0], pieces[0]);
    StorePiece(head + starts[1], pieces[1]);
  }
};

// What `rms_norm` multiplies a head by, apart from its gains.
template <int kWidth, typename T, typename Team>
FD_HD float HeadNormFactor(const Team& team, const T* head, int size, float epsilon) {
  float squares = 0;
#ifdef __CUDA_ARCH__
#pragma unroll 2
#endif
  for (int column = team.rank() * kWidth; column < size; column += Team::kSize * kWidth) {
    const auto numbers = LoadFloats<kWidth>(head + column);
    squares += Dot(numbers, numbers);
  }
  return InverseRoot(team.Reduce(squares) / size + epsilon);
}

// Returns pair number `index` of a head of `size` channels. `To` is T or float. With `gains`, each channel is
// first multiplied by `factor` and its gain, and rounded.
template <typename To, int kWidth, typename T>
FD_HD PiecePair<To, kWidth> LoadRotated(const T* head, int64_t size, int index, const Angles& angles,
                                        const T* gains = nullptr, float factor = 1) {
  const int64_t column = int64_t{index} * kWidth;
  const bool rotates = column < angles.pairs, has_halves = rotates && !angles.is_interleaved;
  const int64_t first = has_halves ? column : 2 * column;
  const int64_t second = Min(first + (has_halves ? angles.pairs : kWidth), size - kWidth);
  PiecePair<T, kWidth> stored{{}, {LoadPiece<kWidth>(head + first), LoadPiece<kWidth>(head + second)}};
  if (gains) {
    PiecePair<T, kWidth> own{{}, {LoadPiece<kWidth>(gains + first), LoadPiece<kWidth>(gains + second)}};
    FD_UNROLL
    for (int i = 0; i < stored.kSize; ++i)
      stored[i] = FromFloat<T>(ToFloat(stored[i]) * factor * ToFloat(own[i]));
  }
  PiecePair<To, kWidth> pair{{first, second}};
  FD_UNROLL
  for (int i = 0; i < pair.kSize; ++i) {
    if constexpr (std::is_same_v<To, T>) {
      pair[i] = stored[i];
    } else {
      pair[i] = ToFloat(stored[i]);
    }
  }
  if (!rotates) return pair;

  const auto cos = LoadPiece<kWidth>(angles.cos + column), sin = LoadPiece<kWidth>(angles.sin + column);
  const auto rotate = [&](int j, To& a, To& b) {
    const float x = ToFloat(a), y = ToFloat(b);
    a = FromFloat<To>(x * cos.at[j] - y * sin.at[j]);
    b = FromFloat<To>(y * cos.at[j] + x * sin.at[j]);
  };
  if (angles.is_interleaved) {
    FD_UNROLL
    for (int j = 0; j < kWidth; ++j) rotate(j, pair[2 * j], pair[2 * j + 1]);
  } else {
    FD_UNROLL
    for (int j = 0; j < kWidth; ++j) rotate(j, pair[j], pair[kWidth + j]);
  }
  return pair;
}

}  // namespace fd
