// Attention over keys and values that lie end to end, with no cache.
#include "attention/paged_attention.h"

namespace fd {
namespace {

struct RaggedAttention {
  TypedCube<const AnyFloat> q, k, v;
  Span<const int32_t> starts, key_starts, ranges;
  bool is_causal;
  float scale;
  TypedCube<AnyFloat> out;

  void Check(const Device& device) const {
    using std::to_string;
    if (k.rows == 0 || q.rows == 0 || q.rows % k.rows != 0) {
      throw ArgumentError("q", "a positive multiple of the " + to_string(k.rows) + " heads of 'k'",
                          to_string(q.rows));
    }
    if (q.width == 0 || q.rows > kMaxHeadTokens / q.width)
      throw ArgumentError("q", "1 to 2^29 numbers for each token",
                          to_string(q.rows) + " heads of " + to_string(q.width));
    if (v.width == 0 || v.width > kMaxHeadTokens)
      throw ArgumentError("v", "a head size from 1 to 2^29", to_string(v.width));
    if (k.count > kMaxHeadTokens) throw ArgumentError("k", "at most 2^29 tokens", to_string(k.count));
    CheckAllHeads("cu_seqlens_q", starts.size - 1, k.rows);
    if (ranges.given && ranges.size < 2 * q.count)
      throw ArgumentError("key_ranges", "at least 2 * T = " + to_string(2 * q.count) + " entries",
                          to_string(ranges.size));
    if (!device.is_gpu()) return;
    CheckHeadSize("q", "a head size", q.width, kMostRaggedKeySize);
    CheckHeadSize("v", "a head size", v.width, kMostRaggedValueSize);
  }

  void Run(const Device& device) const {
    Check(device);
    AttentionJob job{};
    job.q = {q.data, q.count, q.rows * q.width, q.rows * q.width, q.dtype};
    job.out = {out.data, out.count, out.rows * out.width, out.rows * out.width, out.dtype};
    job.starts = starts;
    job.key_starts = key_starts;
    job.keys = k;
    job.values = v;
    job.tables = {nullptr, starts.size - 1, k.rows};
    job.value_size = v.width;
    job.softmax_scale = scale;
    job.visibility = {ranges.data, 0, 0, is_causal};
    CheckAttention(device, job, "q");
    Attend(device, job);
  }
};

PD_BUILD_STATIC_OP(ragged_attention, RaggedAttention)
    .Doc(R"(Attention for a packed batch without a cache, as in a vision encoder or a prefill of MLA.

Each sequence's queries see its keys. Padding tokens get zeros, and so do queries that see no key. On a GPU, the dtype
must be float16 or bfloat16, and the head sizes multiples of 8: D up to 192, and E up to 128.)")
    .Arg("q", &RaggedAttention::q, "[T, G, D]",
         "Each of the H KV heads serves an equal run of the G query heads.")
    .Arg("k", &RaggedAttention::k, "[U, H, D]")
    .Arg("v", &RaggedAttention::v, "[U, H, E]")
    .Arg("cu_seqlens_q", &RaggedAttention::starts, "[B+1]", kStartsMeaning)
    .Arg("cu_seqlens_k", &RaggedAttention::key_starts, "[B+1]", "The same for the keys.")
    .Arg("causal", &RaggedAttention::is_causal, "",
         "A sequence's last query sees all its keys, and each earlier one a key less.")
    .StartsKeywords()
    .Arg("scale", &RaggedAttention::scale, "", "It multiplies the scores. 0 stands for 1 / sqrt(D).")
    .Requires("a number from 0 to 65,536",
              [](double scale) { return 0 <= scale && scale <= kLargestSoftmaxScale; })
    .Arg("key_ranges", &RaggedAttention::ranges, "[K]",
         "Two for each query: the first of its sequence's keys that it sees, and the end of them. It "
         "replaces `causal`.")
    .OrNone()
    .Result("out", &RaggedAttention::out, "[T, G, E]");

}  // namespace
}  // namespace fd
