// Window attention on the CPU. A head's keys are copied with tokens across the vector lanes.
#pragma GCC optimize("no-trapping-math")

#include <algorithm>
#include <vector>

#include "compression/window_scores.h"
#include "primitives/exponential.h"
#include "runtime/host.h"

namespace fd {
namespace {

constexpr int kLanes = 8, kVectors = 4, kTileTokens = kLanes * kVectors, kRowsAtOnce = 8;
using Floats = Lanes<kLanes>::Floats;

// One number for each of a tile's tokens.
struct alignas(32) Line {
  Floats parts[kVectors];
};

float* NumbersOf(Line* lines) { return reinterpret_cast<float*>(lines); }

FD_VECTORIZED void Multiply(const float* queries, int rows, const Line* keys, int64_t size, int tiles,
                            Line* logits) {
  for (int64_t tile = 0; tile < tiles; ++tile) {
    for (int64_t row = 0; row < rows; ++row) {
      Line sum = {};
      for (int64_t i = 0; i < size; ++i) {
        for (int v = 0; v < kVectors; ++v)
          sum.parts[v] += queries[row * size + i] * keys[tile * size + i].parts[v];
      }
      logits[row * tiles + tile] = sum;
    }
  }
}

FD_VECTORIZED void AddSoftmax(Floats* logits, int64_t count, Floats* received) {
  Floats largest = logits[0], sums = {};
  for (int64_t i = 1; i < count; ++i) largest = logits[i] > largest ? logits[i] : largest;
  float top = largest[0], sum = 0;
  for (int lane = 1; lane < kLanes; ++lane) top = Max(top, largest[lane]);
  for (int64_t i = 0; i < count; ++i) {
    RaiseTwoTo<Lanes<kLanes>::Bits>(logits[i] -= top);
    sums += logits[i];
  }
  for (int lane = 0; lane < kLanes; ++lane) sum += sums[lane];
  for (int64_t i = 0; i < count; ++i) received[i] += logits[i] * (1 / sum);
}

template <typename T>
void WindowAttention(const WindowJob& job, int item) {
  const StoredHead head = job.HeadAt(item);
  const int64_t tokens = head.length(), tiles = CeilDiv(tokens, kTileTokens), size = job.head_size();
  if (tokens <= job.window()) return;
  std::vector<Line> keys(tiles * size), logits(tiles * kRowsAtOnce), received(tiles);
  for (int64_t token = 0; token < tokens; ++token) {
    const TokenPlace place = head.Locate(token);
    for (int64_t i = 0; i < size; ++i) {
      NumbersOf(&keys[token / kTileTokens * size + i])[token % kTileTokens] =
          job.KeyPiece<T, 1>(place, i).at[0];
    }
  }
  std::vector<float> queries(kRowsAtOnce * size);
  for (int first = 0; first < job.rows(); first += kRowsAtOnce) {
    const int rows = Min(job.rows() - first, kRowsAtOnce);
    for (int row = 0; row < rows; ++row) {
      const T* query = job.QueryOf<T>(item, first + row);
      for (int64_t i = 0; i < size; ++i) queries[row * size + i] = ToFloat(query[i]) * job.scale;
    }
    Multiply(queries.data(), rows, keys.data(), size, tiles, logits.data());
    for (int row = 0; row < rows; ++row) {
      float* const own = NumbersOf(&logits[row * tiles]);
      std::fill(own + job.LimitOf(tokens, first + row), own + tiles * kTileTokens, -INFINITY);
      AddSoftmax(logits[row * tiles].parts, tiles * kVectors, received[0].parts);
    }
  }
  for (int64_t token = 0; token < tokens - job.window(); ++token) {
    job.received[item * job.length + token] = NumbersOf(received.data())[token] / job.rows();
  }
}

}  // namespace

void WindowAttentionOnHost(const WindowJob& job) {
  DispatchFloat(job.q.dtype, [&](auto zero) {
    ParallelFor(job.items(), Min(job.rows() + 16, 1024) * job.length * job.head_size(),
                [&](int64_t item) { WindowAttention<decltype(zero)>(job, item); });
  });
}

}  // namespace fd
