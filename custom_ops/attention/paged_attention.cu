// Attention over a paged KV cache.
#include "attention/paged_attention.h"
#include "primitives/pieces.h"

namespace fd {
namespace {

struct PagedAttention : AttentionJob {
  void Run([[maybe_unused]] const Device& device) const {
    CheckPlain();
    CheckInt4(head_size());
    const int64_t query_heads = GroupOf(q.width);
    if (Max(q.count, 1) > kMaxQueryRows / query_heads) {
      throw ArgumentError("q", "at most 2^30 rows for each KV head", std::to_string(q.count * query_heads));
    }
    AttentionJob job = *this;
    job.group = Divisor(query_heads);
    job.has_aligned_pools = PoolsAreAligned();
    job.has_aligned_queries = HaveWidePieces(q);
    job.scale = M_LOG2E / std::sqrt(head_size());
#ifdef __CUDACC__
    if (device.is_gpu()) {
      CheckForTensorCores();
      return AttendOnGpu(device, job);
    }
#endif
    AttendOnHost(job);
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
    .Result("out", &PagedAttention::out, "[T, C]");

}  // namespace
}  // namespace fd
