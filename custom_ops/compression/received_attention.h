// The attention that each key receives from many queries, without the matrix of weights.
#pragma once

#include "compression/head_vectors.h"

namespace fd {

struct Interval {
  int first, end;
};

// Query rows see their head's keys in one of three ways:
// - with `new_keys`, all of them, and the new keys causally, which count only in the softmax;
// - with `chunk`, those of their chunk, which zeros pad to its full size;
// - or else causally, as the head's newest tokens.
struct ReceivedJob {
  Cube<float> received;           // [H, G, N]: over the rows, the sum or the maximum of weight * row_weight.
  HeadVectors queries;            // [H, G, R, D]
  HeadVectors keys;               // [H, N, D]
  Span<const int32_t> lens;       // [H]
  HeadVectors new_keys;           // [H, R, D], or None.
  Span<const float> row_weights;  // [R], or None.
  float scale;                    // It includes log2(e).
  int chunk;
  bool takes_maximum;

  FD_HD int group() const { return queries.sizes[1]; }
  FD_HD int query_heads() const { return queries.sizes[0] * group(); }
  FD_HD int rows() const { return queries.sizes[2]; }
  FD_HD int width() const { return keys.sizes[1]; }
  FD_HD int LengthOf(int head) const { return Clamp(lens[head], 0, width()); }
  FD_HD float WeightOf(int row) const { return row_weights.given ? row_weights[row] : 1; }

  FD_HD Interval ChunkOf(int token, int count) const {
    const int first = token / chunk * chunk;
    return {first, Min(first + chunk, count)};
  }
  // Neither end falls as the row or the key grows.
  FD_HD Interval KeysOf(int row, int length) const {
    if (chunk) return ChunkOf(row, length);
    return {0, new_keys.given ? length : length - rows() + row + 1};
  }
  FD_HD Interval RowsOf(int key, int length) const {
    if (chunk) return ChunkOf(key, rows());
    return {new_keys.given ? 0 : Max(key - length + rows(), 0), rows()};
  }
  FD_HD int PaddingOf(int row, int length) const {
    const Interval seen = KeysOf(row, length);
    return chunk ? chunk - Max(seen.end - seen.first, 0) : 0;
  }
};

void ReceivedAttentionOnHost(const ReceivedJob& job);
void ReceivedAttentionOnGpu(const Device& device, const ReceivedJob& job);

}  // namespace fd
