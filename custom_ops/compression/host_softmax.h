// Attention weights on the CPU, from keys that are copied with their tokens across the vector lanes.
#pragma once

#include "primitives/exponential.h"

namespace fd {

constexpr int kHostLanes = 8, kLineVectors = 4, kLineTokens = kHostLanes * kLineVectors, kRowsAtOnce = 8;

// One number for each of a tile's tokens.
struct alignas(32) Line {
  Lanes<kHostLanes>::Floats parts[kLineVectors];
};

inline float* NumbersOf(Line* lines) { return reinterpret_cast<float*>(lines); }

// `keys` is [tiles][size], and `logits` [rows][tiles].
void MultiplyTiles(const float* queries, int rows, const Line* keys, int64_t size, int tiles, Line* logits);

// Folds `factor` times the softmax, in base 2, of the logits and of `zeros` more that are 0, into `received`.
void AddSoftmax(Line* logits, int tiles, Line* received, float factor = 1, int zeros = 0,
                bool takes_maximum = false);

}  // namespace fd
