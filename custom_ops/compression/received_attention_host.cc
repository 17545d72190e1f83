// Received attention on the CPU, a few rows at a time. A head's new keys follow its others.
#include "compression/host_softmax.h"
#include "compression/received_attention.h"
#include "runtime/host.h"

namespace fd {
namespace {

template <typename T>
void CopyKeys(const HeadVectors& keys, int head, int count, int first, Line* tiles) {
  const int64_t size = keys.sizes[2];
  for (int64_t token = 0; token < count; ++token) {
    const T* const key = keys.As<T>() + head * keys.strides[0] + token * keys.strides[1];
    Line* const tile = tiles + (first + token) / kLineTokens * size;
    for (int64_t i = 0; i < size; ++i) NumbersOf(tile + i)[(first + token) % kLineTokens] = ToFloat(key[i]);
  }
}

template <typename T>
void Receive(const ReceivedJob& job, int query_head) {
  const int head = query_head / job.group(), length = job.LengthOf(head),
            new_tokens = job.new_keys.given ? job.rows() : 0;
  const int64_t all_tiles = CeilDiv(length + new_tokens, kLineTokens), size = job.keys.sizes[2];
  std::vector<Line> keys(all_tiles * size), logits(all_tiles * kRowsAtOnce), received(all_tiles);
  CopyKeys<T>(job.keys, head, length, 0, keys.data());
  if (new_tokens) CopyKeys<T>(job.new_keys, head, new_tokens, length, keys.data());
  const auto keys_of = [&](int row) {
    return new_tokens ? Interval{0, length + row + 1} : job.KeysOf(row, length);
  };

  const int64_t* const strides = job.queries.strides;
  const T* const all_queries =
      job.queries.As<T>() + head * strides[0] + query_head % job.group() * strides[1];
  std::vector<float> queries(kRowsAtOnce * size);
  for (int first = 0; first < job.rows(); first += kRowsAtOnce) {
    const int rows = Min(job.rows() - first, kRowsAtOnce), first_tile = keys_of(first).first / kLineTokens;
    const int tiles = CeilDiv(keys_of(first + rows - 1).end, kLineTokens) - first_tile,
              start = first_tile * kLineTokens;
    if (tiles <= 0) continue;
    for (int64_t i = 0; i < rows * size; ++i)
      queries[i] = ToFloat(all_queries[(first + i / size) * strides[2] + i % size]) * job.scale;
    MultiplyTiles(queries.data(), rows, &keys[first_tile * size], size, tiles, logits.data());
    for (int row = first; row < first + rows; ++row) {
      const Interval seen = keys_of(row);
      if (seen.end <= seen.first) continue;
      Line* const row_logits = &logits[(row - first) * tiles];
      std::fill_n(NumbersOf(row_logits), seen.first - start, -INFINITY);
      std::fill(NumbersOf(row_logits) + (seen.end - start), NumbersOf(row_logits + tiles), -INFINITY);
      AddSoftmax(row_logits, tiles, &received[first_tile], job.WeightOf(row), job.PaddingOf(row, length),
                 job.takes_maximum);
    }
  }
  float* const results = job.received.data + int64_t{query_head} * job.width();
  std::fill(std::copy_n(NumbersOf(received.data()), length, results), results + job.width(), 0.0f);
}

}  // namespace

void ReceivedAttentionOnHost(const ReceivedJob& job) {
  DispatchFloat(job.keys.dtype, [&](auto zero) {
    ParallelFor(job.query_heads(), Min(job.rows() + 16, 1024) * int64_t{job.width()} * job.keys.sizes[2],
                [&](int64_t query_head) { Receive<decltype(zero)>(job, query_head); });
  });
}

}  // namespace fd
