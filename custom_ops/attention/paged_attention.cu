// Attention over a paged KV cache.
#include "attention/paged_attention.h"
#include "primitives/pieces.h"

namespace fd {

void CheckAttention(const Device& device, const AttentionJob& job, const char* queries) {
  const int64_t group = job.q.width / (job.heads() * job.head_size());
  if (Max(job.q.count, 1) > kMaxQueryRows / group) {
    throw ArgumentError(queries, "at most 2^30 rows for each KV head", std::to_string(job.q.count * group));
  }
  if (device.is_gpu() && job.q.dtype == DType::kFloat32)
    throw ArgumentError(queries, "dtype float16 or bfloat16 on a GPU", "float32");
  if (device.is_gpu() && job.value_size == 0) job.CheckForTensorCores(queries);
}

void CheckHeadSize(const char* argument, const char* of_what, int64_t size, int64_t most) {
  if (size % kWidePiece == 0 && size <= most) return;
  throw ArgumentError(
      argument,
      std::string(of_what) + " that is a multiple of 8, up to " + std::to_string(most) + ", on a GPU",
      std::to_string(size));
}

void Attend([[maybe_unused]] const Device& device, AttentionJob job) {
  if (job.q.count == 0) return;
  job.group = Divisor(job.q.width / (job.heads() * job.head_size()));
  job.has_aligned_pools = job.PoolsAreAligned() && StartsAligned(job.key_side.token_scales) &&
                          StartsAligned(job.value_side.token_scales);
  job.has_aligned_queries = HaveWidePieces(job.q);
  job.has_aligned_results = StartsAligned(job.out.data);
  job.scale = job.softmax_scale > 0 ? M_LOG2E * job.softmax_scale : M_LOG2E / std::sqrt(job.head_size());
  if (job.value_size == 0) job.value_size = job.head_size();
#ifdef __CUDACC__
  if (device.is_gpu()) return AttendOnGpu(device, job);
#endif
  AttendOnHost(job);
}

namespace {

struct PagedAttention : AttentionJob {
  int64_t max_query_len;

  void Run(const Device& device) const {
    CheckPlain();
    CheckInt4(head_size());
    const int64_t longest = max_query_len > 0 ? Min(max_query_len, q.count) : q.count;
    AttentionJob job = *this;
    job.expects_prefill = longest * GroupOf(q.width) > kMostDecodeRows;
    CheckAttention(device, job, "q");
    Attend(device, job);
  }
};

PD_BUILD_STATIC_OP(paged_attention, PagedAttention)
    .Doc(R"(Causal attention for a packed batch of prefill, decode and draft tokens, over a paged cache.

Call `rope_and_cache` first. In each KV head, a slot's token i then reads all the packed tokens and the first
`cache_lens + i + 1` others, with scores scaled by 1 / sqrt(D). A block outside the pool reads as zeros, and padding
tokens get zeros. On a GPU, the dtype must be float16 or bfloat16, and D 64 or 128.)")
    .Arg("q", &PagedAttention::q, "[T, C]",
         "The rotated query heads side by side. Each KV head serves an equal run of them.")
    .Arg("cu_seqlens_q", &PagedAttention::starts, "[B+1]", kStartsMeaning)
    .With(DeclarePlainCache<PagedAttention, true>)
    .With(DeclareInt4Cache<PagedAttention>)
    .Arg("max_query_len", &PagedAttention::max_query_len, "",
         "The most tokens of a slot, or 0 if unknown. A small one saves a kernel, and a wrong one only costs "
         "time.")
    .Range(0)
    .Arg("starts_early", &PagedAttention::starts_early, "", kStartsEarlyMeaning)
    .Result("out", &PagedAttention::out, "[T, C]");

}  // namespace
}  // namespace fd
