// The decoding of multi-head latent attention (MLA), over FastDeploy's cache of compressed tokens.
#include "attention/paged_attention.h"

namespace fd {
namespace {

struct LatentAttention : ServedBatch {
  Rows<const AnyFloat> query;
  Array<const AnyFloat> cache;
  Span<const int32_t> token_slots;
  TypedCube<const bool> attn_mask;
  std::string_view format_name, unread_text;
  int64_t value_size, draft_tokens, unread_integer;
  float scale, output_scale, unread_float;
  bool has_drafts, unread_flag;
  Rows<AnyFloat> out;

  int64_t key_size() const { return cache.sizes[3]; }

  int64_t ResultWidth(const Device& device) const {
    using std::to_string;
    CheckBlockSize("key_cache", cache.sizes[2]);
    CheckTableWidth("block_tables", block_tables.width, cache.sizes[2]);
    CheckAllHeads("seq_lens_this_time", step_lens.size, 1);
    if (value_size > key_size())
      throw ArgumentError("nope_size", "at most the cache's D = " + to_string(key_size()),
                          to_string(value_size));
    if (query.width == 0 || query.width > kMaxHeadTokens || query.width % key_size() != 0) {
      throw ArgumentError("query", "a multiple of D = " + to_string(key_size()) + " columns, up to 2^29",
                          to_string(query.width));
    }
    if (device.is_gpu()) {
      CheckHeadSize("key_cache", "a last axis", key_size(), kLatentKeySize);
      CheckHeadSize("nope_size", "a size", value_size, kLatentValueSize);
    }
    return query.width / key_size() * value_size;
  }

  void Run(const Device& device) const {
    if (attn_mask.given) throw ArgumentError("attn_mask", "None", "a tensor");
    AttentionJob job{};
    job.q = query;
    job.out = out;
    job.keys = job.values = {{cache.data, cache.sizes[0], cache.sizes[2], key_size()}, cache.dtype, true};
    job.tables = {nullptr, step_lens.size, 1, block_tables.width};
    job.served = *this;
    // The op is not told which slots prefill.
    job.served.encoder_lens = decoder_lens;
    job.served.SetSizes(query.count, cache);
    job.is_latent = true;
    job.token_slots = token_slots.data;
    job.decode_tokens = has_drafts ? Clamp(draft_tokens, 0, kMostDecodeRows) + 1 : 1;
    job.value_size = value_size;
    job.softmax_scale = scale;
    CheckAttention(device, job, "query");
    Attend(device, job);
  }
};

void DeclareUnreadLatentTensors(Declare<LatentAttention>& op) {
  for (const char* name : {"kv_batch_ids", "kv_tile_ids_per_batch", "kv_num_blocks", "decoder_batch_ids",
                           "decoder_tile_ids_per_batch", "decoder_num_blocks_device",
                           "decoder_chunk_size_device", "max_dec_len_this_time", "max_len_kv"}) {
    op.Ignores(name);
  }
  op.Arg("attn_mask", &LatentAttention::attn_mask, "[X, Y, Z]", "Must be None.").OrNone();
  for (const char* name : {"query_bias", "query_out_scales", "cache_k_quant_scales", "cache_v_quant_scales",
                           "cache_k_dequant_scales", "cache_v_dequant_scales", "cache_k_zp", "cache_v_zp",
                           "out_linear_shifts", "out_linear_smooths"}) {
    op.Ignores(name).OrNone();
  }
}

PD_BUILD_STATIC_OP(multi_head_latent_attention, LatentAttention)
    .Doc(
        R"(Causal attention of all query heads over one head of latent vectors, which are keys and values at once.

Write the step's tokens to the cache first. Each slot that has cached tokens takes part, even a prompt's later chunk. Its
token i sees `seq_lens_decoder + i + 1` vectors. Other rows get zeros, and a block outside the pool reads as zeros. On a GPU,
the dtype must be float16 or bfloat16, and D and `nope_size` multiples of 8, up to 576 and 512.)")
    .Arg("query", &LatentAttention::query, "[T, C]", "The heads side by side, each of D numbers.")
    .Arg("key_cache", &LatentAttention::cache, "[N, 1, S, D]", "N blocks of S tokens.")
    .Ignores("value_cache")
    .Arg("seq_lens_decoder", &LatentAttention::decoder_lens, "[>=B]",
         "Each slot's cached tokens before this step.")
    .Arg("seq_lens_this_time", &LatentAttention::step_lens, "[B]", "Each slot's new tokens.")
    .Arg("cu_seqlens_q", &LatentAttention::first_tokens, "[>=B]", "Each slot's first row.")
    .Arg("batch_id_per_token", &LatentAttention::token_slots, "[>=T]", "Each row's slot, or -1 for padding.")
    .Arg("block_tables", &LatentAttention::block_tables, "[>=B, W]")
    .With(DeclareUnreadLatentTensors)
    .Arg("compute_dtype", &LatentAttention::unread_text, "", "Not read.")
    .Arg("cache_quant_type_str", &LatentAttention::format_name)
    .OneOf("none")
    .Arg("nope_size", &LatentAttention::value_size, "", "A vector's first so many numbers are its value.")
    .Range(1)
    .Arg("max_input_length", &LatentAttention::unread_integer, "", "Not read.")
    .Arg("softmax_scale", &LatentAttention::scale, "", "It multiplies the scores.")
    .Requires("a number above 0, up to 65,536",
              [](double scale) { return 0 < scale && scale <= kLargestSoftmaxScale; })
    .Arg("quant_max_bound", &LatentAttention::unread_float, "", "Not read.")
    .Arg("quant_min_bound", &LatentAttention::unread_float, "", "Not read.")
    .Arg("out_linear_in_scale", &LatentAttention::output_scale, "", "Must not be positive.")
    .Requires("0 or less, since the output cannot be quantised", [](double scale) { return !(scale > 0); })
    .Arg("speculate_max_draft_token_num", &LatentAttention::draft_tokens, "",
         "With `speculate_decoder`, a slot's usual guesses. A wrong number only costs time.")
    .Arg("causal", &LatentAttention::unread_flag, "", "Not read, as in FastDeploy.")
    .Arg("speculate_decoder", &LatentAttention::has_drafts)
    .Size("F", &LatentAttention::ResultWidth)
    .Result("fmha_out", &LatentAttention::out, "[T, F]", "Each head has `nope_size` numbers.");

}  // namespace
}  // namespace fd
