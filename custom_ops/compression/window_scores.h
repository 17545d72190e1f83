// The attention that each cached token gets from the queries of a head's last few tokens, the window.
// Row r of a (slot, KV head) is the window's token r / group, in the group's query head r % group.
#pragma once

#include "compression/scores.h"

namespace fd {

struct WindowJob : ScoreJob {
  TypedCube<const AnyFloat> q;
  Divisor group;
  bool has_aligned_pools, has_aligned_queries;
  float scale;      // It includes log2(e), since the softmax uses exp2.
  float* received;  // Laid out like the scores: the mean over the rows, for tokens before the window.

  FD_HD int window() const { return q.rows; }
  FD_HD int rows() const { return window() * group; }
  FD_HD int LimitOf(int tokens, int row) const { return tokens - window() + group.Quotient(row) + 1; }

  template <typename T>
  FD_HD const T* QueryOf(int item, int row) const {
    const int64_t token = int64_t{by_heads.Quotient(item)} * window() + group.Quotient(row);
    return &q.Flat<const T>()[token][(by_heads.Remainder(item) * group + group.Remainder(row)) * head_size()];
  }
};

// On a GPU, `received` has room for each row's logits if they take at most 1/32 of the cache's size.
constexpr int kMostStoredRows = 4;
inline bool StoresLogits(const WindowJob& job) {
  return job.rows() <= Min(job.head_size() / 32, int{kMostStoredRows});
}

void WindowAttentionOnHost(const WindowJob& job);
void WindowAttentionOnGpu(const Device& device, const WindowJob& job);

}  // namespace fd
