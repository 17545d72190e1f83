// What one call of paged attention computes. With grouped-query attention (GQA), the query heads that share a
// KV head are rows of one matrix, so its keys are read once. Row r of a (slot, KV head) is the slot's token
// r / group, in the group's query head r % group.
#pragma once

#include "attention/tuning.h"
#include "kv_cache/stored.h"
#include "primitives/divisor.h"

namespace fd {

constexpr int64_t kMaxQueryRows = int64_t{1} << 30;
// The running maximum starts finite, so that a row without keys never meets inf - inf.
constexpr float kNoScore = -1e30f;

// The rows of one (slot, KV head), and the tokens that they read.
struct HeadWork {
  PagedHead int4_part, plain;
  int64_t first_token, head;
  int rows;
  Divisor group;

  FD_HD int64_t TokenOf(int row) const { return first_token + group.Quotient(row); }
  FD_HD int64_t QueryHeadOf(int row) const { return head * group + group.Remainder(row); }
  // How many of the plain tokens a row sees. It sees all the 4-bit ones.
  FD_HD int LimitOf(int row) const {
    return Min(plain.length + group.Quotient(Min(row, rows - 1)) + 1, plain.capacity);
  }
};

struct AttentionJob : RaggedBatch, StoredTokens {
  int64_t max_query_len;
  Rows<AnyFloat> out;
  Divisor group;
  bool has_aligned_pools, has_aligned_queries;
  float scale;  // It includes log2(e), since the softmax uses exp2.

  FD_HD HeadWork WorkOf(const TokenRun& run, int64_t head) const {
    return {Int4Head(run.slot, head),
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
  // The row's index in the result, in units of D numbers.
  FD_HD int64_t OutputOf(const HeadWork& work, int row) const {
    return work.TokenOf(row) * heads() * group + work.QueryHeadOf(row);
  }
};

FD_HD float InverseOfSum(float sum) { return sum == 0 ? 0 : 1 / sum; }

void AttendOnHost(const AttentionJob& job);
void AttendOnGpu(const Device& device, const AttentionJob& job);

}  // namespace fd
