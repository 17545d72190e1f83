// What one call of attention over a paged cache computes. With grouped-query attention (GQA), the query heads
// that share a KV head are rows of one matrix, so its keys are read once. Row r of a (slot, KV head) is the
// slot's token r / group, in the group's query head r % group.
#pragma once

#include "attention/tuning.h"
#include "attention/visibility.h"
#include "kv_cache/quantized.h"
#include "kv_cache/served_batch.h"
#include "kv_cache/stored.h"

namespace fd {

constexpr int64_t kMaxQueryRows = int64_t{1} << 30;
// The running maximum starts finite, so that a row without keys never meets inf - inf.
constexpr float kNoScore = -1e30f;

// The batch and its tables are those of `paged_attention`, or else `served` describes them. The sizes of
// `keys` and `tables` are set either way.
struct AttentionJob : RaggedBatch, StoredTokens {
  ServedBatch served;
  CacheFormat format;
  Dequantization key_side, value_side;
  Visibility visibility;
  const void* sinks;  // A logit for each query head, which joins the softmax and has no value.
  // It may be `q` itself. The rows of no slot become zeros, unless the batch is served.
  Rows<AnyFloat> out;
  // False if long runs are so unlikely that a kernel for them is not worth its launch.
  bool expects_prefill;
  bool starts_early;  // See kStartsEarlyMeaning.
  // A row's result may depend on nothing but its query and its keys. On the CPU that is always so.
  bool is_batch_invariant;

  // Attend sets these.
  Divisor group;
  bool has_aligned_pools, has_aligned_queries, has_aligned_results;
  float scale;  // It includes log2(e), since the softmax uses exp2.

  FD_HD bool is_served() const { return served.step_lens.given; }
  FD_HD int64_t slots() const { return is_served() ? served.step_lens.size : RaggedBatch::slots(); }
  FD_HD TokenRun RunOf(int64_t slot) const {
    return is_served() ? served.RunOf(slot) : RaggedBatch::RunOf(slot);
  }

  // With one branch, all loads of lengths are in flight together.
  FD_HD HeadWork WorkOf(int slot, int head) const {
    const auto work = [&](const TokenRun& run, const PagedHead& int4_part, const PagedHead& paged,
                          int tree_slot) {
      const int first = run.first, count = run.count, keys = Min(paged.length + count, paged.capacity);
      return HeadWork{int4_part, paged, first, head, count * group, keys, tree_slot, group};
    };
    if (!is_served()) return work(RaggedBatch::RunOf(slot), Int4Head(slot, head), PlainHead(slot, head), -1);
    const bool has_tree = visibility.tree.given && !served.IsPrefill(slot);
    return work(served.RunOf(slot), {}, served.HeadOf(slot, head), has_tree ? slot : -1);
  }
  template <typename T>
  FD_HD const T* QueryOf(const HeadWork& work, int row) const {
    return &q.As<const T>()[work.TokenOf(row)][work.QueryHeadOf(row) * head_size()];
  }
  // The row's index in the result, in units of D numbers.
  FD_HD int64_t OutputOf(const HeadWork& work, int row) const {
    return work.TokenOf(row) * heads() * group + work.QueryHeadOf(row);
  }
  // In base 2. Without sinks it has no weight.
  template <typename T>
  FD_HD float SinkOf(const HeadWork& work, int row) const {
    return sinks ? ToFloat(static_cast<const T*>(sinks)[work.QueryHeadOf(row)]) * float{M_LOG2E} : -INFINITY;
  }
};

FD_HD float InverseOfSum(float sum) { return sum == 0 ? 0 : 1 / sum; }

// Throws for what Attend cannot compute. `queries` names their argument.
void CheckAttention(const Device& device, const AttentionJob& job, const char* queries);
void Attend(const Device& device, AttentionJob job);

void AttendOnHost(const AttentionJob& job);
void AttendOnGpu(const Device& device, const AttentionJob& job);

}  // namespace fd
