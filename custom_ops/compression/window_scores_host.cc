// Window attention on the CPU.
#include <algorithm>
#include <vector>

#include "compression/host_softmax.h"
#include "compression/window_scores.h"
#include "runtime/host.h"

namespace fd {
namespace {

template <typename T>
void WindowAttention(const WindowJob& job, int item) {
  const StoredHead head = job.HeadAt(item);
  const int64_t tokens = head.length(), tiles = CeilDiv(tokens, kLineTokens), size = job.head_size();
  if (tokens <= job.window()) return;
  std::vector<Line> keys(tiles * size), logits(tiles * kRowsAtOnce), received(tiles);
  for (int64_t token = 0; token < tokens; ++token) {
    const TokenPlace place = head.Locate(token);
    for (int64_t i = 0; i < size; ++i) {
      NumbersOf(&keys[token / kLineTokens * size + i])[token % kLineTokens] =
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
    MultiplyTiles(queries.data(), rows, keys.data(), size, tiles, logits.data());
    for (int row = 0; row < rows; ++row) {
      float* const row_logits = NumbersOf(&logits[row * tiles]);
      std::fill(row_logits + job.LimitOf(tokens, first + row), row_logits + tiles * kLineTokens, -INFINITY);
      AddSoftmax(&logits[row * tiles], tiles, received.data());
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
