#pragma GCC optimize("no-trapping-math")

#include "compression/host_softmax.h"

#include "runtime/host.h"

namespace fd {
namespace {

using Floats = Lanes<kHostLanes>::Floats;

FD_VECTORIZED void Multiply(const float* queries, int rows, const Line* keys, int64_t size, int tiles,
                            Line* logits) {
  for (int64_t tile = 0; tile < tiles; ++tile) {
    for (int64_t row = 0; row < rows; ++row) {
      Line sum = {};
      for (int64_t i = 0; i < size; ++i) {
        for (int v = 0; v < kLineVectors; ++v)
          sum.parts[v] += queries[row * size + i] * keys[tile * size + i].parts[v];
      }
      logits[row * tiles + tile] = sum;
    }
  }
}

FD_VECTORIZED void Fold(Floats* logits, int64_t count, Floats* received, float factor, int zeros,
                        bool takes_maximum) {
  Floats largest = logits[0], sums = {};
  for (int64_t i = 1; i < count; ++i) largest = logits[i] > largest ? logits[i] : largest;
  float top = zeros ? 0 : largest[0];
  for (int lane = 0; lane < kHostLanes; ++lane) top = Max(top, largest[lane]);
  for (int64_t i = 0; i < count; ++i) {
    RaiseTwoTo<Lanes<kHostLanes>::Bits>(logits[i] -= top);
    sums += logits[i];
  }
  float sum = zeros ? zeros * exp2f(-top) : 0;
  for (int lane = 0; lane < kHostLanes; ++lane) sum += sums[lane];
  factor /= sum;
  for (int64_t i = 0; i < count; ++i) {
    const Floats weights = logits[i] * factor;
    received[i] = !takes_maximum ? received[i] + weights : received[i] > weights ? received[i] : weights;
  }
}

}  // namespace

void MultiplyTiles(const float* queries, int rows, const Line* keys, int64_t size, int tiles, Line* logits) {
  Multiply(queries, rows, keys, size, tiles, logits);
}

void AddSoftmax(Line* logits, int tiles, Line* received, float factor, int zeros, bool takes_maximum) {
  Fold(logits->parts, int64_t{tiles} * kLineVectors, received->parts, factor, zeros, takes_maximum);
}

}  // namespace fd
