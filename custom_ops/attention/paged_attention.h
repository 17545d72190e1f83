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
constexpr float kLargestSoftmaxScale = 65536;
// The largest heads that a GPU takes.
constexpr int kMostRaggedKeySize = 192, kMostRaggedValueSize = 128, kLatentKeySize = 576,
              kLatentValueSize = 512;
// The running maximum starts finite, so that a row without keys never meets inf - inf.
constexpr float kNoScore = -1e30f;

// The table of a head whose keys are not paged.
FD_HD const int32_t* OnlyBlock() {
#ifdef __CUDA_ARCH__
  static __device__ int32_t block = 0;
#else
  static int32_t block = 0;
#endif
  return &block;
}

// The batch and its tables are those of `paged_attention`, or else `served` describes them. The sizes of
// `keys` and `tables` are set either way.
struct AttentionJob : RaggedBatch, StoredTokens {
  ServedBatch served;
  // With these offsets there is no cache. The keys and values are [tokens, H, D], and end with the queries'.
  Span<const int32_t> key_starts;
  // In multi-head latent attention (MLA), a token's value is the start of its key.
  bool is_latent;
  const int32_t* token_slots;  // For MLA, whose rows of no slot become zeros.
  int64_t decode_tokens;       // What a slot of MLA most likely has.
  int value_size;              // 0 stands for the keys' size.
  float softmax_scale;         // 0 stands for 1 / sqrt(D).
  CacheFormat format;
  Dequantization key_side, value_side;
  Visibility visibility;
  const void* sinks;  // A logit for each query head, which joins the softmax and has no value.
  // It may be `q` itself. The rows of no slot become zeros, unless the batch is served.
  Rows<AnyFloat> out;
  // False if long runs are so unlikely that a kernel for them is not worth its launch.
  bool expects_prefill;
  bool starts_early;        // See kStartsEarlyMeaning.
  bool follows_any_kernel;  // A served batch otherwise follows AppendTokens.
  // A row's result may depend on nothing but its query and its keys. On the CPU that is always so.
  bool is_batch_invariant;

  // Attend sets these.
  Divisor group;
  bool has_aligned_pools, has_aligned_queries, has_aligned_results;
  float scale;  // It includes log2(e), since the softmax uses exp2.

  FD_HD bool is_served() const { return served.step_lens.given; }
  FD_HD bool is_ragged() const { return key_starts.given; }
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
    if (is_ragged()) return RaggedWorkOf(slot, head);
    if (!is_served()) return work(RaggedBatch::RunOf(slot), Int4Head(slot, head), PlainHead(slot, head), -1);
    const bool has_tree = visibility.tree.given && !served.IsPrefill(slot);
    return work(served.RunOf(slot), {}, served.HeadOf(slot, head), has_tree ? slot : -1);
  }
  FD_HD HeadWork RaggedWorkOf(int slot, int head) const {
    constexpr int kShift = 29;
    static_assert(kMaxHeadTokens == 1 << kShift);
    const TokenRun run = RaggedBatch::RunOf(slot);
    const int first = run.first, count = run.count, first_key = Clamp(key_starts[slot], 0, keys.count);
    const int length = Clamp(key_starts[slot + 1], first_key, keys.count) - first_key;
    return {{},
            {OnlyBlock(), 1, kShift, length, length - count},
            first,
            head,
            count * group,
            length,
            -1,
            group,
            first_key};
  }
  // Where the head's row `row` is among the keys or the values, and the numbers from there to the next.
  template <typename T>
  FD_HD const T* RowIn(const TypedCube<const AnyFloat>& side, const HeadWork& work, int64_t row) const {
    return side.Flat<const T>()[is_ragged() ? (work.first_key + row) * heads() + work.head : row].data;
  }
  FD_HD int64_t PitchOf(const TypedCube<const AnyFloat>& side) const {
    return is_ragged() ? heads() * side.width : side.width;
  }
  template <typename T>
  FD_HD const T* QueryOf(const HeadWork& work, int row) const {
    return &q.As<const T>()[work.TokenOf(row)][work.QueryHeadOf(row) * head_size()];
  }
  // The row's index in the result, in units of one head's values.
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
// A job that sets `value_size` takes other sizes on a GPU than 64 and 128, which its op checks with this.
void CheckHeadSize(const char* argument, const char* of_what, int64_t size, int64_t most);
void Attend(const Device& device, AttentionJob job);

void AttendOnHost(const AttentionJob& job);
void AttendOnGpu(const Device& device, const AttentionJob& job);

}  // namespace fd
