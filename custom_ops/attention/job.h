// What one call of paged attention computes. The query heads that share a KV head go through it together:
// row r of a (slot, KV head) is the slot's token r / group, in the group's query head r % group.
#pragma once

#include "cache/stored.h"
#include "runtime/divisor.h"

namespace fd {

constexpr int64_t kMaxQueryRows = int64_t{1} << 30;
// The running maximum starts finite, so that a row without keys never meets inf - inf.
constexpr float kNoScore = -1e30f;

// The rows of one (slot, KV head), and the tokens that they read.
struct HeadWork {
  PagedHead packed, plain;
  int64_t first_token, head;
  int rows;
  Divisor group;

  FD_HD int64_t TokenOf(int row) const { return first_token + group.Quotient(row); }
  FD_HD int64_t QueryHeadOf(int row) const { return head * group + group.Remainder(row); }
  // How many of the plain tokens a row sees. It sees all the packed ones.
  FD_HD int LimitOf(int row) const {
    return Min(plain.length + group.Quotient(Min(row, rows - 1)) + 1, plain.capacity);
  }
};

struct AttentionJob : PackedBatch, StoredTokens {
  int64_t max_query_len;
  Rows<AnyFloat> out;
  Divisor group;
  bool has_aligned_pools, has_aligned_queries;
  float scale;  // Includes log2(e), for powers of two.

  FD_HD HeadWork WorkOf(const TokenRun& run, int64_t head) const {
    return {PackedHead(run.slot, head),
            PlainHead(run.slot, head),
            run.first,
            head,
            static_cast<int>(run.count * group),
            group};
  }
  template <typename T>
  FD_HD const T* QueryOf(const HeadWork& work, int row) const {
    return &q.As<const T>()[work.TokenOf(row)][work.QueryHeadOf(row) * head_size()];
  }
  // Counts the result's vectors of D numbers.
  FD_HD int64_t OutputOf(const HeadWork& work, int row) const {
    return work.TokenOf(row) * heads() * group + work.QueryHeadOf(row);
  }
};

FD_HD float InverseOfSum(float sum) { return sum == 0 ? 0 : 1 / sum; }

void AttendOnHost(const AttentionJob& job);
void AttendOnGpu(const Device& device, const AttentionJob& job);

}  // namespace fd
